"""Training a grid: its checks, waves, devices and progress."""
