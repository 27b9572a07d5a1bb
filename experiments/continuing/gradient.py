"""The bias and the variance of ipg_average.py's gradient, against the trace's decay β.

The policy is a uniform table. The bias is exact. The deviation is that of an estimate from 10,000
steps, over seeds. Both are norms, relative to the exact gradient's.
"""

import argparse
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import envs
from algos import ipg_average
from envs import tabular
from experiments import harness
from experiments.harness import over_seeds
from sweep.report import plots

BETAS = (0.0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999)


def exact(tables: tabular.Tables, logits: jax.Array) -> jax.Array:
    return jax.grad(lambda x: tabular.average_reward(tables, jax.nn.softmax(x)))(logits)


def expected(tables: tabular.Tables, logits: jax.Array, beta: Any) -> jax.Array:
    """E[(R − R̄)·z] = Σ d(s)·∇π(a | s)·Q(s, a), for the stationary d and Q discounted by β."""
    policy = jax.nn.softmax(logits)
    centred = tables._replace(reward=tables.reward - tabular.average_reward(tables, policy))
    q = centred.reward + beta * tables.transition @ tabular.values(centred, policy, beta)
    weighted = tabular.stationary(tables, policy)[:, None] * q
    return jax.grad(lambda x: (weighted * jax.nn.softmax(x)).sum())(logits)


def sampled(config: Any, logits: jax.Array, steps: int, key: jax.Array) -> jax.Array:
    """The mean of the file's own updates, with the policy put back after each."""
    config = dataclasses.replace(config, warm_up=0)
    params = {"layers": [], "convolutions": [], "out": {"w": logits}}

    def step(state: ipg_average.State, _: None) -> tuple[ipg_average.State, jax.Array]:
        state = ipg_average.update(config, state._replace(params=params))[0]
        return state, optax.tree.sub(state.params, params)["out"]["w"] * config.kappa * state.peak

    changes = jax.lax.scan(step, ipg_average.init(config, key), length=steps + steps // 10)[1]
    return changes[-steps:].mean(0)  # once the chain has forgotten its start


def errors(args: argparse.Namespace, name: str) -> dict[str, np.ndarray]:
    """Three relative sizes, each for every β."""
    (env, params), betas = envs.make(name), jnp.array(BETAS)
    tables, steps = env.tables(params), 200 if args.quick else 10_000
    logits = jnp.zeros_like(tables.reward)

    def estimates(config: Any, logits: jax.Array, key: jax.Array) -> jax.Array:
        configs = jax.vmap(lambda beta: dataclasses.replace(config, beta=beta))(betas)
        return jax.vmap(lambda config: sampled(config, logits, steps, key))(configs)

    truth = exact(tables, logits)
    found = over_seeds(estimates, range(args.seeds), ipg_average.Config(env=name), logits)
    parts = {
        "bias": jax.vmap(expected, (None, None, 0))(tables, logits, betas) - truth,
        "deviation": found.std(0, ddof=1),
        "total error": np.sqrt(((found - truth) ** 2).mean(0)),
    }
    return {k: np.linalg.norm(x, axis=(1, 2)) / np.linalg.norm(truth) for k, x in parts.items()}


def experiment(args: argparse.Namespace) -> None:
    names, tables = ["AccessControl", "RiverSwim"][: 1 if args.quick else None], []
    with harness.figure(args, "continuing_gradient", panels=len(names), size=(4.4, 3.2)) as panels:
        for axes, name in zip(panels, names, strict=True):
            sizes = errors(args, name)
            for label, own in sizes.items():
                axes.loglog(1 / (1 - np.array(BETAS)), own, marker=".", label=label)
            for axis in (axes.xaxis, axes.yaxis):
                plots.plain_ticks(axis, "{x:g}")
            axes.set(title=name, xlabel="the trace's length, 1 / (1 − β)")
            axes.set_ylabel("relative to the gradient")
            axes.legend()
            tables.append(pd.DataFrame({"task": name, "beta": BETAS} | sizes))
    harness.save_table(args, "continuing_gradient", pd.concat(tables))


if __name__ == "__main__":
    harness.main(experiment, seeds=64)
