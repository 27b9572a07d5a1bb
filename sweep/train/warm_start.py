"""`--init-from`: starting runs that act as another run's policies do."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from common import BaseConfig, Task, descend, jit, where
from sweep.errors import UsageError
from sweep.store import checkpoint, files
from sweep.store.contract import Algorithm
from sweep.store.digest import Traced, named_leaves
from sweep.store.policy import Policy
from sweep.store.run import load
from sweep.text import label, say
from sweep.train.program import Program

EPISODES, STEPS = 32, 256  # of the sample that two policies are compared on
SAME, NEAR = 0.005, 0.05  # how far apart they may act: as they are, and once fitted
FIT_STEPS, FIT_BATCH, FIT_RATE = 3000, 256, 5e-3


class Parent:
    """A cell of another run."""

    def __init__(self, folder: Path | str, cell: int) -> None:
        try:
            self.run, self.cell = load(folder), cell
            self.run.manifest.traced_on = ""  # a policy can be taken though its task has changed
            self.policy = self.run.policy(cell=cell)
        except UsageError as error:
            raise UsageError(f"--init-from: {error}") from error
        programs = [x.digest for x in self.run.manifest.blocks if cell in x.cells][0]
        made_by = (
            self.run.cells[cell],
            self.run.manifest.all_seeds,
            self.run.manifest.init_from,
            programs,
        )
        self.record = {
            "run": str(folder),
            "cell": cell,
            "digest": files.digest(repr(made_by).encode()),
        }

    def acting_settings(self, config: BaseConfig) -> dict[str, Any]:
        """Those that differ from `config`'s, and that it would act otherwise without."""
        algorithm, key = self.policy.algorithm, jax.random.key(0)

        def acting(**changes: Any) -> str | None:
            with contextlib.suppress(ValueError):
                own = dataclasses.replace(self.policy.config, **changes)
                state = Traced(functools.partial(algorithm.init, own), key).shapes
                return Traced(functools.partial(algorithm.two_actions, own), state, key).digest(
                    [*named_leaves(state)]
                )
            return None

        as_it_is, differing = acting(), self.differences(config)
        return {
            k: x
            for k, x in differing.items()
            if k in config.field_types() and acting(**{k: getattr(config, k)}) != as_it_is
        }

    def differences(self, config: BaseConfig) -> dict[str, Any]:
        theirs = {k: x for k, x in vars(self.policy.config).items() if k != "env"}
        return {k: x for k, x in theirs.items() if getattr(config, k, x) != x}

    def require_spaces(self, task: Task) -> None:
        theirs, ours = (
            f"{np.prod(x.feature_shape)} features and {x.action_size} {'discrete' if x.discrete else 'continuous'} actions"
            for x in (self.policy.task, task)
        )
        if theirs != ours:
            raise UsageError(f"--init-from: its policy has {theirs}, and this task has {ours}")

    def bequeath(
        self, algorithm: Algorithm, config: BaseConfig, program: Program, configs: Any, seeds: Any
    ) -> Any:
        """A wave's first states. They take what acting reads and its siblings that fit, such as
        PPO's critic, but no optimiser. If they then act otherwise, they are fitted."""
        lanes, fresh = program.lanes, program.init(configs, seeds)
        own = self.run.manifest.all_seeds
        donors = [
            own[(seed - own[0]) % len(own)] for seed in np.asarray(lanes.place(seeds)).tolist()
        ]
        olds = jax.device_put(self.run.policies(self.cell, donors).state, lanes.sharding)
        needed, shapes = algorithm.programs(config).policy_leaves, named_leaves({"state": fresh})
        fields = {name.split("/")[0] for name in needed}
        arrays = self.run.final_arrays(self.cell, donors).items()
        fitting = {
            k: x
            for k, x in arrays
            if k in shapes and x.shape == shapes[k].shape and k.split("/")[1] in fields
        }
        states = checkpoint.restore(fitting, fresh, lanes.place)

        def one_run(steps: int, _: None, config: Any, old: Any, state: Any, blank: Any) -> tuple:
            new = Policy(config, state, algorithm, algorithm.task(config))
            parent = dataclasses.replace(self.policy, state=old)
            new = _fitted(parent, new, blank, needed, steps) if steps else new
            return new.state, _apart(parent, new, _sample(parent, new, jax.random.key(0)))[0]

        can_fit = algorithm.policy_step and self.policy.algorithm.policy_step
        for steps, limit in [(0, SAME), (FIT_STEPS, NEAR)][: 1 + bool(can_fit)]:
            tried, gaps = jit(lanes.spread(functools.partial(one_run, steps)))(
                None, configs, olds, states, fresh
            )
            # A parent that diverged has no behaviour to keep.
            if (gap := np.nan_to_num(np.asarray(gaps)).max()) <= limit:
                if steps:
                    say(
                        f"note: the parent's weights act otherwise here, so they were fitted to its actions, to {gap:.1%}"
                    )
                return tried
        causes = label(self.differences(config)) or "other code, or other spaces"
        raise UsageError(
            f"--init-from: this policy cannot act as its parent, which had {causes}; they are {gap:.0%} apart"
        )


