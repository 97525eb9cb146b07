"""The suite's tasks. A score is normalized so that `floor`, about random play, is 0 and `ceiling`, good play, is 1."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_ENVS = Path(__file__).parent / "envs"
_ENVPOOL = {"env.backend": "envpool", "env.kwargs": {"num_threads": 1}}


@dataclass(frozen=True)
class Task:
    env: str
    steps: int
    floor: float
    ceiling: float
    settings: Mapping[str, Any] = field(default_factory=dict)
    episodes: int = 64
    """How many greedy episodes a run's winner is scored on."""
    seeds: int = 5
    scored_on: str | None = None
    """The Gymnasium id of the env that gives the score, if that is not the env that was trained on."""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """The settings that someone who knows the task would give one agent."""

    def normalized(self, score: float) -> float:
        return (score - self.floor) / (self.ceiling - self.floor)


def _published(name: str, steps: int, floor: float, score: float, episodes: int, seeds: int = 5) -> Task:
    return Task(name, steps, floor, score, _ENVPOOL, episodes, seeds, scored_on=name)


TUNING = {
    "Pendulum": Task("native/pendulum", 30_000, -1200, -140),
    "Acrobot": Task("native/acrobot", 30_000, -500, -75),
    "SwingUp": Task(f"{_ENVS / 'swing_up.py'}:SwingUp", 100_000, 0, 440),
    "Arm": Task(f"{_ENVS / 'arm.py'}:Arm", 150_000, -90, -15),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 60_000, 0, 93, _ENVPOOL, 16),
    "LunarLander": Task("LunarLander-v3", 100_000, -200, 280, _ENVPOOL, 32),
    "HalfCheetah": Task("HalfCheetah-v5", 150_000, -300, 4000, _ENVPOOL, 8),
    "Hopper": Task("Hopper-v5", 150_000, 0, 2800, _ENVPOOL, 8),
}
"""Defaults are chosen on these tasks, with seeds below FIRST_REPORTED_SEED."""

REPORTED = {
    "CartPole": Task("native/cartpole", 20_000, 20, 500),
    "MountainCar": Task("native/mountain_car", 200_000, -200, -98),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 150_000, 0, 0.9, _ENVPOOL, 200),
    "BallInCup": Task("BallInCupCatch-v1", 80_000, 0, 950, _ENVPOOL, 8),
    "DoublePendulum": Task("InvertedDoublePendulum-v5", 60_000, 50, 9350, _ENVPOOL, 8),
    "Reacher": Task("Reacher-v5", 100_000, -43, -4, _ENVPOOL),
    "Swimmer": Task("Swimmer-v5", 100_000, 0, 280, _ENVPOOL, 8),
    "Walker2d": Task("Walker2d-v5", 200_000, 0, 3000, _ENVPOOL, 8),
}
"""Results are reported on these tasks. docs/evidence.md says which of them have informed a default, on other seeds."""

UNSUITED_TUNING = {
    "HiddenPendulum": Task("popgym:popgym-PositionOnlyPendulumEasy-v0", 100_000, 0.25, 0.9),
    "RepeatPrevious": Task("popgym:popgym-RepeatPreviousEasy-v0", 100_000, -0.5, 1),
    "LatePendulum": Task(f"{_ENVS / 'altered.py'}:late_pendulum", 100_000, -1200, -200),
    "FastMountainCar": Task(f"{_ENVS / 'altered.py'}:fast_mountain_car", 300_000, -200, -100, episodes=16),
    "Newsvendor": Task(f"{_ENVS / 'credit.py'}:Newsvendor", 60_000, -33, -4),
    "SmallOrders": Task(f"{_ENVS / 'credit.py'}:SmallOrders", 100_000, 0, 1),
    "DeepSea": Task(f"{_ENVS / 'credit.py'}:DeepSea", 100_000, 0, 0.99, episodes=8),
    "PendulumSwingup": Task("PendulumSwingup-v1", 200_000, 0, 830, _ENVPOOL, 16),
}
"""The default settings of one agent do not suit these tasks. The search's rules are chosen on them."""

