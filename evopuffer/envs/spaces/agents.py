"""The agent spec: an env's agents, which of them share a network or form a team, and each group's codecs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.config.sections import AgentsConfig
from evopuffer.envs.spaces.actions import MASK_KEY, ActionBounds, ActionCodec
from evopuffer.envs.spaces.observations import ImageLayout, ObservationCodec
from evopuffer.envs.spaces.structure import leaves
from evopuffer.errors import ConfigError, suggestion

MaskOrigin = Literal["observation", "info", "method", "none"]

SINGLE_AGENT_GROUP = "agent"
"""The name of a single-agent env's one group."""

Difference = tuple[str, object, object]
"""A difference is the name of what differs, our value and the other's value."""


class Codecs:
    """The observation and action codecs that connect an env to a network. They are saved with a policy."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        bounds: ActionBounds = "rescale",
        mask_origin: MaskOrigin = "none",
        layout: ImageLayout = "auto",
        state_size: int = 0,
        action_scale: float | None = None,
    ) -> None:
        """For a central critic, `state_size` floats of the env's global state come before each observation."""
        self.mask_origin = mask_origin
        self.state_size = state_size
        self._lay_out(observation_space, layout, ())
        self.actions = ActionCodec(action_space, bounds, action_scale)
        self.head = self.actions.head
        self.mask_size = 0 if mask_origin == "none" else self.head.logits
        self.row_size = state_size + self.observations.size

    @property
    def critic_size(self) -> int:
        """How many floats at the start of a row only the critic reads."""
        return self.row_size - self.actor_observations.size

    @property
    def normalized_size(self) -> int:
        """How many floats at the start of a row are standardized."""
        return self.state_size + self.observations.normalized_size

    def hide_from_actor(self, keys: Sequence[str]) -> None:
        """Give these keys of the observation to the critic alone. This has to come before any row is written."""
        observations = self.observations
        for image in (image for image in observations.image_fields if image.path and image.path[0] in keys):
            raise ConfigError(f"network.critic_only takes no images, and {image.name} is one")
        if keys and set(keys) >= set(getattr(observations.read_space, "spaces", ())):
            raise ConfigError("network.critic_only leaves the actor nothing to read")
        self._lay_out(observations.space, observations.layout, tuple(sorted(keys)))

    def _lay_out(self, space: Space[Any], layout: ImageLayout, critic_only: tuple[str, ...]) -> None:
        # The network does not read the mask: it seldom adds to the rest of the observation, and can be far wider.
        has_other_keys = isinstance(space, spaces.Dict) and len(space) > 1
        unread = [MASK_KEY] if self.mask_origin == "observation" and has_other_keys else []
        self.critic_only = critic_only
        self.observations = self.actor_observations = ObservationCodec(space, layout, unread, critic_only)
        if critic_only:
            self.actor_observations = ObservationCodec(space, layout, [*unread, *critic_only])

    def difference(self, other: "Codecs") -> tuple[str, object, object] | None:
        """Return the first difference that makes a network for these codecs unusable with `other`, or None."""
        if not is_same_space(self.observations.space, other.observations.space):
            return "observation space", self.observations.space, other.observations.space
        if not is_same_space(self.actions.space, other.actions.space):
            return "action space", self.actions.space, other.actions.space
        if self.head.dimensions and self.actions.bounds != other.actions.bounds:
            return "env.action_bounds", self.actions.bounds, other.actions.bounds
        if self.head.dimensions and self.actions.scale != other.actions.scale:
            return "env.action_scale", self.actions.scale, other.actions.scale
        if self.mask_origin != other.mask_origin:
            return "env.action_mask", self.mask_origin, other.mask_origin
        if self.state_size != other.state_size:
            return "central critic's state size", self.state_size, other.state_size
        if self.critic_only != other.critic_only:
            return "network.critic_only", list(self.critic_only), list(other.critic_only)
        ours, theirs = (
            [(image.path, image.channels_last) for image in codecs.observations.image_fields]
            for codecs in (self, other)
        )
        return ("env.image_layout", self.observations.layout, other.observations.layout) if ours != theirs else None


