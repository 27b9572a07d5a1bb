"""What does not change the problem does not change what is learned."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import common
import sweep
from algos import ipg_average, ppo_gae, ppo_gru, ppo_iae, ppo_twins, shac, stream_ac, stream_ipg

PPO = (ppo_gae, ppo_twins, ppo_gru, ppo_iae)
FILES = (*PPO, stream_ac, stream_ipg, ipg_average)
PLAIN = {"reward_scale": 1.0, "reward_offset": 0.0, "obs_scale": 1.0, "obs_offset": 0.0}
PLAIN |= {"gravity": 9.81, "reach": 1.0}
SMALL_SHAC = {"num_envs": 4, "total_steps": 640, "hidden_size": 8}
DISGUISES = [
    {"reward_scale": 1e6},
    {"reward_scale": 1e-6},
    {"reward_offset": 1000.0},
    {"obs_scale": 1e-4, "obs_offset": 7.0, "gravity": -3e5},
    {"obs_scale": 1e5, "obs_offset": -1e6},
    {"reach": 100.0},
    {"reports_limit": 1.0},
]


def cases(files, names):
    """The first two files are quick tests."""
    return [
        pytest.param(module, name, marks=[pytest.mark.slow] * (module not in (ppo_gae, stream_ac)))
        for module in files
        for name in names
        if not (module is ppo_iae and name in ("Steer", "SpareMotor"))
        if not (module is ipg_average and name == "Ledge")
    ]


def limit(module):
    return {"max_steps_in_episode": 10**9} if module is ipg_average else {"reports_limit": 0.0}


def small(module, env, env_params):
    size = {"num_envs": 4, "num_steps": 16} if module in PPO else {}
    if module is shac:
        return shac.Config(env=f"tests.disguises:{env}", env_params=env_params, **SMALL_SHAC)
    settings = size | {"total_steps": 640 if size else 150, "hidden_size": 8, "hidden_layers": 1}
    return module.Config(env=f"tests.disguises:{env}", env_params=env_params, **settings)


def trained(module, config, state):
    updates = config.num_updates
    return jax.lax.fori_loop(0, updates, lambda _, state: module.update(config, state)[0], state)


@pytest.mark.parametrize(
    ("module", "env"),
    cases(FILES, ["Steer", "Ledge"]) + cases([ppo_iae], ["Nudge"]) + cases([shac], ["Steer"]),
)
def test_a_disguised_task_is_learned_step_for_step_like_the_plain_one(float64, module, env):
    @jax.jit
    def learned(config):
        state = module.init(config, jax.random.key(0))
        last = trained(module, config, state)
        return ravel_pytree(last.params)[0] - ravel_pytree(state.params)[0]

    plain = PLAIN | limit(module)
    expected = learned(small(module, env, plain))
    assert abs(expected).max() > 0.01
    for disguise in (own for own in DISGUISES if own.keys() <= plain.keys()):
        gap = abs(learned(small(module, env, plain | disguise)) - expected).max()
        is_another_problem = env == "Ledge" and "reward_offset" in disguise
        assert gap > 1e-3 if is_another_problem else gap < 1e-6, disguise


@pytest.mark.parametrize(("module", "env"), cases(FILES, ["Nudge"]))
def test_a_feature_that_was_constant_may_move_a_little(module, env):
    config = small(module, env, limit(module))
    state = jax.jit(lambda key: trained(module, config, module.init(config, key)))(
        jax.random.key(0)
    )

    def chances(x, gravity):
        return module.policy_step(config, state, None, jnp.array([x, 0, gravity]))[1].probs

    assert (chances(0.3, 9.80665) == chances(0.3, 9.81)).all()
    assert (chances(0.3, 9.81) != chances(-0.3, 9.81)).any()


@pytest.mark.parametrize("seed", range(3))
def test_a_feature_that_starts_to_vary_late_fades_in(seed):
    rng = np.random.default_rng(seed)
    level = np.float32(rng.uniform(1, 100))
    scale = common.FeatureScale.start((1,)).including(jnp.full((50_000, 1), level))
    later, sizes = level * (1 + 3e-4 * rng.normal(size=(500, 1))), []
    for _ in range(100):
        scale = scale.including(later)
        sizes.append(scale.standardise(later).std())
    assert sizes[0] < 0.1 and np.diff(sizes).max() < 0.05 and sizes[-1] > 0.5


def test_rounding_inside_a_compiled_program_is_no_variation():
    """A fused multiply-add leaves a residue where a rescaled constant is taken from itself."""

    @jax.jit
    def scale(raw, unit):
        return common.FeatureScale.start((64,)).including((raw - 1) * unit)

    raw = jnp.tile(jnp.linspace(2, 9, 64), (500, 1))
    assert not scale(raw, 1 / 5.5).varied.any()


@pytest.mark.parametrize(("module", "env"), cases(FILES[:-1], ["Nudge"]))
def test_how_an_environment_is_written_changes_nothing(float64, module, env):
    """It gains a guard that never fires and a branch, and hides its limit behind a longer one."""

    def learned(env, limit):
        config = small(module, env, {"max_steps_in_episode": limit, "reward_offset": 100.0})
        state = jax.jit(lambda key: trained(module, config, module.init(config, key)))
        return ravel_pytree(state(jax.random.key(0)).params)[0]

    np.testing.assert_allclose(learned("Rewritten", 1000), learned(env, 7), atol=1e-9)


def test_an_environment_that_is_first_made_inside_a_trace_leaves_no_tracer():

    script = """
import jax, envs
def first_step(key):
    task = envs.Task(*envs.make("FrozenLake-misc"))
    return task.step(key, task.reset(key), task.any_action)[1].reward
jax.jit(first_step)(jax.random.key(0)), first_step(jax.random.key(0))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def finals(module, env, out, steps, **settings):
    run = sweep.run(module, env=env, total_steps=steps, seeds=4, out=out, **settings)
    return run.summary["final_return"].to_numpy()


@pytest.mark.slow
@pytest.mark.parametrize("module", [ppo_gae, ppo_twins, ppo_gru, stream_ac, stream_ipg])
def test_where_the_horizon_is_part_of_the_task_the_right_policy_is_learned(
    module, tmp_path, optimised
):
    both = {"reports_limit": [0, 1]}
    assert finals(module, "tests.disguises:Harvest", tmp_path, 40_000, sweep=both).min() > 7.5


@pytest.mark.slow
@pytest.mark.parametrize("module", [ppo_gae, stream_ac, stream_ipg, ipg_average])
def test_idle_actions_and_a_long_run_lose_nothing(module, tmp_path, optimised):
    """A perfect policy is off by the wind alone, 0.16 a step. Doing nothing costs over 0.5."""
    steps = {"max_steps_in_episode": 10**9}
    for env in ("SpareMotor", "SpareButtons"):
        rewards = finals(
            module, f"tests.disguises:{env}", tmp_path / env, 400_000, env_params=steps
        )
        assert rewards.min() > -0.27, env


@pytest.mark.slow
def test_a_task_that_needs_memory_stays_solved(tmp_path, optimised):
    run = sweep.run(ppo_gru, seeds=8, total_steps=200_000, log_points=10, out=tmp_path)
    assert run.curves["return"][:, 1:].min() > 0.8 and run.curves["return"][:, -1].min() > 0.98
