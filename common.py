"""The pure blocks that the algorithms share: settings, the loop, networks, policies and scales.

It reads and writes no file. `Task`, `Encoder` and `dense` come from envs/reading, and docs/api.md
lists every name.
"""

import abc
import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import math
import numbers
import operator
import os
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

import envs

if not hasattr(envs, "NAMES"):  # Python looks beside a copied algorithm first
    _found = [*getattr(envs, "__path__", [envs.__file__])][0]
    sys.exit(f"error: {_found} hides purepg's envs; rename it")

from envs.errors import SettingError
from envs.reading.actions import Heads, MixedSpan
from envs.reading.encoder import Encoder
from envs.reading.layers import Params, dense, init_dense
from envs.reading.resets import COSTLY, operations
from envs.reading.task import MAX_STEPS, Episode, Step, Task, Tree, where
from envs.registry import pin

__all__ = [
    "BaseConfig", "BatchConfig", "Curves", "Encoder", "Episode", "FeatureScale", "GrowingConfig",
    "LAST_ACTION", "LAST_REWARD", "Metrics", "Moments", "NATURE", "Params", "Pooled", "ReturnScale",
    "RewardCentre", "RewardScale", "Setback", "SettingError", "SharedScales", "Step", "Tails",
    "Task", "Torso", "action_distribution", "action_noise", "actor", "advance", "constant", "dense",
    "descend", "environments_for", "episode_metrics", "fixed_explorer", "init_dense",
    "init_network", "init_spread", "inverse_root", "jit", "minibatches", "network", "parts",
    "recurrence", "run", "sample", "scan", "select", "setting", "slopes", "trainer", "where",
]  # fmt: skip

# A carry's entries of these names are filled in by whoever plays the policy.
LAST_ACTION, LAST_REWARD = "last_action", "last_reward"

Metrics = dict[str, Any]  # scalars, or `Pooled`
Curves = dict[str, Any]
Update = Callable[[Any, Any], tuple[Any, Metrics]]


def select(tree: Tree, index: Any) -> Tree:
    """`leaf[index]` for every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


# Settings

_BOUNDS = dict(at_least=operator.ge, above=operator.gt, at_most=operator.le, below=operator.lt)  # noqa: C408


def setting(default: Any, help: str, **bounds: float) -> Any:
    """A field of a `Config`. The bounds are `at_least`, `above`, `at_most` and `below`."""
    if unknown := bounds.keys() - _BOUNDS.keys():
        raise TypeError(f"unknown bound {unknown.pop()!r}; use one of {', '.join(_BOUNDS)}")
    return dataclasses.field(default=default, metadata={"help": help, **bounds})


def check_bounds(name: str, value: Any, metadata: Mapping[str, Any]) -> None:
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise SettingError(name, f"must be finite, not {value}")
    for bound, holds in _BOUNDS.items():
        if bound in metadata and not holds(value, metadata[bound]):
            limit = f"{bound.replace('_', ' ')} {metadata[bound]}"
            raise SettingError(name, f"must be {limit}, not {value}")


class _Tuned(abc.ABCMeta):
    """Makes `Config(...)` start from its tuned row and its length, and check each field."""

    def __call__(cls: Any, **given: Any) -> Any:
        given = cls.row_for(given) | given
        config = super().__call__(**given)
        config._check_each_field()
        open_to_choice = set(config.following_length) - given.keys()
        if open_to_choice and config.total_steps > LONG_RUN:
            config = super().__call__(**config.for_length(open_to_choice) | given)
        return config


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseConfig(metaclass=_Tuned):
    """Each subclass is a pytree whose floats are leaves and whose other fields are static.

    So one compilation serves every value of a float, in `env_params` too, and `vmap` sweeps it.
    """

    env: str
    total_steps: int
    env_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    # Settings by environment, or by a pattern such as "brax/*"; later rows win. An inner table
    # under "field=value" applies when that holds.
    tuned: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Settings whose defaults `for_length` replaces in a long run.
    following_length: ClassVar[tuple[str, ...]] = ()
    # Metrics whose mean the command line prints at the end, each with how to read it.
    printed: ClassVar[Mapping[str, str]] = {}
    # Metrics that it mentions only past a limit, each with that limit and what to say.
    alarms: ClassVar[Mapping[str, tuple[float, str]]] = {}

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        if not isinstance(self.env, str):
            object.__setattr__(self, "env", pin(self.env))
        for name, kind in self.field_types().items():
            value = getattr(self, name)
            if kind is int and isinstance(value, numbers.Real) and float(value).is_integer():
                object.__setattr__(self, name, round(value))  # 1e6 is how people write a million

    @classmethod
    def row_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """What `tuned` holds for these settings, before they override it."""
        defaults = {name: field.default for name, field in cls.__dataclass_fields__.items()}
        env, row = str(given.get("env", defaults["env"])), dict[str, Any]()
        env = pin(env) if ":" not in env else env
        for pattern, values in cls.tuned.items():
            row |= values if pattern == env or fnmatch.fnmatchcase(env, pattern) else {}
        for condition in [name for name in row if "=" in name]:
            values, (field, _, wanted) = row.pop(condition), condition.partition("=")
            row |= values if str({**defaults, **row, **given}[field]) == wanted else {}
        return row

    @classmethod
    @functools.cache
    def field_types(cls) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        return {f.name: hints[f.name] for f in dataclasses.fields(cls) if f.name != "env_params"}

    def for_length(self, open_to_choice: set[str]) -> dict[str, Any]:
        """A long run's values for `following_length`, of which the others were given."""
        return {}

    @property
    def steps_per_update(self) -> int:
        return 1

    @property
    def num_updates(self) -> int:
        return self.total_steps // self.steps_per_update

    def check(self) -> None:
        """Raise `SettingError` for a bad value. It needs numbers, so it runs outside `jit`."""
        self._check_each_field()
        if self.num_updates < 1:
            cause = f"{self.total_steps} is too few: one update takes {self.steps_per_update}"
            raise SettingError("total_steps", cause)

    def _check_each_field(self) -> None:
        for name, kind in self.field_types().items():
            value, choices = getattr(self, name), typing.get_args(kind)
            if typing.get_origin(kind) is typing.Literal and value not in choices:
                listed = ", ".join(map(str, choices))
                raise SettingError(name, f"must be one of {listed}, not {value!r}")
            if kind is int and isinstance(value, float):
                raise SettingError(name, f"must be a whole number, not {value}")
            if kind in (int, float, bool) and isinstance(value, str):
                raise SettingError(name, f"must be of type {kind.__name__}, not the text {value!r}")
            check_bounds(name, value, self.__dataclass_fields__[name].metadata)
        check_bounds("total_steps", self.total_steps, {"at_most": MAX_STEPS})

    def _flatten(self) -> tuple[tuple[dict, dict], tuple[tuple, tuple]]:
        types = self.field_types()
        floats = {name: getattr(self, name) for name in types if types[name] is float}
        fixed = {name: getattr(self, name) for name in types if name not in floats}
        static = tuple((fixed | {"env": pin(self.env)}).items())
        env_floats = {
            name: value
            for name, value in self.env_params.items()
            if not isinstance(value, int | str | tuple)
        }
        env_static = tuple(sorted(p for p in self.env_params.items() if p[0] not in env_floats))
        return (floats, env_floats), (static, env_static)

    @classmethod
    def _unflatten(cls, static: tuple[tuple, tuple], leaves: Any) -> Self:
        floats, env_floats = leaves
        fields = dict(static[0]) | floats | {"env_params": dict(static[1]) | env_floats}
        config = type.__call__(cls, **fields)  # unchecked, since a leaf may be any object
        vars(config).update(static[0])  # whatever `__post_init__` made of the leaves
        return config


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchConfig(BaseConfig):
    """For a file whose update is a slice of steps from several environments, in minibatches."""

    num_envs: int
    num_steps: int
    num_minibatches: int

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    def check(self) -> None:
        super().check()
        if self.steps_per_update % self.num_minibatches:
            cause = f"{self.num_minibatches} does not divide the batch of {self.steps_per_update}"
            raise SettingError("num_minibatches", cause)
        if getattr(self, "norm_adv", False) and self.steps_per_update == self.num_minibatches:
            cause = "a minibatch of one step cannot be standardised; add --no-norm-adv"
            raise SettingError("num_minibatches", cause)


