"""An environment bound to its parameters, with the episode bookkeeping around it."""

import contextlib
import dataclasses
import functools
import re
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from envs.errors import SettingError, located
from envs.reading import fields, guess, images, links, statements, structure
from envs.reading.actions import actions_of
from envs.reading.draws import Randomised, draws_of
from envs.reading.fields import NO_TIME_LIMIT
from envs.reading.privileged import Privileged, public
from envs.reading.resets import reset_if
from envs.reading.sampling import Values
from envs.reading.spaces import BOARD, NATURE_SIDE, Observations, observation_space

Tree = TypeVar("Tree")

MAX_STEPS = 2 * 10**9  # step counters are int32
ENDLESS = 10**6  # a task whose time limit is lower has episodes
TRIAL_STEPS, TRIAL_EPISODES = 20_000, 8  # of the random play that looks for an end
_GYMNAX_INFO = re.compile("discount|terminated|truncated|final_observation|returned_episode.*")
# An environment's score of one of these names would hide a curve or a column of ours.
_TAKEN = re.compile("(behaviour_)?return|final_return|auc|mean_reward|steps|episodes|diverged|"
                    "entropy|(policy|value)_loss|eval_return|return_so_far")  # fmt: skip
_TRIED: dict[tuple[int, str], tuple[Any, np.ndarray]] = {}  # by environment and parameters


class Episode(NamedTuple):
    """Where one environment stands."""

    obs: Any
    env_state: Any
    age: jax.Array  # steps taken so far
    score: jax.Array  # undiscounted return so far
    totals: dict[str, jax.Array] | None = None  # of the scores that are summed or averaged


