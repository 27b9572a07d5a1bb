"""For whoever has a card: check that purepg works on it, then time it beside the peers.

    pip install -r requirements.txt -e '.[dev]' 'jax[cuda13]'
    python benchmarks/gpu_check.py [learns] [resumes] [fits] [speed]

Compiling takes most of the time, so the first two parts run side by side on shares of the card.
With no card it rehearses, on fewer seeds. The exit status is 1 if a check fails.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import sweep

ONLINE = "--env AdaptChain --env-params length=5 --total-steps 5000"
# The mean final return must pass the number. An untrained policy is far below each.
LEARNS = {
    **{f"{file} {ONLINE}": 5 for file in ("ipg", "ipg_omega", "reinforce", "ac_lambda")},
    **{f"{file} --total-steps 30000": 100 for file in ("stream_ac", "stream_ipg")},
    "ipg_average": 2.5,
    "ppo": 400,
    "ppo_gru --total-steps 50000": 0.9,
    "shac --env Savings --total-steps 50000": 7.8,
    **dict.fromkeys(("ppo_gae", "ppo_iae", "ppo_twins"), 4.2),
}
CARD_RACES = {"ppo": 2048, "ipg": 16_384, "board": 256, "pixels": 4}  # and their seeds
SHARED_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
HERE = Path(__file__).parent


def start(command: str, out: Path, variables: dict[str, str]) -> subprocess.Popen:
    file, *flags = command.split()
    argv = [sys.executable, "-m", f"algos.{file}", *flags, "--out", str(out)]
    with open(f"{out}.log", "a") as log:
        return subprocess.Popen(argv, env=os.environ | variables, stdout=log, stderr=log)


def train(command: str, out: Path, variables: dict[str, str]) -> sweep.Run:
    if start(command, out, variables).wait():
        sys.exit(f"FAILED  {command}\n{Path(f'{out}.log').read_text()[-2000:]}")
    return sweep.load(out)


def verdict(passed: bool, finding: str) -> bool:
    print(f"{'ok' if passed else 'FAILED':8}{finding}", flush=True)
    return passed


def learns(command: str, folder: Path, seeds: int) -> bool:
    run = train(f"{command} --seeds {seeds}", out := folder / command.split()[0], SHARED_CARD)
    if note := re.search("the fused MLP is off.*", Path(f"{out}.log").read_text()):
        return verdict(False, f"{command}: {note[0]}")
    score, bar = np.mean(run.summary["final_return"].to_numpy()), LEARNS[command]
    return verdict(score > bar, f"{command}: {score:.3g}, against a bar of {bar}")


def resumes(folder: Path, seeds: int) -> bool:
    command = f"ppo_gae --seeds {seeds} --checkpoint-seconds 0 --resume"
    exact = SHARED_CARD | {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}
    whole, out = train(command, folder / "whole", exact), folder / "broken"
    child = start(command, out, exact)
    while child.poll() is None and not any(out.glob("checkpoint/*.npz")):
        time.sleep(0.01)
    child.send_signal(signal.SIGTERM)
    was_stopped = child.wait() == 128 + signal.SIGTERM
    gap = np.abs(train(command, out, exact).summary["auc"] - whole.summary["auc"]).max()
    return verdict(was_stopped and gap == 0, f"a resumed run's AUC is off by at most {gap:.2g}")


def fits(folder: Path, has_card: bool) -> bool:
    """More seeds than one wave holds, for one update."""
    flags = "--env PixelGrid --seeds 200" if has_card else "--seeds 2048"
    run = train(f"ppo_gae {flags} --total-steps 1024 --policies-only", folder / "fits", {})
    was_halved = "ran out of memory" in (folder / "fits.log").read_text()
    return verdict(not was_halved, f"ppo_gae {flags}: waves of {run.manifest.blocks[0].wave_size}")


def speed(has_card: bool) -> bool:
    races = CARD_RACES if has_card else {"ppo": 8, "ipg": 8}
    commands = [f"speed.py {name} --seeds {seeds} --repeats 3" for name, seeds in races.items()]
    scripts = [command.split() for command in (*commands, "commands.py main")]
    statuses = [subprocess.call([sys.executable, HERE / file, *rest]) for file, *rest in scripts]
    return not any(statuses)


def main() -> None:
    known = ["learns", "resumes", "fits", "speed"]
    parts, began = sys.argv[1:] or known, time.monotonic()
    if set(parts) - set(known):
        sys.exit(__doc__)
    # In another process, so that this one holds none of the card.
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    kind = subprocess.check_output(ask, text=True).strip()
    has_card = kind != "cpu"
    print(f"on {kind}" if has_card else "JAX finds no card, so this is a rehearsal", flush=True)
    seeds = 64 if has_card else 4
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder = Path(scratch)
        checks = [partial(resumes, folder, seeds)] * ("resumes" in parts)
        checks += [partial(learns, c, folder, seeds) for c in LEARNS if "learns" in parts]
        passed = list(pool.map(lambda check: check(), checks))
        passed += [fits(folder, has_card)] if "fits" in parts else []
    passed += [speed(has_card)] if "speed" in parts else []
    print(f"{time.monotonic() - began:.0f} s in all")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
