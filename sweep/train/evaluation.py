"""Scoring a policy while it trains, for `--eval-episodes`."""

from typing import Any

import jax
import numpy as np

from common import Metrics, Pooled
from sweep.store.contract import Algorithm
from sweep.store.policy import Policy

CONTINUING_EVAL_STEPS = 1000
EVAL_KEY = np.uint32(2**31 + 1)


def evaluate(algorithm: Algorithm, episodes: int, updates: Any, inputs: Any, state: Any) -> Metrics:
    """On episodes of a key that no training has. A file with no `policy_step` can only sample."""
    config, seed = inputs
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(EVAL_KEY), seed), updates)
    policy = Policy(config, state, algorithm, algorithm.task(config))
    cap = CONTINUING_EVAL_STEPS if policy.task.continuing else policy.step_cap
    scores, _, is_cut, _ = policy.play(key, episodes, cap, bool(algorithm.policy_step))
    return {"eval_return": Pooled(scores.mean(), 1), "eval_cut": Pooled(is_cut.mean(), 1)}
