"""The choices that islands differ in, besides their shape: what each sets, and where it cannot be made.

An island's *recipe* is the choices that it and its ancestors have made, at most one for each of RECIPE_GENES.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.genes import RECIPE_GENES, RETURN_HORIZONS
from evopuffer.config.q_critic import Q_CRITIC_GAMMA
from evopuffer.config.schema import Config
from evopuffer.networks.member import Member, Model, Network, initial_log_std
from evopuffer.networks.spec import PARTS, NetworkSpec, Templates, TrunkSpec, bias_name, weight_name
from evopuffer.pbt.q_critic import q_critic_obstacle
from evopuffer.ppo.rollout import Trajectory

FRAME_STACK = 4
_NOVELTY_COEF = 0.1
_MORE_ENTROPY = 6
_LESS_NOISE = 0.1
# A rollout for whole episodes is this many of them long, so that most end in the rollout in which they began.
_EPISODES_PER_ROLLOUT = 2
# It has at most these steps, and its batch at most these floats of observations, so that memory stays small.
_LONGEST_ROLLOUT, _MOST_FLOATS = 2048, 2**20
# Statistics that are to be measured anew count as this many steps.
_RECENT_STEPS = 256


Recipe = dict[str, str | int]
"""Some of RECIPE_GENES, each with one of its choices."""

Q_CRITIC: Recipe = {"q_critic": "replay"}

# These choices are meant to leave a poor optimum, or share no weights with an MLP.
_ON_NEW_WEIGHTS = ("short", "long", "episode", "noise", "less_noise", "novelty", "lstm")
_DESCRIPTIONS: Mapping[str | int, str] = {
    "immediate": "a horizon of one step",
    "short": "a short horizon",
    "long": "a long horizon",
    "episode": "a horizon of a whole episode",
    "frames": f"memory ({FRAME_STACK} frames)",
    "lstm": "memory (an LSTM)",
    "noise": "more action noise",
    "less_noise": "actions on a tenth of the scale",
    "novelty": "a novelty bonus",
    "replay": "a Q-critic on replay",
}


def describe(changes: Recipe) -> str:
    return " and ".join(_DESCRIPTIONS.get(value, f"actions held for {value} steps") for value in changes.values())


def restarts(changes: Recipe, config: Config) -> bool:
    """New weights would lose what a curriculum, a warm start or an expert has taught."""
    return any(value in _ON_NEW_WEIGHTS for value in changes.values()) and not config.is_taught


def varies_recipes(config: Config) -> bool:
    """In competition the opponents improve too, so fitness would always seem to have stalled."""
    return config.evolution.gene_rate > 0 and not config.agents.competes


def ruled_out(config: Config, templates: Templates) -> dict[str, str]:
    """Return the genes that are searched but that this run cannot take, each with the reason."""
    reasons = {
        "the env steps on a device": config.env.is_on_device,
        "the network has a CNN, an LSTM, an encoder or a shared trunk": not all(
            template.spec.is_mlp for template in templates.values()
        ),
        "train.extra_loss is written for the network as it is": config.train.extra_loss,
    }
    found = {}
    if reason := next(filter(reasons.get, reasons), None):
        found = dict.fromkeys(("memory", "action_repeat"), reason)
    elif any(template.has_masks for template in templates.values()):
        found = {"action_repeat": "the env masks its actions"}
    return {gene: reason for gene, reason in found.items() if not getattr(config.evolution.genes, gene).frozen}


def allowed_choices(config: Config, templates: Templates, spec: NetworkSpec) -> dict[str, list[str | int]]:
    """Return the choices of each gene that the config and the env leave to an island whose networks have that shape."""
    genes, excluded = config.evolution.genes, set(ruled_out(config, templates))
    if not varies_recipes(config):
        return {}
    if genes.gamma.frozen:
        excluded.add("return_horizon")
    if spec.is_recurrent:
        excluded.add("memory")
    if spec.is_recurrent or spec.action_repeat > 1:
        excluded.add("action_repeat")
    is_impossible: Mapping[str | int, bool] = {
        "frames": spec.frame_stack > 1,
        "lstm": spec.action_repeat > 1 or config.is_taught,
        "noise": genes.entropy_coef.frozen,
        "less_noise": not spec.head.dimensions or config.is_taught,
        "novelty": config.env.is_on_device or bool(spec.images) or config.ppo.novelty_coef > 0,
        "episode": genes.gae_lambda.frozen,
        "replay": bool(spec.history or spec.trunk or q_critic_obstacle(config, templates)),
    }
    return {
        name: [value for value in getattr(genes, name).choices if not is_impossible.get(value)]
        for name in RECIPE_GENES
        if name not in excluded and not getattr(genes, name).frozen
    }


def pinned_genes(changes: Recipe, spec: NetworkSpec, episode_length: int, config: Config) -> dict[str, float]:
    """Return the genes that the changes set for good, on an island whose networks then have the shape `spec`."""
    pinned = {"novelty_coef": _NOVELTY_COEF} if changes.get("exploration") == "novelty" else {}
    name, genes = changes.get("return_horizon"), config.evolution.genes
    if "q_critic" in changes:
        return {} if genes.gamma.frozen else {"gamma": genes.gamma.nearest(Q_CRITIC_GAMMA)}
    if name is None:
        return pinned
    pinned |= {"gae_lambda": genes.gae_lambda.nearest(config.ppo.gae_lambda)} | RETURN_HORIZONS[str(name)]
    if name == "episode":
        longest = min(_LONGEST_ROLLOUT, _MOST_FLOATS / (config.batch_envs * spec.row_size))
        rollouts = math.ceil(min(_EPISODES_PER_ROLLOUT * episode_length, longest) / config.ppo.horizon)
        return pinned | {"horizon": max(rollouts, 1) * config.ppo.horizon}
    if name == "long":
        # A discount is for one decision, and the horizon is meant in env steps.
        pinned |= {
            gene: getattr(genes, gene).nearest(round(value**spec.action_repeat, 4))
            for gene, value in RETURN_HORIZONS[name].items()
        }
    return {gene: value for gene, value in pinned.items() if gene != "gae_lambda" or not genes.gae_lambda.frozen}


def starting_factors(changes: Recipe) -> dict[str, float]:
    """Return the factors of the config's genes that a challenger starts on. Mutation may move those genes later."""
    if changes.get("exploration") == "noise":
        return {"entropy_coef": _MORE_ENTROPY}
    if changes.keys() == {"action_repeat"}:
        # Held actions leave fewer samples, and the compute to learn more from each.
        root = math.sqrt(int(changes["action_repeat"]))
        return {"epochs": root, "critic_epochs": root, "reuse_rollouts": root, "learning_rate": 2}
    return {}


