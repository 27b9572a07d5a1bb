"""The share of a sweep's training time that goes to logging and checkpoints.

Both times come from one run, since two runs differ by more than the share.
"""

import sys
import tempfile
import time
from collections import defaultdict
from typing import Any

import sweep
from algos import ipg
from sweep.train.program import Program
from sweep.train.runner import Job

seconds: dict[str, float] = defaultdict(float)


def clock(owner: type, name: str) -> None:
    method = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    clock(Job, "_train_wave")
    clock(Program, "advance")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--seeds", "256", *sys.argv[1:], "--out", folder]
        sweep.main(ipg.Config, ipg.init, ipg.update, ipg.act, flags)
    whole = seconds["_train_wave"]
    print(f"{1 - seconds['advance'] / whole:.1%} of {whole:.1f} s was outside the compiled loop")
