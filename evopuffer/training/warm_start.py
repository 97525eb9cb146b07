"""Starting a new run from what an old one has learned."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.population_file import STATE, Checkpoint, read_checkpoint
from evopuffer.checkpoint.store import CheckpointStore
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.evolution.founders import founders
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.spaces.codecs import Codecs


def first_members(config: Config, codecs: Codecs) -> list[Member]:
    fresh = founders(config, codecs)
    if config.train.warm_start is None:
        return fresh
    checkpoint = _find_checkpoint(Path(config.train.warm_start))
    checkpoint.codecs.check_fits(codecs, "the checkpoint", config.env.id)
    donors = _best_first(checkpoint)[: 1 if config.train.warm_start_from == "winner" else None]
    check_normalizers(donors, config, codecs)

    members = []
    for founder in fresh:
        donor, genes = donors[founder.number % len(donors)], founder.genes
        # A donor's first copy carries on as it was. Further copies try the founders' spread of genes.
        if founder.number < len(donors) and config.evolution.strategy == "tournament":
            genes = {**donor.genes, "minibatch_size": min(donor.genes["minibatch_size"], config.rollout_steps)}
        members.append(replace(founder, genes=genes, learners=donor.learners))
    return members


def check_normalizers(members: Sequence[Member], config: Config, codecs: Codecs) -> None:
    """A network that was trained behind a normalizer is of no use without it, nor the other way round."""
    learner = members[0].learners[SOLE_GROUP]
    trained_with = {"normalize_rewards": learner.return_moments is not None}
    if codecs.observations.box_size:
        trained_with["normalize_observations"] = learner.observation_moments is not None
    for name, value in trained_with.items():
        if getattr(config.ppo, name) != value:
            raise ConfigError(f"ppo.{name} must be {str(value).lower()}, as it was when the checkpoint was saved")


def _find_checkpoint(path: Path) -> Checkpoint:
    if (path / STATE).exists():
        return read_checkpoint(path)
    run_folder.check_is_run(path)
    if checkpoint := CheckpointStore(path / run_folder.CHECKPOINTS).newest():
        return checkpoint
    raise ConfigError(f"train.warm_start: the run '{path}' has no checkpoint yet")


def _best_first(checkpoint: Checkpoint) -> list[Member]:
    progress = checkpoint.progress
    members = {member.number: member for member in checkpoint.members if not member.diverged}
    order = dict.fromkeys([progress.winner, *progress.fitness, *members])
    if not members:
        raise ConfigError("train.warm_start: every member of the checkpoint has diverged")
    return [members[number] for number in order if number in members]
