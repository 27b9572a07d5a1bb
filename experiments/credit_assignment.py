"""IAE beside its placebo, GAE and Monte Carlo: where hindsight wins, and that it costs nothing.

Each method gets the same number of trials of γ, λ and the step size, and its best is
scored on other seeds. On the slow tasks only IAE and GAE run. `stress` keeps the settings
chosen on DelayedEffect and moves its delay and its noise.
"""

import argparse
import dataclasses
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import comparing
import harness
import jax
import jax.numpy as jnp
import numpy as np

import sweep
from algos import ppo_gae, ppo_iae
from sweep.report import overview

METHODS: dict[str, tuple[ModuleType, dict[str, Any]]] = {
    "IAE": (ppo_iae, {}),
    "GAE": (ppo_gae, {}),
    "placebo": (ppo_iae, {"hindsight": 0.0}),
    "Monte Carlo": (ppo_gae, {"gae_lambda": 1.0}),
    "IAE, td_error": (ppo_iae, {"condition_on": "td_error"}),
}
PAIR, USUAL, ALL = tuple(METHODS)[:2], tuple(METHODS)[:4], tuple(METHODS)


class Task(NamedTuple):
    settings: dict[str, Any]
    trials: dict[str, tuple[float, ...]]
    score: str | None = None
    methods: tuple[str, ...] = USUAL
    seeds: int | None = None  # at most
    tuning_seeds: int = 4


BLURRED = f"{Path(__file__).with_name('blurred_effect.py')}:BlurredEffect"
CREDIT = {"gamma": (0.99, 1.0), "gae_lambda": (0.0, 0.8, 0.95), "lr": (1e-3, 3e-3)}
UNTUNED = {"gamma": (0.99,), "gae_lambda": (0.0, 0.5, 0.9, 0.95), "lr": (1e-3, 3e-3, 1e-2)}
GRID = {"gamma": (0.8, 0.9), "gae_lambda": (0.5, 0.8, 0.95), "lr": (1e-3, 3e-3)}
CONTROL = GRID | {"gamma": (0.98, 0.995)}
MINATAR = GRID | {"gamma": (0.99,), "lr": (2.5e-3, 5e-3)}
NATURE = {"gamma": (0.85,), "gae_lambda": (0.8,), "lr": (5e-4, 1e-3)}
FORTY_PIXELS = {"env": "PixelGrid", "env_params": {"cell_pixels": 5}, "total_steps": 80_000}
TASKS = {
    "DelayedEffect": Task({}, CREDIT, "success"),
    "BlurredEffect": Task({"env": BLURRED, "total_steps": 60_000}, UNTUNED, "success"),
    "KeyToDoor": Task({}, CREDIT, "success", ALL),
    "UmbrellaChain-bsuite": Task(ppo_gae.CREDIT, CREDIT, methods=ALL),
    "PixelGrid-mini": Task({}, GRID),
    "PixelGrid-lowres": Task({"total_steps": 100_000}, GRID, methods=PAIR, seeds=8),
    "CartPole-v1": Task({"total_steps": 100_000}, CONTROL, methods=PAIR),
    "Acrobot-v1": Task({"total_steps": 100_000}, CONTROL, methods=PAIR),
    "Breakout-MinAtar": Task(
        {"total_steps": 1_000_000}, MINATAR, methods=PAIR, seeds=8, tuning_seeds=2
    ),
    "PixelGrid-40": Task(FORTY_PIXELS, NATURE, methods=PAIR, seeds=4, tuning_seeds=2),
}
STRESS: dict[str, tuple] = {"length": (4, 12, 24, 40), "noise": (0.0, 1.0, 2.0, 4.0)}
QUICK = {"total_steps": 768, "hidden_size": 4, "hidden_layers": 1}


def trials(task: Task, method: str, quick: bool) -> dict[str, Any]:
    gammas, rates = task.trials["gamma"], task.trials["lr"]
    if quick:
        return {"lr": rates[:2]}
    if method != "Monte Carlo":
        return task.trials
    # With no λ to tune, its trials go to γ, from a horizon of a few steps up.
    count = len(gammas) * len(task.trials["gae_lambda"])
    return {
        "gamma": (1 - np.geomspace(0.4, max(1 - gammas[-1], 0.001), count)).round(3),
        "lr": rates,
    }


def tuned(args: argparse.Namespace, name: str) -> dict[str, dict[str, Any]]:
    """Each method's settings after its trials."""
    task, found = TASKS[name], {}
    # One size of wave, so that trials and scoring share a compilation.
    shared = {"env": name, "wave_size": 2 if args.quick else 8, **task.settings}
    shared |= QUICK if args.quick else {}
    for method in PAIR if args.quick else task.methods:
        module, own = METHODS[method]
        search: dict[str, Any] = {"sweep": trials(task, method, args.quick)}
        search["seeds"] = 2 if args.quick else task.tuning_seeds
        out = args.out / name / f"{method}-trials"
        run = harness.train(module, out, shared, own, comparing.OTHER_SEEDS, search)
        metric = f"{task.score}_auc" if task.score else "auc"
        found[method] = shared | own | comparing.best_setting(run, metric)
    return found


