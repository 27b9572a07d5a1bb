"""Where hindsight wins, and what it costs elsewhere: docs/credit-assignment.md."""
