"""`--init-from`: starting runs that act as another run's policies do."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common import BaseConfig, Task, jit
from sweep.messages import UsageError, blaming, label, say
from sweep.store import checkpoint, files
from sweep.store.digest import Traced, named_leaves
from sweep.store.policy import Policy
from sweep.store.run import load
from sweep.train import imitation
from sweep.train.program import Program

SAME, NEAR = 0.005, 0.05  # the largest `imitation.gap`: as they are, and once fitted


class Parent:
    """A cell of another run."""

    def __init__(self, folder: Path | str, cell: int) -> None:
        with blaming("--init-from", UsageError):
            self.run, self.cell = load(folder), cell
            # A policy can be taken though its task has changed.
            self.run.manifest.traced_on, self.run.manifest.data = "", None
            self.policy = self.run.policy(cell=cell)
        own = self.run.manifest
        made_by = own.cells[cell], own.all_seeds, own.init_from, own.block_of(cell).digest
        self.record = {"run": str(folder), "cell": cell, "digest": files.digest(made_by)}

    def differences(self, config: BaseConfig) -> dict[str, Any]:
        theirs = {k: x for k, x in vars(self.policy.config).items() if k != "env"}
        return {k: x for k, x in theirs.items() if getattr(config, k, x) != x}

    def acting_settings(self, config: BaseConfig) -> dict[str, Any]:
        """Those that differ from `config`'s, and that it would act otherwise without."""
        algorithm, key = self.policy.algorithm, jax.random.key(0)

        def acting(**changes: Any) -> str | None:
            with contextlib.suppress(ValueError):
                own = dataclasses.replace(self.policy.config, **changes)
                state = Traced(functools.partial(algorithm.init, own), key).shapes
                traced = Traced(functools.partial(algorithm.two_actions, own), state, key)
                return str(traced.digest([*named_leaves(state), "key"]))
            return None

        usual, own = acting(), self.differences(config)
        names = [name for name in own if name in config.field_types()]
        return {x: own[x] for x in names if acting(**{x: getattr(config, x)}) != usual}

    def require_spaces(self, task: Task) -> None:
        def spaces(own: Task) -> str:
            kind = "discrete" if own.discrete else "continuous"
            features = sum(entry.size for entry in own.observations.entries)
            return f"{features} features and {own.action_size} {kind} actions"

        if (theirs := spaces(self.policy.task)) != (ours := spaces(task)):
            raise UsageError(f"--init-from: its policy has {theirs}, and this task has {ours}")

    def bequeath(self, program: Program, inputs: list, seeds: Any) -> list:
        """A wave's first states. If they act otherwise than their parents, they are fitted.

        They take what acting reads and its siblings that fit, such as a critic, but no optimiser.
        """
        algorithm, config = program.algorithm, program.config
        lanes, fresh, own = program.lanes, program.init(inputs), self.run.manifest.all_seeds
        donors = [own[(seed - own[0]) % len(own)] for seed in seeds]
        olds = lanes.split(self.run.policies(self.cell, donors).state)
        traced, arrays = algorithm.programs(config), self.run.final_arrays(self.cell, donors)
        shapes = {name: x.shape for name, x in named_leaves({"state": traced.init.shapes}).items()}
        fields = {x.split("/")[0] for x in traced.policy_leaves}
        fitting = {k: x for k, x in arrays.items() if x.shape[1:] == shapes.get(k)}
        fitting = {k: x for k, x in fitting.items() if k.split("/")[1] in fields}
        turns = zip(fresh, lanes.turns(len(seeds)), strict=True)
        taken = [checkpoint.restore(fitting, *turn, lanes.place) for turn in turns]

        def one_run(fit: bool, _: None, inputs: tuple, old: Any, state: Any, blank: Any) -> tuple:
            parent = dataclasses.replace(self.policy, state=old)
            new = Policy(inputs[0], state, algorithm, algorithm.task(inputs[0]))
            new = imitation.fitted(parent, new, blank, traced.policy_leaves) if fit else new
            # A parent that diverged has no behaviour to keep.
            return new.state, jax.numpy.nan_to_num(imitation.gap(parent, new))

        def all_runs(fit: bool) -> tuple[list, float]:
            compiled = jit(lanes.spread(functools.partial(one_run, fit)))
            found = [compiled(None, *x) for x in zip(inputs, olds, taken, fresh, strict=True)]
            return [states for states, _ in found], max(np.max(np.array(gaps)) for _, gaps in found)

        if all_runs(fit=False)[1] <= SAME:
            return taken
        if algorithm.policy_step and self.policy.algorithm.policy_step:
            states, gap = all_runs(fit=True)
            if gap <= NEAR:
                say(f"note: the weights were fitted to act as their parent's, to {gap:.1%}")
                return states
        causes = label(self.differences(config)) or "other code, or other spaces"
        raise UsageError(f"--init-from: this policy cannot act as its parent, which had {causes}")
