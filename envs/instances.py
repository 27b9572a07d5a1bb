"""Data sets of instances, which training draws from and a test plays one by one.

An environment has one if its class has `instances_in_split(params)`, and its parameters have the
field `instance`. The instance travels in the parameters, since every wrapper passes those on.
"""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from envs.errors import SettingError

ANY = -1  # the default of `instance`


def pick(key: jax.Array, env: Any, params: Any) -> jax.Array:
    """For `reset_env`: the instance that the parameters name, or else any of the split's."""
    size = env.instances_in_split(params)
    if isinstance(params.instance, int) and params.instance >= size:
        raise SettingError("env_params.instance", f"the split has instances 0 to {size - 1}")
    return jnp.where(params.instance < 0, jax.random.randint(key, (), 0, size), params.instance)


def count(task: Any) -> int:
    """How many instances a test plays. 0 if there is no data set, or if one instance is fixed."""
    if not hasattr(task.env, "instances_in_split"):
        return 0
    if not hasattr(task.params, "instance"):
        cause = f"it has instances_in_split, so its parameters need `instance: int = {ANY}`"
        raise SettingError("env", cause)
    if task.params.instance >= 0:
        return 0
    if (size := int(task.env.instances_in_split(task.params))) < 1:
        raise SettingError("env", "its split has no instances")
    return size


def fixed(task: Any, instance: jax.Array) -> Any:
    """The task whose `reset` begins that instance."""
    task = copy.copy(task)
    task.params = dataclasses.replace(task.params, instance=instance)
    return task


def require_read(task: Any) -> None:
    """Or a test would draw instances at random, and claim to have played each once."""
    if count(task) < 2:
        return
    key = jax.random.key(0)
    program = jax.make_jaxpr(lambda instance: fixed(task, instance).reset(key))(0).jaxpr
    if not any(partial_eval.dce_jaxpr(program, [True] * len(program.outvars))[1]):
        raise SettingError("env", "its reset ignores params.instance; use envs.instances.pick")