def scored(args: argparse.Namespace, name: str, part: str, **more: Any) -> dict[str, sweep.Run]:
    seeds = min(args.seeds, TASKS[name].seeds or args.seeds)
    return {
        method: harness.train(
            METHODS[method][0], args.out / name / f"{method}-{part}", own, more, seeds=seeds
        )
        for method, own in tuned(args, name).items()
    }


def draw_task(args: argparse.Namespace, axes: Any, name: str) -> list[dict[str, Any]]:
    runs = scored(args, name, "best")
    lines = {method: (run, 0) for method, run in runs.items()}
    rows = comparing.compare(axes, lines, TASKS[name].score)
    axes.set_title(f"{name}: {rows[0]['seeds']} seeds, 95% band")
    cell = runs["IAE"].cells[0]
    chance = {"random_return": comparing.random_return(cell["env"], cell["env_params"])}
    return [
        {"task": name} | row | {key: run.cells[0][key] for key in GRID} | chance
        for row, run in zip(rows, runs.values(), strict=True)
    ]


def draw_stress(args: argparse.Namespace, axes: Any, field: str) -> list[dict[str, Any]]:
    points, rows = STRESS[field], []
    if args.quick:
        points = points[1:2]  # each length is a compilation
    for method, run in scored(args, "DelayedEffect", field, sweep={field: points}).items():
        values = overview.values(run, "success_auc")
        comparing.draw_mean(axes, points, values.T, method, marker=".")
        for cell, point in enumerate(points):
            (row,) = comparing.scores({method: (run, cell)}, "success")
            rows.append({"field": field, "value": point} | row)
    label = {"length": "steps from action to result", "noise": "noise of each reward between"}
    axes.set(xlabel=label[field], ylabel="success over training", ylim=(0.15, 1))
    axes.set_title(f"Against {'delay' if field == 'length' else 'noise'}")
    return rows


def credit(config: ppo_iae.Config, state: ppo_iae.State) -> jax.Array:
    """The weight of each later TD error in each step's advantage, over first episodes: [T, T]."""
    task, key = ppo_iae.make_task(config), jax.random.key(0)
    state = state._replace(episodes=jax.vmap(task.reset)(jax.random.split(key, 64)))
    wide = dataclasses.replace(config, num_envs=64)
    state, steps = ppo_iae.rollout(wide, state, key)
    policy, _ = ppo_iae.actor_critic(config, state, steps.obs)
    last_value = ppo_iae.actor_critic(config, state, state.episodes.obs)[1]

    def weights(data: ppo_iae.Slice) -> jax.Array:
        pairs = ppo_iae.pairs_of(config, data)
        return pairs.weight * ~pairs.ended * (1 - ppo_iae.predict(config, state, data, pairs).share)

    slices = ppo_iae.make_slices(config, state, steps, steps.reward, last_value, policy)
    later = jnp.pad(jax.vmap(weights)(slices).mean(0)[:, :-1], ((0, 0), (1, 0)))
    return (later + jnp.eye(len(later)))[: task.params.length, : task.params.length]


def draw_credit(args: argparse.Namespace, axes: Any) -> None:
    settings = tuned(args, "DelayedEffect")["IAE"]
    early = {"total_steps": 768 if args.quick else 6144, "seeds": args.seeds}
    run = harness.train(ppo_iae, args.out / "DelayedEffect" / "IAE-early", settings, early)
    policies = run.policies()
    config = ppo_iae.Config(**vars(policies.config))
    mean = jax.jit(lambda states: jax.lax.map(lambda state: credit(config, state), states).mean(0))
    picture = axes.imshow(mean(policies.state), vmin=0, vmax=1, cmap="Blues")
    axes.figure.colorbar(picture, ax=axes, label="weight of its TD error")
    axes.set(xlabel="later step", ylabel="step of the action")
    axes.set_title(f"IAE's credit after {early['total_steps']:,} steps")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(False)


def experiment(args: argparse.Namespace) -> None:
    if "stress" in args.only:
        with harness.figure(args, "credit_assignment", panels=4, size=(4.6, 3.1)) as panels:
            draw_task(args, panels[0], "DelayedEffect")
            draw_credit(args, panels[1])
            rows = draw_stress(args, panels[2], "length") + draw_stress(args, panels[3], "noise")
        harness.save_table(args, "credit_assignment_stress", rows)
    if names := [name for name in TASKS if name in args.only]:
        layout = {"panels": len(names), "size": (4.4, 3.1)}
        with harness.figure(args, "credit_assignment_tasks", **layout) as panels:
            pairs = zip(panels, names, strict=True)
            rows = [row for axes, name in pairs for row in draw_task(args, axes, name)]
        harness.save_table(args, "credit_assignment_tasks", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=["stress", *TASKS])
