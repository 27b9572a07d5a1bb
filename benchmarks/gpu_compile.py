"""Compile every algorithm for one H100 and for four, with no card, and check the programs.

    pip install 'jax[cuda13]'
    python benchmarks/gpu_compile.py [CASE ...]

It fails if a loop of training or evaluation waits for the host, if the seeds communicate, if seeds
are initialised one by one, if a convolution is grouped, or if a step pays for a costly reset.
`steps` is the work of a step, in steps of the bare simulator. It shows no times. With no card to
tune on, the matrix products' kernels may differ from those of a real run. Suites need their extras.
A suite whose physics factorises a matrix is only marked, since no CUDA graph can hold cuSOLVER.
"""

import functools
import importlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

import common
from envs.resets import COSTLY, operations
from sweep.store.contract import Algorithm
from sweep.train import program

FILES = "ipg ipg_omega reinforce ac_lambda stream_ac stream_ipg ppo_gae ppo_twins ppo_gru".split()  # noqa: SIM905
FILES += ["ppo", "ppo_iae", "ipg_average", "shac"]
SUITES = ["craftax/Craftax-Classic-Symbolic-v1", "pgx/2048", "navix/Navix-Empty-8x8-v0"]
SUITES += ["jumanji/Snake-v1", "brax/inverted_pendulum", "playground/CartpoleBalance"]
# A file, its environment, its seeds, and its episodes of evaluation.
CASES: dict[str, tuple] = {name: (name, None, 1024, 0) for name in FILES}
CASES |= {"pixels": ("ppo_iae", "PixelGrid", 16, 0), "evaluation": ("ppo_gae", None, 1024, 16)}
CASES |= {f"round-{n + 1}": ("ppo_gae", None, 128 >> n, 0) for n in range(4)}  # of --search 64
CASES |= {env.partition("/")[0]: ("ppo_gae", env, 64, 0) for env in SUITES}
CASES |= {
    "set": ("ppo_gae", "jumanji/TSP-v1", 64, 0),
    "grid": ("ppo_gae", "Asterix-MinAtar", 64, 0),
}
CASES |= {"cells": ("ppo_gae", "jumanji/Minesweeper-v0", 64, 0)}
CASES |= {"pairs": ("ppo_gae", "jumanji/JobShop-v0", 64, 0)}
CASES |= {"cheetah": ("ppo_gae", "playground/CheetahRun", 64, 0)}
CASES |= {"online-brax": ("ipg", "brax/inverted_pendulum", 64, 0)}
KIB, VERSION = 1024, '"13.0.0"'
H100: dict[str, Any] = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * KIB * KIB,
    "shared_memory_per_core": 228 * KIB,
    "shared_memory_per_block": 48 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    "block_dim_limit_x": 2**31 - 1,
    **{f"block_dim_limit_{axis}": 2**16 - 1 for axis in "yz"},
    # Without these, XLA never puts a loop in a CUDA graph.
    **{f"{part}_version": VERSION for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
}
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)")
LAUNCH = re.compile(r" (fusion|custom-call|sort|copy)\(")


def cards(count: int) -> list[Any]:
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    card = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=card, topology=f"1x1x{count}"
    )
    return found.devices


