"""Which agents share a network, and which are a team."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from evopuffer.config.agents import AgentsConfig
from evopuffer.errors import ConfigError, suggestion
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.roster import Roster


def roster_of(codecs: Mapping[str, Codecs], config: AgentsConfig) -> Roster:
    """`codecs` are each agent's own."""
    agents = list(codecs)
    if config.sharing == "groups":
        groups = _with_inferred(_assigned(config.groups, agents, "agents.groups"), codecs)
    else:
        groups = {agent: "agents" if config.sharing == "all" else agent for agent in agents}
    firsts: dict[str, str] = {}
    for agent, group in groups.items():
        if difference := codecs[firsts.setdefault(group, agent)].difference(codecs[agent]):
            setting = "agents.sharing is all" if config.sharing == "all" else f"agents.groups.{group} has both"
            raise ConfigError(
                f"'{firsts[group]}' and '{agent}' cannot share a network, though {setting}: "
                "they have the {} {} and {}".format(*difference)
            )
    teams = _teams(config, agents) if config.competes else ()
    return Roster({group: codecs[first] for group, first in firsts.items()}, groups, teams)


def _assigned(sets: Mapping[str, Sequence[str]], agents: Sequence[str], setting: str) -> dict[str, str]:
    found: dict[str, str] = {}
    known = f"The agents are {', '.join(agents[:12])}{', ...' * (len(agents) > 12)}."
    for name, patterns in sets.items():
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


def _with_inferred(given: Mapping[str, str], codecs: Mapping[str, Codecs]) -> dict[str, str]:
    """Agents of one name are a group, as far as their spaces agree. Any further kind is named after its first agent."""
    groups, firsts = dict(given), dict[str, str]()
    for agent in (agent for agent in codecs if agent not in given):
        alike = (
            group
            for group, first in firsts.items()
            if _stem(first) == _stem(agent) and not codecs[first].difference(codecs[agent])
        )
        if (group := next(alike, None)) is None:
            group = agent if _stem(agent) in groups.values() else _stem(agent)
            while group in groups.values():
                group += "_"
            firsts[group] = agent
        groups[agent] = group
    return {agent: groups[agent] for agent in codecs}


def _teams(config: AgentsConfig, agents: Sequence[str]) -> list[int]:
    if config.teams:
        names = _assigned(config.teams, agents, "agents.teams")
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
    """`archer` for `archer_0`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"
