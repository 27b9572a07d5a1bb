"""A package, because a dependency of the suites installs one of the same name."""
