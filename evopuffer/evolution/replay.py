"""Making the changes that `evolution.schedule` lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evopuffer.config.replay import Change
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.evolution.architecture import repeat_change
from evopuffer.evolution.genes import within_a_rollout
from evopuffer.evolution.mutation import Record, gene_records, of_group, theatre_for, with_network
from evopuffer.policy.blueprint import Blueprints
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Member
from evopuffer.policy.network import NetworkSpec


def replayed(
    member: Member,
    changes: Sequence[Change],
    met: Mapping[str, Inputs],
    config: Config,
    blueprints: Blueprints,
    rng: np.random.Generator,
) -> tuple[Member, list[Record]]:
    """The member after the changes, and the lineage's records of them."""
    theatres = {group: theatre_for(member, group, met[group], config, blueprints, rng) for group in member.learners}
    records: list[Record] = []
    for change in changes:
        genes = within_a_rollout({**member.genes, **change.genes}, config)
        member, records = replace(member, genes=genes), records + gene_records(member.genes, genes)
        steps = [(each, group) for each in change.shape for group in ([each.group] if each.group else theatres)]
        for each, group in steps:
            try:
                if group not in theatres:
                    raise ValueError(f"there is no group '{group}'; the groups are {', '.join(theatres)}")
                network, record = repeat_change(member.learners[group].network, each, theatres[group])
            except ValueError as error:
                raise ConfigError(f"evolution.schedule, at {change.at:g}: {error}") from None
            member, records = with_network(member, group, network), records + of_group([record], group, member)
    return member, records


def rehearse(founder: Member, config: Config, blueprints: Blueprints) -> None:
    """Make every change once on blank inputs, so that one that cannot be made is refused before training."""
    blank = {group: _blank_inputs(spec) for group, spec in founder.specs.items()}
    replayed(founder, config.evolution.schedule, blank, config, blueprints, np.random.default_rng(0))


def _blank_inputs(spec: NetworkSpec) -> Inputs:
    trunk, rows = spec.trunk, 2
    return Inputs(
        np.zeros((rows, spec.row_size), np.float32),
        np.zeros((rows, sum(image.nbytes for image in trunk.images) if trunk else 0), np.uint8),
        np.zeros((rows, *(trunk.memory_shape if trunk else (0, 2, 0))), np.float32),
    )
