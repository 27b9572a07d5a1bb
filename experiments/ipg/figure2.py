"""IPG paper, figure 2: the cosine between the summed update and the exact gradient.

Tables of N(0, 1) logits each learn by the full gradient for 100 steps, with γ = 0.9. REINFORCE
scores the same steps with the first policy. Both are compared with the exact gradient at the
policy of the moment, from the first step that pays a reward.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from algos import ipg, reinforce
from envs import tabular
from experiments import comparing, harness
from experiments.harness import over_seeds
from sweep.report.stats import mean_interval

STEP_SIZES = np.array([1e-3, 1e-2, 1e-1, 1.0])
STEPS, GAMMA = 100, 0.9


def cosines(config: ipg.Config, key: jax.Array) -> jax.Array:
    """[steps, IPG or REINFORCE]."""
    task, start = ipg.make_task(config), ipg.init(config, key)
    tables = task.env.tables(task.params)
    first = jax.tree.map(lambda x: jax.random.normal(key, x.shape), start.params)
    monte_carlo = reinforce.Config(gamma=config.gamma, semi_gradient=False)

    def table(params: dict) -> jax.Array:
        return jax.nn.softmax(params["out"]["w"])

    def one_step(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        state, summed, held = carry
        action_key, env_key = jax.random.split(key)
        action, score, ratio = ipg.choose(config, state.params, state.episode.obs, action_key)
        episode, step = task.step(env_key, state.episode, action)
        trace = ipg.extend_trace(config, state.trace, score, ratio)
        summed = optax.tree.add_scale(summed, step.reward, trace.eligibility)
        first_score = jax.grad(lambda x: ipg.policy(config, x, step.obs).log_prob(action))(first)
        held = reinforce.extend_trace(monte_carlo, held, first_score, step.reward)

        exact = tabular.policy_gradient(tables, table, state.params, config.gamma)
        estimates = jnp.stack([x["out"]["w"].ravel() for x in (summed, held.gradient)])
        cosine = optax.cosine_similarity(estimates, exact["out"]["w"].ravel()[None])
        state = ipg.learn(config, state, step, score, ratio)._replace(episode=episode)
        return (state, summed, held), cosine

    carry = (start._replace(params=first), start.trace.eligibility, reinforce.clear_trace(first))
    return jax.lax.scan(one_step, carry, jax.random.split(start.key, STEPS))[1]


def across_step_sizes(config: ipg.Config, key: jax.Array) -> jax.Array:
    return jax.lax.map(lambda lr: cosines(dataclasses.replace(config, lr=lr), key), STEP_SIZES)


def experiment(args: argparse.Namespace) -> None:
    rows, names = [], ("AdaptChain", "SwitchStay")[args.quick :]
    with harness.figure(args, "ipg_figure2", panels=len(names)) as panels:
        for axes, name in zip(panels, names, strict=True):
            config = ipg.Config(env=name, gamma=GAMMA, semi_gradient=False)
            samples = over_seeds(across_step_sizes, range(args.seeds), config)
            for index, lr in enumerate(STEP_SIZES):
                ours, theirs = np.moveaxis(samples[:, index], -1, 0)
                comparing.draw_mean(axes, np.arange(STEPS), ours, f"α={lr:g}", color=f"C{index}")
                axes.plot(mean_interval(theirs)[0], ":", color=f"C{index}")
                row = {"env": name, "lr": lr, "ipg_first": mean_interval(ours[:, 0])[0]}
                for label, last in {
                    "ipg": ours,
                    "reinforce": theirs,
                    "lead": ours - theirs,
                }.items():
                    row[label], row[f"{label}_ci"] = mean_interval(last[:, -1])
                rows.append(row)
            title = f"{name}, {args.seeds} policies: IPG with a 95% band, REINFORCE dotted"
            axes.set(title=title, xlabel="step", ylabel="cosine to the exact gradient")
            axes.legend(ncols=2)
    harness.save_table(args, "ipg_figure2", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=1000)
