"""Makes the members that a run starts with: new, resumed, warm-started or cloned from an expert."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from evopuffer.config.ppo import PPOConfig
from evopuffer.config.schema import Config
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP, AgentSpec, Codecs
from evopuffer.errors import ConfigError
from evopuffer.learners.engine import Engine
from evopuffer.networks.member import Member, Model
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import NetworkSpec, Templates, TrunkSpec, bias_name, is_critics_own, weight_name
from evopuffer.pbt.critics import with_genes
from evopuffer.pbt.initial import initial_population, warm_started
from evopuffer.pbt.islands import Island
from evopuffer.pbt.recipes import allowed_choices
from evopuffer.pbt.search import tries_recipes
from evopuffer.run.warm_start_check import WarmStart
from evopuffer.storage import run_folder
from evopuffer.storage.configs import saved_config
from evopuffer.storage.policy_file import read_policy
from evopuffer.storage.store import Checkpoint, CheckpointStore, is_checkpoint, read_checkpoint


class StartingMembers(NamedTuple):
    members: list[Member]
    warm_start: WarmStart | None = None
    """A warm start has yet to be played, once the envs are open."""
    kept_recipes: Mapping[int, Island] = {}
    """By the position of a new island, the earlier run's island whose return horizon it keeps."""


def starting_members(
    config: Config, adapter: EnvAdapter, templates: Templates, resumed: Checkpoint | None, engine: Engine
) -> StartingMembers:
    agent_spec = adapter.agent_spec
    if resumed:
        _check_fits(resumed, resumed.members, config, agent_spec, templates)
        return StartingMembers(list(resumed.members))
    initial = initial_population(config, agent_spec, templates)
    if config.imitation.source:
        # This import and those of the SB3 reader are late because they load torch.
        from evopuffer.imitation.cloning import clone

        model = clone(initial[0], config, adapter, templates, engine)
        return StartingMembers([_with_actor_of(model, member) for member in initial])
    if config.train.warm_start is None:
        return StartingMembers(initial)
    path = Path(config.train.warm_start)
    if config.train.starts_from_file:
        return _from_file(initial, path, config, agent_spec, templates)
    return _from_checkpoint(initial, path, config, agent_spec, templates)


def stored_action_scale(path: Path, config: Config) -> float | None:
    """Return the `env.action_scale` that a warm start was trained with."""
    if config.train.starts_from_sb3 or (config.train.starts_from_file and not path.is_file()):
        return None
    stored = read_policy(path) if config.train.starts_from_file else _find_checkpoint(path)
    return stored.agent_spec.first_codecs.actions.scale


def _with_actor_of(model: Model, member: Member) -> Member:
    """The member keeps its own critic if that fits, since an island's members gain from critics that differ."""
    network = member.models[SINGLE_AGENT_GROUP].network
    critic = {name: tensor for name, tensor in network.weights.items() if is_critics_own(name)}
    weights = {**model.network.weights, **(critic if network.spec == model.network.spec else {})}
    model = replace(model, network=replace(model.network, weights=weights))
    return replace(member, models={SINGLE_AGENT_GROUP: model})


def _from_file(
    initial: list[Member], path: Path, config: Config, agent_spec: AgentSpec, templates: Templates
) -> StartingMembers:
    if not path.is_file():
        raise ConfigError(f"train.warm_start: there is no file '{path}'")
    if config.train.starts_from_sb3:
        from evopuffer.imitation.sb3 import sb3_model
        from evopuffer.imitation.sb3_file import read_sb3_file

        if config.ppo.normalize_observations and agent_spec.first_codecs.normalized_size:
            raise ConfigError(
                "an SB3 model needs ppo.normalize_observations false, since a new normalizer would change its inputs; "
                "if it was trained under VecNormalize, use the wrapper evopuffer.imitation.vec_normalize:VecNormalize"
            )
        archive = read_sb3_file(path)
        models: Mapping[str, Model] = {SINGLE_AGENT_GROUP: sb3_model(archive, path, agent_spec, config.env.id)}
        describe = partial(
            WarmStart,
            had_vec_normalize=archive.had_vec_normalize,
            training_returns=archive.training_returns,
        )
    else:
        policy = read_policy(path)
        policy.agent_spec.check_fits(agent_spec, "the policy", config.env.id)
        models, describe = policy.models, partial(WarmStart, env=policy.env.model_dump(mode="json"))
    models = {group: _with_reward_units(model, config.ppo.normalize_rewards) for group, model in models.items()}
    for group, model in models.items():
        _check_model(model, config, agent_spec.codecs[group], templates[group].spec, "policy")
    members = [replace(member, models=models) for member in initial]
    return StartingMembers(members, describe(members[0], initial[0]))


def _with_reward_units(model: Model, normalizes: bool) -> Model:
    """A file holds no statistics of the returns, so they are gathered while the critic warms up."""
    network = model.network
    if normalizes != (model.return_moments is not None):
        # The values would be off by the scale of the returns, which takes far longer to unlearn than to learn anew.
        output = [name("critic", len(network.spec.critic)) for name in (weight_name, bias_name)]
        network = replace(network, weights={**network.weights, **{name: 0 * network.weights[name] for name in output}})
    return replace(model, network=network, return_moments=Moments.empty(1) if normalizes else None)


