"""Behaviour cloning: fits an actor to an expert's actions, and leaves it enough noise for PPO to improve on them.

A clone's small errors lead to states that the expert never visits. So after the first round the clone plays, and the
expert only says what it would have done (DAgger; Ross, Gordon and Bagnell, 2011). A dataset allows no such rounds.

It runs on the torch learner, as an extra loss, and so serves every network and kind of action that PPO does.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.episodes import Scoring
from evopuffer.envs.rules import Rule
from evopuffer.envs.single_env import open_single_env
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.errors import ConfigError
from evopuffer.imitation.demonstrations import Demonstrations, ask_expert, draw_from_dataset, open_dataset
from evopuffer.learners.engine import Engine
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.stack import Stack, StackOptions
from evopuffer.networks.encoder import Encoder
from evopuffer.networks.forward import Inputs, layer_outputs, mlp_inputs
from evopuffer.networks.member import Member, Model, with_fresh_optimizer
from evopuffer.networks.spec import LOG_STD, Floats, Templates, bias_name, weight_name
from evopuffer.ppo.batches import minibatch_bounds, shuffled_order
from evopuffer.ppo.objective import Batch, Samples, Settings
from evopuffer.ppo.outliers import with_observations
from evopuffer.progress import current_progress
from evopuffer.seeding import Stream

_ROUNDS = 4
# A round has an Adam step for every so many samples that there will be, within these bounds.
_SAMPLES_PER_STEP, _STEP_BOUNDS = 40, (100, 2000)
_MINIBATCH_SIZE = 128
# A round's Adam steps are split evenly over these learning rates. A trunk gets a third of each.
_LEARNING_RATES = (3e-3, 3e-3, 1e-3, 3e-4)
# On average, a clone gives its most likely discrete action no more probability than this.
_MOST_CERTAINTY = 0.9
# Under `log_std_init: auto`, a clone's continuous noise is at least that of a new network times this.
_LEAST_NOISE = 0.3
_CALIBRATION_SAMPLES = 256
# The fit is measured on up to this many steps, in batches of the size above.
_FIT_SAMPLES = 2048


def clone(member: Member, config: Config, adapter: EnvAdapter, templates: Templates, engine: Engine) -> Model:
    """Return the member's model, with an actor that is fitted to `config.imitation`, and a fresh optimizer.

    `engine` runs the clone while it plays.
    """
    if adapter.agent_spec.is_multi_agent:
        raise ConfigError(f"imitation is only for envs with one agent, and '{config.env.id}' has several")
    imitation, codecs, encoder = (
        config.imitation,
        adapter.agent_spec.first_codecs,
        templates[SINGLE_AGENT_GROUP].encoder,
    )
    model, rng = member.models[SINGLE_AGENT_GROUP], seeding.generator(config.train.seed, Stream.IMITATION)
    least_log_std = model.network.weights.get(LOG_STD, 0) + math.log(_LEAST_NOISE) * (
        config.network.log_std_init == "auto"
    )
    explore = partial(_with_exploration, least_log_std=least_log_std, encoder=encoder)
    clock, write_line = current_progress()
    options = StackOptions(DeviceLink(torch.device(engine.device)), encoder, extra_loss=lambda batch: -batch.log_probs)
    fitter = Stack(model.network.spec, 1, options)
    if imitation.dataset:
        clock.begin("reading the dataset", 0)
        dataset = open_dataset(imitation.dataset)
        data = draw_from_dataset(dataset, codecs, config.env.id, imitation.steps, rng, clock)
        clock.begin("cloning the dataset", 0)
        model = _fitted(fitter, _normalizing(model, data), data, _ROUNDS * _steps(data), rng)
        source = f"{len(data.actions):,} of the dataset's {dataset.total_steps:,} steps"
    else:
        expert, room = Rule(str(imitation.expert), "expert"), Demonstrations.empty(codecs, imitation.steps)
        player, count = None, 0
        clock.begin("cloning the expert", 0)
        with open_single_env(config, adapter, clock, [Scoring()], expert) as vec_env:
            for steps in np.diff(np.linspace(0, imitation.steps, _ROUNDS + 1).astype(int)).tolist():
                start = count
                count += ask_expert(vec_env, player, room.part(start, start + steps), adapter.time_limit, rng)
                if not count:
                    raise ConfigError(f"the env forced all of its first {steps:,} actions; raise imitation.steps")
                data = room.part(0, count)
                model = _fitted(fitter, _normalizing(model, room.part(start, count)), data, _steps(room), rng)
                player = engine.policies([Member(0, {}, {SINGLE_AGENT_GROUP: explore(model, data)})])[
                    SINGLE_AGENT_GROUP
                ]
        source = f"{count:,} of the expert's actions"
    write_line(f"cloned {source}; {_fit(model, data, encoder)}")
    clock.begin("starting", 0)
    return explore(model, data)


@contextmanager
def _one_thread() -> Iterator[None]:
    """The clone is then the same on any number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _steps(data: Demonstrations) -> int:
    return int(np.clip(len(data.actions) // _SAMPLES_PER_STEP, *_STEP_BOUNDS))


def _normalizing(model: Model, data: Demonstrations) -> Model:
    moments = model.observation_moments
    is_counted = np.ones(len(data.observations), np.bool_)
    return replace(model, observation_moments=moments and with_observations(moments, data.observations, is_counted))


@_one_thread()
def _fitted(stack: Stack, model: Model, data: Demonstrations, steps: int, rng: np.random.Generator) -> Model:
    count, spec = len(data.actions), model.network.spec
    zeros = np.zeros(count, np.float32)
    # No sample counts as chosen, which switches off PPO's policy loss and entropy bonus.
    samples = Samples(model.scaler(data.observations), data.actions, data.masks, zeros != 0, *[zeros] * 4)
    steps //= len(_LEARNING_RATES)
    stack.load([model.network])
    for rate in _LEARNING_RATES:
        epochs = 1 + steps * 2 * _MINIBATCH_SIZE // count
        order, bounds = (
            shuffled_order(count, epochs, rng),
            minibatch_bounds(count, epochs, _MINIBATCH_SIZE)[: steps + 1],
        )
        settings = Settings(rate if spec.is_mlp else rate / 3, 1, math.inf, 0, 0, 1, math.inf, 1)
        batch = Batch(samples, order[: bounds[-1]], bounds, settings, pixels=lambda at: data.pixels[at.cpu().numpy()])
        (update,) = stack.train([batch])
        if update.diverged:
            raise ConfigError("the clone diverged (NaN or inf in its update); turn ppo.normalize_observations on")
    return replace(model, network=stack.unload()[0])


def _with_exploration(
    model: Model, data: Demonstrations, least_log_std: np.ndarray | float, encoder: Encoder | None
) -> Model:
    """Soften the logits and raise the noise. Neither changes a greedy action."""
    network, spec = model.network, model.network.spec
    weights = {name: tensor.copy() for name, tensor in network.weights.items()}
    if spec.head.dimensions:
        weights[LOG_STD] = np.maximum(weights[LOG_STD], least_log_std, dtype=np.float32)
    rows = np.linspace(0, len(data.actions) - 1, _CALIBRATION_SAMPLES).astype(int)
    outputs = _actor_outputs(model, data, rows, encoder)
    if not spec.has_actor_mlp:
        # A user's own logits have no last layer that could be scaled.
        return replace(model, network=with_fresh_optimizer(spec, weights))
    for start, stop in pairwise(spec.head.starts):
        is_legal = data.masks[rows, start:stop] if data.masks.size else np.ones((len(rows), stop - start), bool)
        logits = np.where(is_legal, outputs[:, start:stop], -np.inf)[is_legal.sum(axis=1) > 1]
        factor = 1.0
        while len(logits) and torch.tensor(factor * logits).softmax(1).amax(1).mean() > _MOST_CERTAINTY:
            factor *= 0.95
        for name in (weight_name("actor", len(spec.actor)), bias_name("actor", len(spec.actor))):
            weights[name][start:stop] *= factor
    return replace(model, network=with_fresh_optimizer(spec, weights))


def _fit(model: Model, data: Demonstrations, encoder: Encoder | None) -> str:
    """Say how closely the greedy actions match those that were cloned."""
    head, count = model.network.spec.head, len(data.actions)
    rows = np.linspace(0, count - 1, min(count, _FIT_SAMPLES)).astype(int)
    batches = np.array_split(rows, -(-len(rows) // _CALIBRATION_SAMPLES))
    outputs = np.concatenate([_actor_outputs(model, data, batch, encoder) for batch in batches])
    chosen, wanted = head.most_likely(outputs, data.masks[rows] if data.masks.size else None), data.actions[rows]
    parts, findings = len(head.choices), []
    if parts:
        findings.append(f"makes the same choice in {(chosen[:, :parts] == wanted[:, :parts]).all(axis=1).mean():.0%}")
    if head.dimensions:
        variance = wanted[:, parts:].var(axis=0).mean()
        explained = 1 - np.square(chosen - wanted)[:, parts:].mean() / variance if variance else 1
        findings.append(f"explains {max(explained, 0):.0%} of the continuous actions' variance")
    return f"the clone {', and '.join(findings)}"


def _actor_outputs(model: Model, data: Demonstrations, rows: NDArray[np.int64], encoder: Encoder | None) -> Floats:
    network = model.network
    inputs = Inputs(model.scaler(data.observations[rows]), data.pixels[rows], np.zeros(0, np.float32))
    return layer_outputs(network.spec, network.weights, "actor", mlp_inputs(network, "actor", inputs, encoder))[-1]