def with_initial_noise(config: Config, recipe: Recipe, spec: NetworkSpec) -> Config:
    """Return the config that an island with this recipe draws new networks by."""
    if recipe.get("exploration") != "less_noise":
        return config
    log_std = initial_log_std(spec, config.network) + math.log(_LESS_NOISE)
    return config.with_values({"network.log_std_init": round(log_std, 2)})


def centred_on(member: Member, recent_steps: Mapping[str, Trajectory]) -> Member:
    """Return a new member whose continuous actions start around the mean of those that its parent took.

    With little noise, it would take long to get there from the middle of the range.
    """
    for group, steps in recent_steps.items():
        network = member.models[group].network
        head, name = network.spec.head, bias_name("actor", len(network.spec.actor))
        if steps.is_real.any():
            bias = head.encoded(steps.actions[steps.is_real][:, : head.action_size]).mean(axis=0)
            bias[: head.logits] = 0
            member = member.with_network(group, replace(network, weights={**network.weights, name: bias}))
    return member


def spec_with(spec: NetworkSpec, changes: Recipe, config: Config) -> NetworkSpec:
    if changes.get("memory") == "lstm":
        return replace(spec.with_history(1, 1), trunk=TrunkSpec(shared=False, lstm=config.network.lstm_size))
    frame_stack = FRAME_STACK if "memory" in changes else spec.frame_stack
    return spec.with_history(frame_stack, int(changes.get("action_repeat", spec.action_repeat)))


def with_history(member: Member, specs: Mapping[str, NetworkSpec], recent_steps: Mapping[str, Trajectory]) -> Member:
    """Return the member with the frame stacks and the held actions of `specs`. The policy starts as it was."""
    models = {}
    for group, model in member.models.items():
        spec, returns = specs[group], model.return_moments
        if spec.frame_stack > 1 and spec != model.network.spec:
            model = _with_frame_stack(model, spec, recent_steps[group])
        if returns and spec.action_repeat != model.network.spec.action_repeat:
            returns = replace(returns, count=min(returns.count, _RECENT_STEPS))
        models[group] = Model(replace(model.network, spec=spec), model.observation_moments, returns)
    return replace(member, models=models)


def _with_frame_stack(model: Model, spec: NetworkSpec, steps: Trajectory) -> Model:
    """New inputs get weights of 0. The changes between frames are measured anew, since a hold makes them larger."""
    added, start = spec.inputs - model.network.spec.inputs, spec.critic_only_inputs
    sets = {key: dict(tensors) for key, tensors in model.network.tensor_sets.items()}
    for tensors in sets.values():
        for part in PARTS:
            name, places = weight_name(part, 0), np.full(added, start * (part == "critic"))
            tensors[name] = np.insert(tensors[name], places, 0, axis=1)
    moments = model.observation_moments
    if moments:
        places = np.full(added, start)
        mean, variance = np.insert(moments.mean, places, 0), np.insert(moments.variance, places, 1)
        for frame in range(spec.frame_stack - 1):
            first = start + frame * (spec.observation_size + spec.head.size)
            lag = spec.action_repeat * (frame + 1)
            variance[first : first + spec.observation_size] = _mean_square_change(steps, lag)
        moments = replace(moments, mean=mean, variance=variance)
    return Model(Network.from_tensor_sets(spec, sets), moments, model.return_moments)


def _mean_square_change(steps: Trajectory, lag: int) -> NDArray[np.float64]:
    """Return how far each feature moves in `lag` steps of an episode, or in as many as the episode has had."""
    times = np.arange(len(steps.rewards))[:, None]
    first_times = np.maximum.accumulate(np.where(np.roll(steps.is_boundary, 1, axis=0), times, 0), axis=0)
    observations = steps.observations[:-1].astype(np.float64)
    earlier = observations[np.maximum(times - lag, first_times), np.arange(first_times.shape[1])]
    return np.square(observations - earlier)[steps.is_real].sum(axis=0) / max(steps.is_real.sum(), 1)
