"""Small tasks with known answers, on each of which an ordinary PPO silently learns wrongly."""
