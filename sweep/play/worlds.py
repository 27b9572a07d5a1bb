"""The environments that a policy is tested on."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

import envs
from common import select
from envs.registry import pin
from sweep import values
from sweep.messages import UsageError, blaming, label
from sweep.store.policy import Policy
from sweep.train import cells, evaluation, parameters

MOST_WORLDS = 10_000  # each is a folder


class World(NamedTuple):
    tested: dict[str, Any]  # the parameters that were asked for
    played: Any  # the config that has them


def worlds(policies: Policy, env: Any, env_params: Mapping[str, Any]) -> list[World]:
    """One for each combination of the values. All are checked before any is played."""
    algorithm, base = policies.algorithm, policies.config
    if env is not None:
        with blaming("--env"):
            envs.make(name := pin(env))
            base = dataclasses.replace(base, env=name, env_params=_shared(base, name))
    axes = {name: _values(base, name, given) for name, given in env_params.items()}
    if (count := cells.count(axes)) > MOST_WORLDS:
        raise UsageError(f"--env-params: {count:,} worlds is past the limit of {MOST_WORLDS:,}")
    found = [World(own, evaluation.with_params(base, own)) for own in cells.combinations(axes)]
    first = dataclasses.replace(policies, state=select(policies.state, 0))
    for world in {jax.tree.structure(world.played): world for world in found}.values():
        what = label(({} if env is None else {"env": world.played.env}) | world.tested)
        with blaming(f"this policy cannot read {what or base.env}", evaluation.WORLD_ERRORS):
            evaluation.require_fit(first, world.played)
    for name, own in axes.items():
        with blaming(f"--env-params {name}"):
            evaluation.require_read(algorithm, base, name, own)
    return found


def _shared(trained: Any, env: str) -> dict[str, Any]:
    """Training's values carry over to an environment that has the very same parameters."""
    fields = [{*getattr(envs.make(x)[1], "__dataclass_fields__", ())} for x in (trained.env, env)]
    return dict(trained.env_params) if fields[0] == fields[1] else {}


def _values(config: Any, name: str, given: Any) -> list[Any]:
    with blaming(f"--env-params {name}"):
        found = values.read_list(given, parameters.kind(config.env, name))
        if isinstance(found, values.Range):
            raise ValueError("a range needs a count, FIRST:LAST:COUNT")
        for value in found[:MOST_WORLDS]:  # any more are refused by their number
            parameters.check(dataclasses.replace(config, env_params={name: value}))
    return found
