"""Drives training by hand, and watches what the learners' gradient steps are given."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from evopuffer.config.loading import load_settings
from evopuffer.envs.lookup import find_adapters, shared_instance
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.learners.engine import Engine
from evopuffer.learners.fused.learner import FusedLearner
from evopuffer.learners.fused.networks import FusedNetworks
from evopuffer.learners.threads import Threads
from evopuffer.learners.torch.learner import TorchLearner
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.stack import Stack, StackOptions
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Model, Network
from evopuffer.networks.spec import templates_for
from evopuffer.pbt.initial import initial_population
from evopuffer.ppo.batches import minibatch_bounds, shuffled_order
from evopuffer.ppo.objective import Batch, Samples, Update
from evopuffer.run.cluster import Cluster
from evopuffer.run.setup import first_state
from evopuffer.run.training import Training


@contextmanager
def started_training(config, device="cpu", change=lambda members: members, engine=None):
    """Yield a process's training at the start of its first generation. Each env's seed is the number of its row.

    `change` may replace the members.
    """
    config = load_settings(config, {("train", "engine"): engine} if engine else {})
    size, islands, cluster = config.population.size, config.population.islands(), Cluster()
    cluster.divide(islands)
    with shared_instance(config.env, size, device) as instance:
        adapters = find_adapters(config, instance=instance)
        templates = templates_for(config.network, adapters.training.agent_spec)
        with (
            closing(Engine(config, templates, 1, device)) as engine,
            closing(VecEnv(config, adapters, RankSlice(range(size), size), 2)) as vec_env,
        ):
            training = Training(config, first_state(config), engine, vec_env, cluster)
            members = initial_population(config, adapters.training.agent_spec, templates)
            training.begin_generation(change(members), [list(island) for island in islands])
            training.collector.reset_envs(dict(enumerate(training.collector.index_map.rows)))
            yield training


def collect_and_update(training, progress=0):
    """Take one rollout and learn from it, as the loop does. Return each member's sums of statistics."""
    training.collect(progress)
    results = training.update(progress, 1)
    # The random streams derive from the run's counters.
    training._state.generation += 1
    return [sums for sums, _ in results.values()]


def models(training):
    return [model for member in training.snapshot()[0] for model in member.models.values()]


def trajectory(training, position=0):
    """Return a member's part of the latest rollout, in arrays of its own."""
    steps = training.collector.trajectory(SINGLE_AGENT_GROUP, position, 0, training._config.ppo.horizon)
    return steps._make(np.array(_on_host(field)) for field in steps)


class Trained(NamedTuple):
    batch: Batch
    network: Network
    """The network as it was before its gradient steps on the batch."""


@contextmanager
def recorded_batches(critic_only=False):
    """Yield a list that gets a Trained for each member's batch, from either learner, in the order of the members."""
    found, fused, stacked = [], FusedNetworks.train, Stack.train

    def record_fused(networks, p, batch, is_critic_only=False):
        if is_critic_only == critic_only:
            found.append(Trained(batch, networks.unload()[p]))
        return fused(networks, p, batch, is_critic_only)

    def record_stacked(stack, batches, is_critic_only=False):
        if is_critic_only == critic_only:
            pairs = zip(batches, stack.unload(), strict=True)
            found.extend(Trained(_batch_on_host(batch, stack), network) for batch, network in pairs if batch)
        return stacked(stack, batches, is_critic_only)

    with mock.patch.object(FusedNetworks, "train", record_fused), mock.patch.object(Stack, "train", record_stacked):
        yield found


def batches_learned_from(config, rollouts):
    """Return the samples of each update of a run of one member, and its model after them."""
    with started_training(config) as training, recorded_batches() as found:
        for _ in range(rollouts):
            collect_and_update(training)
        return [trained.batch.samples for trained in found], models(training)[0]


def shuffled_minibatches(samples, epochs, size, rng, length=1):
    return shuffled_order(samples, epochs, rng, length), minibatch_bounds(samples, epochs, size, length)


class Networks:
    """The networks of a learner of either kind, which a test gives batches of its own making."""

    def __init__(self, name, device="cpu", **options):
        self.name, self._stack = name, ExitStack()
        self._threads = self._stack.enter_context(closing(Threads(2)))
        self._options = StackOptions(DeviceLink(torch.device(device)), **options)

    def load(self, networks):
        spec = networks[0].spec
        if self.name == "fused":
            self.learner = FusedLearner(spec, self._threads)
        else:
            self.learner = TorchLearner(spec, len(networks), self._options, self._threads, 1)
        self.learner.load([Model(network, None, None) for network in networks])

    def unload(self):
        return [model.network for model in self.learner.models()]

    def infer(self, features, pixels=None, states=None):
        """The arguments are [P, n, ...]."""
        row_map = np.arange(features.shape[0] * features.shape[1]).reshape(features.shape[:2])
        raw = (None if array is None else np.concatenate(array) for array in (features, pixels, states))
        return self.learner.infer(row_map, Inputs(*raw))

    def update(self, batches, is_critic_only=False):
        if self.name == "fused":
            train = self.learner.networks.train
            return [train(p, batch, is_critic_only) if batch else Update() for p, batch in enumerate(batches)]
        return [one for part, stack in self.learner.stacks for one in stack.train(batches[part], is_critic_only)]

    def fit_critics(self, batches):
        return self.update(batches, is_critic_only=True)

    def close(self):
        self._stack.close()


def _on_host(field):
    return field.cpu().numpy() if torch.is_tensor(field) else field


def _batch_on_host(batch, stack):
    count = len(batch.samples.values)
    pixels = np.zeros((count, 0), np.uint8)
    if stack.spec.images:
        pixels = _on_host(batch.pixels(torch.arange(count, device=stack.link.device)))
    return replace(
        batch,
        samples=Samples._make(map(_on_host, batch.samples)),
        order=_on_host(batch.order),
        sequences=batch.sequences and batch.sequences._make(map(_on_host, batch.sequences)),
        pixels=pixels.__getitem__,
    )
