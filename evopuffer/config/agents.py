"""The `agents` section, for envs with several."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from evopuffer.config.section import Section
from evopuffer.config.values import CodeName, Count, Nullable, Share, Text, Word, WordOrNone

RANDOM = "random"


def _names(value: Any) -> Any:
    if value is None:
        return []
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


_Sets = Annotated[
    dict[Text, Annotated[list[Text], BeforeValidator(_names)]],
    BeforeValidator(lambda value: {} if value is None else value),
]
_COMPETITIVE_ONLY = ("teams", "yardstick", "self_play", "pool_size")


class AgentsConfig(Section):
    sharing: Annotated[Literal["groups", "all", "none"], WordOrNone] = "groups"
    """Who shares a network: `groups` of agents, `all` of them, or `none`. See [multi_agent.md](multi_agent.md)."""
    groups: _Sets = Field(default_factory=dict)
    """Each group's agents, by name or by a pattern such as `archer_*`. The rest are grouped by name and spaces."""
    central_critic: StrictBool = False
    """Critics also read the env's `state()`. Actors never do."""
    mode: Annotated[Literal["cooperative", "competitive"], Word] = "cooperative"
    """A `cooperative` member plays every agent. A `competitive` one plays a team against other members."""
    reduce: Annotated[Literal["sum", "mean", "min", "max"], Word] = "sum"
    """How a team's return is made of its agents' returns."""
    teams: _Sets = Field(default_factory=dict)
    """In competition: each team's agents. By default those of one name are a team, or else each agent is."""
    yardstick: Annotated[CodeName | None, Nullable] = None
    """In competition: `random`, or `file.py:function`. Fitness is then the return against it, and not a rating."""
    self_play: Share = 0.5
    """In competition: the share of training games in which a member plays every team."""
    pool_size: Annotated[Count, Field(le=256)] = 8
    """In competition: how many past winners are kept as opponents."""

    @property
    def competes(self) -> bool:
        return self.mode == "competitive"

    @property
    def is_rated(self) -> bool:
        return self.competes and self.yardstick is None

    @model_validator(mode="after")
    def _all_take_effect(self) -> Self:
        if self.groups and self.sharing != "groups":
            raise ValueError(f"groups are given, so sharing should be groups, not {self.sharing}")
        for name in self.model_dump(exclude_defaults=True):
            if name in _COMPETITIVE_ONLY and not self.competes:
                raise ValueError(f"{name} does nothing unless mode is competitive")
        return self
