"""What a run learns about its env from every rollout, and how that changes the returns that its members learn from.

The rules belong to the run, and lag by one rollout, so that rare events are counted over all members.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, Field

from evopuffer.config.ppo import PPOConfig
from evopuffer.ppo.rewards import ReturnRules, RewardStatistics, RewardSummary, RewardTransform
from evopuffer.ppo.time_limits import EndEvidence, EndSummary

if TYPE_CHECKING:
    from evopuffer.ppo.collect import Collector


class RolloutSummary(NamedTuple):
    """One process's rollout. It travels as JSON, which turns each record into a list."""

    rewards: RewardSummary
    has_raw_rewards: bool
    ends: dict[str, EndSummary]


class EnvStatistics(BaseModel):
    """One agent group's statistics. They are of all members' steps, and the same on every process."""

    rewards: RewardStatistics = Field(default_factory=RewardStatistics)
    has_raw_rewards: bool = True
    """Whether the rewards that are learned from have been the ones that an episode's score sums."""
    truncation: EndEvidence = Field(default_factory=EndEvidence)
    termination: EndEvidence = Field(default_factory=EndEvidence)
    """This is gathered only while all episodes have one length, and says whether the critic can tell the time."""

    def bootstraps(self, config: PPOConfig) -> bool:
        choice = config.bootstrap_truncation
        return not self.truncation.is_visible if choice == "auto" else choice

    def rules(self, config: PPOConfig) -> ReturnRules:
        bootstraps = self.bootstraps(config)
        if not config.normalize_rewards:
            return ReturnRules(RewardTransform(), bootstraps)
        return ReturnRules(self.rewards.transform(bootstraps, self.termination.is_hidden), bootstraps)

    def summarize(self, collector: "Collector", group: str, config: PPOConfig) -> RolloutSummary:
        rewards = self.rewards.summarize(collector.outcomes(group), len(collector.index_map.rows))
        ends = {
            kind: evidence.summarize(collector.observed(group, terminal=evidence is self.termination))
            for kind, evidence in self._open_questions(config).items()
        }
        return RolloutSummary(rewards, collector.has_raw_rewards, ends)

    def add(self, summaries: Sequence[RolloutSummary], config: PPOConfig, steps: int) -> bool:
        """Add every process's summary of a rollout of `steps`. Return whether the scale of the returns has changed."""
        applied = self.rules(config).rewards
        for kind, evidence in self._open_questions(config).items():
            evidence.add([EndSummary(*summary.ends[kind]) for summary in summaries], steps, self.rewards.longest)
        self.rewards.add([RewardSummary(*summary.rewards) for summary in summaries], self.bootstraps(config))
        self.has_raw_rewards &= all(summary.has_raw_rewards for summary in summaries)
        return self.rewards.changes_scale(applied, self.rules(config).rewards)

    def _open_questions(self, config: PPOConfig) -> dict[str, EndEvidence]:
        """Observations are read only while they may matter, since a device has to send them to the host."""
        questions = {}
        if self.rewards.has_truncated and config.bootstrap_truncation == "auto":
            questions["truncation"] = self.truncation
        if self.rewards.has_terminated and self.rewards.has_one_length and config.normalize_rewards:
            questions["termination"] = self.termination
        return {kind: evidence for kind, evidence in questions.items() if not evidence.is_settled}
