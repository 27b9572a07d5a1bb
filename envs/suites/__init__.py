"""Adapters for other suites, one a file. Each has `make(task)`, and imports its package itself."""
