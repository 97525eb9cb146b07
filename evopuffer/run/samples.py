"""What a process keeps of a generation's rollouts for the search: inputs to refit layers on, and steps to diagnose."""

from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np

from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import NetworkSpec
from evopuffer.pbt.diagnostics import RewardDecline
from evopuffer.pbt.mutation import CalibrationBatches
from evopuffer.ppo.collect import Collector
from evopuffer.ppo.decisions import decisions_of, end_to_end
from evopuffer.ppo.rollout import STEP_FIELDS, Trajectory

# These many inputs are kept for refitting a child's layers. They span the generation, because envs whose episodes are
# equally long stay in step, and one rollout then shows only one phase of an episode.
_CALIBRATION_SAMPLES = 2048
_CALIBRATION_IMAGES = 256
# Beyond this many rollouts every other one is dropped, so that memory does not grow with a generation's length.
_CALIBRATION_ROLLOUTS = 128
_RECENT_STEPS = 512


class CalibrationBuffer:
    """Keeps a sample of each member's raw inputs, spread over a generation's rollouts."""

    def __init__(self) -> None:
        self._samples: list[dict[str, list[Inputs]]] = []
        self._rollouts, self._stride = 0, 1

    def add(self, collector: Collector, planned_rollouts: int) -> None:
        is_due = self._rollouts % self._stride == 0
        self._rollouts += 1
        if not is_due:
            return
        # A limit on time may end the generation long before its planned rollouts.
        spread = min(planned_rollouts, 4 * self._rollouts, 4 * _CALIBRATION_ROLLOUTS)
        self._samples.append(
            collector.sample_inputs(-(-_CALIBRATION_SAMPLES // spread), -(-_CALIBRATION_IMAGES // spread))
        )
        if len(self._samples) > _CALIBRATION_ROLLOUTS:
            self._samples = self._samples[::2]
            self._stride *= 2

    def batches(self, position: int, specs: Mapping[str, NetworkSpec]) -> CalibrationBatches:
        batches = {
            group: Inputs._make(
                map(np.concatenate, zip(*(sample[group][position] for sample in self._samples), strict=True))
            )
            for group in (self._samples[0] if self._samples else ())
        }
        for group, inputs in batches.items():
            if history := specs[group].history:
                batches[group] = inputs._replace(
                    features=history.features(inputs.features, inputs.recurrent_state[:, 0, 0])
                )
        return batches


class RecentSteps:
    """Keeps about _RECENT_STEPS of each member's latest steps, from a few of its envs, and only what an actor reads."""

    def __init__(self, horizon: int) -> None:
        self._horizon, self._columns = horizon, -(-_RECENT_STEPS // horizon)
        self._rollouts: dict[tuple[int, str], deque[Trajectory]] = {}
        self._declines: dict[tuple[int, str], RewardDecline] = defaultdict(RewardDecline)

    def add(self, collector: Collector, position: int, specs: Mapping[str, NetworkSpec]) -> None:
        for group, spec in specs.items():
            steps = collector.trajectory(group, position, 0, self._horizon)
            fields = {name: getattr(steps, name)[:, : self._columns].copy() for name in STEP_FIELDS}
            fields["observations"] = fields["observations"][..., spec.critic_only_inputs :]
            fields |= {name: getattr(steps, name)[:0] for name in Trajectory._fields if name not in fields}
            count = -(-_RECENT_STEPS // fields["rewards"].size)
            self._rollouts.setdefault((position, group), deque(maxlen=count)).append(Trajectory(**fields))
            lengths = collector.outcomes(group).episode_steps.reshape(-1, steps.rewards.shape[1])[position]
            self._declines[position, group].add(self._rollouts[position, group][-1], lengths[: self._columns])

    def reward_decline(self, position: int) -> float:
        """Unlike the steps that are kept, this spans the generation. It is the largest of any agent group."""
        return max((decline.value for (p, _), decline in self._declines.items() if p == position), default=0.0)

    def joined(self, position: int) -> dict[str, Trajectory]:
        own = {group: parts for (p, group), parts in self._rollouts.items() if p == position}
        return {group: decisions_of(end_to_end(list(parts)), None) for group, parts in own.items()}