LONG_RUN, MOST_IN_SEQUENCE = 520_000, 65_000  # steps in all, and of one environment
MOST_NUMBERS = 2**25  # in a batch of observations, which bounds the memory
WHOLE, SHORTEST_SLICE = 16, 16  # environments come in sixteens, so minibatches hold whole slices
DEEPER_FROM = 8  # times the usual batch


def environments_for(total_steps: int) -> int:
    return WHOLE * math.ceil(total_steps / (WHOLE * MOST_IN_SEQUENCE))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowingConfig(BatchConfig):
    """A `BatchConfig` whose batch follows a long run's length. docs/long-runs.md has the reasons.

    It gets enough environments that none takes over 65,000 steps. The minibatches keep their size
    until there are four times as many, and the step size falls as the root of the batch's growth.
    Where the features are a plain vector, the critic sees the clock and the MLPs may gain a layer.
    """

    lr: float
    clock: bool
    network: Any
    hidden_layers: int

    following_length = ("num_envs", "num_steps", "num_minibatches", "lr", "clock", "hidden_layers")

    def for_length(self, open_to_choice: set[str]) -> dict[str, Any]:
        usual: Any = type(self)
        width, steps = self.num_envs, self.num_steps
        usual_batch, wanted = usual.num_envs * usual.num_steps, environments_for(self.total_steps)
        env = envs.make(self.env, **self.env_params)
        room = max(MOST_NUMBERS // Task(*env, "mlp", heads=True).feature_shape[0], usual_batch)
        shortest = SHORTEST_SLICE if "num_steps" in open_to_choice else steps
        if "num_envs" in open_to_choice:
            width = max(min(wanted, room // shortest // WHOLE * WHOLE), usual.num_envs)
        while width * steps > room and steps >= 2 * shortest:
            steps //= 2
        growth = max(min(width * steps / usual_batch, wanted / usual.num_envs), 1)
        counts = [usual.num_minibatches * times for times in (4, 2) if times <= growth]
        even = (count for count in counts if width * steps % count == 0)
        is_vector = Task(*env, self.network, heads=True, structured=True).network == "mlp"
        return {
            "num_envs": width,
            "num_steps": steps,
            "num_minibatches": next(even, usual.num_minibatches),
            "lr": float(f"{usual.lr / math.sqrt(min(growth, 64)):.2g}") if growth > 1 else usual.lr,
            "clock": is_vector,
            "hidden_layers": usual.hidden_layers + (is_vector and growth >= DEEPER_FROM),
        }


# The loop

POINTS = 100
SO_FAR = "return_so_far"  # of the episodes under way; it scores a run that has stopped ending them
# A loop that holds this pass's copies cannot go inside a CUDA graph.
_COPYING_PASS = (
    "fusion-dynamic-memcpy-rewriter"
    if jax.__version_info__ < (0, 11)
    else "dynamic-slice-annotator"
)
COMPILER_OPTIONS: dict[str, Any] = {
    # Without it, XLA copies the parameters and the trace at every step of an online loop.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
    # YNNPACK for products alone. Its sums are slow over a short axis, and after a product with a
    # constant matrix they read uninitialised memory (jaxlib 0.10.2 and 0.11.2).
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Loops go inside CUDA graphs, or each turn of one of unknown length would wait for the host.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    # The softmax's pass draws an online step's whole update into its kernels, which then read the
    # weights again for each result.
    "xla_disable_hlo_passes": f"{_COPYING_PASS},triton-softmax-rewriter",
}
if jax.__version_info__ >= (0, 11):  # this tuning only lengthens the compiling
    COMPILER_OPTIONS["xla_gpu_experimental_enable_fusion_autotuner"] = False


def compiler_options(more: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Ours, but for any that `XLA_FLAGS` sets."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: x for name, x in {**COMPILER_OPTIONS, **more}.items() if name not in flags}


class jit:
    """`jax.jit` as the command line compiles: faster, and free of a fault in XLA's defaults.

    Inside `jax.grad` or another `jit` it is a plain one, since only the outermost can have options.
    """

    def __init__(self, function: Callable, **options: Any) -> None:
        self._outermost = jax.jit(function, compiler_options=compiler_options(), **options)
        self._inner = jax.jit(function, **options)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with core.take_current_trace() as trace:
            while type(trace).__name__ == "BatchTrace":  # `vmap` keeps the options
                trace = trace.parent_trace
        compiled = self._outermost if type(trace).__name__ == "EvalTrace" else self._inner
        return compiled(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_outermost"), name)


class Pooled(NamedTuple):
    """A metric that is averaged over events, such as episodes, and not over updates."""

    total: Any
    events: Any


def episode_metrics(steps: Step) -> Metrics:
    """What every `update` must return, from steps of any batch shape."""
    at_end = {"return": steps.score} | (steps.scores or {})
    done = steps.done
    pooled = {name: Pooled(jnp.where(done, x, 0).sum(), done.sum()) for name, x in at_end.items()}
    pooled |= {name: Pooled(x.sum(), done.size) for name, x in (steps.rates or {}).items()}
    return pooled | {"mean_reward": steps.reward.mean(), SO_FAR: steps.score.mean()}


def point_ends(num_updates: int, points: int = POINTS) -> np.ndarray:
    """How many updates are done at each point of a curve."""
    points = min(points, num_updates)
    return np.arange(1, points + 1) * num_updates // points


def _traced_once(update: Update) -> Update:
    """Its shapes and its loop share a trace. That is a new one, so a notebook's edit is seen."""
    return jax.jit(lambda config, state: update(config, state), inline=True)


def advance(
    update: Update, config: Any, state: Any, updates: Any, at_most: int | None = None
) -> tuple[Any, Metrics]:
    """Apply `update` so many times. Return the state, and every metric as a `Pooled` sum.

    With `at_most`, the loop has that fixed length and discards its spare updates.
    """
    update = _traced_once(update)
    shapes = jax.eval_shape(update, config, state)[1]
    zeros = jnp.zeros(len(jax.tree.leaves(shapes)))  # one array for all, which compiles sooner

    # Kahan's sum, since a plain one of millions of float32 terms drifts by a tenth. Summing in
    # chunks would need nested loops, in which XLA copies the state at every update.
    def add_one(done: Any, old: tuple) -> tuple:
        state, sums, lost = old
        state, metrics = update(config, state)
        term = jnp.array(jax.tree.leaves(metrics), float) + lost
        new = state, sums + term, term - (sums + term - sums)
        return where(done < updates, new, old) if at_most else new

    state, sums, _ = jax.lax.fori_loop(0, at_most or updates, add_one, (state, zeros, zeros))
    sums = jax.tree.unflatten(jax.tree.structure(shapes), list(sums))
    count = jnp.asarray(updates, float)
    return state, {k: v if isinstance(v, Pooled) else Pooled(v, count) for k, v in sums.items()}


def has_diverged(state: Any, sums: Metrics) -> jax.Array:
    """Whether the state holds a NaN, or the rewards were not finite."""
    leaves = [x.ravel() for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)]
    # Without the barrier, XLA compiles three kernels for each leaf.
    whole = jax.lax.optimization_barrier(jnp.concatenate([*leaves, jnp.zeros(1)]))
    return jnp.isnan(whole).any() | ~jnp.isfinite(sums["mean_reward"].total)


def next_point(sums: Metrics, last: Curves, diverged: Any, xp: Any = jnp) -> Curves:
    """The means of `sums`. A metric keeps its last value with no events, or after divergence."""
    return {
        name: xp.where((events > 0) & ~diverged, total / xp.maximum(events, 1), last[name])
        for name, (total, events) in sums.items()
    }


def run(update: Update, config: BaseConfig, state: Any, points: int = POINTS) -> tuple[Any, Curves]:
    """Train for `config.total_steps`. Return the last state and the curves, each [points]."""
    _check_if_known(config)
    lengths = np.diff(ends := point_ends(config.num_updates, points), prepend=0)
    update, most = _traced_once(update), lengths.max()

    def one_point(carry: tuple, updates: jax.Array) -> tuple[tuple, Curves]:
        state, point, diverged = carry
        loop = functools.partial(advance, update, config, state, updates)
        if config.steps_per_update > 1:
            state, sums = loop()
        else:  # an accelerator waits for the host at each turn of a loop of unknown length
            state, sums = jax.lax.platform_dependent(cpu=loop, default=lambda: loop(int(most)))
        diverged |= has_diverged(state, sums)
        point = next_point(sums, point, diverged)
        episodes = jnp.where(diverged, 0, sums["return"].events)
        return (state, point, diverged), point | {"episodes": episodes, "diverged": diverged}

    before_first = dict.fromkeys(jax.eval_shape(update, config, state)[1], jnp.full((), jnp.nan))
    carry = (state, before_first, jnp.bool(False))
    (state, _, _), curves = jax.lax.scan(one_point, carry, jnp.asarray(lengths))
    curves.pop(SO_FAR, None)
    return state, curves | {"steps": jnp.asarray(ends * config.steps_per_update)}


def trainer(init: Callable, update: Update) -> Callable[[Any, jax.Array], tuple[Any, Curves]]:
    """`train(config, key)`: a whole run for one seed, which composes with `jit` and `vmap`."""

    def whole_run(config: BaseConfig, key: jax.Array) -> tuple[Any, Curves]:
        return run(update, config, init(config, key))

    def train(config: BaseConfig, key: jax.Array) -> tuple[Any, Curves]:
        _check_if_known(config)  # before `init` can trip over a bad setting
        return _with_gradients(whole_run, config, key)

    return train


def _with_gradients(function: Callable, *arguments: Any) -> Any:
    """The call, which `jax.grad` can pass through though its loops have no fixed length.

    Its derivatives are taken forward, a leaf at a time, so memory does not grow with the steps.
    """
    leaves, structure = jax.tree.flatten(arguments)
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}

    def plain(traced: dict) -> Any:
        now = [traced.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, now))

    def is_float(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jnp.floating)

    def along(x: jax.Array, index: int, traced: dict) -> tuple[list, Any]:
        result = plain(traced | {index: x})
        return [*filter(is_float, jax.tree.leaves(result))], result

    def derivative(primals: tuple, tangents: tuple) -> tuple:
        terms = []
        for index, change in tangents[0].items():
            if not isinstance(change, jax.custom_derivatives.SymbolicZero):
                at, own_axes = primals[0][index], tuple(range(-change.ndim, 0))
                jacobians, result = jax.jacfwd(along, has_aux=True)(at, index, primals[0])
                terms.append([(x * change).sum(own_axes) for x in jacobians])
        totals, zero = map(sum, zip(*terms, strict=True)), jax.custom_derivatives.zero_from_primal
        return result, jax.tree.map(lambda x: next(totals) if is_float(x) else zero(x), result)

    call = jax.custom_jvp(plain)
    call.defjvp(derivative, symbolic_zeros=True)
    return call(traced) if any(map(is_float, traced.values())) else plain(traced)


@jax.custom_jvp
def constant(x: jax.Array) -> jax.Array:
    """`stop_gradient` for a loss's own gradient alone: one through training still passes."""
    return x


@functools.partial(constant.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple:
    return primals[0], jax.custom_derivatives.zero_from_primal(primals[0], symbolic_zeros=True)


def slopes(function: Callable, x: jax.Array, lost: float = 0) -> tuple[jax.Array, jax.Array, Any]:
    """`function(x)` is values and anything else. Between them goes their sum's gradient by x.

    It passes through an environment, so an entry that is not finite becomes `lost`.
    """
    try:
        values, back, rest = jax.vjp(function, x, has_aux=True)
        (gradient,) = back(jnp.ones_like(values))
    except (ValueError, NotImplementedError) as error:
        jax.eval_shape(function, x)  # if this fails too, the gradient is not the cause
        cause = str(error).strip().partition(". ")[0].partition("\n")[0]
        message = f"JAX cannot take the gradient of its step ({cause}); use ppo_twins.py"
        raise SettingError("env", message) from error
    return values, jnp.where(jnp.isfinite(gradient), gradient, lost), rest


def _check_if_known(config: BaseConfig) -> None:
    """Under `jit` the floats are unknown, and a rule that compares them cannot be checked."""
    with contextlib.suppress(jax.errors.ConcretizationTypeError):
        config.check()


def recurrence(decay: jax.Array, drive: jax.Array, first: Any = 0.0) -> jax.Array:
    """hₜ = decayₜ·hₜ₋₁ + driveₜ along axis 0, where `first` comes before h₀."""
    if len(drive) == 1:  # as in an online file, which needs no loop
        return decay * first + drive
    first = jnp.broadcast_to(first, drive.shape[1:]).astype(drive.dtype)
    decay = jnp.broadcast_to(decay, drive.shape).astype(drive.dtype)
    return jax.lax.platform_dependent(decay, drive, first, cpu=_in_turn, default=_in_parallel)


def _in_turn(decay: jax.Array, drive: jax.Array, first: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda h, now: (now[0] * h + now[1],) * 2, first, (decay, drive))[1]


def _in_parallel(decay: jax.Array, drive: jax.Array, first: jax.Array) -> jax.Array:
    """Each pass joins every step to the one so many steps earlier, so log₂T launches do."""
    for lag in (2**power for power in range((len(drive) - 1).bit_length())):
        padding = [(lag, -lag, 0)] + [(0, 0, 0)] * (drive.ndim - 1)
        drive = drive + decay * jax.lax.pad(drive, drive.dtype.type(0), padding)
        decay = decay * jax.lax.pad(decay, decay.dtype.type(1), padding)
    return decay * first + drive


def scan(step: Callable, carry: Any, inputs: Any, unroll: int = 16) -> tuple[Any, Any]:
    """`jax.lax.scan`. On an accelerator, so many turns of a small step share their launches.

    The command line lowers that number for a run that is too short to repay the compiling.
    """
    if jax.default_backend() == "cpu":
        return jax.lax.scan(step, carry, inputs)
    loop = jax.make_jaxpr(lambda: jax.lax.scan(step, carry, inputs))()  # JAX reuses this trace
    is_small = operations(loop.jaxpr) < COSTLY * len(jax.tree.leaves(inputs)[0])
    return jax.lax.scan(step, carry, inputs, unroll=unroll if is_small else 1)


def minibatches(key: jax.Array, size: int, epochs: int, count: int) -> jax.Array:
    """Indices [epochs × count, size / count]: each epoch is a fresh shuffle of `range(size)`."""
    # Sorting one array is much quicker than `permutation`, which sorts keys beside values. The
    # index rides in the low bits of a random number, and breaks its ties.
    index_bits = max(size - 1, 1).bit_length()
    if index_bits > 14:  # too few random bits would remain
        order = jax.vmap(lambda k: jax.random.permutation(k, size))(jax.random.split(key, epochs))
    else:
        tags = jax.random.bits(key, (epochs, size), jnp.uint32) << index_bits
        tagged = jnp.sort(tags | jnp.arange(size, dtype=jnp.uint32), stable=False)
        order = (tagged & (2**index_bits - 1)).astype(jnp.int32)
    return order.reshape(epochs * count, size // count)


def descend(
    loss: Callable[[Params, Any], tuple[jax.Array, Metrics]],
    optimizer: optax.GradientTransformation,
    params: Params,
    opt_state: optax.OptState,
    data: Any,
    order: jax.Array,
) -> tuple[Params, optax.OptState, Metrics]:
    """One step on `loss(params, data[indices])` for each row of `order`. Metrics are averaged."""

    def step(carry: tuple, indices: jax.Array) -> tuple[tuple, jax.Array]:
        params, opt_state = carry
        grads, metrics = jax.grad(loss, has_aux=True)(params, select(data, indices))
        changes, opt_state = optimizer.update(grads, opt_state, params)
        values, structure = jax.tree.flatten(metrics)
        structures.append(structure)
        row = jnp.array([jnp.mean(x) for x in values])  # one array is one launch
        return (optax.apply_updates(params, changes), opt_state), row

    structures: list[Any] = []
    (params, opt_state), rows = scan(step, (params, opt_state), order, unroll=4)
    return params, opt_state, jax.tree.unflatten(structures[0], list(rows.mean(0)))


# Networks

ACTIVATIONS = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
}


class Torso(NamedTuple):
    """The shape of a network before its heads: convolutions, if any, then dense layers."""

    convolutions: tuple[tuple[int, int, int], ...]  # kernel, stride, channels
    widths: tuple[int, ...]
    activation: str
    layer_norm: bool = False  # with no gain or offset

    def init(
        self, key: jax.Array, shape: tuple[int, ...], init_layer: Callable = init_dense
    ) -> tuple[Params, int]:
        """The parameters for features of that shape, and the size of the output."""
        keys = iter(jax.random.split(key, len(self.convolutions) + len(self.widths)))
        convolutions = []
        for kernel, stride, channels in self.convolutions:
            convolutions.append(init_layer(next(keys), kernel * kernel * shape[2], channels))
            shape = (*((side - kernel) // stride + 1 for side in shape[:2]), channels)
        sizes = [math.prod(shape), *self.widths]
        layers = [init_layer(next(keys), *pair) for pair in itertools.pairwise(sizes)]
        return {"convolutions": convolutions, "layers": layers}, sizes[-1]

    def apply(self, params: Params, x: jax.Array, dtype: str = "float32") -> jax.Array:
        """Features [..., *shape] to [..., size]. `dtype` is the precision inside."""
        outer_dtype = x.dtype
        if dtype != "float32":
            x = x.astype(dtype)
        if self.convolutions:
            batch, x = x.shape[:-3], x.reshape(-1, *x.shape[-3:])
            for layer, sizes in zip(params["convolutions"], self.convolutions, strict=True):
                x = self._activate(_convolve(layer, x, *sizes[:2]), (-3, -2, -1))
            x = x.reshape(*batch, -1)
        for layer in params["layers"]:
            x = self._activate(dense(layer, x), -1)
        return x.astype(outer_dtype)

    def _activate(self, x: jax.Array, axis: Any) -> jax.Array:
        if self.layer_norm:
            # The first observation standardises to zeros, where the slope would be 1/√ε a layer.
            x = jax.nn.standardize(x, axis) * x.any(axis, keepdims=True)
        return ACTIVATIONS[self.activation](x)


NATURE = Torso(((8, 4, 32), (4, 2, 64), (3, 1, 64)), (512,), "relu")


def _convolve(layer: Params, x: jax.Array, kernel: int, stride: int) -> jax.Array:
    weights = layer["w"].reshape(kernel, kernel, x.shape[-1], -1).astype(x.dtype)
    # XLA's convolution has a slow gradient in a loop on CPU. On a GPU, a vmap over seeds makes it
    # a grouped one, which loses cuDNN's backward kernels.
    return convolve_by_patches(x, weights, stride) + layer["b"].astype(x.dtype)


def convolve_by_patches(x: jax.Array, weights: jax.Array, stride: int) -> jax.Array:
    """A valid convolution whose stride divides its kernel. A stride × stride block is a pixel."""

    def blocks(images: jax.Array) -> jax.Array:
        count, rows, columns = len(images), images.shape[1] // stride, images.shape[2] // stride
        images = images[:, : rows * stride, : columns * stride]
        images = images.reshape(count, rows, stride, columns, -1)
        return images.swapaxes(2, 3).reshape(count, rows, columns, -1)

    x, filters = blocks(x), blocks(jnp.moveaxis(weights, -1, 0))
    return product_over_patches(filters.shape[1], x, filters.reshape(len(filters), -1).T)


def product_over_patches(span: int, images: jax.Array, matrix: jax.Array) -> jax.Array:
    """Each span × span patch of images [..., rows, columns, channels], times the matrix."""
    rows, columns = images.shape[-3] - span + 1, images.shape[-2] - span + 1
    corners = itertools.product(range(span), repeat=2)
    patches = [images[..., i : i + rows, j : j + columns, :] for i, j in corners]
    return jnp.concatenate(patches, axis=-1) @ matrix


def init_network(
    key: jax.Array, task: Task, kind: str, width: int, depth: int, outputs: int
) -> Params:
    """A `Torso` and its head, for the online files; "auto" is a table where there can be one.

    A table and a linear map have no layers, and start at zero. A table has no bias.
    """
    if kind == "auto":
        kind = "tabular" if task.num_states else "mlp"
    if kind == "tabular" and not task.num_states:
        raise SettingError("policy", "a table needs discrete observations; use linear or mlp")
    torso = Torso((), (width,) * depth if kind == "mlp" else (), "tanh")
    if kind == "mlp" and task.network == "nature":
        torso = NATURE

    torso_key, *layer_keys = jax.random.split(key, depth + 3)
    params, size = torso.init(torso_key, task.feature_shape)
    params["out"] = {"w": jnp.zeros((size, outputs))}
    if kind != "tabular":
        params["out"]["b"] = jnp.zeros(outputs)
    if kind == "mlp":  # N(0, 1/fan-in), which the step sizes of those files are tuned for
        for layer, layer_key in zip([*params["layers"], params["out"]], layer_keys, strict=False):
            layer["w"] = jax.random.normal(layer_key, layer["w"].shape) / math.sqrt(len(layer["w"]))
    return params


def network(params: Params, task: Task, obs: jax.Array) -> jax.Array:
    """The outputs of an `init_network` for one observation."""
    torso = NATURE if params["convolutions"] else Torso((), (), "tanh")
    return dense(params["out"], torso.apply(params, task.features(obs)).reshape(-1))


# Policies: softmax for discrete actions, a diagonal Gaussian for continuous ones, or both

ILLEGAL = -1e30  # a logit: finite, so that a difference of two is not NaN


def init_spread(task: Task, deviation: float = 1.0) -> Params:
    """A Gaussian's log standard deviation, the same in every state. Empty if discrete."""
    return {} if task.discrete else {"log_std": jnp.zeros(task.actions.means) + jnp.log(deviation)}


class Softmax(distrax.Categorical):
    """distrax normalises its logits again for each use. This does so once, and not to `sample`."""

    def __init__(self, outputs: jax.Array) -> None:
        self.outputs = jnp.maximum(outputs, ILLEGAL)
        super().__init__(self.outputs)

    def entropy(self) -> jax.Array:
        return -(jnp.exp(self.logits) * self.logits).sum(-1)

    def kl_divergence(self, other_dist: Any, **options: Any) -> Any:
        if not isinstance(other_dist, Softmax):
            return super().kl_divergence(other_dist, **options)
        return (jnp.exp(self.logits) * (self.logits - other_dist.logits)).sum(-1)


class Mixed(distrax.Distribution):
    """Choices beside a Gaussian. An action is one vector of floats, with the choices first."""

    def __init__(self, choice: distrax.Distribution, gaussian: distrax.Distribution) -> None:
        self.choice = choice
        self.gaussian = gaussian

    def split(self, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen, real = jnp.split(action, [math.prod(self.choice.event_shape)], axis=-1)
        return chosen.astype(jnp.int32).reshape(*real.shape[:-1], *self.choice.event_shape), real

    @staticmethod
    def joined(chosen: jax.Array, real: jax.Array) -> jax.Array:
        return jnp.concatenate([chosen.reshape(*real.shape[:-1], -1).astype(real.dtype), real], -1)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (math.prod(self.choice.event_shape) + self.gaussian.event_shape[0],)

    def _sample_n(self, key: jax.Array, n: int) -> jax.Array:
        pairs = zip(parts(self), jax.random.split(key), strict=True)
        return self.joined(*(part.sample(seed=own, sample_shape=n) for part, own in pairs))

    def mode(self) -> jax.Array:
        return self.joined(self.choice.mode(), self.gaussian.mode())

    def log_prob(self, value: Any) -> jax.Array:
        chosen, real = self.split(value)
        return self.choice.log_prob(chosen) + self.gaussian.log_prob(real)

    def entropy(self) -> jax.Array:
        return self.choice.entropy() + self.gaussian.entropy()

    def kl_divergence(self, other_dist: Any, **options: Any) -> Any:
        pairs = zip(parts(self), parts(other_dist), strict=True)
        return sum(own.kl_divergence(other) for own, other in pairs)


def parts(policy: Any) -> tuple[Any, Any]:
    """Its choices and its Gaussian. One that it lacks is None."""
    if hasattr(policy, "gaussian"):  # a run folder's `Mixed` is a class of its own
        return policy.choice, policy.gaussian
    is_choice = isinstance(getattr(policy, "distribution", policy), distrax.Categorical)
    return (policy, None) if is_choice else (None, policy)


def action_distribution(
    outputs: jax.Array, params: Params, mask: jax.Array | None = None, span: Any = None
) -> distrax.Distribution:
    """`outputs` are logits, or means if `params` holds the entry of `init_spread`.

    `span` is `task.actions.range`. A Gaussian is measured from its centre, in units of its radius.
    """
    if isinstance(span, MixedSpan):
        logits, means = jnp.split(outputs, [span.logits], axis=-1)
        choice = action_distribution(logits, {}, mask, span.heads)
        return Mixed(choice, action_distribution(means, params, None, span.box))
    if "log_std" not in params:
        logits = outputs if mask is None else jnp.where(mask, outputs, ILLEGAL)
        if not isinstance(span, Heads):
            return Softmax(logits)
        logits = logits.reshape(*logits.shape[:-1], *span.allowed.shape)
        return distrax.Independent(Softmax(jnp.where(span.allowed, logits, ILLEGAL)), 1)
    centre, radius = span or (0, 1)
    normal = distrax.Normal(centre + radius * outputs, radius * jnp.exp(params["log_std"]))
    return distrax.Independent(normal, 1)


def action_noise(key: jax.Array, task: Task, batch: tuple[int, ...] = ()) -> jax.Array:
    """All the randomness of `sample`, so that a whole rollout's can be drawn in one call."""
    if 0 < (means := task.actions.means) < task.action_size:
        choice_key, key = jax.random.split(key)
        gumbel = jax.random.gumbel(choice_key, (*batch, task.action_size - means))
        return jnp.concatenate([gumbel, jax.random.normal(key, (*batch, means))], -1)
    draw = jax.random.gumbel if task.discrete else jax.random.normal
    return draw(key, (*batch, task.action_size))


def sample(policy: distrax.Distribution, noise: jax.Array) -> jax.Array:
    """An action of `policy`, by the Gumbel-max trick or by scaling a standard normal."""
    if isinstance(policy, Mixed):
        gumbel, normal = jnp.split(noise, [noise.shape[-1] - policy.gaussian.event_shape[0]], -1)
        return policy.joined(sample(policy.choice, gumbel), sample(policy.gaussian, normal))
    if isinstance(own := getattr(policy, "distribution", policy), distrax.Categorical):
        noise = noise if own is policy else noise.reshape(*noise.shape[:-1], *own.logits.shape[-2:])
        return jnp.argmax(getattr(own, "outputs", own.logits) + noise, axis=-1).astype(jnp.int32)
    return policy.mean() + own.scale * noise


def actor(policy_step: Callable) -> Callable[[Any, Any, Any, jax.Array], jax.Array]:
    """`act(config, state, obs, key)`: a sample of a policy that has no memory."""

    def act(config: BaseConfig, state: Any, obs: Any, key: jax.Array) -> jax.Array:
        return policy_step(config, state, None, obs)[1].sample(seed=key)

    return act


def fixed_explorer(task: Task, mask: jax.Array | None = None) -> distrax.Distribution:
    """The uniform policy, or for continuous actions a Gaussian as wide as their range.

    A uniform density on the range would miss a Gaussian's tails, and bias importance sampling.
    """
    outputs = jnp.zeros(task.action_size)
    return action_distribution(outputs, init_spread(task), mask, task.actions.range)


# Running scales. Multiplying what they see by any number changes nothing, so none adds an ε.

FIRST_SAMPLES, LEAST_BATCH = 512, 16


def inverse_root(x: jax.Array) -> jax.Array:
    """1/√x, or 0 where x is 0: what has never varied counts for nothing."""
    return jax.lax.rsqrt(jnp.where(x == 0, 1, x)) * (x != 0)


class Moments(NamedTuple):
    """The mean and variance of everything seen so far."""

    mean: jax.Array
    variance: jax.Array
    seen: jax.Array

    @classmethod
    def start(cls, shape: tuple[int, ...], seen: float = 0.0) -> Self:
        """A mean of 0 and a variance of 1, with the weight of so many samples."""
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.full((), seen, float))

    def including(self, samples: jax.Array, least_weight: Any = 0.0) -> "Moments":
        """With a `least_weight`, older samples are forgotten at that rate."""
        samples = samples.reshape(-1, *self.mean.shape)
        seen = self.seen + len(samples)
        weight = jnp.maximum(len(samples) / seen, least_weight)
        # Sums are of differences, since float32 cannot add up values that are far from zero.
        origin = jnp.where(self.seen > 0, self.mean, samples[0])
        samples -= origin
        shift = samples.mean(0)
        variance = (1 - weight) * (self.variance + weight * shift**2) + weight * samples.var(0)
        return Moments(origin + weight * shift, variance, seen)

    def scale(self, x: jax.Array) -> jax.Array:
        """Over the root mean square, which unlike the deviation is not tiny for a steady x."""
        return x * inverse_root(self.variance + self.mean**2)

    def scores(self, x: jax.Array) -> jax.Array:
        return (x - self.mean) * inverse_root(self.variance)

    def standardise(self, x: jax.Array) -> jax.Array:
        """Standard scores, clipped to ±10."""
        return self.scores(x).clip(-10, 10)


def typical(samples: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The median of each column's distinct values, and its distance to the nearer quartile.

    A sentinel counts once, however often it comes. A constant column has a distance of 0.
    """
    few = samples[:: len(samples) // 32 + 1]
    ordered = jnp.sort(jnp.vstack([few, samples.min(0)[None], samples.max(0)[None]]), 0)
    rank = jnp.cumsum(ordered > jnp.roll(ordered, 1, 0), 0)
    low = jnp.where(4 * rank <= rank[-1], ordered, -jnp.inf).max(0)
    middle, high = (jnp.where(4 * rank >= n * rank[-1], ordered, jnp.inf).min(0) for n in (2, 3))
    return middle, jnp.where(high > middle, jnp.minimum(high - middle, middle - low), middle - low)


class FeatureScale(NamedTuple):
    """Two views of each feature: its standard score, and a close-up of its first typical values.

    An outlier, or a poor policy that drifts far, widens the deviation until the first view hides
    the region that matters. The close-up is bounded, and its scale never changes.
    """

    overall: Moments
    close_mean: jax.Array
    middle: jax.Array
    spread: jax.Array
    varied: jax.Array  # for how many samples each feature has varied

    @classmethod
    def start(cls, shape: Any) -> Any:
        """For a task's `feature_shape`. If that is a dict, these are `SharedScales`."""
        if isinstance(shape, dict):
            parts = {name: cls.start(own[-1:]) for name, own in shape.items()}
            return SharedScales(
                parts, {name: cls.start(own).overall for name, own in shape.items()}
            )
        zeros = jnp.zeros(shape)
        return cls(Moments(zeros, zeros, jnp.zeros(())), zeros, zeros, zeros, zeros)

    def including(self, samples: jax.Array) -> "FeatureScale":
        samples = samples.reshape(-1, *self.middle.shape)
        mean, variance, seen = self.overall.including(samples)
        varies = variance > (jnp.finfo(mean.dtype).eps * mean) ** 2  # by more than rounding
        varied = self.varied + varies * len(samples)
        if len(samples) >= LEAST_BATCH:
            found, is_known = typical(samples), varies
        else:  # too few to sort, so wait for the moments to settle
            found, is_known = (mean, variance * inverse_root(variance)), varied >= FIRST_SAMPLES
        middle, spread = where(is_known & (self.spread == 0), found, (self.middle, self.spread))
        close = self._replace(middle=middle, spread=spread).close_up(samples)
        close_mean = self.close_mean + (close - self.close_mean).sum(0) / seen
        overall = Moments(mean, variance * varies, seen)
        return FeatureScale(overall, close_mean, middle, spread, varied)

    def scores(self, x: jax.Array) -> jax.Array:
        return self.overall.scores(x)

    def close_up(self, x: jax.Array) -> jax.Array:
        distance = (x - self.middle) * inverse_root(self.spread**2)
        return distance / (1 + jnp.abs(distance) / 4)

    def standardise(self, x: jax.Array, detail: Any = 1.0, fade_in: Any = 1.0) -> jax.Array:
        """A feature that begins to vary late fades in, since its weights were never trained."""
        both = self.overall.standardise(x) + detail * (self.close_up(x) - self.close_mean)
        was_still = fade_in * (self.overall.seen - self.varied)
        presence = self.varied / jnp.maximum(self.varied + was_still, 1)
        return both * (presence / jnp.sqrt(1 + detail**2))


class SharedScales(NamedTuple):
    """A `FeatureScale` for each array of a dict, which its items or cells share."""

    parts: dict[str, FeatureScale]
    by_place: dict[str, Moments]  # only for `scores`, since where a thing is can be what is new

    def including(self, samples: dict[str, jax.Array]) -> "SharedScales":
        parts = {name: own.including(samples[name]) for name, own in self.parts.items()}
        by_place = {name: own.including(samples[name]) for name, own in self.by_place.items()}
        return SharedScales(parts, by_place)

    def standardise(self, x: dict[str, jax.Array], *options: Any) -> dict[str, jax.Array]:
        """An entry that has no scale, such as a graph, passes as it is."""
        return x | {name: own.standardise(x[name], *options) for name, own in self.parts.items()}

    def scores(self, x: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: own.scores(x[name]) for name, own in self.by_place.items()}


class ReturnScale(NamedTuple):
    """Divides rewards by the root mean square of their running discounted sum."""

    moments: Moments
    running_sum: jax.Array  # [envs]

    @classmethod
    def start(cls, num_envs: int) -> Self:
        return cls(Moments.start(()), jnp.zeros(num_envs))

    def including(self, steps: Step, gamma: Any) -> "ReturnScale":
        """`steps` is [envs, time]."""
        goes_on = ~jnp.roll(steps.done.T, 1, 0).at[0].set(False)
        sums = recurrence(gamma * goes_on, steps.reward.T, self.running_sum)
        running_sum = jnp.where(steps.done[:, -1], 0, sums[-1])
        return self._replace(moments=self.moments.including(sums), running_sum=running_sum)

    def scale(self, reward: Any) -> jax.Array:
        return self.moments.scale(reward)


class RewardCentre(NamedTuple):
    """The mean reward, with each episode padded to the longest so far by steps that pay nothing.

    Taken off every step, the padding too, it costs each episode the same. So it favours no policy,
    whatever ends an episode, and where all are equally long it removes any offset.
    """

    recent: Moments  # of a step's reward and its span
    longest: jax.Array

    @classmethod
    def start(cls) -> Self:
        return cls(Moments.start((2,)), jnp.int32(0))

    def including(self, steps: Step, gamma: Any, rate: Any, endless: bool) -> tuple[Self, Any]:
        """Also each step's span."""
        self = self._replace(longest=jnp.maximum(self.longest, steps.age.max() + 1))
        span = self.span(steps, gamma, endless)
        pairs = jnp.stack([steps.reward, span], -1)
        recent = self.recent.including(pairs, jnp.minimum(rate * span.size, 1))
        return self._replace(recent=recent), span

    def span(self, steps: Step, gamma: Any, endless: bool) -> jax.Array:
        """What each step counts for: 1, and its discounted padding, for ever if `endless`."""
        steps_left = self.longest - steps.age - 1
        left = MAX_STEPS * steps.terminated if endless else steps_left * steps.done
        padding = gamma * (1 - gamma ** left.astype(float)) / jnp.where(gamma < 1, 1 - gamma, 1)
        return 1 + jnp.where(gamma < 1, padding, left)

    @property
    def level(self) -> jax.Array:
        return self.recent.mean[0] / self.recent.mean[1]


class RewardScale(NamedTuple):
    """Centres rewards and then scales them, so that they have no offset or unit of their own."""

    centre: RewardCentre
    returns: ReturnScale  # of the centred rewards

    @classmethod
    def start(cls, num_envs: int) -> Self:
        return cls(RewardCentre.start(), ReturnScale.start(num_envs))

    def including(
        self,
        steps: Step,
        gamma: Any,
        endless: bool,
        unit_gamma: Any = 0.95,
        centring: Any = 1.0,
        rate: Any = 5e-4,
    ) -> tuple["RewardScale", jax.Array]:
        """Also each step's offset, for `scale(reward - offset)`. `steps` is [envs, time].

        The unit is the size of a return at `unit_gamma`, so it holds still while `gamma` rises.
        """
        centre, span = self.centre.including(steps, gamma, rate, endless)
        offset = centring * centre.level * span
        returns = self.returns.including(steps._replace(reward=steps.reward - offset), unit_gamma)
        return RewardScale(centre, returns), offset

    def scale(self, reward: Any) -> jax.Array:
        return self.returns.scale(reward)

    def converted(self, x: jax.Array, earlier: "RewardScale") -> jax.Array:
        """x, which is in the unit of `earlier`, in this one's."""
        change = self.scale(1.0) * inverse_root(earlier.scale(1.0) ** 2)
        return x * jnp.where(change > 0, change, 1)


class Setback(NamedTuple):
    """Whether a run has made its episodes clearly worse than the first of each environment."""

    first: jax.Array  # of returns: their count, mean and variance
    recent: jax.Array  # the same, of about as many as there are environments
    happened: jax.Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.zeros(3), jnp.zeros(3), jnp.bool(False))

    def including(self, steps: Step, earlier: Any, errors: Any) -> "Setback":
        """`steps` is [envs, time], after so many `earlier` steps of each environment.

        The fall must be of so many standard `errors`. With 0, none counts.
        """
        envs, length = steps.done.shape
        is_first = steps.done & (steps.age == earlier + jnp.arange(length))
        first = _pooled(self.first, steps.score, is_first, envs)
        recent = _pooled(self.recent, steps.score, steps.done, envs)
        fall, variance = first[1] - recent[1], jnp.maximum(first[2], recent[2])
        is_clear = (fall > 0) & (fall**2 * envs > errors**2 * variance)
        is_known = (first[0] == envs) & (envs > 1) & (errors > 0)
        return Setback(first, recent, self.happened | (is_known & is_clear))


def _pooled(moments: jax.Array, x: jax.Array, is_new: jax.Array, most: int) -> jax.Array:
    """A count, a mean and a variance, in which the old samples weigh as at most so many."""
    (count, mean, variance), new = moments, is_new.sum()
    total = jnp.minimum(count, most) + new
    weight = new / jnp.maximum(total, 1)
    shift = jnp.where(is_new, x - mean, 0).sum() / jnp.maximum(new, 1)
    own = (jnp.where(is_new, x - mean - shift, 0) ** 2).sum() / jnp.maximum(new, 1)
    variance = (1 - weight) * (variance + weight * shift**2) + weight * own
    return jnp.stack([total, mean + weight * shift, variance])


class Tails(NamedTuple):
    """If one sample in n holds all the variance, the kurtosis is about n."""

    variance: jax.Array
    kurtosis: jax.Array
    batches: jax.Array

    @classmethod
    def start(cls) -> Self:
        return cls(*jnp.zeros(3))

    def including(self, samples: jax.Array) -> "Tails":
        squares, weight = (samples - samples.mean()) ** 2, 1 / (self.batches + 1)
        variance = self.variance + weight * (squares.mean() - self.variance)
        unit = inverse_root(variance) ** 2  # before squaring, which could overflow
        earlier = self.kurtosis * (self.variance * unit) ** 2
        kurtosis = earlier + weight * (((squares * unit) ** 2).mean() - earlier)
        return Tails(variance, kurtosis, self.batches + 1)
