"""The environments that a policy is tested on, and how it reads each of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

import envs
from envs.registry import pin
from sweep import values
from sweep.messages import UsageError, blaming, label
from sweep.store.policy import Policy
from sweep.train import cells, parameters

SHAPE_ERRORS = (TypeError, ValueError, KeyError)  # of weights that do not fit an observation


class World(NamedTuple):
    """`played` is the config of the environment, and `acting` that of the policy."""

    tested: dict[str, Any]  # the parameters that were asked for
    played: Any
    acting: Any


def worlds(policies: Policy, env: Any, env_params: Mapping[str, Any]) -> list[World]:
    """One for each combination of the values. All are checked before any is played."""
    trained = base = policies.config
    if env is not None:
        with blaming("--env"):
            envs.make(name := pin(env))
            base = dataclasses.replace(trained, env=name, env_params=_shared(trained, name))
    axes = {name: _values(policies, base, name, given) for name, given in env_params.items()}
    found = []
    acts_as_trained: dict[Any, bool] = {}
    for tested in cells.combinations(axes):
        played = dataclasses.replace(base, env_params={**base.env_params, **tested})
        # What was drawn stays so, since the networks have inputs for it.
        drawn = {name: x for name, x in base.env_params.items() if isinstance(x, str)}
        drawn = {name: x for name, x in drawn.items() if not isinstance(tested.get(name), str)}
        resized = dataclasses.replace(played, env_params=played.env_params | drawn)
        if (structure := jax.tree.structure(played)) not in acts_as_trained:
            what = label(({"env": played.env} if env else {}) | tested)
            acts_as_trained[structure] = _has_same_spaces(policies, played, resized, what)
        found.append(World(tested, played, trained if acts_as_trained[structure] else resized))
    return found


def _shared(trained: Any, env: str) -> dict[str, Any]:
    """Training's values carry over to an environment that has the very same parameters."""
    fields = [{*getattr(envs.make(x)[1], "__dataclass_fields__", ())} for x in (trained.env, env)]
    return dict(trained.env_params) if fields[0] == fields[1] else {}


def _values(policies: Policy, config: Any, name: str, given: Any) -> list[Any]:
    with blaming(f"--env-params {name}"):
        kind = parameters.kind(config.env, name)
        if isinstance(found := values.read_list(given, kind), values.Range):
            raise ValueError("a range needs a count, FIRST:LAST:COUNT")
        for value in found:
            parameters.check(dataclasses.replace(config, env_params={name: value}))
        tried = [*found, kind(getattr(envs.make(config.env)[1], name))]
        if not parameters.is_read(policies.algorithm, config, name, tried):
            raise ValueError(parameters.UNREAD)
    return found


def _has_same_spaces(policies: Policy, played: Any, resized: Any, what: str) -> bool:
    """If so, the policy is the very function that was trained. If not, it must fit the new size."""

    def spaces(task: Any) -> list:
        entries = [(x.name, x.shape, x.categories) for x in task.observations.entries]
        return [entries, task.action_size, task.discrete]

    algorithm = policies.algorithm
    with blaming(f"this policy cannot read {what}", SHAPE_ERRORS):
        task = algorithm.task(played)
        if spaces(task) == spaces(policies.task):
            return True
        if task.discrete != policies.task.discrete:
            raise UsageError(f"this policy cannot read {what}: its actions are of another kind")

        def act(state: Any) -> Any:
            policy = Policy(resized, state, algorithm, task)
            return policy.advance(policy.start(jax.random.key(0)), greedy=False).steps

        jax.eval_shape(jax.vmap(act), policies.state)
        is_picked = getattr(getattr(task, "structure", None), "picked", None)
        if task.action_size != policies.task.action_size and not (is_picked or algorithm.rule):
            raise ValueError(f"it has {policies.task.action_size} outputs, not {task.action_size}")
    return False
