"""Pure building blocks that every algorithm uses. Nothing here does I/O or starts the backend."""

from common.config import BaseConfig, SettingError, setting
from common.descent import descend, minibatches
from common.loop import Curves, Metrics, Pooled, run
from common.networks import (
    Params,
    dense,
    encode,
    init_dense,
    init_encoder,
)
from common.normalise import Moments, ReturnScale
from common.online import init_network, network
from common.policies import (
    action_distribution,
    action_noise,
    fixed_explorer,
    init_spread,
    sample,
)
from common.task import Episode, Step, Task, episode_metrics
from common.trees import select, where

__all__ = [
    "BaseConfig",
    "Curves",
    "Episode",
    "Metrics",
    "Moments",
    "Params",
    "Pooled",
    "ReturnScale",
    "SettingError",
    "Step",
    "Task",
    "action_distribution",
    "action_noise",
    "dense",
    "descend",
    "encode",
    "episode_metrics",
    "fixed_explorer",
    "init_dense",
    "init_encoder",
    "init_network",
    "init_spread",
    "minibatches",
    "network",
    "run",
    "sample",
    "select",
    "setting",
    "where",
]
