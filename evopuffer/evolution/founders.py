"""The first generation."""

from evopuffer.config.schema import Config
from evopuffer.evolution.genes import configured_genes, spread_genes
from evopuffer.policy.blueprint import Blueprint
from evopuffer.policy.member import SOLE_GROUP, Learner, Member
from evopuffer.policy.network import new_network
from evopuffer.policy.normalizer import Moments
from evopuffer.seeding import Stream, generator
from evopuffer.spaces.codecs import Codecs


def founders(config: Config, codecs: Codecs, blueprint: Blueprint) -> list[Member]:
    """Member 0 has the config's values. Under a tournament the rest spread over the genes' ranges."""
    seed, size = config.train.seed, config.population.size
    new_encoder = blueprint.encoder.new_weights if blueprint.encoder else None
    genes = [configured_genes(config)] * size
    if config.evolution.strategy == "tournament":
        genes[1:] = spread_genes(config, size - 1, generator(seed, Stream.FOUNDER_GENES))
    standardized = codecs.observations.box_size if config.ppo.normalize_observations else 0

    def learner(number: int) -> Learner:
        return Learner(
            new_network(blueprint.spec, generator(seed, Stream.WEIGHTS, member=number), new_encoder),
            Moments.empty(standardized) if standardized else None,
            Moments.empty(1) if config.ppo.normalize_rewards else None,
        )

    return [Member(number, genes[number], {SOLE_GROUP: learner(number)}) for number in range(size)]
