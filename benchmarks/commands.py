"""Wall time and peak memory of whole commands: the main job, and how sweeps scale.

    python benchmarks/commands.py [NAME ...]

The first command of each kind compiles into an empty cache. Keep the machine idle.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import sweep

CHAIN = "ipg --env AdaptChain"
SHAC = "shac --env Regulator --seeds 64 --wave-size 64"
DRAWS = {
    "ppo_gae --env CartPole-v1 --seeds 64 --total-steps 1e5": "--randomise length=0.25:1",
    "ppo_gru --env LostSales --seeds 4 --total-steps 3e5": "--randomise demand=3:7",
}
COMMANDS = {
    **{name: [f"ppo_{name} --seeds 64"] for name in ("gae", "twins")},
    "main": ["ppo_iae --seeds 64"] * 2,
    "start": ["ppo_iae --seeds 64 --total-steps 1000"] * 2,
    "memory": [
        f"{name} --env CartPole-v1 --seeds 16 --total-steps 1e5" for name in ("ppo_gae", "ppo_gru")
    ],
    "chain": [f"{CHAIN} --seeds 1000"] * 2,
    "runs": [f"{CHAIN} --seeds {seeds} --total-steps 1e4" for seeds in (1000, 10_000)],
    "steps": [f"{CHAIN} --seeds 64 --total-steps {steps}" for steps in ("1e5", "1e6")],
    "horizon": [f"{SHAC} --horizon {steps} --total-steps 1e4" for steps in (32, 256, 2048)],
    "length": [f"{SHAC} --total-steps {steps}" for steps in ("1e4", "1e5")],
    "randomise": [
        f"{command} {drawn}".strip() for command, draw in DRAWS.items() for drawn in ("", draw)
    ],
    "pixels": ["ppo_iae --env PixelGrid --total-steps 1024"],
}


def timed(command: str, folder: Path, cache: Path) -> tuple[float, float]:
    """Its wall seconds and its peak megabytes."""
    algorithm, *flags = command.split()
    argv = [sys.executable, "-m", f"algos.{algorithm}", *flags, "--out", str(folder)]
    start = time.perf_counter()
    process = subprocess.Popen(
        argv,
        env=os.environ | {"XDG_CACHE_HOME": str(cache)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    if status:
        sys.exit(f"failed: {' '.join(argv)}")
    return wall, usage.ru_maxrss / 1e3


def measure(command: str, folder: Path, cache: Path) -> str:
    wall, peak = timed(command, folder, cache)
    run = sweep.load(folder)
    record, score = run.config, run.summary["final_return"].mean()
    return (
        f"{wall:7.1f}{record['compile_seconds']:11.1f}{record['run_seconds']:9.1f}"
        f"{peak:9,.0f}{score:9.3g}  {command}"
    )


def main() -> None:
    if set(sys.argv[1:]) - COMMANDS.keys():
        sys.exit(f"{__doc__}\nNames: {', '.join(COMMANDS)}")
    importing = [sys.executable, "-c", "import jax, optax"]
    times = timeit.repeat(lambda: subprocess.run(importing, check=True), number=1, repeat=5)
    print(f"importing jax and optax takes {statistics.median(times):.2f} s")
    print(" wall s  compile s  train s  peak MB   return  command")
    for name in sys.argv[1:] or COMMANDS:
        with tempfile.TemporaryDirectory() as scratch:
            for index, command in enumerate(COMMANDS[name]):
                print(
                    measure(command, Path(scratch, str(index)), Path(scratch, "cache")), flush=True
                )


if __name__ == "__main__":
    main()
