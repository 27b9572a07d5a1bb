"""ppo.py against a naive PPO in NumPy, and ppo_gae.py against ppo.py."""

from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import common
import sweep
from algos import ppo, ppo_gae
from experiments import long_runs, setback
from experiments.departures import OFF, SWITCHES
from experiments.structure.ablation import CHANGES
from experiments.worlds import critic

SMALL = {"num_envs": 2, "num_steps": 12, "num_minibatches": 3, "update_epochs": 2, "lr": 0.02}
SMALL |= {"hidden_size": 5, "total_steps": 96, "clip_coef": 0.03}
SHORT = {"max_steps_in_episode": 17}


class Running:
    """Gymnasium's running mean and variance."""

    def __init__(self):
        self.mean, self.variance, self.count = 0.0, 1.0, 1e-4

    def add(self, batch):
        total, shift = self.count + len(batch), batch.mean(0) - self.mean
        squares = self.variance * self.count + batch.var(0) * len(batch)
        self.variance = (squares + shift**2 * self.count * len(batch) / total) / total
        self.mean, self.count = self.mean + shift * len(batch) / total, total


class NaivePPO:
    """One sample at a time, with derivatives by hand. It shares only random draws with ppo.py."""

    def __init__(self, config, state):
        self.config, self.task = config, ppo.make_task(config)
        weights, self.unflatten = ravel_pytree(state.params)
        self.weights, self.episodes, self.key = np.array(weights), state.episodes, state.key
        self.first_moment = self.second_moment = self.adam_steps = self.updates = 0
        self.seen, self.returns, self.discounted = Running(), Running(), np.zeros(config.num_envs)
        self.seen.add(np.array(self.episodes.obs))
        self.step = jax.jit(jax.vmap(self.task.step))
        self.ends, self.ratio_clips, self.value_clips, self.gradient_clips = 0, 0, 0, 0

    def inputs(self):
        obs = np.array(self.episodes.obs)
        scores = np.clip((obs - self.seen.mean) / np.sqrt(self.seen.variance + 1e-8), -10, 10)
        return scores if self.config.norm_obs else obs

    @staticmethod
    def forward(layers, x):
        first = np.tanh(x @ layers[0]["w"] + layers[0]["b"])
        second = np.tanh(first @ layers[1]["w"] + layers[1]["b"])
        return second @ layers[2]["w"] + layers[2]["b"], [x, first, second]

    @staticmethod
    def backward(layers, inputs, slope, sums):
        for layer, x, total in reversed([*zip(layers, inputs, sums, strict=True)]):
            total["w"] += np.outer(x, slope)
            total["b"] += slope
            slope = (layer["w"] @ slope) * (1 - x**2)

    def log_prob(self, params, outputs, action):
        if self.task.discrete:
            return outputs[action] - np.log(np.exp(outputs).sum())
        scores = (action - outputs) / np.exp(params["log_std"])
        return (-(scores**2) / 2 - params["log_std"] - np.log(2 * np.pi) / 2).sum()

    def collect(self, key):
        config, params = self.config, jax.tree.map(np.array, self.unflatten(self.weights))
        shape, (noise_key, env_key) = (config.num_steps, config.num_envs), jax.random.split(key)
        noises = np.array(common.action_noise(noise_key, self.task, shape))
        streams = [[] for _ in range(config.num_envs)]
        for noise, keys in zip(noises, jax.random.split(env_key, shape), strict=True):
            x = self.inputs()
            outputs = self.forward(params["actor"], x)[0]
            if self.task.discrete:
                actions = (outputs + noise).argmax(1)
            else:
                actions = outputs + np.exp(params["log_std"]) * noise
            self.episodes, step = self.step(keys, self.episodes, actions)
            self.seen.add(np.array(self.episodes.obs))
            reward, done = np.array(step.reward), np.array(step.terminated | step.truncated)
            self.discounted[np.array(step.terminated)] = 0
            self.discounted = config.gamma * self.discounted + reward
            self.returns.add(self.discounted)
            self.ends += done.sum()
            if config.norm_reward:
                reward = np.clip(reward / np.sqrt(self.returns.variance + 1e-8), -10, 10)
            for env, stream in enumerate(streams):
                row = {"x": x[env], "action": actions[env], "reward": reward[env]}
                row["log_prob"] = self.log_prob(params, outputs[env], actions[env])
                row["value"] = self.forward(params["critic"], x[env])[0][0]
                stream.append(row | {"done": done[env]})
        for stream, x in zip(streams, self.inputs(), strict=True):
            later, advantage = self.forward(params["critic"], x)[0][0], 0
            for row in reversed(stream):
                discount = 0 if row["done"] else config.gamma
                error = row["reward"] + discount * later - row["value"]
                row["advantage"] = advantage = error + discount * config.gae_lambda * advantage
                later = row["value"]
        return [row for stream in streams for row in stream]

    def gradient(self, rows):
        config, params = self.config, jax.tree.map(np.array, self.unflatten(self.weights))
        sums, clip = jax.tree.map(np.zeros_like, params), config.clip_coef
        raw = np.array([row["advantage"] for row in rows])
        for row, advantage in zip(rows, (raw - raw.mean()) / (raw.std(ddof=1) + 1e-8), strict=True):
            outputs, inputs = self.forward(params["actor"], row["x"])
            ratio = np.exp(self.log_prob(params, outputs, row["action"]) - row["log_prob"])
            is_clipped = ratio > 1 + clip if advantage > 0 else ratio < 1 - clip
            self.ratio_clips += is_clipped
            push = 0 if is_clipped else -ratio * advantage
            if self.task.discrete:
                chances = np.exp(outputs) / np.exp(outputs).sum()
                slope = push * (np.eye(len(chances))[row["action"]] - chances)
                slope += config.ent_coef * chances * (np.log(chances) - chances @ np.log(chances))
            else:
                scores = (row["action"] - outputs) / np.exp(params["log_std"])
                slope = push * scores / np.exp(params["log_std"])
                sums["log_std"] += push * (scores**2 - 1) - config.ent_coef
            self.backward(params["actor"], inputs, slope, sums["actor"])

            value, inputs = self.forward(params["critic"], row["x"])
            target, change = row["value"] + row["advantage"], value[0] - row["value"]
            held = row["value"] + np.clip(change, -clip, clip)
            if abs(change) > clip and abs(held - target) > abs(value[0] - target):
                self.value_clips += 1
            else:
                slope = config.vf_coef * (value - target)
                self.backward(params["critic"], inputs, slope, sums["critic"])
        return np.array(ravel_pytree(sums)[0]) / len(rows)

    def update(self):
        config = self.config
        self.key, rollout_key, shuffle_key = jax.random.split(self.key, 3)
        rows = self.collect(rollout_key)
        lr = config.lr * (1 - self.updates * len(rows) / config.total_steps)
        passes = config.update_epochs, config.num_minibatches
        for indices in np.array(common.minibatches(shuffle_key, len(rows), *passes)):
            gradient = self.gradient([rows[index] for index in indices])
            if (norm := np.linalg.norm(gradient)) > config.max_grad_norm:
                gradient *= config.max_grad_norm / norm
                self.gradient_clips += 1
            self.adam_steps += 1
            self.first_moment = 0.9 * self.first_moment + 0.1 * gradient
            self.second_moment = 0.999 * self.second_moment + 0.001 * gradient**2
            mean = self.first_moment / (1 - 0.9**self.adam_steps)
            size = np.sqrt(self.second_moment / (1 - 0.999**self.adam_steps))
            self.weights = self.weights - lr * mean / (size + 1e-5)
        self.updates += 1


