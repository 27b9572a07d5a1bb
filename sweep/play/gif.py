"""An episode as a GIF, from an environment's `draw`."""

import io
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sweep.store import files
from sweep.store.policy import Policy

MOST_FRAMES = 1000
NO_DRAW = "has no draw(state, params) method that gives a picture, so there is no GIF"


class NoPicture(Exception):
    """Its message follows the environment's name."""


def write(path: Path, policy: Policy, key: jax.Array, max_steps: int, greedy: bool) -> None:
    from PIL import Image  # late: every command imports this module

    if not hasattr(policy.task.env, "draw"):
        raise NoPicture(NO_DRAW)
    task, frames, step = policy.task, list[Image.Image](), jax.jit(policy.advance, static_argnums=1)
    rollout = jax.jit(policy.start)(key)
    while not rollout.ended and len(frames) < min(max_steps, MOST_FRAMES):
        try:
            picture = np.asarray(_draw(task.env, rollout.episode.env_state, task.params))
            if picture.dtype != np.uint8 or picture.ndim < 2:
                raise ValueError(f"it gave {picture.dtype} of shape {picture.shape}")
            frames.append(Image.fromarray(picture))
        except Exception as error:  # its `draw` may be of cards or lots, and take anything
            raise NoPicture(f"{NO_DRAW} ({type(error).__name__}: {error})") from error
        rollout = step(rollout, greedy)
    milliseconds = int(np.clip(6000 / len(frames), 20, 200))  # a short episode plays slowly
    options, file = {"append_images": frames[1:], "duration": milliseconds, "loop": 0}, io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, **options)
    files.export(path.parent, {path.name: file.getvalue()})


def _draw(env: Any, state: Any, params: Any) -> np.ndarray:
    """A gymnax wrapper passes `draw` on to its environment, but not that environment's state."""
    if hasattr(type(env), "draw") or not hasattr(env, "_env"):
        return env.draw(state, params)
    return _draw(env._env, getattr(state, "env_state", state), params)