class Step(NamedTuple):
    """One transition."""

    obs: Any
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array  # may be true beside `terminated`
    final_obs: Any  # what the action led to, before any reset
    age: jax.Array  # the episode's, at `obs`
    score: jax.Array  # the episode's return, this reward included
    scores: dict[str, jax.Array] | None = None  # what `info` counts as, if the episode ends here
    rates: dict[str, jax.Array] | None = None  # those that count at every step of an endless task
    info: dict[str, jax.Array] | None = None  # the environment's numbers for this one step

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class Task:
    """Built inside a trace, as `Task(*envs.make(...))`. Every method is for one environment.

    `network` decides the form of the features: flat for "mlp", an image for "cnn" and "nature",
    and a dict of arrays for "set", "grid" and "named". "auto" takes "nature" for a large image,
    and only with `structured` does it look for sets and grids. With `heads`, an action of several
    parts has logits for each part, and not for each combination. With `distances`, an item that is
    a point also has its distance from the marked items. With `privileged`, the features also hold
    what only a critic may see, and an actor must be given `for_actor(features)`. With `clock`,
    that includes how near the time limit is, and the next draw of a parameter.
    """

    def __init__(
        self,
        env: Any,
        params: Any,
        network: str = "auto",
        heads: bool = False,
        structured: bool = False,
        distances: bool = True,
        privileged: bool = False,
        clock: bool = False,
    ) -> None:
        from gymnax.environments import environment  # late: it starts JAX's backend

        params = fields.with_whole_limit(params)
        self.env, self.params = env, params
        try:
            self.action_space = env.action_space(params)
            space = observation_space(env, params)
            obs, env_state = jax.eval_shape(lambda: tuple(env.reset(jax.random.key(0), params)))
        except SettingError:
            raise
        except Exception as error:
            cause = f"it does not start as a gymnax environment does: {located(error)}"
            raise SettingError("env", cause) from error
        self.actions = actions_of(self.action_space, heads, obs)
        values = Values(env, params, functools.partial(Task, network="mlp", heads=True))
        self.observations, groups = self._read(obs, space, network, structured, values)
        self.network = network if network == "named" else self.observations.network
        self.feature_shape: Any = self.observations.shape

        self.structure: Any = None
        entries = self.observations.entries
        if groups:
            seen = self.observations, self.actions, obs
            found = structure.Structure(groups, *seen, distances, values)
            self.structure, self.actions = found, found.actions
            self.network, self.feature_shape = found.network, found.shape
        elif network == "named":
            self.feature_shape = {entry.name: entry.named_shape for entry in entries}

        more = Privileged(obs, space, env_state, self._periods if clock else [])
        self.privileged = more if privileged and more.size else None
        if self.privileged:
            more.group = structure.OTHERS if self.structure else more.group
            self.feature_shape = more.widened(self.feature_shape)

        self.discrete, self.action_size = bool(self.actions.choices), self.actions.size
        first, *others = entries
        self.num_states = (
            first.categories if first.size == first.categories and not others else None
        )

        # With gymnax's own `step` and `is_truncated`, nothing but the time limit truncates.
        stepped = env._env if isinstance(env, Randomised) else env
        self.only_limit_cuts = all(
            getattr(type(stepped), name, None) is getattr(environment.Environment, name)
            for name in ("step", "is_truncated")
        )

    def _read(
        self, obs: Any, space: Any, network: str, structured: bool, values: Values
    ) -> tuple[Observations, guess.Groups]:
        """The entries, as they are stated or guessed, and any board or sets among them."""
        may_find = network in ("set", "grid") or (structured and network == "auto")

        def settle(entries: list) -> list:
            entries = statements.applied(statements.of(self.env, self.params, obs), entries)
            entries = links.named(entries) if may_find else entries
            if network in ("mlp", "named", "set"):
                return entries
            least_side = 0 if may_find or network == "cnn" else NATURE_SIDE
            return [images.oriented(x, self.actions, least_side, values) for x in entries]

        is_dict = network in ("set", "grid", "named")
        found = Observations(obs, space, "mlp" if is_dict else network, settle=settle)
        groups = guess.find(found.entries, self.actions, network, values) if may_find else {}
        for entry in groups.get(BOARD, [found.image] if found.image and not groups else []):
            images.require_oriented(entry)
        return found, groups

    @property
    def time_limit(self) -> int:
        return int(getattr(self.params, "max_steps_in_episode", NO_TIME_LIMIT))

    @property
    def _periods(self) -> list[int]:
        """The steps after which an episode is cut short, or a parameter is drawn again."""
        periods = {self.time_limit, *(draw.every for draw in draws_of(self.env).values())}
        return sorted(period for period in periods if period and period < ENDLESS)

    @functools.cached_property
    def continuing(self) -> bool:
        """Whether it has no episodes: as its class says, or else as random play finds."""
        if self.time_limit < ENDLESS:
            return False
        if (declared := getattr(self.env, "continuing", None)) is not None:
            return bool(declared)
        params = fields.with_defaults(self.params, fields.defaults_of(self.env), _is_traced)
        known = id(self.env), repr(params)
        if known not in _TRIED:
            with jax.core.eval_context():
                lengths = Task(self.env, params, "mlp", heads=True).first_lengths()
            _TRIED[known] = self.env, lengths  # kept, so that no other gets its id
        return not _TRIED[known][1].any()

    def first_lengths(self) -> np.ndarray:
        """Of a few episodes of random play, or 0 for one that outlasts `TRIAL_STEPS`."""

        def act(carry: tuple) -> tuple:
            episode, key, steps, _ = carry
            key, action_key, env_key = jax.random.split(key, 3)
            action = self.random_action(action_key, episode.obs)
            episode, step = self._step(env_key, episode, action)
            return episode, key, steps + 1, step.done

        def length(key: jax.Array) -> jax.Array:
            start = self.reset(key), key, jnp.int32(0), jnp.bool(False)
            *_, steps, done = jax.lax.while_loop(lambda x: ~x[3] & (x[2] < TRIAL_STEPS), act, start)
            return steps * done

        with jax.core.eval_context():  # it may be asked inside a trace
            keys = jax.random.split(jax.random.key(0), TRIAL_EPISODES)
            return np.asarray(jax.jit(jax.vmap(length))(keys))

    def readings(self) -> dict[str, str]:
        """How each entry of an observation is read, in words."""
        found = {}
        for entry in self.observations.entries:
            found[entry.name] = f"one-hot in {entry.categories}" if entry.categories else "numbers"
        if self.structure:
            return found | self.structure.readings()
        if image := self.observations.image:
            found[image.name] = f"a picture of {image.described_sides}"
        return found

    def random_action(self, key: jax.Array, obs: Any) -> jax.Array:
        """Uniform over the legal actions, or over the range of continuous ones."""
        draws = jax.random.uniform(key, (self.action_size,), minval=-1)
        return self.actions.uniform(draws, self.mask(obs))

    def most_truncations(self, steps: int) -> int:
        """How many of so many steps in a row can be truncated."""
        return -(-steps // self.time_limit) if self.only_limit_cuts else steps

    def features(self, obs: Any) -> Any:
        """Observations [..., *obs] as floats [..., *feature_shape], or as a dict of those."""
        if self.structure:
            features: Any = self.structure.features(obs)
        elif self.network == "named":
            features = self.observations.named(obs)
        else:
            features = self.observations.features(obs)
        if not self.privileged:
            return features
        return self.privileged.beside(features, obs, self.observations.batch_shape(obs))

    def for_actor(self, features: Any) -> Any:
        """Features, scaled or not, with zeros for those that only a critic may see."""
        return self.privileged.hidden(features) if self.privileged else features

    def public(self, obs: Any) -> Any:
        """An observation with nothing that only a critic may see."""
        return public(obs)

    def mask(self, obs: Any) -> jax.Array | None:
        """The legal actions [..., actions], from the observation's `action_mask` if it has one."""
        if len(jax.tree.leaves(obs)) == 1:
            return None
        return self.actions.mask(obs, self.observations.batch_shape(obs))

    def strays(self, obs: Any) -> dict[str, jax.Array]:
        """For each entry that is read as categories, whether it lies outside its space."""
        return self.observations.strays(obs) | (
            self.structure.strays(obs) if self.structure else {}
        )

    def reset(self, key: jax.Array) -> Episode:
        obs, env_state = _cast_like(self.env.reset(key, self.params), self._settled_types)
        totals = dict.fromkeys(self._totalled, jnp.zeros(())) or None
        age = jnp.int32(0)
        return Episode(self._seen(obs, env_state, age), env_state, age, jnp.zeros(()), totals)

    def _seen(self, obs: Any, env_state: Any, age: jax.Array) -> Any:
        return self.privileged.seen(obs, env_state, age) if self.privileged else obs

    def reset_if(self, needed: jax.Array, key: jax.Array, episode: Episode) -> Episode:
        """A new episode if one is needed. Under `vmap`, the others do not pay for a costly one."""
        return reset_if(needed, self.reset, key, episode)

    def step(self, key: jax.Array, episode: Episode, action: jax.Array) -> tuple[Episode, Step]:
        """Act, and reset if the episode ends. A continuous action is clipped to its space."""
        episode, step = self._step(key, episode, action)
        if not (names := self._totalled):
            return episode, step
        scores, before = dict(step.scores or {}), episode.totals or {}
        if lacking := names.keys() - scores.keys():
            raise SettingError("env", f"its info has no number {lacking.pop()!r} to add up")
        totals = {name: before[name] + scores[name] for name in names}
        rates = {name: scores.pop(name) for name in names if self.continuing}
        for name in names.keys() - rates.keys():
            scores[name] = totals[name] / (step.age + 1) if names[name] else totals[name]
        totals = {name: jnp.where(step.done, 0, x) for name, x in totals.items()}
        return episode._replace(totals=totals), step._replace(scores=scores, rates=rates)

    @property
    def _totalled(self) -> dict[str, bool]:
        """The scores that the environment wants summed, and whether each is then averaged."""
        asked = [(getattr(self.env, f"{kind}_scores", ()), kind) for kind in ("summed", "averaged")]
        return {
            _own_name(x): kind == "averaged"
            for names, kind in asked
            for x in ([names] if isinstance(names, str) else names)
        }

    def _step(self, key: jax.Array, episode: Episode, action: jax.Array) -> tuple[Episode, Step]:
        step_env = self._step_and_reset_lazily if self.only_limit_cuts else self._own_step
        outcome = step_env(key, episode, self.actions.applied(action))
        obs, env_state, reward, terminated, truncated, info = outcome
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))
        age = jnp.where(terminated | truncated, 0, episode.age + 1)
        obs, env_state = _cast_like((self._seen(obs, env_state, age), env_state), episode[:2])
        reward = jnp.asarray(reward, episode.score.dtype).reshape(())
        for strayed in self.strays(episode.obs).values():
            reward = jnp.where(strayed, jnp.nan, reward)  # so that the run counts as diverged
        final_obs = self._seen(info["final_observation"], episode.env_state, episode.age + 1)
        score, own = episode.score + reward, _own_scores(info)
        outcome = (reward, terminated, truncated, _cast_like(final_obs, obs))
        step = Step(episode.obs, action, *outcome, episode.age, score, scores=own, info=own)
        return Episode(obs, env_state, age, jnp.where(step.done, 0, score), episode.totals), step

    @property
    def any_action(self) -> jax.Array:
        return self.actions.first

    @functools.cached_property
    def _settled_types(self) -> Any:
        """Those of (obs, state) after a reset, widened where a step turns whole numbers real."""

        def after_step(key: jax.Array, now: tuple) -> tuple:
            step = self.env.step_env if self.only_limit_cuts else self.env.step
            later = step(key, now[1], self.actions.applied(self.any_action), self.params)[:2]
            return jax.tree.map(_widened, now, tuple(later))

        def first(key: jax.Array) -> tuple:
            return _strongly_typed(tuple(self.env.reset(key, self.params)))

        key = jax.eval_shape(jax.random.key, 0)
        types = jax.eval_shape(first, key)
        while True:
            wider = jax.eval_shape(after_step, key, types)
            if jax.tree.leaves(wider) == jax.tree.leaves(types):  # a state may define its own ==
                return types
            types = wider

    def _own_step(self, key: jax.Array, episode: Episode, action: Any) -> tuple:
        """The environment's `step`, with five values or with six."""
        state_before = episode.env_state
        obs, state, reward, *flags, info = self.env.step(key, state_before, action, self.params)
        if len(flags) == 1 and {"final_observation", "truncated"} <= info.keys():
            cut = jnp.asarray(info["truncated"], bool)
            flags = [flags[0] & (info.get("terminated", False) | ~cut), cut]
        elif len(flags) == 1:
            done = jnp.asarray(flags[0], bool)
            terminated, last = self.past_the_limit(key, state_before, action, done, obs)
            flags, info = [terminated, done & ~terminated], {"final_observation": last, **info}
        return obs, state, reward, *flags, {"final_observation": obs, **info}

    def past_the_limit(self, key: Any, state: Any, action: Any, done: Any, obs: Any) -> tuple:
        """Whether an end is a termination, and the true last observation.

        One flag hides both, so take the step again under a limit that is one step longer.
        """
        # Where the limit sets a shape, or is not a parameter, it is part of the task.
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            limit = min(self.params.max_steps_in_episode + 1, NO_TIME_LIMIT)
            longer = dataclasses.replace(self.params, max_steps_in_episode=limit)
            last, _, _, ends, _ = self.env.step(key, state, action, longer)
            return done & jnp.asarray(ends, bool), where(done.reshape(()), last, obs)
        return done, obs

    def _step_and_reset_lazily(self, key: jax.Array, episode: Episode, action: Any) -> tuple:
        """gymnax's `step`, except that a reset is computed only where one is needed."""
        params = self.params
        stepped = self.env.step_env(jax.random.fold_in(key, 0), episode.env_state, action, params)
        final_obs, state, reward, terminated, info = stepped
        clock = getattr(state, "time", episode.age + 1)
        truncated = clock >= getattr(params, "max_steps_in_episode", NO_TIME_LIMIT)
        done = jnp.logical_or(terminated, truncated).reshape(())
        going_on = _strongly_typed((final_obs, state))

        def reset(key: jax.Array) -> tuple:
            fresh = self.env.reset_env(jax.random.fold_in(key, 1), params)
            return _cast_like(tuple(fresh), going_on)

        obs, state = reset_if(done, reset, key, going_on)
        return obs, state, reward, terminated, truncated, {**info, "final_observation": final_obs}


def where(condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _own_name(name: str) -> str:
    return f"env_{name}" if _TAKEN.fullmatch(name) else name


def _own_scores(info: dict) -> dict[str, jax.Array]:
    """The single numbers in `info`, but for gymnax's."""
    return {
        _own_name(name): jnp.asarray(value, float)
        for name, value in info.items()
        if isinstance(name, str) and not _GYMNAX_INFO.fullmatch(name)
        if isinstance(value, int | float) or getattr(value, "shape", None) == ()
        if not jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key)
    }


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _widened(now: jax.Array, later: Any) -> jax.Array:
    kinds = [jnp.bool, jnp.integer, jnp.floating]
    later = jnp.asarray(later)
    ranks = [[jnp.issubdtype(x.dtype, kind) for kind in reversed(kinds)] for x in (now, later)]
    return now.astype(later.dtype) if ranks[1] > ranks[0] else now


def _strongly_typed(tree: Any) -> Any:
    """Environments return Python numbers here and there; a loop's carry needs settled types."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def _cast_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), tree, model)
