"""Compare our LunarLander with Gymnasium's Box2D original.

    python benchmarks/lander_fidelity.py                 # flight, drops and fixed policies
    python benchmarks/lander_fidelity.py --run runs/NAME # score a run's policies in Box2D

Both simulators get the same terrain, push and engine noise, so episodes can be compared in pairs.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.box2d.lunar_lander import LunarLander as Box2DLander
from scipy import stats

from envs import lunar_lander
from envs.lunar_lander import EnvState, LunarLander, physics

Policy = Callable[[np.ndarray], int]

ENV = LunarLander()
PARAMS = ENV.default_params
ENDINGS = ("at rest", "crash", "out of bounds", "time limit")
_transition = jax.jit(lambda state, action, noise: ENV.transition(state, action, noise, PARAMS))
_initial_state = jax.jit(lambda heights, push: lunar_lander.initial_state(heights, push, PARAMS))
_observe = jax.jit(ENV.get_obs)
_heuristic = jax.jit(lunar_lander.heuristic)


@dataclass(frozen=True)
class Episode:
    observations: np.ndarray  # [steps + 1, 8]
    rewards: np.ndarray  # [steps]
    ending: str


@dataclass(frozen=True)
class Drop:
    """A start just above the ground, with the legs unfolded. Units are metres and seconds."""

    x: float = 10.0
    clearance: float = 0.03  # Of the lowest corner.
    angle: float = 0.0
    x_speed: float = 0.0
    fall_speed: float = 0.0
    spin: float = 0.0


def do_nothing(obs: np.ndarray) -> int:
    return 0


def heuristic(obs: np.ndarray) -> int:
    return int(_heuristic(obs))


def random_policy(seed: int) -> Policy:
    # Its own stream: `seed` alone would repeat the numbers that shape the terrain.
    rng = np.random.default_rng([seed, 1])
    return lambda obs: int(rng.integers(4))


def shaky_heuristic(seed: int) -> Policy:
    """One action in ten is random, so it lands roughly and fires its engines on the ground."""
    rng = np.random.default_rng([seed, 1])
    return lambda obs: int(rng.integers(4)) if rng.random() < 0.1 else heuristic(obs)


FIXED_POLICIES: dict[str, Callable[[int], Policy]] = {
    "random": random_policy,
    "do nothing": lambda seed: do_nothing,
    "heuristic": lambda seed: heuristic,
    "shaky heuristic": shaky_heuristic,
}


def _play(policy: Policy, obs: np.ndarray, step: Callable[[int], tuple[Any, Any, Any]]) -> Episode:
    observations, rewards, ending = [obs], [], "time limit"
    for _ in range(PARAMS.max_steps_in_episode):
        obs, reward, terminated = step(policy(observations[-1]))
        observations.append(np.asarray(obs))
        rewards.append(float(reward))
        if terminated:
            failure = "out of bounds" if abs(observations[-1][0]) >= 1 else "crash"
            ending = "at rest" if rewards[-1] > 0 else failure
            break
    return Episode(np.array(observations), np.array(rewards), ending)


def _start(seed: int, drop: Drop | None) -> tuple[EnvState, np.random.Generator]:
    """Our state after Gymnasium's `reset(seed=seed)`, and its generator at that point."""
    rng = np.random.default_rng(seed)
    heights = rng.uniform(0, physics.WORLD_HEIGHT / 2, 12).astype(np.float32)
    push = rng.uniform(-1, 1, 2).astype(np.float32)
    rng.uniform(size=2)  # Its reset takes one step, which draws engine noise.
    state = _initial_state(heights, push)
    return (state if drop is None else _place(state, *vars(drop).values())), rng


@jax.jit
def _place(
    state: EnvState,
    x: float,
    clearance: float,
    angle: float,
    x_speed: float,
    fall_speed: float,
    spin: float,
) -> EnvState:
    pose = jnp.array([x, 0, angle], jnp.float32)
    leg_angle = jnp.full(2, physics.LEG_UNFOLDED - 0.002, jnp.float32)
    legs = physics.leg_corners(pose, leg_angle).reshape(-1, 2)
    corners = jnp.concatenate([legs, physics.hull_corners(pose)])
    ground = jnp.interp(corners[:, 0], jnp.linspace(0, physics.WORLD_WIDTH, 11), state.terrain)
    body = state.body.replace(
        pose=pose.at[1].set(clearance + jnp.max(ground - corners[:, 1])),
        velocity=jnp.array([x_speed, -fall_speed, spin], jnp.float32),
        leg_angle=leg_angle,
    )
    return state.replace(body=body)


