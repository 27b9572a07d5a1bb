"""Running a traced program again, step by step, with quicker steps where a card has them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from envs.reading.resets import operations
from sweep.card import boards, convolutions, mlp, products
from sweep.card.graph import Block, Graph, Substitute, is_plain_product
from sweep.card.leaves import Leaves, all_steps, joined

# The turns of a loop in a whole run, from which the compiling of each unrolling is repaid.
UNROLL_FROM = {1: 0, 4: 100_000, 16: 4_000_000}
ONLINE_UNROLL = 4
MOST_ONLINE_OPERATIONS = 2000  # in a step that is unrolled, where ours have up to 1,200


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is known of a program's use."""

    seeds: int  # that one card trains at once
    updates: int  # in the whole run
    has_kernels: bool


class Rewriter:
    """`program` computes what the plain one does, and `kernels` lists those that it holds."""

    def __init__(self, plain: Any, plan: Plan) -> None:
        self.plan = plan
        self.kernels: set[mlp.Kernel] = set()
        self._leaves = Leaves(plain.jaxpr, plan.seeds)
        self._casts: dict[int, tuple] = {}  # by the matrix's id, inside a loop that only reads it
        self._outermost = {id(step.params.get("body_jaxpr")) for step in plain.jaxpr.eqns}
        self.updates_a_turn = 1  # of the outermost loop
        trace = jax.make_jaxpr(lambda *arguments: [*map(joined, self._run(plain, *arguments))])
        self.program = trace(*plain.in_avals)

    def _run(self, closed: Any, *arguments: Any) -> list[Any]:
        program, _ = partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)
        inputs = map(self._leaves.split, [*closed.consts, *arguments])
        values = dict(zip([*program.constvars, *program.invars], inputs, strict=True))
        graph = Graph(program)
        substitutes = self._substitutes(graph)

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, core.Literal) else values[variable]

        for step in program.eqns:
            outputs, operands = step.outvars, [*map(read, step.invars)]
            if outputs and outputs[0] in values:
                continue  # a substitute gave it beside another
            if substitute := next((substitutes[x] for x in outputs if x in substitutes), None):
                outputs = substitute.outputs
                results = substitute.function(*(joined(read(x)) for x in substitute.inputs))
            elif products.follows_tanh(graph, step) and id(operands[1]) in self._casts:
                results = [products.in_half(operands[0], *self._casts[id(operands[1])])]
            else:
                results = self._step(step, operands)
            for variable, result in zip(outputs, results, strict=True):
                if variable is not None and not isinstance(variable, core.DropVar):
                    values[variable] = self._leaves.split(result)
        return [*map(read, program.outvars)]

    def _step(self, step: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, has_pieces = step.primitive.name, any(isinstance(x, tuple) for x in operands)
        if name == "scan":
            return self._scan(step, operands)
        if name == "while":
            return self._while(step, operands)
        if name in ("jit", "custom_jvp_call"):
            inner = step.params["jaxpr" if name == "jit" else "call_jaxpr"]
            if has_pieces or _has_a_product(inner.jaxpr):
                return self._run(inner, *operands)
        if products.is_thin(step):
            return [products.term_by_term(step, *map(joined, operands))]
        if results := self._leaves.piecewise(step, operands):
            return results
        with step.ctx.manager:
            options = step.primitive.get_bind_params(step.params)
            results = step.primitive.bind(*map(joined, operands), **options)
        return results if step.primitive.multiple_results else [results]

    def _substitutes(self, graph: Graph) -> dict[Any, Substitute]:
        """For each variable that has a quicker way."""
        found = []
        for product in filter(is_plain_product, graph.steps):
            if convolution := convolutions.find(graph, product) or boards.find(graph, product):
                found += graph.substitutes(convolution)
            elif self.plan.has_kernels and (network := mlp.find(graph, product)):
                found += self._fused(graph, *network)
        return {x: own for own in found for x in own.outputs if x is not None}

    def _fused(self, graph: Graph, block: Block, shape: mlp.Shape) -> list[Substitute]:
        found = graph.substitutes(block) if shape.suits(self.plan.seeds) else []
        if found:
            self.kernels.add(mlp.Kernel(shape, is_backward=False))
        if found[1:]:
            with_dx = found[1].outputs[0] is not None
            self.kernels.add(mlp.Kernel(shape, is_backward=True, with_dx=with_dx))
        return found

    def _while(self, step: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        test, body = step.params["cond_jaxpr"], step.params["body_jaxpr"]
        first, second = step.params["cond_nconsts"], step.params["body_nconsts"]
        for_test, for_body = operands[:first], operands[first : first + second]
        carry = operands[first + second :]
        turn = jax.jit(lambda carry: self._run(body, *for_body, *carry))  # traced once

        def goes_on(carry: list) -> Any:
            return self._run(test, *for_test, *carry)[0]

        def several_turns(carry: list) -> list:
            return functools.reduce(lambda carry, _: turn(carry), range(unroll), carry)

        # The loop over an online file's steps. A second loop takes those that are left over.
        unroll = min(_repaid(self.plan.updates), ONLINE_UNROLL)
        is_small = id(body) in self._outermost and operations(body.jaxpr) < MOST_ONLINE_OPERATIONS
        if unroll > 1 and is_small and _counts_by_one(step):
            self.updates_a_turn = unroll
            carry = jax.lax.while_loop(
                lambda carry: goes_on([carry[0] + unroll - 1, *carry[1:]]), several_turns, carry
            )
        return jax.lax.while_loop(goes_on, turn, carry)

    def _scan(self, step: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        body, length = step.params["jaxpr"], step.params["length"]
        sliced = _gain_an_axis(body.jaxpr.invars, step.invars)
        carried = len(step.outvars) - _gain_an_axis(body.jaxpr.outvars, step.outvars)
        fixed = len(operands) - sliced - carried
        around = self._casts
        self._casts = products.casts(operands[:fixed], self.plan.seeds) | around

        def turn(carry: list, inputs: list) -> tuple[list, list]:
            results = self._run(body, *operands[:fixed], *carry, *inputs)
            return results[:carried], [*map(joined, results[carried:])]

        carry, stacked = jax.lax.scan(
            turn,
            operands[fixed : fixed + carried],
            [*map(joined, operands[fixed + carried :])],
            length=length,
            reverse=step.params["reverse"],
            unroll=min(step.params["unroll"], _repaid(length * self.plan.updates)),
        )
        self._casts = around
        return [*carry, *stacked]


def _repaid(turns: int) -> int:
    return max(unroll for unroll, least in UNROLL_FROM.items() if turns >= least)


def _counts_by_one(loop: core.JaxprEqn) -> bool:
    """Whether it is a `fori_loop`: its first value rises by 1 while it is under a fixed one."""
    test, body = loop.params["cond_jaxpr"].jaxpr, loop.params["body_jaxpr"].jaxpr
    tested, carried = test.invars[-len(body.outvars) :], body.invars[-len(body.outvars) :]
    comparing = Graph(test).maker(test.outvars[0], "lt")
    adding = Graph(body).maker(body.outvars[0], "add")
    if not (comparing and adding and comparing.invars[0] is tested[0]):
        return False
    changing = [
        x for x, old, new in zip(tested, carried, body.outvars, strict=True) if old is not new
    ]
    has_fixed_end = len(test.eqns) == 1 and all(comparing.invars[1] is not x for x in changing)
    return (
        has_fixed_end
        and adding.invars[0] is carried[0]
        and getattr(adding.invars[1], "val", 0) == 1
    )


def _has_a_product(program: core.Jaxpr) -> bool:
    return any(step.primitive.name == "dot_general" for step in all_steps(program))


def _gain_an_axis(inside: Sequence[Any], outside: Sequence[Any]) -> int:
    """How many of a loop's operands or results are stacked over its turns."""
    shapes = [[getattr(x.aval, "shape", ()) for x in side] for side in (inside, outside)]
    return sum(one != other for one, other in zip(*shapes, strict=True))
