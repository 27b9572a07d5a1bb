"""The bed of tasks for PPO's defaults, with each task's steps, split in two by kind.

The defaults may be designed on `DESIGN` alone. Whoever changes them after a look at `EXAM` must
say so in docs/defaults.md, and add new kinds to it.
"""

DESIGN = {
    "balancing": {
        "CartPole-v1": 100_000,
        "Acrobot-v1": 100_000,
        "Pendulum-v1": 200_000,
        "MountainCarContinuous-v0": 100_000,
        "LunarLander": 1_000_000,
    },
    "stock": {"LostSales": 100_000, "Perishable": 100_000},
    "grids": {
        "PixelGrid-mini": 50_000,
        "FourRooms-misc": 100_000,
        "FrozenLake-misc": 100_000,
    },
    "drifting": {"Swimmer-misc": 100_000, "experiments.drifting:SparsePointMass": 200_000},
    "delayed": {"UmbrellaChain-bsuite": 100_000, "DelayedEffect": 100_000},
}
EXAM = {
    "queues": {"Dispatch": 200_000, "AccessControl": 200_000},
    "markets": {"Storage": 200_000, "Pricing": 200_000},
    "arcade": {"Catch-bsuite": 50_000, "Breakout-MinAtar": 200_000, "Asterix-MinAtar": 200_000},
    "puzzles": {"pgx/2048": 100_000, "jumanji/Knapsack-v1": 100_000},
    "robots": {"Reacher-misc": 100_000, "PointRobot-misc": 100_000, "brax/reacher": 100_000},
}


def steps(half: dict[str, dict[str, int]]) -> dict[str, int]:
    return {task: count for kind in half.values() for task, count in kind.items()}
