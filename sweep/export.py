"""Write a trained policy as an ONNX model, from a batch of raw observations to greedy actions.

This runs the folder's code, so export only folders that you trust.

    python -m sweep.export runs/lander --seed 3 --out policy.onnx
"""

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from common import Pooled
from sweep.arguments import Parser, argument
from sweep.errors import UsageError, one_line_errors
from sweep.store import files
from sweep.store.policy import Policy
from sweep.store.run import load


def to_onnx(policy: Policy) -> Any:
    """Inputs `obs` and `carry`, outputs `action` and `next_carry`; a part of one adds its name."""
    import jax2onnx

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of its own scratch values
    key = jax.random.key(0)
    inputs = {"obs": jax.eval_shape(policy.task.reset, key).obs, "carry": policy.first_carry()}
    names, examples = _named(inputs)

    def act(*leaves: jax.Array) -> dict[str, Any]:
        obs, carry = jax.tree.unflatten(jax.tree.structure(tuple(inputs.values())), leaves)
        carry, action = policy.step(carry, obs, key, greedy=True)
        return {"action": action, "next_carry": carry}

    # Traced first, so that the converter meets plain operations, and none that acting ignores.
    with jax.disable_jit():
        traced, outputs = jax.make_jaxpr(act, return_shape=True)(*examples)
    program, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), True)
    return jax2onnx.to_onnx(
        jax.vmap(lambda *leaves: tuple(jax.core.eval_jaxpr(program, traced.consts, *leaves))),
        inputs=[jax.ShapeDtypeStruct(("B", *x.shape), jnp.result_type(x)) for x in examples],
        input_names=names,
        output_names=_named(outputs)[0],
        model_name="policy",
    )


def _named(trees: dict[str, Any]) -> tuple[list[str], list[Any]]:
    named = {
        "_".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    return list(named), list(named.values())


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        parser = Parser(prog="python -m sweep.export", description=__doc__)
        parser.add_argument("run", metavar="RUN", help="a finished run folder")
        parser.add_argument("--seed", type=argument(int, 0), help="which run (default: the first)")
        parser.add_argument("--cell", type=argument(int, 0), default=0, help="(default: 0)")
        parser.add_argument(
            "--out", type=Path, default="policy.onnx", help="(default: %(default)s)"
        )
        args = parser.parse(argv)
        if not importlib.util.find_spec("jax2onnx"):
            raise UsageError("exporting needs a package; install it with: pip install jax2onnx")
        policy = load(args.run).policy(args.seed, args.cell)
        if not policy.algorithm.policy_step:
            raise UsageError("this run's algorithm.py has no policy_step, so no greedy action")
        if policy.algorithm.library.has_diverged(policy.state, {"mean_reward": Pooled(0, 0)}):
            raise UsageError("--seed: this run diverged, so its actions mean nothing; pick another")
        try:
            model = to_onnx(policy)
        except NotImplementedError as error:
            raise UsageError(f"jax2onnx cannot convert this policy: {error}") from error
        out = args.out.expanduser()
        files.export(out.parent, {out.name: model.SerializeToString()})
        ends = [", ".join(x.name for x in own) for own in (model.graph.input, model.graph.output)]
        print(f"{out} maps {ends[0]} to {ends[1]}")


if __name__ == "__main__":
    main()