def launches(hlo: str) -> int:
    """The kernels of one turn of the outermost loops, and all turns of the loops inside."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    )

    @functools.cache
    def count(name: str) -> int:
        total = 0
        for line in bodies[name].splitlines():
            if body := re.search(r" while\(.*body=%([\w.-]+)", line):
                turns = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
                total += int(turns[1] if turns else 1) * count(body[1])
            elif call := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                total += count(call[1])
            else:
                total += bool(LAUNCH.search(line))
        return total

    entry = re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[0]
    return max(map(count, re.findall(r"body=%([\w.-]+)", bodies[entry])), default=count(entry))


def host_loops(thunks: str) -> int:
    """Loops and branches that lie outside every command buffer, where the host decides them."""
    inside, count = None, 0
    for line in re.findall(r"^ *\d+: k.*", thunks, re.MULTILINE):
        depth = len(line) - len(line.lstrip())
        if inside is not None and depth <= inside:
            inside = None
        if inside is None and "kCommandBuffer" in line:
            inside = depth
        count += inside is None and bool(re.search("kWhile|kConditional", line))
    return count


def unknown_loops(hlo: str) -> int:
    return sum(" while(" in line and "known_trip_count" not in line for line in hlo.splitlines())


def simulator_steps(task: common.Task) -> float:
    """The operations that a step is sure to run, over those of the environment's own."""
    key = jax.random.key(0)
    episode = jax.eval_shape(task.reset, key)
    action = task.actions.applied(task.any_action)
    whole = jax.make_jaxpr(task.step)(key, episode, task.any_action)
    bare = jax.make_jaxpr(lambda x: task.env.step_env(key, x, action, task.params))
    return operations(whole.jaxpr) / operations(bare(episode.env_state).jaxpr)


def has_costly_reset(task: common.Task) -> bool:
    return operations(jax.make_jaxpr(task.reset)(jax.random.key(0)).jaxpr) >= COSTLY


def check(name: str, count: int) -> Iterator[str]:
    """Print a row, and yield each fault."""
    file, env, seeds, episodes = CASES[name]
    module, gpus = importlib.import_module(f"algos.{file}"), cards(count)
    algorithm = Algorithm.of(vars(module))
    config = module.Config(env=env or module.Config.env)

    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.object(jax, "local_devices", lambda: gpus),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.dict(common.COMPILER_OPTIONS, xla_dump_to=dump),
    ):
        compiled = program.Program(algorithm, config, seeds, episodes)
        dumps = Path(dump).glob("*after_thunk_passes.txt")
        thunks = "\n".join(file.read_text() for file in dumps if "jit_first" not in file.name)
    hlo, start = compiled._advance.as_text() or "", compiled._init.as_text() or ""
    state, outside = program.state_bytes(algorithm, config), host_loops(thunks)
    factorises = "/" in config.env and "cusolver" in hlo
    steps = simulator_steps(algorithm.task(config))
    print(
        f"{name:15}{config.env[:19]:20}{count:5}{seeds:7}{launches(hlo):10,}"
        f"{compiled.memory / seeds / 1e3:12,.0f}{compiled.memory / seeds / state:9.1f}"
        f"{steps:7.1f}{'  outside a graph' * bool(outside)}",
        flush=True,
    )
    faults = {
        "a loop waits for the host": outside and not factorises,
        "the seeds communicate": COLLECTIVE.search(hlo + start),
        "seeds are initialised one by one": f'"n":"{seeds // count}"' in start and seeds == 1024,
        "a convolution is grouped": "feature_group_count" in hlo,
        "a step pays for a costly reset": steps > 1.5 and has_costly_reset(algorithm.task(config)),
    }
    if config.steps_per_update == 1 and count == 1:
        on_card = jax.sharding.SingleDeviceSharding(gpus[0])
        keys = jax.ShapeDtypeStruct((seeds,), jax.random.key(0).dtype, sharding=on_card)
        train = jax.jit(jax.vmap(functools.partial(module.train, config))).lower(keys).compile()
        faults["train waits for the host"] = unknown_loops(train.as_text() or "")
    yield from (f"{name} on {count}: {fault}" for fault, found in faults.items() if found)


def main() -> None:
    if set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"{__doc__}\nCases: {', '.join(CASES)}")
    jax.config.update("jax_platforms", "cpu")
    print(f"{'file':15}{'environment':20}cards  seeds  launches   kB a seed  ÷ state  steps")
    names = sys.argv[1:] or CASES
    faults = [fault for name in names for count in (1, 4) for fault in check(name, count)]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
