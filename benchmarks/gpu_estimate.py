"""The time that a program would take on an H100, estimated from its compiled text.

A kernel takes a launch, and then as long as its bytes or its products need, whichever is longer.
A turn of a loop, and a row of our fused MLP, each take a fixed time more. The first four constants
are fitted to the measurements in docs/performance.md, which also has the estimate's errors.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

LAUNCH_SECONDS = 1.2e-6
TURN_SECONDS = 18e-6
BYTES_A_SECOND = 2.64e12
ROW_SECONDS = 54e-12  # forward; the backward kernel takes three times as long
PRODUCTS_A_SECOND = {4: 1e14, 2: 2e14}  # multiply-adds, by the bytes of an operand's number

_LAUNCHES = ("fusion", "fusion-start", "custom-call", "sort", "copy")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_BYTES = {"pred": 1, "token": 0}
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, (.*))?$")


class Array(NamedTuple):
    number_bytes: int
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return self.number_bytes * math.prod(self.shape)


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    operation: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def called(self, attribute: str) -> str:
        return re.findall(rf"\b{attribute}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]  # its last is its result


class Kernel(NamedTuple):
    """All its launches in one update. A loop's turns are listed as one that has none."""

    name: str
    launches: int
    bytes: int
    seconds: float


class Estimate:
    """Of one turn of the program's costliest outermost loop, which is one update."""

    def __init__(self, hlo: str) -> None:
        bodies = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
        self._computations = {name: _parsed(text) for _, name, text in bodies}
        (entry,) = (name for is_entry, name, _ in bodies if is_entry)
        loops = [x for x in self._computations[entry].values() if x.operation == "while"]
        turns = [list(self._turns(loop, 1)) for loop in loops]
        self.kernels = max(turns, key=lambda own: sum(kernel.seconds for kernel in own))
        self.to_compile = sum(kernel.launches > 0 for kernel in self._kernels(entry, 1))
        self.launches = sum(kernel.launches for kernel in self.kernels)
        self.bytes = sum(kernel.bytes for kernel in self.kernels)
        self.seconds = sum(kernel.seconds for kernel in self.kernels)

    def _turns(self, loop: Instruction, turns: int) -> Iterator[Kernel]:
        yield Kernel(loop.name, 0, 0, turns * TURN_SECONDS)
        yield from self._kernels(loop.called("body"), turns)

    def _kernels(self, name: str, times: int) -> Iterator[Kernel]:
        """A branch counts as never taken, and a loop of unknown length as one turn."""
        computation = self._computations[name]
        for step in computation.values():
            if step.operation == "while":
                turns = re.search(r'known_trip_count":\{"n":"(\d+)"', step.attributes)
                yield from self._turns(step, times * int(turns[1] if turns else 1))
            elif step.operation == "call":
                yield from self._kernels(step.called("to_apply"), times)
            elif step.operation in _LAUNCHES:
                moved, products = self._work(step, computation)
                seconds = LAUNCH_SECONDS + max(moved / BYTES_A_SECOND, products)
                seconds += _row_seconds(step, computation)
                yield Kernel(step.name, times, times * moved, times * seconds)

    def _work(self, step: Instruction, computation: Computation) -> tuple[int, float]:
        """The bytes that a launch moves, and the seconds of its products."""
        if step.operation.startswith("fusion"):
            fused = self._computations[step.called("calls")]
            return _fused_bytes(fused), sum(_product_seconds(x, fused) for x in fused.values())
        moved = _results_bytes(step) + sum(computation[name].bytes for name in step.operands)
        return moved, _product_seconds(step, computation)


def _parsed(text: str) -> Computation:
    computation = {}
    for found in filter(None, map(_INSTRUCTION.match, text.splitlines())):
        name, result, operation, operands, attributes = found.groups("")
        arrays = [_array(*x) for x in re.findall(r"(\w+)\[([\d,]*)\]", result)]
        names = re.findall(r"%([\w.-]+)", operands)
        computation[name] = Instruction(name, arrays, operation, names, attributes)
    return computation


def _array(dtype: str, shape: str) -> Array:
    size = _BYTES[dtype] if dtype in _BYTES else int(re.findall(r"\d+", dtype)[0]) // 8
    return Array(size, tuple(int(side) for side in shape.split(",") if side))


def _results_bytes(step: Instruction) -> int:
    """The last result of cuBLAS or cuDNN is its scratch space."""
    has_scratch = re.search('custom_call_target="__cu', step.attributes) and step.results[1:]
    return step.bytes - (step.results[-1].bytes if has_scratch else 0)


def _fused_bytes(fused: Computation) -> int:
    """A fusion reads only the parts that it slices, and writes only the part that it updates."""
    root = [*fused.values()][-1]
    share = collections.defaultdict(float, {root.name: 1.0})  # of each array, that is needed
    for step in reversed(fused.values()):
        needed = min(share[step.name], 1.0)
        for place, name in enumerate(step.operands):
            if place == 0 and step.operation in _READS_A_PART:
                share[name] += needed * step.bytes / max(fused[name].bytes, 1)
            elif place > 0 or step.operation != "dynamic-update-slice":
                share[name] += needed

    def written(step: Instruction) -> int:
        if step.operation in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in step.operands)
        is_in_place = step.operation == "dynamic-update-slice"
        return fused[step.operands[1]].bytes if is_in_place else step.bytes

    parameters = [step for step in fused.values() if step.operation == "parameter"]
    return round(sum(min(share[x.name], 1) * x.bytes for x in parameters)) + written(root)


def _product_seconds(step: Instruction, computation: Computation) -> float:
    """For a matrix product or a convolution, and else 0."""
    is_convolution = "__cudnn$conv" in step.attributes
    summed = re.search(r'lhs_contracting_dim\w*"?[=:][{[]([^]}]*)', step.attributes)
    if not (summed or is_convolution):
        return 0.0
    left, right = (computation[name].results[0] for name in step.operands[:2])
    result = step.results[0]
    if summed:
        length = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", summed[1]))
        count = math.prod(result.shape) * length
    else:
        outputs, filters = result, right
        if "BackwardInput" in step.attributes:
            outputs = left
        elif "BackwardFilter" in step.attributes:
            outputs, filters = right, result
        count = math.prod(outputs.shape[:-1]) * math.prod(filters.shape)
    return count / PRODUCTS_A_SECOND.get(left.number_bytes, PRODUCTS_A_SECOND[4])


def _row_seconds(step: Instruction, computation: Computation) -> float:
    if "mosaic_gpu" not in step.attributes:
        return 0.0
    rows = math.prod(computation[step.operands[0]].results[0].shape[:-1])
    return rows * ROW_SECONDS * (1 if len(step.results) == 1 else 3)
