"""The programs that `speed.py` times. Each is built for some seeds, and returns one timed call."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import common
from algos import ipg
from common import BaseConfig
from sweep.store.contract import Algorithm
from sweep.train import devices, program

Call = Callable[[], Any]


class Peer(NamedTuple):
    """Another's algorithm, for one seed."""

    init: Callable  # of a key
    update: Callable  # of a state

    def trainer(self, updates: int, options: Any = None) -> Any:
        """So many updates of all the seeds' states."""

        def train(state: Any) -> Any:
            return jax.lax.scan(lambda x, _: (self.update(x), None), state, length=updates)[0]

        return jax.jit(jax.vmap(train), donate_argnums=0, compiler_options=options)


def ours(module: ModuleType, config: Any, seeds: int, updates: int) -> Call:
    """The very program that the command line runs."""
    devices.start()
    algorithm = Algorithm.of(vars(module))
    compiled = program.Program(algorithm, config, seeds)
    inputs = compiled.inputs([config] * seeds, range(seeds))
    states = compiled.init(inputs)

    def call() -> Any:
        nonlocal states
        states = compiled.advance(inputs, states, updates)[0]
        return states

    return call


def convolve_natively(x: jax.Array, weights: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, weights, (stride, stride), "VALID", None, None, layout)


def with_convolution(convolve: Callable, *arguments: Any) -> Call:
    """Ours, with one kind of convolution whatever the backend."""
    common.convolve_by_patches = convolve
    return ours(*arguments)


def with_tile(tile: Callable[..., int], *arguments: Any) -> Call:
    """Ours, vmapping `tile(algorithm, config, runs on a device)` seeds at a time."""
    program.tile_size = tile  # type: ignore[assignment]
    return ours(*arguments)


def rejax_ppo(config: Any) -> Peer:
    """rejax's PPO with the same networks, batch and epochs, and no evaluation."""
    import gymnax
    import rejax
    from five_values import FiveValues

    env, params = gymnax.make(config.env)
    sizes = (config.hidden_size,) * config.hidden_layers
    peer = rejax.PPO.create(
        env=FiveValues(env),
        env_params=params,
        agent_kwargs={"activation": config.activation, "hidden_layer_sizes": sizes},
        num_envs=config.num_envs,
        num_steps=config.num_steps,
        num_epochs=config.update_epochs,
        num_minibatches=config.num_minibatches,
        learning_rate=config.lr,
        max_grad_norm=config.max_grad_norm,
        normalize_observations=config.norm_obs,
        normalize_rewards=config.norm_reward,
    )
    return Peer(peer.init_state, peer.train_iteration)


def plain_ipg(config: Any) -> Peer:
    """IPG as one would first write it: `jit(vmap(scan))` of `jax.grad` on `gymnax.step`."""
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=200)
    sizes = [4, *[config.hidden_size] * config.hidden_layers, 2]

    def log_policy(layers: list, x: jax.Array) -> jax.Array:
        for weights, bias in layers[:-1]:
            x = jnp.tanh(x @ weights + bias)
        return jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])

    def init(key: jax.Array) -> tuple:
        layers = [
            (jax.random.normal(jax.random.fold_in(key, i), (m, n)) / m**0.5, jnp.zeros(n))
            for i, (m, n) in enumerate(zip(sizes, sizes[1:], strict=False))
        ]
        return layers, jax.tree.map(jnp.zeros_like, layers), *env.reset(key, params), key

    def step(carry: tuple) -> tuple:
        layers, trace, obs, state, key = carry
        key, action_key, env_key = jax.random.split(key, 3)
        action = jax.random.categorical(action_key, log_policy(layers, obs))
        score = jax.grad(lambda layers: log_policy(layers, obs)[action])(layers)
        obs, state, reward, terminated, truncated, _ = env.step(env_key, state, action, params)
        trace = jax.tree.map(lambda e, g: config.gamma * e + g, trace, score)
        layers = jax.tree.map(lambda p, e: p + config.lr * reward * e, layers, trace)
        trace = jax.tree.map(lambda e: jnp.where(terminated | truncated, 0, e), trace)
        return layers, trace, obs, state, key

    return Peer(init, step)


def theirs(
    make_peer: Callable, tuned: bool, _: ModuleType, config: Any, seeds: int, updates: int
) -> Call:
    if tuned:
        devices.start()
    peer = make_peer(config)
    local = jax.local_devices()[: np.gcd(seeds, jax.local_device_count())]
    by_seed = jax.NamedSharding(jax.sharding.Mesh(local, "seeds"), jax.P("seeds"))
    keys = jax.random.split(jax.random.key(0), seeds)
    states = jax.device_put(jax.jit(jax.vmap(peer.init))(keys), by_seed)
    train = peer.trainer(updates, program.compiler_options(config) if tuned else None)

    def call() -> Any:
        nonlocal states
        states = train(states)
        return states

    return call


def least_work(module: ModuleType, config: BaseConfig) -> tuple[float, float]:
    """The floating-point operations, and the bytes read and written, that one step needs.

    Only the actor's and critic's products count, a backward pass as two forward ones. Traffic
    counts the parameters and their trace or Adam's moments once each way for a gradient step, and
    for PPO each observation once for a pass.
    """
    state = jax.eval_shape(module.init, config, jax.random.key(0))
    weights = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    if module is ipg:  # forward and backward, then two multiply-adds a weight
        return 2 * 4 * weights, 4 * 4 * weights
    ppo: Any = config
    obs, epochs = state.episodes.obs, ppo.update_epochs
    forward = jax.make_jaxpr(lambda state, obs: module.actor_critic(config, state, obs)[1])
    products = _multiplications(forward(state, obs).jaxpr) / ppo.num_envs
    traffic = 4 * 6 * weights * epochs * ppo.num_minibatches / config.steps_per_update
    traffic += (
        (1 + epochs) * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(obs)) / ppo.num_envs
    )
    return 2 * products * (1 + 3 * epochs), traffic


def _multiplications(program: Any) -> int:
    """Those of its matrix products. A trace holds the actor's too, though only a value is used."""
    total = 0
    for equation in program.eqns:
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            length = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += length * equation.outvars[0].aval.size
    return total
