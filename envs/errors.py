"""The mistakes that an environment, or a setting that it cannot take, is refused with."""

import difflib
import traceback
from collections.abc import Collection, Iterable


class SettingError(ValueError):
    """A setting that cannot run. `field` names it."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field, self.cause = field, cause


class UnknownEnvironment(ValueError):
    """The name, or one of the parameters, matches nothing, or its source does not load."""


def located(error: Exception) -> str:
    """An error's message, with the line that raised it."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    if isinstance(error, OSError | ImportError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f"{own[-1].filename}, line {own[-1].lineno}: {type(error).__name__}: {first_line}"


def hint(wrong: str, options: Iterable[str]) -> str:
    by_lower_case = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]]}?"
    return f"it has: {', '.join(by_lower_case.values()) or 'none'}"


def require_known(task: str, tasks: Collection[str], suite: str) -> None:
    if task not in tasks:
        raise UnknownEnvironment(f"{suite} has no task {task!r}; {hint(task, tasks)}")
