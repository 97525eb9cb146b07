"""What the report says that a search learned, on logs and on runs whose answer is known."""

import math
import shutil

import numpy as np
import pytest
from scipy import stats

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.report.effects import gene_effects
from evopuffer.report.record import RunRecord

from helpers import ROOT


def logs(genes, fitness, /, generations=4, island=lambda member: 0, **sections):
    """A run in which `fitness(member, generation)` is planted. `genes` has each gene's value for every member."""
    size = len(next(iter(genes.values())))
    metrics = [
        {
            "generation": generation,
            "member": member,
            "island": island(member),
            "fitness": fitness(member, generation),
            "diverged": fitness(member, generation) is None,
            "genes": {name: values[member] for name, values in genes.items()},
            "parameters": 100,
        }
        for generation in range(1, generations + 1)
        for member in range(size)
    ]
    return RunRecord(None, load_settings({"env": {"id": "CartPole-v1"}, **sections}), metrics, [], [], None)


def drawn(rng, size=16):
    return {"learning_rate": 10 ** rng.uniform(-5, -2, size), "entropy_coef": 10 ** rng.uniform(-4, -2, size)}


def test_a_straight_effect_has_the_interval_of_a_plain_regression_whatever_all_members_gain():
    rates, levels = np.array([1e-4, 1e-4, 1e-3, 1e-3, 1e-2, 1e-2]), [1.0, 2.0, 4.0, 3.5, 7.0, 6.0]
    (effect,) = gene_effects([logs({"learning_rate": rates}, lambda m, generation: levels[m] + 50 * generation)])
    line = stats.linregress(np.log10(rates), levels)
    assert (effect.effect, effect.margin) == pytest.approx((2 * line.slope, 2 * line.stderr * stats.t.ppf(0.995, 4)))
    assert effect.range_that_worked == (1e-2, 1e-2)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_peak_is_found_in_a_fitness_and_in_a_cost(sign):
    rng = np.random.default_rng(0)
    genes, luck = drawn(rng), rng.normal(0, 0.1, 16)
    run = logs(
        genes,
        lambda member, _: sign * (luck[member] - (math.log10(genes["learning_rate"][member]) + 3.5) ** 2),
        fitness={"info_key": "cost", "minimize": sign < 0},
    )
    rate, entropy = gene_effects([run])
    assert (rate.name, rate.is_significant, rate.rivals, entropy.is_significant) == ("learning_rate", True, (), False)
    low, high = np.log10(rate.range_that_worked)
    assert -4.3 < low < -3.5 < high < -2.7


def test_members_that_are_only_lucky_for_many_generations_seldom_make_a_gene_important():
    alarms = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        luck = rng.normal(size=8)
        alarms += gene_effects([logs(drawn(rng, 8), lambda member, _, luck=luck: luck[member], 10)])[0].is_significant
    assert alarms <= 4


def test_genes_that_varied_together_are_not_told_apart():
    gammas = 1 - np.geomspace(0.001, 0.1, 6)
    genes = {"gamma": gammas, "gae_lambda": 1 - 3 * (1 - gammas), "epochs": [2, 4, 3, 3, 4, 2]}
    effects = gene_effects([logs(genes, lambda member, _: member + 0.1 * (member % 2))])
    assert {own.name: own.rivals for own in effects if own.is_significant} == {
        "gamma": ("gae_lambda",),
        "gae_lambda": ("gamma",),
    }


def test_two_members_are_too_few_and_one_has_no_effects():
    (effect,) = gene_effects([logs({"gamma": [0.9, 0.99]}, lambda member, _: member)])
    assert (effect.margin, effect.is_significant) == (math.inf, False)
    assert gene_effects([logs({"gamma": [0.9]}, lambda *_: 1.0)]) == []


def test_members_of_different_islands_are_not_compared():
    genes = {"gamma": [0.9, 0.91, 0.92, 0.997, 0.998, 0.999]}
    levels = [100, 101, 100, 1, 0, 1]
    assert gene_effects([logs(genes, lambda member, _: levels[member])])[0].is_significant
    assert not gene_effects([logs(genes, lambda member, _: levels[member], island=lambda member: member // 3)])[
        0
    ].is_significant


def test_on_a_real_run_the_rate_ranks_first_and_a_limit_that_is_never_reached_has_no_evidence(tmp_path):
    """The run is a random search on CartPole, over rates from 1e-6 to 3e-3 and gradient norms above 10,000."""
    shutil.copytree(ROOT / "tests/report/stored/two-genes", tmp_path, dirs_exist_ok=True)
    rate, norm = gene_effects([RunRecord.read(tmp_path)])
    assert (rate.name, rate.is_significant, norm.is_significant) == ("learning_rate", True, False)
    assert rate.range_that_worked[0] > 1e-4
    page = evopuffer.plot(tmp_path).report.read_text()
    for part in ("learning_rate</td><td>matters", "max_grad_norm</td><td>no evidence", "Why it won: ", "final pick"):
        assert part in page
