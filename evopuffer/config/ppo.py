"""The `ppo` section: the settings that the search starts on."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import StrictBool

from evopuffer.config.section import Section
from evopuffer.config.values import (
    Count,
    Epochs,
    NonNegative,
    Nullable,
    Positive,
    Schedule,
    SequenceLength,
    Share,
)


class PPOConfig(Section):
    learning_rate: Schedule = (2e-3, 0.0)
    """Adam's step size: a number, or `[start, end]` for a linear schedule over the run."""
    gamma: Share = 0.99
    """Discount factor."""
    gae_lambda: Share = 0.95
    """Trace decay of the advantage estimate."""
    horizon: Count = 128
    """Steps per env per rollout."""
    minibatch_size: Count = 128
    """Samples per gradient step, at most a whole rollout."""
    epochs: Epochs = 6
    """Passes over each rollout."""
    sequence_length: SequenceLength = 16
    """With an LSTM: how many steps in a row are learned from together, and so how far back a gradient reaches."""
    clip_range: Schedule = 0.2
    """How far the probability ratio may leave 1: a number or `[start, end]`."""
    value_clip_range: Annotated[Schedule | None, Nullable] = None
    """How far a value may move in one update: a number, `[start, end]`, or `null` for no limit."""
    entropy_coef: NonNegative = 1e-3
    """Weight of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """Weight of the value loss, which is half the squared error."""
    max_grad_norm: Annotated[Positive | None, Nullable] = 0.5
    """Limit on the norm of a member's whole gradient. `null` turns it off."""
    target_kl: Annotated[Positive | None, Nullable] = 0.05
    """A member's update stops at the first minibatch whose KL estimate exceeds this. `null` turns it off."""
    normalize_observations: StrictBool = True
    """Standardize Box observations by the member's running mean and variance."""
    normalize_rewards: StrictBool = True
    """Divide rewards by the running deviation of the member's discounted return."""

    def with_genes(self, genes: Mapping[str, float]) -> Self:
        """A gene takes its setting's place. For a schedule it is the start, and scales the end with it."""

        def setting(old: Any, gene: float) -> Any:
            return (gene, gene * old[1] / old[0]) if isinstance(old, tuple) else gene

        return self.model_copy(update={name: setting(getattr(self, name), gene) for name, gene in genes.items()})
