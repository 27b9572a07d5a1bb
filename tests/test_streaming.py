"""The two streaming files: the bounded step, a naive loop, episode ends, and learning."""

import ast
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import sweep
from algos import ipg_average, stream_ac, stream_ipg

BOTH = (stream_ac, stream_ipg)


def flat(tree):
    return ravel_pytree(tree)[0]


def history(module, config, steps):
    """The states after each of so many updates."""

    def step(state, _):
        state = module.update(config, state)[0]
        return state, state

    run = jax.jit(lambda key: jax.lax.scan(step, module.init(config, key), length=steps)[1])
    return run(jax.random.key(0))


@pytest.mark.parametrize("seed", range(20))
def test_a_step_is_bounded_whatever_the_error_and_the_trace(seed):
    rng = np.random.default_rng(seed)
    size, error, lr, kappa = 10.0 ** rng.uniform([-6, -6, -3, -1], [6, 6, 3, 2])
    trace = {"a": size * rng.normal(size=(3, 4)), "b": size * rng.normal(size=5)}
    moved = flat(
        stream_ac.bounded_step(jax.tree.map(np.zeros_like, trace), trace, -error, lr, kappa)
    )
    plain = lr * error * float(abs(flat(trace)).sum())
    assert float(abs(moved).sum()) == pytest.approx(min(plain, min(error, 1) / kappa), 1e-4)
    assert moved @ flat(trace) < 0


@pytest.mark.parametrize("module", BOTH)
def test_no_update_moves_a_network_by_more_than_one_over_kappa(module):
    config = module.Config(env="Pendulum-v1", norm_reward=False)
    states = history(module, config, 450)
    bounds = {"params": config.kappa} | ({"critic": 2.0} if module is stream_ac else {})
    for name, kappa in bounds.items():
        moves = abs(np.diff(jax.vmap(flat)(getattr(states, name)), axis=0)).sum(1)
        assert moves.max() == pytest.approx(1 / kappa, 1e-3)


@pytest.mark.parametrize("module", [*BOTH, ipg_average])
def test_the_first_observation_gives_no_larger_a_trace_than_later_ones(module):
    """It standardises to zeros. A spike there would hold the step down for thousands of updates."""
    states = history(module, module.Config(env="Pendulum-continuing"), 200)
    sizes = abs(jax.vmap(flat)(states.trace)).sum(1)
    assert 0 < sizes[0] < np.median(sizes[100:])


@pytest.mark.parametrize("module", BOTH)
def test_learning_matches_a_naive_loop(float64, module):
    """Plain arrays, with the scales from all that was seen, through both kinds of ending."""
    has_critic = module is stream_ac
    own = {"env_params": {"max_steps_in_episode": 18}} | (
        {} if has_critic else {"wander_outcomes": 2}
    )
    config = module.Config(hidden_size=5, sparsity=0.3, **own)
    task, state = module.make_task(config), module.init(config, jax.random.key(3))
    actor, unflatten = ravel_pytree(state.params)
    critic, unflatten_critic = ravel_pytree(state.critic) if has_critic else (0.0, None)

    def forward(params, x):
        for layer in params["layers"]:
            x = x @ layer["w"] + layer["b"]
            x = jnp.where(x.any(), (x - x.mean()) / jnp.sqrt(x.var() + 1e-5), 0)
            x = jnp.where(x >= 0, x, 0.01 * x)
        return x @ params["out"]["w"] + params["out"]["b"]

    @jax.jit
    @jax.grad
    def score(weights, x, action, bonus):
        log_policy = jax.nn.log_softmax(forward(unflatten(weights), x))
        return log_policy[action] - bonus * jnp.exp(log_policy) @ log_policy

    value = jax.jit(jax.value_and_grad(lambda w, x: forward(unflatten_critic(w), x)[0]))

    def inputs(x):
        if len(seen) == 1:
            return np.zeros(4)
        scores = (x - np.mean(seen, 0)) / np.std(seen, 0)
        return scores.clip(-10, 10) * (1 - 1 / len(seen)) / 2**0.5  # too soon for the close-up

    sizes = []

    def bounded(error, trace, kappa):
        sizes.append(max(abs(error), 1) * abs(trace).sum())
        fading = (0 if has_critic else config.peak_decay) ** np.arange(len(sizes))[::-1]
        return min(1, 1 / (kappa * max(fading * sizes))) * error * trace

    @jax.jit
    def next_step(state):
        _, action_key, env_key = jax.random.split(state.key, 3)
        seeing = state._replace(obs_scale=state.obs_scale.including(state.episode.obs))
        action = module.act(config, seeing, state.episode.obs, action_key)
        return task.step(env_key, state.episode, action)[1], module.update(config, state)[0]

    seen, sums, spans, total, traces, endings, longest = [], [], [], 0, [0, 0], [], 0
    for _ in range(150):
        step, state = next_step(state)
        seen.append(step.obs)
        longest = max(longest, length := int(step.age) + 1)
        spans.append(sum(config.gamma**k for k in range(1 + int(step.done) * (longest - length))))
        reward = step.reward - spans[-1] / np.mean(spans)  # every reward is 1
        sums.append(total := config.gamma * total + reward)
        now, later = inputs(step.obs), inputs(step.final_obs)
        reward /= np.sqrt(np.mean(np.square(sums))) or 1
        discount, fell = config.gamma * ~step.done, bool(step.done and length < longest)
        decay, ent_coef = config.gamma * config.lam, config.ent_coef
        if has_critic:
            estimate, gradient = value(critic, now)
            error = reward + discount * value(critic, later)[0] - estimate
            traces[1] = decay * traces[1] + gradient
            critic = critic + bounded(error, traces[1], config.critic_kappa)
        else:
            error = reward + discount * critic - critic
            critic += config.baseline_lr * error
            if sum(endings) + fell < 2:  # the reward is always 1
                ent_coef = config.wander_ent_coef
                error = error if fell else -config.wander_error
        traces[0] = decay * traces[0] + score(actor, now, step.action, ent_coef * np.sign(error))
        actor = actor + bounded(error, traces[0], config.kappa)
        if step.done:
            total, traces = 0, [0, 0]
            endings.append(fell)
        assert flat(state.trace).any() != step.done
    assert 2 < sum(endings) < len(endings)
    np.testing.assert_allclose(flat(state.params), actor, atol=1e-6)
    np.testing.assert_allclose(
        flat(state.critic if has_critic else state.baseline), critic, atol=1e-6
    )


