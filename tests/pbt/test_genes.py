"""The forms that a gene takes: where the initial population starts, how it mutates, and that it reaches the update."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from evopuffer.activations import ACTIVATIONS
from evopuffer.config.genes import GenesConfig
from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import HYPERPARAMETERS, PPOConfig
from evopuffer.pbt.genes import mutated, value_at

from helpers import ENGINES, assert_same_tensors, first_generation, small_config, train_small
from learning import collect_and_update, models, started_training


def gene(name, **form):
    return getattr(GenesConfig.model_validate({name: form}), name)


def test_every_numeric_ppo_setting_but_the_bound_loss_can_be_a_gene():
    numeric = {name for name, field in PPOConfig.model_fields.items() if not isinstance(field.default, bool)}
    assert set(HYPERPARAMETERS) == numeric - {"bootstrap_truncation", "bound_coef"}


@pytest.mark.parametrize(
    ("name", "form", "middle"),
    [
        ("learning_rate", {"min": 1e-4, "max": 1e-2}, 1e-3),
        ("learning_rate", {"min": 1e-4, "max": 1e-2, "scale": "linear"}, 5.05e-3),
        ("gamma", {"min": 0.9, "max": 0.999}, 0.99),
        ("gamma", {"min": 0.25, "max": 1, "scale": "log"}, 0.5),
        ("epochs", {"min": 1, "max": 9, "scale": "linear"}, 5),
        ("clip_range", {"choices": [0.3, 0.1, 0.15]}, 0.15),
    ],
)
def test_a_scale_decides_what_lies_halfway(name, form, middle):
    assert value_at(gene(name, **form), 0.5) == pytest.approx(middle)


@pytest.mark.parametrize("form", [{"min": 1, "max": 3, "scale": "linear"}, {"choices": [1, 2, 3]}])
def test_whole_numbers_at_the_ends_are_as_likely_as_the_rest(form):
    assert Counter(value_at(gene("depth", **form), (i + 0.5) / 300) for i in range(300)) == {1: 100, 2: 100, 3: 100}


@pytest.mark.parametrize(
    ("name", "form", "start", "bounds"),
    [
        ("epochs", {"min": 2}, 1, (2, 10)),
        ("epochs", {"min": 1, "max": 3, "scale": "linear"}, 1, (1, 3)),
        ("entropy_coef", {}, 0.0, (1e-3, 3e-2)),
        ("entropy_coef", {"min": 0, "max": 0.1, "scale": "linear"}, 0.0, (0, 0.1)),
        ("gamma", {}, 0.99, (0.95, 0.9999)),
        ("gamma", {}, 1.0, (0.95, 0.9999)),
        ("horizon", {"min": 20, "max": 200}, 100, (25, 200)),
    ],
)
def test_a_thousand_mutations_move_both_ways_within_the_bounds(name, form, start, bounds):
    searched = gene(name, **form)
    rng = np.random.default_rng(0)
    values = [start]
    for _ in range(1000):
        values.append(mutated(searched, values[-1], rng))
    assert set(np.sign(np.diff(values))) == {-1, 1}
    assert (min(values[1:]), max(values[1:])) == bounds
    assert {type(value) for value in values} == {type(start)}


def test_an_integer_can_leave_one_and_come_back_and_a_choice_moves_to_a_neighbour():
    epochs, choices, rng = gene("epochs", min=1), gene("epochs", choices=[8, 1, 30, 4]), np.random.default_rng(0)
    assert {mutated(epochs, 1, rng) for _ in range(50)} == {2}
    assert {mutated(epochs, 2, rng) for _ in range(50)} == {1, 3, 4}
    assert {mutated(choices, 8, rng) for _ in range(50)} == {4, 30}


def test_a_mutation_scales_by_between_1_2_and_2():
    rng = np.random.default_rng(0)
    rates = np.array([mutated(GenesConfig().learning_rate, 2e-3, rng) for _ in range(500)]) / 2e-3
    horizons = (1 - np.array([mutated(GenesConfig().gamma, 0.99, rng) for _ in range(500)])) / 0.01
    for factors in (rates, horizons):
        sizes = np.maximum(factors, 1 / factors)
        assert [sizes.min(), sizes.max(), (factors > 1).mean()] == pytest.approx([1.2, 2, 0.5], abs=0.06)


def test_the_first_member_has_the_configs_values_and_the_rest_cover_each_range():
    config = load_settings({"env": {"id": "native/cartpole"}, "evolution": {"strategy": "random_search"}})
    first, *rest = first_generation(config)[0]
    assert (first.genes["gamma"], first.genes["epochs"]) == (0.99, 2)
    edges = np.geomspace(1e-4, 4e-3, 8)
    assert np.histogram([member.genes["learning_rate"] for member in rest], edges)[0].tolist() == [1] * 7
    edges = np.geomspace(1e-4, 0.05, 8)
    assert np.histogram([1 - member.genes["gamma"] for member in rest], edges)[0].tolist() == [1] * 7


@pytest.mark.parametrize("engine", ENGINES)
def test_the_initial_population_spreads_over_shapes_and_a_frozen_gene_keeps_the_configs_value(tmp_path, engine):
    genes = {"width": {"choices": [8, 24]}, "depth": {}, "activation": {}, "learning_rate": "frozen"}
    evolution = {"genes": genes, "patience": 1, "gene_rate": 1, "pooling": False}
    # The members after the first divide evenly among 2 widths, 3 depths and all the activations.
    count = math.lcm(2, 3, len(ACTIVATIONS))
    sections = {"population": {"size": 1 + count}, "ppo": {"learning_rate": 1e-3}, "train": {"engine": engine}}
    _, metrics = train_small(tmp_path, evolution=evolution, **sections)
    first, *rest = (row["network"] for row in metrics[: 1 + count])
    assert first == {"hidden": [16, 16], "critic_hidden": [16, 16], "activation": "tanh"}
    assert Counter(network["hidden"][-1] for network in rest) == dict.fromkeys((8, 24), count // 2)
    assert Counter(len(network["critic_hidden"]) for network in rest) == dict.fromkeys((1, 2, 3), count // 3)
    assert Counter(network["activation"] for network in rest) == dict.fromkeys(ACTIVATIONS, count // len(ACTIVATIONS))
    assert {row["learning_rate"] for row in metrics} == {1e-3}
    assert len({row["genes"]["gamma"] for row in metrics}) > 1 + count


OTHER_VALUES = {
    **{"learning_rate": 2e-3, "gamma": 0.9, "gae_lambda": 0.8, "entropy_coef": 1.0, "clip_range": 0.01},
    **{"value_coef": 1.0, "epochs": 3, "minibatch_size": 32, "horizon": 16, "sequence_length": 4},
    **{"value_clip_range": 0.01, "max_grad_norm": 0.01, "target_kl": 1e-7},
    **{"reuse_rollouts": 0, "noise_correlation": 0.5, "critic_lr_scale": 1.0, "critic_epochs": 0},
    "novelty_coef": 0.3,
    "magnet_coef": 5.0,
}


@pytest.mark.parametrize(("engine", "recurrent"), [("fused", "none"), ("stacked", "none"), ("stacked", "lstm")])
def test_each_gene_changes_its_members_update_and_no_others(engine, recurrent):
    assert set(OTHER_VALUES) == set(HYPERPARAMETERS)
    evolution = {"strategy": "random_search", "genes": {"horizon": {"choices": [16, 32]}}}
    sections = {"population": {"size": 2}, "network": {"recurrent": recurrent}, "train": {"engine": engine}}
    config = small_config(env="native/pendulum", evolution=evolution, **sections)

    def weights_after(*genes):
        def with_genes(members):
            return [replace(member, genes=own) for member, own in zip(members, genes, strict=True)]

        with started_training(config, change=with_genes) as training:
            # Reuse, correlated noise and the critic's rate reach the actor only in a second update.
            for _ in range(2):
                collect_and_update(training)
            return [model.network.weights for model in models(training)]

    usual = weights_after({}, {})
    for name in ("horizon", "sequence_length") if recurrent == "lstm" else set(HYPERPARAMETERS) - {"sequence_length"}:
        changed, beside = weights_after({name: OTHER_VALUES[name]}, {})
        assert np.abs(changed["actor.0.weight"] - usual[0]["actor.0.weight"]).max() > 1e-5, name
        assert_same_tensors(beside, usual[1], atol=1e-5)
    # The gene also takes effect when the member whose value differs is not the first.
    if recurrent == "lstm":
        alone, both = weights_after({}, {"sequence_length": 4})[1], weights_after(*[{"sequence_length": 4}] * 2)[1]
        assert_same_tensors(alone, both, atol=1e-5)


@pytest.mark.parametrize("recurrent", ["none", "lstm"])
def test_a_short_horizon_among_long_ones_learns_as_it_would_alone(recurrent):
    def weights(longest):
        env = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 11}}
        evolution = {"strategy": "random_search", "genes": {"horizon": {"choices": [8, longest]}}}
        sections = {"population": {"size": 1}, "ppo": {"horizon": 8}, "network": {"recurrent": recurrent}}
        with started_training(small_config(env=env, evolution=evolution, **sections)) as training:
            # One unbroken stream of random numbers makes the draws independent of where the rollouts are cut.
            rng = np.random.default_rng(0)
            training.rng = lambda stream, member: rng
            for _ in range(64 // longest):
                collect_and_update(training)
            return models(training)[0].network.weights

    assert_same_tensors(weights(32), weights(8))
