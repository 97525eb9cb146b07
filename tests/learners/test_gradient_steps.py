"""Both learners' gradient steps against one plain single-agent PyTorch PPO."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evopuffer.activations import ACTIVATIONS
from evopuffer.envs.spaces.actions import Head
from evopuffer.learners.fused import inference
from evopuffer.learners.fused.update import update as update_kernel
from evopuffer.networks import surgery
from evopuffer.ppo.objective import Batch, Samples, Settings

from device_envs import needs_cuda
from helpers import BOUNDED, CONTINUOUS, DISCRETE, MIXED, assert_same_tensors, random_network, small_config
from learning import Networks, collect_and_update, models, shuffled_minibatches, started_training
from plain_ppo import PlainAgent

INF = np.inf
BASE = Settings(1e-3, 0.2, INF, 0.01, 0.5, 0.5, INF, 1.0, 0.3)
# The members differ in their samples, epochs, minibatch size and every setting.
POPULATION = [
    (130, 2, 64, BASE),
    (65, 3, 64, Settings(3e-3, 0.1, 0.05, 0.1, 1.0, 0.2, INF, 0.5)),
    (700, 1, 300, Settings(2e-4, 0.3, 0.3, 0.0, 0.25, INF, INF, 4.0)),
    (50, 4, 1000, Settings(5e-4, 0.15, INF, 0.03, 2.0, 5.0, INF, 3.0)),
]
SHAPES = {
    "discrete": {"head": DISCRETE, "actor": (5, 3, 21), "critic": (1,)},
    "box": {"head": BOUNDED, "actor": (37,), "critic": (9, 50, 6)},
    **{f"mixed, {name}": {"head": MIXED, "actor": (64, 8), "activation": name} for name in ACTIVATIONS},
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture(
    scope="module",
    params=[("fused", "cpu"), ("stacked", "cpu"), pytest.param(("stacked", "cuda"), marks=needs_cuda)],
    ids="-".join,
)
def engine(request):
    name, device = request.param
    with closing(Networks(name, device)) as engine:
        yield engine


def make_batch(rng, agent, count, epochs, minibatch_size, settings, staleness=0.2):
    """Sample from the agent, a little off-policy so that the ratio and the value are both clipped."""

    def noise(*shape):
        return rng.standard_normal(shape, dtype=np.float32)

    features = noise(count, agent.actor[0].in_features)
    # A mixed head's samples also have masks, and some of their actions are forced by the env.
    is_mixed = agent.head == MIXED
    masks, chosen = rng.random((count, agent.head.logits * is_mixed)) < 0.6, rng.random(count) >= 0.2 * is_mixed
    masks[:, agent.head.starts[:-1] if is_mixed else []] = True
    # PyTorch's distributions, which the plain agent uses, refuse an empty batch.
    chosen[0] = True
    torch.manual_seed(int(rng.integers(2**31)))
    with torch.no_grad():
        actions = np.column_stack([part.sample().float() for part in agent.distributions(features, masks)])
        log_probs = agent.log_prob(features, actions, masks).numpy() + staleness * noise(count)
        values = agent.value(features).numpy() + staleness * noise(count)
    samples = Samples(features, actions, masks, chosen, log_probs, values, noise(count), values + noise(count))
    return Batch(samples, *shuffled_minibatches(count, epochs, minibatch_size, rng), settings)


def population(shape, seed=0):
    rng = np.random.default_rng(seed)
    networks = [random_network(rng, **shape) for _ in POPULATION]
    agents = [PlainAgent(network) for network in networks]

    def batches():
        return [make_batch(rng, agent, *row) for agent, row in zip(agents, POPULATION, strict=True)]

    return networks, agents, batches


def assert_same_gradients(engine, networks, batches):
    # After one unclipped step from rest, Adam's first moment is a tenth of the gradient.
    batches = [
        replace(
            batch,
            order=batch.order[: batch.bounds[1]],
            bounds=batch.bounds[:2],
            settings=batch.settings._replace(max_grad_norm=INF),
        )
        for batch in batches
    ]
    engine.load(networks)
    engine.update(batches)
    for network, batch, trained in zip(networks, batches, engine.unload(), strict=True):
        agent = PlainAgent(network)
        agent.update(batch)
        gradients = {name: 10 * moment for name, moment in trained.optimizer["first_moments"].items()}
        assert_same_tensors(gradients, agent.tensors(lambda parameter: parameter.grad), rtol=1e-3, atol=1e-5)


@shapes
def test_outputs_match(engine, shape):
    networks, agents, _ = population(shape)
    features = 3 * np.random.default_rng(1).standard_normal((len(networks), 300, 5), dtype=np.float32)
    engine.load(networks)
    outputs = engine.infer(features)
    for p, agent in enumerate(agents):
        expected = agent.actor(torch.tensor(features[p])).detach().numpy()
        if agent.head.dimensions:
            expected = np.hstack([expected, np.tile(networks[p].weights["log_std"], (300, 1))])
        np.testing.assert_allclose(outputs[p], expected, atol=1e-5)


@shapes
def test_gradients_match(engine, shape):
    networks, _, batches = population(shape)
    assert_same_gradients(engine, networks, batches())


widths = st.lists(st.integers(1, 40), min_size=1, max_size=4)


@given(
    actor=widths,
    critic=widths,
    counts=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    inputs=st.integers(1, 9),
    head=st.sampled_from([DISCRETE, CONTINUOUS, MIXED, Head((1,)), Head((2, 2, 2)), Head(dimensions=7)]),
)
def test_gradients_match_for_any_shapes(engine, actor, critic, counts, inputs, head):
    rng = np.random.default_rng(0)
    networks = [random_network(rng, head, actor, critic, inputs=inputs) for _ in counts]
    batches = [
        make_batch(rng, PlainAgent(network), count, 1, count, BASE)
        for network, count in zip(networks, counts, strict=True)
    ]
    assert_same_gradients(engine, networks, batches)


@shapes
def test_weights_and_statistics_match_after_several_updates(engine, shape):
    networks, agents, batches = population(shape)
    engine.load(networks)
    taken = np.zeros(len(networks), int)
    for round_number in range(4):
        work = batches()
        for p, update in enumerate(engine.update(work)):
            history = agents[p].update(work[p])
            taken[p] += len(history)
            assert (update.steps, update.diverged) == (len(history), False)
            np.testing.assert_allclose(update.totals, history.sum(axis=0), rtol=1e-3, atol=1e-4)
        if round_number == 1:
            engine.load(engine.unload())

    for network, agent, steps in zip(engine.unload(), agents, taken, strict=True):
        state = agent.optimizer.state
        assert_same_tensors(network.weights, agent.tensors(), atol=2e-5)
        second_moments = agent.tensors(lambda parameter, state=state: state[parameter]["exp_avg_sq"])
        assert_same_tensors(network.optimizer["second_moments"], second_moments, rtol=2e-3, atol=1e-10)
        assert all((counts == steps).all() for counts in network.optimizer["steps"].values())


@shapes
def test_fitting_the_critic_between_updates_matches_and_leaves_the_actor_as_it_was(engine, shape):
    networks, agents, batches = population(shape)
    engine.load(networks)
    for _ in range(3):
        before, work = engine.unload(), batches()
        for agent, batch, fit in zip(agents, work, engine.fit_critics(work), strict=True):
            losses = agent.fit_critic(batch)
            assert (fit.steps, fit.totals[1]) == (len(losses), pytest.approx(sum(losses), rel=1e-3))
        for old, new in zip(before, engine.unload(), strict=True):
            for key, tensors in new.tensor_sets.items():
                changed = {name for name in tensors if not np.array_equal(tensors[name], old.tensor_sets[key][name])}
                assert changed == {name for name in tensors if name.startswith("critic.")}
        # Loading derives Adam's bias corrections from the counts of steps, which now differ between actor and critic.
        engine.load(engine.unload())
        work = batches()
        engine.update(work)
        for agent, batch in zip(agents, work, strict=True):
            agent.update(batch)
    for network, agent in zip(engine.unload(), agents, strict=True):
        assert_same_tensors(network.weights, agent.tensors(), atol=5e-5)


@shapes
def test_kl_limit_stops_only_the_member_that_passes_it(engine, shape):
    rng = np.random.default_rng(0)
    networks = [random_network(rng, **shape) for _ in range(3)]
    agents = [PlainAgent(network) for network in networks]
    batches = [
        make_batch(rng, agent, 128, 10, size, BASE._replace(target_kl=limit), staleness=0)
        for agent, size, limit in zip(agents, (64, 32, 128), (0.001, INF, 0.002), strict=True)
    ]
    engine.load(networks)
    steps = [update.steps for update in engine.update(batches)]

    assert steps == [len(agent.update(batch)) for agent, batch in zip(agents, batches, strict=True)]
    assert 0 < steps[0] < 20
    assert steps[1] == 40
    for network, agent in zip(engine.unload(), agents, strict=True):
        assert_same_tensors(network.weights, agent.tensors(), atol=2e-5)


@shapes
def test_a_diverging_member_leaves_the_others_bit_for_bit_the_same(engine, shape):
    networks, _, batches = population(shape)
    work = batches()
    engine.load(networks)
    engine.update(work)
    undisturbed = engine.unload()

    poisoned = work[1].samples._replace(advantages=np.full_like(work[1].samples.advantages, np.nan))
    engine.load(networks)
    updates = engine.update([work[0], replace(work[1], samples=poisoned), *work[2:]])
    after = engine.unload()

    assert [update.diverged for update in updates] == [p == 1 for p in range(len(networks))]
    assert_same_tensors(after[1].weights, networks[1].weights)
    for p in (0, *range(2, len(networks))):
        assert_same_tensors(after[p].weights, undisturbed[p].weights)
        assert_same_tensors(after[p].optimizer["second_moments"], undisturbed[p].optimizer["second_moments"])


def test_a_member_learns_the_same_alone_as_in_a_population(engine):
    networks, _, batches = population(SHAPES["discrete"])
    work = batches()
    engine.load(networks)
    engine.update(work)
    for network, batch, in_population in zip(networks, work, engine.unload(), strict=True):
        engine.load([network])
        engine.update([batch])
        assert_same_tensors(
            engine.unload()[0].weights, in_population.weights, atol=0 if engine.name == "fused" else 1e-5
        )


def test_a_member_without_a_batch_stays_as_it_is(engine):
    networks, _, batches = population(SHAPES["box"])
    engine.load(networks)
    engine.update(batches())
    before = engine.unload()
    assert [update.steps for update in engine.update([None] * len(networks))] == [0] * len(networks)
    engine.update([None, *batches()[1:]])
    after = engine.unload()

    for field in ("weights", "first_moments", "second_moments", "steps"):
        assert_same_tensors(after[0].tensor_sets[field], before[0].tensor_sets[field])
    assert not np.array_equal(after[1].weights["log_std"], before[1].weights["log_std"])


def test_training_a_clone_leaves_its_parent_as_it_was(engine):
    networks, _, batches = population(SHAPES["discrete"])
    engine.load(networks)
    engine.update(batches())
    parent = engine.unload()[0]
    fields = ("weights", "first_moments", "second_moments", "steps")
    before = {field: {name: a.copy() for name, a in parent.tensor_sets[field].items()} for field in fields}

    engine.load([parent, parent])
    engine.update([None, batches()[0]])
    idle, clone = engine.unload()

    for field in fields:
        assert_same_tensors(parent.tensor_sets[field], before[field])
        assert_same_tensors(idle.tensor_sets[field], before[field])
        assert not np.array_equal(clone.tensor_sets[field]["actor.0.weight"], before[field]["actor.0.weight"])


def test_new_weights_take_no_oversized_first_steps(engine):
    rng = np.random.default_rng(0)
    network = random_network(rng)
    steps = {name: counts + 100_000 for name, counts in network.optimizer["steps"].items()}
    second_moments = {name: moments + 1 for name, moments in network.optimizer["second_moments"].items()}
    aged = replace(network, optimizer=network.optimizer | {"steps": steps, "second_moments": second_moments})
    child = surgery.widen_mlp(aged, "actor", 1, 8, rng)
    batch = make_batch(rng, PlainAgent(child), 64, 1, 64, BASE)
    engine.load([child])
    largest = []
    for _ in range(10):
        before = engine.unload()[0].weights["actor.2.weight"][:, 16:]
        engine.update([batch])
        largest.append(np.abs(engine.unload()[0].weights["actor.2.weight"][:, 16:] - before).max())

    # Under the old step count these would be 3 to 6 times the rate.
    assert largest[0] == pytest.approx(BASE.learning_rate, rel=0.01)
    assert max(largest) < 1.2 * BASE.learning_rate


def test_fused_kernels_compile_once_whatever_the_shapes():
    engine = Networks("fused")
    for shape in SHAPES.values():
        networks, _, batches = population(shape)
        for count in (1, len(networks)):
            engine.load(networks[:count])
            engine.infer(np.zeros((count, 3, 5), np.float32))
            engine.update(batches()[:count])
    engine.close()
    assert len(inference.infer.signatures) == 1
    # The other signature, if a test has compiled it, is that for LSTMs.
    assert sum(str(arguments[5]) == "none" for arguments in update_kernel.signatures) == 1


def test_the_torch_learner_ends_an_update_when_the_run_is_out_of_time():
    config = small_config(population={"size": 1}, ppo={"epochs": 5, "critic_epochs": 3, "minibatch_size": 128})
    with started_training(config, engine="stacked") as training:
        answers = iter([False] * 5 + [True])
        training.engine.is_out_of_time = lambda: next(answers)
        collect_and_update(training)
        steps = models(training)[0].network.optimizer["steps"]
    assert (steps["actor.0.bias"][0], steps["critic.0.bias"][0]) == (2, 5)


def test_samples_that_are_not_chosen_do_not_dilute_the_kl(engine):
    rng = np.random.default_rng(0)
    network = random_network(rng)
    batch = make_batch(rng, PlainAgent(network), 64, 1, 64, BASE._replace(target_kl=0.15), staleness=0)
    # Every ratio is 2, whose KL estimate is 1 - log(2), or 0.31. Over all the samples it would be a quarter of that.
    samples = batch.samples._replace(
        log_probs=batch.samples.log_probs - np.float32(np.log(2)), chosen=np.arange(64) < 16
    )
    batch = replace(batch, samples=samples)
    engine.load([network] * 2)
    stopped, free = engine.update([batch, replace(batch, settings=BASE)])
    assert (stopped.steps, free.steps, free.totals[3]) == (0, 1, pytest.approx(1 - np.log(2), rel=1e-4))
