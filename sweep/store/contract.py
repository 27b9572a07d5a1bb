"""The contract between an algorithm file and `sweep`. Nothing else of a file is ever called."""

import collections
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
from jax.interpreters import partial_eval

import common
import envs
from common import BaseConfig, Metrics, Task
from sweep.errors import UsageError
from sweep.store.checkpoint import named_leaves

_ARGUMENTS = {
    "init": ("config", "key"),
    "update": ("config", "state"),
    "act": ("config", "state", "obs", "key"),
    "make_task": ("config",),
    "policy_step": ("config", "state", "carry", "obs"),
}


class Algorithm(NamedTuple):
    """A file's top-level names, each for one seed. It needs `act` or `policy_step`, or both."""

    Config: type[BaseConfig]
    init: Callable[[Any, jax.Array], Any]  # the first state
    update: Callable[[Any, Any], tuple[Any, Metrics]]  # the next state, and what to log
    act: Callable[[Any, Any, Any, jax.Array], Any] | None  # an action, with no memory
    make_task: Callable[[Any], Task]  # by default, the environment as it comes
    policy_step: Callable[[Any, Any, Any, Any], tuple[Any, Any]] | None  # carry, distribution
    library: Any  # the `common` that it was loaded with, which may be a run folder's

    @classmethod
    def of(
        cls, config: Any, init: Any, update: Any, act: Any = None, modules: Any = (common, envs)
    ) -> Self:
        """`make_task` and `policy_step` are the names that `update` sees, or else `init`."""
        library, environments = modules
        files = (getattr(inspect.unwrap(x), "__globals__", {}) for x in (update, init, act))
        names = collections.ChainMap(*files)

        def plain_task(config: Any) -> Task:
            network = getattr(config, "network", None)
            env = environments.make(config.env, **config.env_params)
            return library.Task(*env, network if network in ("mlp", "cnn", "nature") else "auto")

        parts = names.get("make_task", plain_task), names.get("policy_step")
        algorithm = cls(config, init, update, act, *parts, library)
        algorithm._check_names()
        return algorithm

    def _check_names(self) -> None:
        if not (isinstance(self.Config, type) and issubclass(self.Config, self.library.BaseConfig)):
            raise UsageError("an algorithm needs a Config, a dataclass under common.BaseConfig")
        for name, arguments in _ARGUMENTS.items():
            function = getattr(self, name)
            if function is None and name in ("act", "policy_step"):
                continue
            try:
                inspect.signature(function).bind(*arguments)
            except TypeError:
                wanted = f"{name}({', '.join(arguments)})"
                raise UsageError(f"an algorithm's {name} must be a function {wanted}") from None
        if not (self.act or self.policy_step):
            raise UsageError("an algorithm needs act or policy_step, so that its policy can play")

    @property
    def default_env(self) -> str:
        return str(self.Config.__dataclass_fields__["env"].default)

    @property
    def path(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(self.update)))

    def task(self, config: BaseConfig) -> Task:
        if not isinstance(task := self.make_task(config), self.library.Task):
            raise UsageError(f"make_task must return a common.Task, not a {type(task).__name__}")
        return task

    def state_shapes(self, config: BaseConfig) -> Any:
        return jax.eval_shape(lambda config: self.init(config, jax.random.key(0)), config)

    def choose(
        self, config: Any, state: Any, carry: Any, obs: Any, key: jax.Array, greedy: bool = False
    ) -> tuple[Any, jax.Array]:
        """The next carry, and an action as `Task.step` takes it."""
        if self.policy_step:
            carry, distribution = self.policy_step(config, state, carry, obs)
        elif greedy:
            raise UsageError("--greedy: this run's algorithm.py has no policy_step function")
        if self.act and carry is None and not greedy:
            return None, self.act(config, state, obs, key)
        return carry, distribution.mode() if greedy else distribution.sample(seed=key)

    def policy_leaves(self, config: BaseConfig) -> set[str]:
        """The names of the leaves of its state that acting reads."""

        def two_steps(state: Any) -> Any:
            obs = self.task(config).reset(key := jax.random.key(0)).obs
            carry, first = self.choose(config, state, None, obs, key)
            return first, self.choose(config, state, carry, obs, key, bool(self.policy_step))

        shapes = self.state_shapes(config)
        program = jax.make_jaxpr(two_steps)(shapes).jaxpr
        _, is_read = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
        return set(itertools.compress(named_leaves(shapes), is_read))