@dataclass(frozen=True)
class AgentSpec:
    codecs: Mapping[str, Codecs]
    """Each agent group has its own codecs."""
    agents: Mapping[str, str] = field(default_factory=dict)
    """This maps each agent to its group, in the order of an env copy's rows. It is empty for a single-agent env."""
    teams: Sequence[int] = ()
    """In competition, this holds each agent's team number."""

    @classmethod
    def single_agent(cls, codecs: Codecs) -> Self:
        return cls({SINGLE_AGENT_GROUP: codecs})

    @property
    def has_images(self) -> bool:
        return any(codecs.observations.images for codecs in self.codecs.values())

    @property
    def is_multi_agent(self) -> bool:
        return bool(self.agents)

    @property
    def size(self) -> int:
        """The number of buffer rows per env copy, which is one per agent."""
        return len(self.agents) or 1

    @property
    def team_count(self) -> int:
        return max(self.teams, default=0) + 1

    @property
    def first_codecs(self) -> Codecs:
        """The first group's codecs, for callers that need only what all agents have in common."""
        return next(iter(self.codecs.values()))

    def group_mask(self, group: str) -> NDArray[np.bool_]:
        """Return a mask over an env copy's rows that marks the agents in `group`."""
        return np.array([agent_group == group for agent_group in self.agents.values()] or [True])

    def rows_of(self, group: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Select the rows of `group` from `rows`, whose last axis must hold whole env copies."""
        return np.ascontiguousarray(rows[..., np.tile(self.group_mask(group), rows.shape[-1] // self.size)])

    def draw_noise(self, rng: np.random.Generator, steps: int, envs: int) -> NDArray[np.float32]:
        """Return action noise for every agent, as [steps, the rows of `envs` env copies, the widest action]."""
        heads = {group: codecs.head for group, codecs in self.codecs.items()}
        noise = np.zeros((steps, envs, self.size, max(head.action_size for head in heads.values())), np.float32)
        for group, head in heads.items():
            is_in = self.group_mask(group)
            noise[:, :, is_in, : head.action_size] = head.draw_noise(rng, (steps, envs, int(is_in.sum())))
        return noise.reshape(steps, envs * self.size, -1)

    @property
    def critic_only(self) -> list[str]:
        return sorted({key for codecs in self.codecs.values() for key in codecs.critic_only})

    def hide_from_actors(self, keys: Sequence[str]) -> None:
        """Apply `network.critic_only`. Each key has to be in the observation of some group."""
        read = {group: codecs.observations.read_space for group, codecs in self.codecs.items()}
        known = {group: list(space) if isinstance(space, spaces.Dict) else [] for group, space in read.items()}
        names = [str(key) for group_keys in known.values() for key in group_keys]
        for key in (key for key in keys if not any(key in group_keys for group_keys in known.values())):
            has = f"has only the keys {', '.join(names)}.{suggestion(key, names)}" if names else "is no Dict"
            raise ConfigError(f"network.critic_only has '{key}', but the observation {has}")
        for group, codecs in self.codecs.items() if keys else ():
            codecs.hide_from_actor([key for key in keys if key in known[group]])

    def check_fits(self, env: "AgentSpec", holder: str, env_id: str) -> None:
        """Raise ConfigError unless the env matches. `holder` names what was saved with this spec, as "the policy"."""
        if difference := self.difference(env):
            what, ours, theirs = difference
            raise ConfigError(f"{holder} is for the {what} {ours}, but '{env_id}' has {theirs}")

    def difference(self, other: "AgentSpec") -> Difference | None:
        """Return the first difference that makes networks for this spec unusable with `other`, or None."""
        if list(self.agents) != list(other.agents):
            return "agents", list(self.agents) or "[one]", list(other.agents) or "[one]"
        if self.agents != other.agents:
            return "agent groups", dict(self.agents), dict(other.agents)
        return next(filter(None, (ours.difference(other.codecs[group]) for group, ours in self.codecs.items())), None)


def agent_spec_of(codecs: Mapping[str, Codecs], config: AgentsConfig) -> AgentSpec:
    """Group the agents and form their teams as the config says. `codecs` has one entry per agent."""
    agents = list(codecs)
    if config.sharing == "groups":
        groups = _infer_groups(_match_agents(config.groups, agents, "agents.groups"), codecs)
    else:
        groups = {agent: "agents" if config.sharing == "all" else agent for agent in agents}
    first_agents: dict[str, str] = {}
    for agent, group in groups.items():
        if difference := codecs[first_agents.setdefault(group, agent)].difference(codecs[agent]):
            setting = "agents.sharing is all" if config.sharing == "all" else f"agents.groups.{group} has both"
            raise ConfigError(
                f"'{first_agents[group]}' and '{agent}' cannot share a network, though {setting}: "
                "they have the {} {} and {}".format(*difference)
            )
    teams = _teams(config, agents) if config.competes else ()
    return AgentSpec({group: codecs[first] for group, first in first_agents.items()}, groups, teams)


def is_same_space(one: Space[Any], other: Space[Any]) -> bool:
    def identity(space: Space[Any]) -> list[Any]:
        # A Discrete's dtype is not stored, and makes no difference to a network.
        return [
            (path, (int(leaf.n), int(leaf.start)) if isinstance(leaf, spaces.Discrete) else leaf)
            for path, leaf in leaves(space)
        ]

    return identity(one) == identity(other)


def _match_agents(patterns_by_name: Mapping[str, Sequence[str]], agents: Sequence[str], setting: str) -> dict[str, str]:
    found: dict[str, str] = {}
    known = f"The agents are {', '.join(agents[:12])}{', ...' * (len(agents) > 12)}."
    for name, patterns in patterns_by_name.items():
        if not patterns:
            raise ConfigError(f"{setting}.{name} names no agent. {known}")
        for pattern in patterns:
            matches = [pattern] if pattern in agents else [agent for agent in agents if fnmatchcase(agent, pattern)]
            if not matches:
                raise ConfigError(f"{setting}.{name}: '{pattern}' names no agent.{suggestion(pattern, agents)} {known}")
            for agent in matches:
                if found.setdefault(agent, name) != name:
                    raise ConfigError(f"{setting} puts '{agent}' in both {found[agent]} and {name}")
    return found


def _infer_groups(given: Mapping[str, str], codecs: Mapping[str, Codecs]) -> dict[str, str]:
    """Group the other agents by name stem and spaces. A further group of one stem is named after its first agent."""
    groups = dict(given)
    first_agents = dict[str, str]()
    for agent in (agent for agent in codecs if agent not in given):
        alike = (
            group
            for group, first in first_agents.items()
            if _stem(first) == _stem(agent) and not codecs[first].difference(codecs[agent])
        )
        if (group := next(alike, None)) is None:
            group = agent if _stem(agent) in groups.values() else _stem(agent)
            while group in groups.values():
                group += "_"
            first_agents[group] = agent
        groups[agent] = group
    return {agent: groups[agent] for agent in codecs}


def _teams(config: AgentsConfig, agents: Sequence[str]) -> list[int]:
    if config.teams:
        names = _match_agents(config.teams, agents, "agents.teams")
        for agent in (agent for agent in agents if agent not in names):
            raise ConfigError(f"agents.teams puts '{agent}' in no team")
    else:
        has_sides = len(set(map(_stem, agents))) > 1
        names = {agent: _stem(agent) if has_sides else agent for agent in agents}
    order = list(dict.fromkeys(names[agent] for agent in agents))
    if len(order) < 2:
        raise ConfigError(f"agents.mode is competitive, but there is only one team: {order[0]}")
    return [order.index(names[agent]) for agent in agents]


def _stem(agent: str) -> str:
    """Return an agent's name without its number: `archer` for `archer_0`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"