def _sample(parent: Policy, new: Policy, key: jax.Array) -> Any:
    """What the parent sees on the new task, and where episodes begin: in stretches, for memory."""
    player = dataclasses.replace(parent, task=new.task)

    def step(rollout: Any, _: None) -> tuple:
        rollout = rollout._replace(carry=where(rollout.ended, player.first_carry(), rollout.carry))
        return player.advance(rollout, greedy=False), (
            rollout.episode.obs,
            rollout.ended,
            rollout.key,
        )

    seen = jax.vmap(lambda key: jax.lax.scan(step, player.start(key), length=STEPS)[1])(
        jax.random.split(key, EPISODES)
    )
    length = 1 if parent.first_carry() is None and new.first_carry() is None else STEPS // 4
    return jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[2:]), seen)


def _apart(parent: Policy, new: Policy, sample: Any) -> tuple[jax.Array, jax.Array]:
    """The share of actions that differ, or their distance in half-ranges; and the KL divergence."""
    both, first = (parent, new), [parent.first_carry(), new.first_carry()]

    def step(carries: list, now: tuple) -> tuple:
        obs, begins, key = now
        pairs = list(zip(both, where(begins, first, carries), strict=True))
        carries, (a, b) = zip(*(x.step(carry, obs, key) for x, carry in pairs), strict=True)
        a, b = (jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(x))]) for x in (a, b))
        gap = (
            (a != b).any()
            if new.task.discrete
            else (abs(a - b) / parent.task.actions.range[1]).mean()
        )
        own = [
            x.algorithm.policy_step(x.config, x.state, carry, obs)[1]
            for x, carry in pairs
            if x.algorithm.policy_step
        ]
        return list(carries), (gap, own[0].kl_divergence(own[1]) if len(own) == 2 else 0.0)

    gaps, divergences = jax.vmap(lambda stretch: jax.lax.scan(step, first, stretch)[1])(sample)
    return gaps.mean(), divergences.mean()


def _fitted(parent: Policy, new: Policy, blank: Any, needed: set[str], steps: int) -> Policy:
    """With its scales taken from a sample, and the rest of what it acts by fitted to the parent."""
    sample, optimizer = (
        _sample(parent, new, jax.random.key(1)),
        optax.adam(optax.cosine_decay_schedule(FIT_RATE, steps)),
    )
    is_scale = lambda x: isinstance(x, new.algorithm.library.FeatureScale)  # noqa: E731
    state = jax.tree.map(
        lambda x, own: x.including(new.task.features(sample[0])) if is_scale(x) else own,
        blank,
        new.state,
        is_leaf=is_scale,
    )
    leaves = named_leaves(state, is_leaf=is_scale)
    weights = {
        k: x for k, x in leaves.items() if k in needed and jnp.issubdtype(x.dtype, jnp.floating)
    }

    def policy(weights: Any) -> Policy:
        return dataclasses.replace(
            new,
            state=jax.tree.unflatten(
                jax.tree.structure(state, is_scale), (leaves | weights).values()
            ),
        )

    def loss(weights: Any, batch: Any) -> tuple:
        return _apart(parent, policy(weights), batch)[1], {}

    stretches, length = sample[1].shape
    order = jax.random.randint(jax.random.key(2), (steps, FIT_BATCH // length), 0, stretches)
    return policy(descend(loss, optimizer, weights, optimizer.init(weights), sample, order)[0])
