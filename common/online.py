"""The networks of the online algorithms, which see one observation at a time."""

import math

import jax
import jax.numpy as jnp

from common.config import SettingError
from common.networks import Params, dense, encode, init_dense, init_encoder
from common.task import Task


def init_network(
    key: jax.Array, task: Task, kind: str, width: int, depth: int, outputs: int
) -> Params:
    """A whole network for the online algorithms; "auto" is a table where there can be one.

    A table and a linear map start at zero. An MLP's weights are N(0, 1/fan-in).
    """
    if kind == "auto":
        kind = "tabular" if task.num_states else "mlp"
    if kind == "tabular" and not task.num_states:
        raise SettingError("policy", "a table needs discrete observations; use linear or mlp")
    inputs = math.prod(task.feature_shape)
    if kind != "mlp":
        bias = {"b": jnp.zeros(outputs)} if kind == "linear" else {}
        return {"layers": [], "convolutions": [], "out": {"w": jnp.zeros((inputs, outputs))} | bias}

    encoder_key, *keys = jax.random.split(key, depth + 3)
    params, size = init_encoder(encoder_key, task, width, depth)
    params["out"] = init_dense(key, size, outputs)
    for layer, key in zip([*params["layers"], params["out"]], keys, strict=False):
        layer["w"] = jax.random.normal(key, layer["w"].shape) / math.sqrt(len(layer["w"]))
    return params


def network(params: Params, task: Task, obs: jax.Array) -> jax.Array:
    """The outputs of an `init_network` for one observation."""
    x = task.features(obs)
    return dense(params["out"], encode(params, x, "tanh").reshape(-1))