def _copy_body(body: physics.Body, box2d: Any) -> None:
    origin = np.asarray(physics.hull_origin(body.pose)).tolist()
    x, y, angle = np.asarray(body.pose).tolist()
    x_speed, y_speed, spin = np.asarray(body.velocity).tolist()
    box2d.lander.transform = (origin, angle)
    leg_centres = np.asarray(physics.leg_corners(body.pose, body.leg_angle)).mean(axis=1)
    leg_angles = angle + physics.LEG_SIDE * np.asarray(body.leg_angle)
    for leg, centre, leg_angle in zip(box2d.legs, leg_centres, leg_angles, strict=True):
        leg.transform = (centre.tolist(), float(leg_angle))
    for part in [box2d.lander, *box2d.legs]:
        centre = part.worldCenter
        part.linearVelocity = (x_speed - spin * (centre.y - y), y_speed + spin * (centre.x - x))
        part.angularVelocity = spin


def our_episode(policy: Policy, seed: int, drop: Drop | None = None) -> Episode:
    state, rng = _start(seed, drop)

    def step(action: int) -> tuple[Any, Any, Any]:
        nonlocal state
        noise = rng.uniform(-1, 1, 2).astype(np.float32)
        obs, state, reward, terminated, _ = _transition(state, action, noise)
        return obs, reward, terminated

    return _play(policy, np.asarray(_observe(state)), step)


def box2d_episode(policy: Policy, seed: int, drop: Drop | None = None) -> Episode:
    box2d = Box2DLander()
    obs, _ = box2d.reset(seed=seed)
    if drop is not None:
        state, _ = _start(seed, drop)
        _copy_body(state.body, box2d)
        obs = np.asarray(_observe(state))
        box2d.prev_shaping = None  # So the jump to the new place earns nothing.
    return _play(policy, obs, lambda action: box2d.step(action)[:3])


SIMULATORS = {"Box2D": box2d_episode, "ours": our_episode}


def flight_error(seed: int) -> tuple[np.ndarray, float]:
    """The largest errors in each observation and in reward, under random actions, until contact."""
    theirs, ours = (play(random_policy(seed), seed) for play in SIMULATORS.values())
    steps = min(len(theirs.rewards), len(ours.rewards), touchdown(theirs), touchdown(ours)) - 1
    obs_error = np.abs(theirs.observations[: steps + 1] - ours.observations[: steps + 1])
    return obs_error.max(axis=0), np.abs(theirs.rewards[:steps] - ours.rewards[:steps]).max()


def touchdown(episode: Episode) -> int:
    """The first step that ends with a leg flag on, or else the last step."""
    flagged = np.flatnonzero(episode.observations[:, 6:].any(axis=1))
    return int(flagged[0]) if len(flagged) else len(episode.rewards)


def crash_speed(play: Callable[..., Episode], drop: Drop) -> float:
    """The fall speed above which an unpowered drop on the pad crashes, by bisection."""
    safe, fatal = 0.0, 4.0
    for _ in range(8):
        speed = (safe + fatal) / 2
        crashed = play(do_nothing, 0, replace(drop, fall_speed=speed)).ending == "crash"
        safe, fatal = (safe, speed) if crashed else (speed, fatal)
    return safe


def random_drop(seed: int) -> Drop:
    """Anywhere on the terrain, at speeds on both sides of a crash."""
    rng = np.random.default_rng([seed, 2])
    return Drop(
        x=rng.uniform(2, 18),
        clearance=rng.uniform(0.05, 0.1),
        angle=rng.uniform(-0.5, 0.5),
        x_speed=rng.uniform(-1, 1),
        fall_speed=rng.uniform(0, 2.5),
        spin=rng.uniform(-0.5, 0.5),
    )


def _mean_with_interval(values: Sequence[float] | np.ndarray) -> str:
    if len(values) < 2:
        return f"{np.mean(values):.1f}"
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):.1f} ± {half_width:.1f}"


def _endings(episodes: Sequence[Episode]) -> str:
    counts = Counter(episode.ending for episode in episodes)
    return ", ".join(f"{counts[ending]} {ending}" for ending in ENDINGS if counts[ending])