def _from_checkpoint(
    initial: list[Member], path: Path, config: Config, agent_spec: AgentSpec, templates: Templates
) -> StartingMembers:
    checkpoint = _find_checkpoint(path)
    ranked, numbers = _best_first(checkpoint, path), checkpoint.run_state.numbers
    donors = []
    for donor in ranked[:1] if config.train.warm_start_from == "winner" else ranked:
        island = checkpoint.run_state.search.island_of(donor.number).members if donor.number in numbers else []
        donors.append([donor, *(peer for peer in ranked if peer.number in island and peer.specs == donor.specs)])
    islands, old_settings = config.population.islands(), saved_config(checkpoint.config).ppo
    used = [donors[position % len(donors)][0] for position in range(len(islands))]
    _check_fits(checkpoint, used, config, agent_spec, templates)
    members, kept_recipes = warm_started(initial, donors, old_settings, config), {}
    for position, (places, donor) in enumerate(zip(islands, used, strict=True)):
        if old := _horizon_to_keep(donor, checkpoint, old_settings, config, templates):
            kept_recipes[position] = old
            for number in places:
                members[number] = with_genes(members[number], {**members[number].genes, **old.pinned}, config)
    return StartingMembers(members, WarmStart(members[0], initial[0], checkpoint.config["env"]), kept_recipes)


def _horizon_to_keep(
    donor: Member, checkpoint: Checkpoint, old_settings: PPOConfig, config: Config, templates: Templates
) -> Island | None:
    """Return the donor's island with only its return horizon as a recipe, if it has one that the new run allows."""
    allowed = allowed_choices(config, templates, donor.first_spec).get("return_horizon", [])
    is_unchanged = (config.ppo.gamma, config.ppo.gae_lambda) == (old_settings.gamma, old_settings.gae_lambda)
    for island in checkpoint.run_state.search.islands:
        horizon = island.recipe.get("return_horizon")
        pinned = {name: value for name, value in island.pinned.items() if name != "novelty_coef"}
        if horizon in allowed and is_unchanged and tries_recipes(config) and pinned.items() <= donor.genes.items():
            return island.model_copy(update={"recipe": {"return_horizon": horizon}, "pinned": pinned})
    return None


def _check_fits(
    checkpoint: Checkpoint, members: Sequence[Member], config: Config, agent_spec: AgentSpec, templates: Templates
) -> None:
    checkpoint.agent_spec.check_fits(agent_spec, "the checkpoint", config.env.id)
    for member in members:
        for group, model in member.models.items():
            _check_model(model, config, agent_spec.codecs[group], templates[group].spec, "checkpoint")


def _check_model(model: Model, config: Config, codecs: Codecs, spec: NetworkSpec, holder: str) -> None:
    trunk = model.network.spec.trunk
    if spec.is_mlp and trunk and trunk == TrunkSpec(shared=False, lstm=trunk.lstm) and not config.env.is_on_device:
        # A search may have given an MLP this LSTM.
        trunk = None
    if model.network.spec.history and config.env.is_on_device:
        raise ConfigError(f"the {holder} has a frame stack or holds its actions, which a device env cannot take")
    stored, wanted = _fixed_settings(trunk), _fixed_settings(spec.trunk)
    for name in stored:
        if stored[name] != wanted[name]:
            raise ConfigError(f"network.{name} is not as it was when the {holder} was saved")
    # A network is of no use without the normalizers that it was trained with, or with others added.
    trained_with = {"normalize_rewards": model.return_moments is not None}
    if codecs.normalized_size:
        trained_with["normalize_observations"] = model.observation_moments is not None
    for name, value in trained_with.items():
        if getattr(config.ppo, name) != value:
            raise ConfigError(f"ppo.{name} must be {str(value).lower()}, as it was when the {holder} was saved")


def _fixed_settings(trunk: TrunkSpec | None) -> dict[str, object]:
    """Return the `network` settings that no mutation changes."""
    trunk = trunk or TrunkSpec(shared=False)
    encoder = trunk.encoder and replace(trunk.encoder, name="")
    return {"recurrent": bool(trunk.lstm), "encoder": encoder, "shared": trunk.shared}


def _find_checkpoint(path: Path) -> Checkpoint:
    if is_checkpoint(path):
        return read_checkpoint(path)
    run_folder.check_is_run(path)
    if checkpoint := CheckpointStore(path / run_folder.CHECKPOINTS).newest():
        return checkpoint
    raise ConfigError(f"train.warm_start: the run '{path}' has no checkpoint yet")


def _best_first(checkpoint: Checkpoint, path: Path) -> list[Member]:
    ranked = checkpoint.best_first()
    if not ranked:
        raise ConfigError("train.warm_start: every member of the checkpoint has diverged")
    if checkpoint.run_state.winner is not None and checkpoint.winner is None:
        older = CheckpointStore(path / run_folder.CHECKPOINTS).with_winner()
        ranked[:0] = [older.winner] if older and older.winner else []
    return ranked
