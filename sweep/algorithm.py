"""What `sweep` knows of an algorithm file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from common import BaseConfig, Metrics


class Algorithm(NamedTuple):
    config_type: type[BaseConfig]
    init: Callable[[Any, Any], Any]
    update: Callable[[Any, Any], tuple[Any, Metrics]]
    act: Callable[[Any, Any, Any, Any], Any]

    @property
    def default_env(self) -> str:
        return str(self.config_type.__dataclass_fields__["env"].default)

    @property
    def path(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(self.update)))