def _print_pairs(theirs: Sequence[Episode], ours: Sequence[Episode]) -> None:
    for name, episodes in zip(SIMULATORS, (theirs, ours), strict=True):
        returns = _mean_with_interval([episode.rewards.sum() for episode in episodes])
        length = np.mean([len(episode.rewards) for episode in episodes])
        print(f"  {name:5}  return {returns:>14}  length {length:4.0f}  {_endings(episodes)}")
    pairs = list(zip(theirs, ours, strict=True))
    difference = _mean_with_interval([b.rewards.sum() - a.rewards.sum() for a, b in pairs])
    same = sum(a.ending == b.ending for a, b in pairs)
    print(f"  ours - Box2D {difference:>15}  same ending in {same} of {len(pairs)}")


def print_comparison(episodes: int) -> None:
    obs_errors, reward_errors = zip(*map(flight_error, range(episodes)), strict=True)
    print(f"Free flight under random actions, largest error in {episodes} episodes")
    print(f"  observations {np.max(obs_errors, axis=0).round(4)}  reward {max(reward_errors):.2f}")

    print("Fall speed that crashes (m/s)")
    for angle in (0.0, 0.05, 0.1, 0.15, 0.2, 0.3):
        speeds = (crash_speed(play, Drop(angle=angle)) for play in SIMULATORS.values())
        print("  angle {:.2f}  Box2D {:.2f}  ours {:.2f}".format(angle, *speeds))

    print("Unpowered drops on the pad: steps until at rest, metres slid")
    for drop in (
        Drop(),
        Drop(fall_speed=1.0),
        Drop(fall_speed=1.5),
        Drop(fall_speed=0.5, angle=0.1),
        Drop(fall_speed=0.5, x_speed=1.0),
        Drop(fall_speed=0.5, x_speed=2.0, x=9.2),
    ):
        row = f"  fall {drop.fall_speed}  sideways {drop.x_speed}  angle {drop.angle}"
        for name, play in SIMULATORS.items():
            episode = play(do_nothing, 0, drop)
            slid = (episode.observations[-1, 0] - episode.observations[0, 0]) * 10
            row += f"  {name} {len(episode.rewards):3} {slid:5.2f} ({episode.ending})"
        print(row)

    print("Unpowered drops anywhere on the terrain")
    _print_pairs(
        *(
            [play(do_nothing, seed, random_drop(seed)) for seed in range(episodes)]
            for play in SIMULATORS.values()
        )
    )

    for name, make_policy in FIXED_POLICIES.items():
        print(f"Policy: {name} (means with 95% intervals)")
        _print_pairs(
            *(
                [play(make_policy(seed), seed) for seed in range(episodes)]
                for play in SIMULATORS.values()
            )
        )


def _with_fresh_keys(policy: Callable[[Any, jax.Array], Any], seed: int) -> Policy:
    key = jax.random.key(seed)

    @jax.jit
    def act(obs: np.ndarray, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, action_key = jax.random.split(key)
        return policy(obs, action_key), key

    def numpy_policy(obs: np.ndarray) -> int:
        nonlocal key
        action, key = act(obs, key)
        return int(action)

    return numpy_policy


def print_transfer(folder: str, episodes: int, max_policies: int) -> None:
    import sweep

    run = sweep.load(folder)
    if run.summary["seed"].duplicated().any():
        raise SystemExit(f"{folder} holds a grid of settings; --run needs a run of one setting")
    means: dict[str, list[float]] = {name: [] for name in SIMULATORS}
    for row in run.summary.head(max_policies).itertuples():
        print(f"Seed {row.seed}: final return in training {row.final_return:.1f}")
        policy = _with_fresh_keys(run.policy(seed=int(row.seed)), int(row.seed))
        played = [[play(policy, seed) for seed in range(episodes)] for play in SIMULATORS.values()]
        _print_pairs(*played)
        for name, results in zip(SIMULATORS, played, strict=True):
            means[name].append(float(np.mean([episode.rewards.sum() for episode in results])))
    for name, values in means.items():
        print(f"Mean over {len(values)} policies, {name}: {_mean_with_interval(values)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--episodes", type=int, help="for each policy (500; with --run, 50)")
    parser.add_argument("--run", metavar="RUN_FOLDER", help="a run trained on LunarLander")
    parser.add_argument("--policies", type=int, default=10, help="most seeds of the run to score")
    args = parser.parse_args()
    if args.policies < 1 or (args.episodes is not None and args.episodes < 1):
        parser.error("--episodes and --policies must be at least 1")
    if args.run:
        print_transfer(args.run, args.episodes or 50, args.policies)
    else:
        print_comparison(args.episodes or 500)


if __name__ == "__main__":
    main()
