"""The mistakes that an environment, or a setting that it cannot take, is refused with."""


class SettingError(ValueError):
    """A setting that cannot run. `field` names it."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field, self.cause = field, cause


class UnknownEnvironment(ValueError):
    """The name, or one of the parameters, matches nothing, or its source does not load."""
