"""The first generation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from evopuffer.config.genes import PPO_GENES
from evopuffer.config.schema import Config
from evopuffer.evolution.genes import configured_genes, searched_genes, spread, within_a_rollout
from evopuffer.policy.blueprint import Blueprints
from evopuffer.policy.member import Learner, Member
from evopuffer.policy.network import NetworkSpec, new_network
from evopuffer.policy.normalizer import Moments
from evopuffer.seeding import Stream, generator
from evopuffer.spaces.roster import Roster


def founders(config: Config, roster: Roster, blueprints: Blueprints) -> list[Member]:
    """Member 0 has the config's values. In a search, the rest spread over the genes' ranges.

    In a tournament all draw the same weights, so that they differ by their genes and can use each other's rollouts.
    """
    seed, size = config.train.seed, config.population.size
    drawn: list[Mapping[str, Any]] = [configured_genes(config)] * size
    if config.evolution.strategy != "none":
        drawn[1:] = spread(searched_genes(config), size - 1, generator(seed, Stream.FOUNDER_GENES))

    def learner(group: str, values: Mapping[str, Any], rng: np.random.Generator) -> Learner:
        codecs, spec, encoder = roster.codecs[group], blueprints[group].spec, blueprints[group].encoder
        standardized = codecs.state_size + codecs.observations.box_size if config.ppo.normalize_observations else 0
        return Learner(
            new_network(shaped_by(values, spec), rng, encoder.new_weights if encoder else None),
            Moments.empty(standardized) if standardized else None,
            Moments.empty(1) if config.ppo.normalize_rewards else None,
        )

    def founder(number: int, values: Mapping[str, Any]) -> Member:
        rng = generator(seed, Stream.WEIGHTS, member=0 if config.evolution.strategy == "tournament" else number)
        learners = {group: learner(group, values, rng) for group in blueprints}
        genes = {name: value for name, value in values.items() if name in PPO_GENES}
        return Member(number, within_a_rollout(genes, config), learners)

    return [founder(number, values) for number, values in enumerate(drawn)]


def shaped_by(values: Mapping[str, Any], spec: NetworkSpec) -> NetworkSpec:
    """With whichever of `width`, `depth` and `activation` are among the values. Further layers repeat the last."""

    def widths(start: tuple[int, ...]) -> tuple[int, ...]:
        start = start or spec.actor[: "depth" in values]
        depth = values.get("depth", len(start))
        return (values["width"],) * depth if "width" in values else (start + start[-1:] * depth)[:depth]

    activation = values.get("activation", spec.activation)
    return replace(spec, actor=widths(spec.actor), critic=widths(spec.critic), activation=activation)
