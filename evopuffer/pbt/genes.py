"""Samples the initial values of genes (the searched hyperparameters), and mutates them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from evopuffer.config.curriculum import is_number
from evopuffer.config.genes import Gene
from evopuffer.config.ppo import HYPERPARAMETERS, PPOConfig
from evopuffer.config.resolver import default_learning_rate
from evopuffer.config.schema import Config
from evopuffer.networks.member import Genes
from evopuffer.networks.spec import NetworkSpec

# These bound a mutation's size: a factor on the two log scales, and a fraction of the range on the linear scale.
_STEP_FACTORS = (1.2, 2.0)
_STEP_FRACTIONS = (0.05, 0.25)

DISCOUNTS = ("gamma", "gae_lambda")


def value_at(gene: Gene, position: float) -> Any:
    """Return the value that lies the fraction `position` of the way through the gene's range or choices."""
    if gene.choices:
        return gene.choices[min(int(position * len(gene.choices)), len(gene.choices) - 1)]
    # The margin makes the integers at the ends of the range as likely as the others.
    margin = 0.5 if isinstance(gene.min, int) else 0
    low, high = _to_scale(gene, gene.min - margin), _to_scale(gene, gene.max + margin)
    return _nearest_valid(gene, _from_scale(gene, low + position * (high - low)))


def position_of(gene: Gene, value: Any) -> float:
    """Invert `value_at`, for a gene of real numbers or of choices. A value that the gene cannot place is at 0.5."""
    if gene.choices:
        return (gene.choices.index(value) + 0.5) / len(gene.choices) if value in gene.choices else 0.5
    if not is_number(value):
        return 0.5
    low, high = _to_scale(gene, gene.min), _to_scale(gene, gene.max)
    return (_to_scale(gene, gene.nearest(value)) - low) / (high - low)


def mutated(gene: Gene, value: float, rng: np.random.Generator) -> float:
    """Return a different value of the gene, if it has one. A step that a bound blocks goes the other way."""
    # The config's own value may lie outside the range, where the scale need not even be defined.
    if (inside := gene.nearest(value)) != value:
        return inside
    sizes = np.multiply(_STEP_FRACTIONS, gene.max - gene.min) if gene.scale == "linear" else np.log(_STEP_FACTORS)
    step = float(rng.uniform(*sizes))
    for direction in rng.permutation([-1, 1]).tolist():
        if gene.choices:
            moved = gene.choices[min(max(gene.choices.index(value) + direction, 0), len(gene.choices) - 1)]
        else:
            moved = _nearest_valid(gene, _from_scale(gene, _to_scale(gene, value) + direction * step))
            if isinstance(gene.min, int) and moved == value:
                moved = gene.nearest(value + direction)
        if moved != value:
            return moved
    return value


def searched_genes(config: Config) -> dict[str, Gene]:
    """Return the PPO genes and network shape genes that are not frozen."""
    genes = config.evolution.genes.searched()
    rollout_size = config.batch_envs * config.horizons[-1]
    # An update may have no more than one rollout, and a larger minibatch size would then only change the log.
    if sizes := genes.get("minibatch_size"):
        choices = sizes.choices and sorted({min(choice, rollout_size) for choice in sizes.choices})
        bounds = {"min": min(sizes.min, rollout_size), "max": min(sizes.max, rollout_size), "choices": choices}
        genes["minibatch_size"] = sizes.model_copy(update=bounds)
    return genes


def varying_genes(config: Config) -> dict[str, Gene]:
    """Return the genes in which some member may differ from the config."""
    return searched_genes(config) if config.is_searched else {}


def configured_genes(config: Config, is_mlp: bool = True) -> Genes:
    """Return the config's gene values. In a search, a limit that is switched off starts at its loosest value."""
    genes = {}
    for name, gene in searched_genes(config).items():
        if name not in HYPERPARAMETERS:
            continue
        value = config.ppo.initial_gene(name, is_mlp)
        if value is not None:
            genes[name] = gene.nearest(value) if config.is_searched and getattr(config.ppo, name) == "auto" else value
        elif config.is_searched:
            genes[name] = gene.largest
    return clamp_minibatch_size(genes, config)


def varied_genes(config: Config, is_mlp: bool, factors: Mapping[str, float]) -> Genes:
    """Return the config's gene values times some factors. Those of the two discounts multiply 1 - x.

    A value outside its gene's range is more likely a mistake than a good place to start, so the default replaces it.
    """
    searched, genes = searched_genes(config), {}
    defaults = PPOConfig(learning_rate=default_learning_rate(config.member_steps))
    for name, value in configured_genes(config, is_mlp).items():
        gene, factor = searched[name], factors.get(name, 1)
        low, high = (gene.choices[0], gene.choices[-1]) if gene.choices else (gene.min, gene.max)
        if not low <= value <= high:
            value = defaults.initial_gene(name, is_mlp) or value
        if factor != 1:
            value = 1 - (1 - value) * factor if name in DISCOUNTS else value * factor
        genes[name] = _nearest_valid(gene, value)
    return clamp_minibatch_size(genes, config)


def clamp_minibatch_size(genes: Genes, config: Config) -> Genes:
    if "minibatch_size" not in genes:
        return genes
    rollout_size = config.batch_envs * genes.get("horizon", config.ppo.horizon)
    return {**genes, "minibatch_size": min(genes["minibatch_size"], rollout_size)}


def latin_hypercube(genes: Mapping[str, Gene], count: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Cut each gene's range into `count` strata, and sample one member's value from each stratum."""
    positions = {name: (rng.permutation(count) + rng.random(count)) / count for name in genes}
    return [{name: value_at(gene, float(positions[name][n])) for name, gene in genes.items()} for n in range(count)]


def apply_shape_genes(values: Mapping[str, Any], spec: NetworkSpec) -> NetworkSpec:
    """Apply whichever of `width`, `depth` and `activation` are among the values. Added layers repeat the last."""

    def widths(start: tuple[int, ...]) -> tuple[int, ...]:
        start = start or spec.actor[: "depth" in values]
        depth = values.get("depth", len(start))
        return (values["width"],) * depth if "width" in values else (start + start[-1:] * depth)[:depth]

    activation = values.get("activation", spec.activation)
    actor = widths(spec.actor) if spec.has_actor_mlp else ()
    return replace(spec, actor=actor, critic=widths(spec.critic), activation=activation)


def _to_scale(gene: Gene, value: float) -> float:
    if gene.scale == "linear":
        return value
    return math.log(value) if gene.scale == "log" else -math.log1p(-value)


def _from_scale(gene: Gene, scaled: float) -> float:
    if gene.scale == "linear":
        return scaled
    return math.exp(scaled) if gene.scale == "log" else -math.expm1(-scaled)


def _nearest_valid(gene: Gene, value: float) -> float:
    return gene.nearest(round(value) if isinstance(gene.min, int) else value)
