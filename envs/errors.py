"""The mistakes that an environment, or a setting that it cannot take, is refused with."""

import traceback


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
