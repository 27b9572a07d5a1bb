"""IPG paper, figures 1 and 4: the cosine between the trace and the counterfactual trace.

Random policies each learn by the full gradient for 100 steps. The counterfactual trace scores the
same steps with the policy of the moment. A run counts until its first episode ends, and a line is
drawn while five runs remain.
"""

import argparse
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from algos import ipg
from experiments import comparing, harness
from experiments.harness import over_seeds
from sweep.report.stats import mean_interval

STEP_SIZES = np.array([1e-5, 1e-4, 1e-3, 1e-2, 1e-1])
STEPS = 100


def cosines(config: ipg.Config, key: jax.Array) -> jax.Array:
    """[steps], NaN once the episode is over."""
    task = ipg.make_task(config)

    def one_step(state: ipg.State, key: jax.Array) -> tuple[ipg.State, tuple]:
        action_key, env_key = jax.random.split(key)
        action, score, ratio = ipg.choose(config, state.params, state.episode.obs, action_key)
        episode, step = task.step(env_key, state.episode, action)
        trace = ipg.extend_trace(config, state.trace, score, ratio).eligibility
        after = ipg.learn(config, state, step, score, ratio)._replace(episode=episode)
        return after, (state.params, trace, step)

    start = ipg.init(config, key)
    _, (params, traces, steps) = jax.lax.scan(one_step, start, jax.random.split(start.key, STEPS))

    def log_likelihood(params: dict, time: jax.Array) -> jax.Array:
        each = jax.vmap(lambda step: ipg.policy(config, params, step.obs).log_prob(step.action))
        return each(steps).sum(where=jnp.arange(STEPS) <= time)

    def cosine(now: tuple) -> jax.Array:
        params, trace, time = now
        counterfactual = jax.grad(log_likelihood)(params, time)
        lengths = optax.tree.norm(trace) * optax.tree.norm(counterfactual)
        return optax.tree.vdot(trace, counterfactual) / lengths

    values = jax.lax.map(cosine, (params, traces, jnp.arange(STEPS)))
    return jnp.where(steps.age == jnp.arange(STEPS), values, jnp.nan)


def across_step_sizes(config: ipg.Config, key: jax.Array) -> jax.Array:
    return jax.lax.map(lambda lr: cosines(dataclasses.replace(config, lr=lr), key), STEP_SIZES)


def experiment(args: argparse.Namespace) -> None:
    names = ["CartPole-v0", "LunarLander"] if args.env == "both" else [args.env]
    names, widths = (names[:1], (4,)) if args.quick else (names, (8, 32, 128))
    rows, layout = [], {"panels": len(names) * len(widths), "size": (4, 3)}
    with harness.figure(args, "ipg_figure1", **layout) as panels:
        for axes, (name, width) in zip(panels, itertools.product(names, widths), strict=True):
            config = ipg.Config(env=name, hidden_size=width, semi_gradient=False)
            samples = over_seeds(across_step_sizes, range(args.seeds), config)
            for lr, values in zip(STEP_SIZES, samples.swapaxes(0, 1), strict=True):
                values = values[:, np.isfinite(values).sum(0) >= min(5, args.seeds)]
                comparing.draw_mean(axes, np.arange(values.shape[1]), values, f"α={lr:g}")
                mean, spread = mean_interval(values)
                rows.append(
                    {"env": name, "width": width, "lr": lr, "steps_drawn": len(mean)}
                    | {"lowest_cosine": mean.min(), "ci": spread[mean.argmin()]}
                )
            axes.set(title=f"{name}, width {width}", xlabel="step", ylim=(-1, 1.05))
        for axes in panels[:: len(widths)]:
            axes.set_ylabel("cosine to the counterfactual trace")
        panels[-1].legend(
            title=f"{args.seeds} policies, 95% band", title_fontsize=8, ncols=3, loc="lower left"
        )
    harness.save_table(args, "ipg_figure1", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=100, env="both")
