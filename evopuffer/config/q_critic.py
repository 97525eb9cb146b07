"""The `q_critic` section."""

from typing import Annotated

from pydantic import Field, StrictBool

from evopuffer.config.values import Count, Positive, Section

Q_CRITIC_GAMMA = 0.98
"""With so few updates, values that reach less far are learned sooner."""


class QCriticConfig(Section):
    alone: StrictBool = False
    """Train one agent by a [Q-critic](search.md#a-q-critic-for-few-steps) from the start, with no PPO or search."""
    updates_per_step: Annotated[Positive, Field(le=32)] = 0.3
    """The Q-critic's gradient steps for each env step. Its time grows in proportion."""
    replay_steps: Annotated[Count, Field(ge=1000)] = 1_000_000
    """The most steps that the replay holds. It is made smaller if it would not fit in memory."""
