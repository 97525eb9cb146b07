"""The policy that a user takes away."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from evopuffer.config.agents import AgentsConfig
from evopuffer.config.curriculum import Stage
from evopuffer.config.env import EnvConfig
from evopuffer.policy.actor import Actor
from evopuffer.policy.blueprint import Blueprints
from evopuffer.policy.member import Learner
from evopuffer.sources.lookup import find_source
from evopuffer.spaces.roster import SOLE_GROUP, Roster


class Policy:
    """Trained actors with their observation normalizers. Get one from `load_policy`."""

    def __init__(
        self,
        learners: Mapping[str, Learner],
        roster: Roster,
        env: EnvConfig,
        blueprints: Blueprints,
        stage: Stage | None,
    ) -> None:
        self._roster, self._env, self._stage = roster, env, stage
        self._actors = {
            agent: Actor(learners[group], roster.codecs[group], blueprints[group].encoder)
            for agent, group in (roster.agents or {SOLE_GROUP: SOLE_GROUP}).items()
        }
        self._rng = np.random.default_rng()

    def make_env(self, env_id: Any = None, /, **kwargs: Any) -> Any:
        """The env that it was scored on, with the run's wrappers and on the stage that it had reached. `kwargs`, such
        as `render_mode`, are added to the run's own, and `env_id` is anything that `env.id` takes, in its place.

        This imports the env and wrappers that the run's config names, so use it only on a run that you trust.
        """
        config = self._env.for_evaluation()
        name = config.id if env_id is None else EnvConfig(id=env_id).id
        course = []
        if stage := self._stage:
            # What is asked for here overrules the stage.
            own = {key: value for key, value in stage.parameters.items() if key not in kwargs}
            changes = {"id": stage.id if env_id is None else None, "kwargs": stage.kwargs | kwargs, "parameters": own}
            course = [stage.model_copy(update=changes)]
        config = config.model_copy(update={"id": name, "kwargs": config.kwargs | kwargs})
        source = find_source(config, course=course, agents=self._grouping())
        self._roster.check_fits(source.roster, "the policy", name)
        return source.make_env()

    def reset(self, seed: int | None = None, *, agents: Iterable[Any] | None = None) -> None:
        """Call at the start of each episode: it clears an LSTM's state. `seed` makes sampled actions repeatable.

        With `agents`, only those start afresh, as one does that returns in mid-episode.
        """
        for agent in self._actors if agents is None else agents:
            self._actor(agent).forget()
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self, observation: Any, mask: Any = None, deterministic: bool = True, *, info: Mapping[Any, Any] | None = None
    ) -> Any:
        """An action that the env's space contains.

        `mask` is true for the actions allowed. One in the observation is found without being passed. With the env's
        `info`, a mask or a dictated action in it is used as in training.

        With several agents, all of these are dicts by agent, and each agent in `observation` gets an action.
        """
        rng = None if deterministic else self._rng
        if not self._roster.is_game:
            return self._actors[SOLE_GROUP].act(observation, mask, info, rng)
        if not all(isinstance(each, Mapping) for each in (observation, {} if mask is None else mask)):
            raise ValueError("with several agents, give dicts by agent, as in policy.act({agent: observation})[agent]")
        actions = {}
        for agent, own in observation.items():
            actions[agent] = self._actor(agent).act(own, (mask or {}).get(agent), (info or {}).get(agent), rng)
        return actions

    def _actor(self, agent: Any) -> Actor:
        if (actor := self._actors.get(str(agent))) is None:
            raise ValueError(f"'{agent}' is not one of the policy's agents: {', '.join(self._actors)}")
        return actor

    def _grouping(self) -> AgentsConfig | None:
        if not (agents := self._roster.agents):
            return None
        groups = {group: [agent for agent in agents if agents[agent] == group] for group in self._roster.codecs}
        return AgentsConfig(groups=groups, central_critic=bool(self._roster.sole.state_size))
