"""Making the changes that `evolution.schedule` lists."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evopuffer.config.replay import Change
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.evolution.architecture import repeat_change
from evopuffer.evolution.genes import within_a_rollout
from evopuffer.evolution.mutation import Record, gene_records, theatre_for, with_network
from evopuffer.policy.blueprint import Blueprint
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.policy.network import NetworkSpec


def replayed(
    member: Member,
    changes: Sequence[Change],
    met: Inputs,
    config: Config,
    blueprint: Blueprint,
    rng: np.random.Generator,
) -> tuple[Member, list[Record]]:
    """The member after the changes, and the lineage's records of them."""
    theatre, records = theatre_for(member, SOLE_GROUP, met, config, blueprint, rng), []
    for change in changes:
        genes, network = within_a_rollout({**member.genes, **change.genes}, config), member.learners[SOLE_GROUP].network
        records += gene_records(member.genes, genes)
        for each in change.shape:
            try:
                network, record = repeat_change(network, each, theatre)
            except ValueError as error:
                raise ConfigError(f"evolution.schedule, at {change.at:g}: {error}") from None
            records.append(record)
        member = with_network(replace(member, genes=genes), SOLE_GROUP, network)
    return member, records


def rehearse(founder: Member, config: Config, blueprint: Blueprint) -> None:
    """Make every change once on blank inputs, so that one that cannot be made is refused before training."""
    blank = _blank_inputs(founder.learners[SOLE_GROUP].network.spec)
    replayed(founder, config.evolution.schedule, blank, config, blueprint, np.random.default_rng(0))


def _blank_inputs(spec: NetworkSpec) -> Inputs:
    trunk, rows = spec.trunk, 2
    return Inputs(
        np.zeros((rows, spec.inputs), np.float32),
        np.zeros((rows, sum(image.nbytes for image in trunk.images) if trunk else 0), np.uint8),
        np.zeros((rows, *(trunk.memory_shape if trunk else (0, 2, 0))), np.float32),
    )