_FRAMES = {"network.frame_stack": 4}
_HELD = {"network.action_repeat": 8, "ppo.epochs": 6, "ppo.critic_epochs": 4, "ppo.reuse_rollouts": 5}
_WHOLE_EPISODE = {"ppo.gamma": 0.9999, "ppo.gae_lambda": 1, "ppo.horizon": 128}

UNSUITED_REPORTED = {
    "NoisyCartPole": Task("popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0", 100_000, 0.1, 1, recipe=_FRAMES),
    "RepeatFirst": Task("popgym:popgym-RepeatFirstEasy-v0", 150_000, -0.5, 1, recipe={"network.recurrent": "lstm"}),
    "HiddenLander": Task(
        f"{_ENVS / 'altered.py'}:lander_without_velocities", 200_000, -200, 250, episodes=32, recipe=_FRAMES
    ),
    "FastAcrobot": Task(f"{_ENVS / 'altered.py'}:fast_acrobot", 200_000, -250, -75, episodes=8, recipe=_HELD),
    "Umbrella": Task(f"{_ENVS / 'credit.py'}:Umbrella", 100_000, 0.5, 1, episodes=200, recipe=_WHOLE_EPISODE),
    "SparseSwingup": Task("CartpoleSwingupSparse-v1", 300_000, 0, 800, _ENVPOOL, 8, recipe={"ppo.novelty_coef": 0.1}),
}
"""Results are reported on these too."""

PUBLISHED = {
    "HalfCheetah-v5": _published("HalfCheetah-v5", 500_000, -300, 5800, 8),
    "Hopper-v5": _published("Hopper-v5", 500_000, 0, 2600, 16),
    "Walker2d-v5": _published("Walker2d-v5", 700_000, 0, 3600, 16, seeds=3),
    "Ant-v5": _published("Ant-v5", 1_000_000, 0, 3300, 16, seeds=3),
    "Reacher-v5": _published("Reacher-v5", 400_000, -43, -4.1, 200),
    "BipedalWalker-v3": _published("BipedalWalker-v3", 1_000_000, -100, 288, 16),
    "LunarLander-v3": _published("LunarLander-v3", 300_000, -200, 242, 50),
    "Pendulum-v1": _published("Pendulum-v1", 50_000, -1200, -172, 100),
}
"""On these tasks, a normalized score of 1 is a published score of hand-tuned PPO."""

FAILURES = {
    "Swimmer-v5": _published("Swimmer-v5", 1_000_000, 0, 280, 8),
    "MountainCarContinuous-v0": _published("MountainCarContinuous-v0", 200_000, 0, 88, 16),
}
"""Usual PPO settings fail on these tasks. A normalized score of 1 is about that of RL Zoo's tuned PPO."""


def _few_steps(*names: str) -> dict[str, Task]:
    settings = _ENVPOOL | {"env.wrappers": [{"action_repeat": 2}]}
    return {f"{name}-v1": Task(f"{name}-v1", 50_000, 0, 1000, settings, episodes=16, seeds=3) for name in names}


FEW_STEPS_TUNING = _few_steps(
    "CartpoleBalanceSparse", "CheetahRun", "FingerSpin", "PendulumSwingup", "ReacherHard", "WalkerWalk"
)
FEW_STEPS_REPORTED = _few_steps(
    "BallInCupCatch", "CartpoleBalance", "CartpoleSwingupSparse", "FingerTurnEasy", "HopperHop", "WalkerRun"
)
"""These twelve are dm_control's, at the 100,000 steps of the simulator for which off-policy scores are published."""

GROUPS = {
    "tuning": TUNING,
    "reported": REPORTED,
    "unsuited_tuning": UNSUITED_TUNING,
    "unsuited_reported": UNSUITED_REPORTED,
    "published": PUBLISHED,
    "failures": FAILURES,
    "few_steps_tuning": FEW_STEPS_TUNING,
    "few_steps_reported": FEW_STEPS_REPORTED,
}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}
FIRST_REPORTED_SEED = 200