@pytest.mark.parametrize(("params", "expected"), [({}, 10), ({"terminates_at": 1}, 1)])
def test_if_asked_a_time_limit_bootstraps_and_a_termination_does_not(params, expected):
    settings = {"gamma": 0.9, "norm_reward": False, "total_steps": 5000, "hidden_layers": 0}
    config = stream_ac.Config(
        env="tests.probes:OneState", env_params=params, bootstrap_limit=True, **settings
    )
    state, _ = jax.jit(stream_ac.train)(config, jax.random.key(0))
    assert stream_ac.value(config, state, state.critic, jnp.ones(1)) == pytest.approx(
        expected, 0.01
    )


def test_a_constant_reward_does_not_freeze_a_policy_that_has_no_critic():
    def late_movement(**settings):
        settings["env_params"] = {"max_steps_in_episode": 10**5, "goal_position": 9.0}  # no end
        config = stream_ipg.Config(env="MountainCar-v0", hidden_size=8, **settings)
        states = history(stream_ipg, config, 10_000)
        assert not states.outcomes.any()
        return abs(np.diff(jax.vmap(flat)(states.params)[-1000:], axis=0)).sum()

    assert late_movement() > 100 * late_movement(wander_outcomes=0)


@pytest.mark.parametrize("module", [stream_ipg, ipg_average])
@pytest.mark.parametrize(("warm_up", "total_steps"), [(20, 1000), (1000, 200)])
def test_a_task_that_never_ends_is_only_watched_at_first(module, warm_up, total_steps):
    config = module.Config(env="Pendulum-continuing", warm_up=warm_up, total_steps=total_steps)
    states = history(module, config, 30)
    has_moved = np.diff(jax.vmap(flat)(states.params), axis=0).any(1)
    assert not has_moved[:19].any() and has_moved[19:].all()
    assert states.peak[19] > 0


@pytest.mark.parametrize(("inputs", "kept"), [(1, 1), (4, 1), (32, 4), (100, 10)])
def test_each_unit_starts_with_a_tenth_of_its_inputs(inputs, kept):
    weights = stream_ac.sparse_weights(jax.random.key(0), (inputs, 7), 0.9)
    assert ((weights != 0).sum(0) == kept).all() and abs(weights).max() <= inputs**-0.5


def test_the_two_files_differ_only_in_what_the_critic_did():
    def definitions(module):
        body = ast.parse(inspect.getsource(module)).body
        return {node.name: ast.dump(node) for node in body if hasattr(node, "name")}

    ac, ipg = map(definitions, BOTH)
    changed = {name for name in ac if ac[name] != ipg.get(name)} - {"bounded_step"}
    assert changed == {"Config", "State", "value", "criticise", "is_stuck", "learn", "init"}


@pytest.mark.parametrize("module", BOTH)
def test_there_is_one_setting_and_memory_ignores_steps(module):
    short, long = (module.Config(total_steps=steps) for steps in (10, 10**9))
    state = jax.eval_shape(module.init, long, jax.random.key(0))
    assert state == jax.eval_shape(module.update, short, state)[0] and not module.Config.tuned


@pytest.mark.slow
@pytest.mark.parametrize("module", BOTH)
def test_it_learns_cart_pole(module, tmp_path, optimised):
    run = sweep.run(module, total_steps=150_000, seeds=4, out=tmp_path)
    assert (run.summary["final_return"] > 400).all()