@pytest.mark.parametrize(("env", "scales"), [("CartPole-v1", False), ("Pendulum-v1", True)])
def test_its_updates_are_those_of_a_naive_ppo(float64, env, scales):
    config = ppo.Config(env=env, env_params=SHORT, norm_obs=scales, norm_reward=scales, **SMALL)
    state = jax.jit(ppo.init)(config, jax.random.key(0))
    naive, update = NaivePPO(config, state), jax.jit(ppo.update)
    for _ in range(config.num_updates):
        state = update(config, state)[0]
        naive.update()
        np.testing.assert_allclose(ravel_pytree(state.params)[0], naive.weights, atol=1e-7)
    assert min(naive.ends, naive.ratio_clips, naive.value_clips, naive.gradient_clips) > 0


def test_its_rewards_are_scaled_as_gymnasium_scales_them(float64):
    rng = np.random.default_rng(0)
    script = [(rng.normal(1), *(rng.random(2) < 0.1)) for _ in range(60)]

    class Scripted(gymnasium.Env):
        def step(self, action):
            return None, *script[action], {}

    config = ppo.Config(num_envs=1, norm_reward=True, hidden_size=1)
    theirs = gymnasium.wrappers.NormalizeReward(Scripted(), gamma=config.gamma)
    state = jax.jit(ppo.init)(config, jax.random.key(0))
    for index, outcome in enumerate(script):
        step = common.Step(None, None, *(np.array([x]) for x in outcome), None, None, None)
        state, reward = ppo.scale_reward(config, state, step)
        assert reward[0] == pytest.approx(np.clip(theirs.step(index)[1], -10, 10), rel=1e-5)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_with_every_departure_off_ppo_gae_is_ppo(float64, env):
    plain = ppo.Config(env=env, env_params=SHORT, **SMALL)
    off = OFF | dict.fromkeys(SWITCHES, False)
    assert all(value == getattr(plain, name, value) for name, value in off.items())
    config = ppo_gae.Config(**vars(plain) | off)

    def as_ppo_has_them(params):
        actor = [*params["torso"]["layers"], params["actor"]]
        critic = [*params["critic_torso"]["layers"], params["critic"]]
        spread = {name: params[name] for name in params.keys() & {"log_std"}}
        return {"actor": actor, "critic": critic} | spread

    @jax.jit
    def both(key):
        ours = ppo_gae.init(config, key)
        theirs = ppo.init(plain, key)._replace(params=as_ppo_has_them(ours.params))
        ours = common.advance(ppo_gae.update, config, ours, config.num_updates)[0]
        last = common.advance(ppo.update, plain, theirs, plain.num_updates)[0]
        return [ravel_pytree(x)[0] for x in (as_ppo_has_them(ours.params), last[0], theirs[0])]

    found, expected, first = both(jax.random.key(0))
    assert abs(expected - first).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_every_departure_has_a_row_in_the_ablation():
    own = ppo_gae.Config.field_types().keys() - ppo.Config.field_types().keys()
    networks = {"encoder_size", "activation", "shared_torso", "compute_dtype"}
    structured = {name for _, changes in CHANGES.values() for change in changes for name in change}
    at_rest = {"adam_eps", "init_std", "bootstrap_limit"}  # their defaults are what ppo.py does
    ablated = OFF.keys() | SWITCHES.keys() | structured | critic.ABLATED.keys()
    ablated |= setback.OFF.keys() | {*long_runs.ABLATED}
    assert own - networks - at_rest - {"centre_rate"} <= ablated


def test_it_stays_short_and_has_no_tuned_row():
    assert len(Path(ppo.__file__).read_text().splitlines()) <= 260 and not ppo.Config.tuned


@pytest.mark.slow
def test_its_defaults_learn_cart_pole(tmp_path, optimised):
    assert sweep.run(ppo, seeds=4, out=tmp_path).summary["final_return"].min() > 440
