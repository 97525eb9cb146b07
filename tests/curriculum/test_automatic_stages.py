"""Stages without thresholds, reviews of earlier stages, and the help that a stuck stage gets."""

import numpy as np
import pytest
import torch

import evopuffer
from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.config.sections import NetworkConfig
from evopuffer.curriculum.gate import STAGE_MOVES, Gate, GateState
from evopuffer.curriculum.reviews import review_odds, updated_success_rates
from evopuffer.networks.member import Member, Model
from evopuffer.pbt.exploration import with_renewed_exploration

from helpers import CONTINUOUS, FIXED_SHAPES, assert_resumes_exactly, checkpoints, random_network, read_rows
from plain_ppo import PlainAgent

THREE = CurriculumConfig(stages=[{}, {}, {}])


def readings(generations, config=THREE, budget=1000):
    """Give a gate one member's scores in each generation, which counts as one step, and follow its verdicts."""
    gate, state, stage, found = Gate(config), GateState(), 0, []
    for step, scores in enumerate(generations, 1):
        state, reading = gate.read(state, stage, step, step / budget, {0: list(scores)})
        found.append(reading)
        if move := STAGE_MOVES[reading.verdict]:
            state, stage = state.after(reading.verdict, step), stage + move
    return found


def moves(*arguments, **options):
    found = enumerate(readings(*arguments, **options), 1)
    return {step: reading.verdict for step, reading in found if reading.verdict != "stay"}


def successes(count, pay=1.0):
    return [pay] * count + [0.0] * (100 - count)


def returns(mean):
    return (mean + np.linspace(-1, 1, 50)).tolist()


def test_a_stage_is_learned_when_it_surely_succeeds_seven_times_in_ten_whatever_a_success_pays():
    # Wilson's lower bound for 72 successes in 100 is 0.64, and for 90 it is 0.84.
    assert moves([successes(50), successes(72), successes(50), *[successes(90)] * 2]) == {5: "promote"}
    assert moves([successes(90, pay=0.2)] * 2) == {2: "promote"}


def test_a_threshold_that_is_given_is_on_the_score_and_neither_a_plateau_nor_the_budget_overrules_it():
    config = CurriculumConfig(stages=[{"threshold": 0.5}, {}, {}])
    assert moves([successes(90, pay=0.2)] * 30, config, budget=31) == {}


def test_a_score_without_successes_moves_on_when_it_has_stopped_rising():
    ((step, verdict),) = moves(map(returns, [*range(0, 100, 10), *[100] * 18])).items()
    assert verdict == "plateau"
    assert step > 18
    assert moves(map(returns, range(0, 400, 10))) == {}


def test_a_stage_that_goes_on_rising_leaves_the_later_ones_as_many_steps():
    assert moves(map(returns, range(0, 600, 10)), budget=62) == {21: "step_limit", 42: "step_limit"}


def test_a_stage_that_seldom_succeeds_is_never_left_for_a_harder_one():
    assert moves([successes(20)] * 30, budget=31) == {}
    assert moves([successes(50)] * 8) == {6: "plateau"}


def test_a_stage_is_stuck_while_nearly_all_scores_are_its_lowest_and_below_those_of_the_stage_before():
    found = readings([successes(100), successes(100), successes(0), successes(5), successes(30)])
    assert [reading.is_stuck for reading in found] == [False, False, True, True, False]
    config = CurriculumConfig(stages=[{"threshold": 5}, {}])
    assert not readings([[10.0] * 9, [10.0] * 9, [10.0] * 9], config)[-1].is_stuck


def test_earlier_stages_are_reviewed_by_the_variance_of_their_success_and_for_at_most_half_of_the_episodes():
    config, gate = CurriculumConfig(stages=[{}] * 4), GateState(extremes=(0, 1))
    assert review_odds(config, 3, gate, {0: 1, 1: 0.9, 2: 0}) == pytest.approx([0, 0.09 / 0.34, 0])
    assert review_odds(config, 3, gate, {0: 0.5, 1: 0.5, 2: 0.5}) == pytest.approx([1 / 6] * 3)
    assert review_odds(config, 3, GateState(is_stuck=True), {}) == [0, 0, 0.5]
    assert review_odds(CurriculumConfig(stages=[{}] * 4, threshold=1), 2, gate, {0: 0.5, 1: 0.5}) == [0, 0]
    assert review_odds(CurriculumConfig(stages=[{}] * 4, review_share=0), 2, GateState(is_stuck=True), {}) == [0, 0]
    assert updated_success_rates({0: 1.0}, {0: [0.0] * 8, 1: [0.3, 0], 2: []}) == {0: 0.75, 1: 0.5}


def test_renewed_exploration_spreads_the_actions_and_keeps_the_most_likely_ones():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((50, 5), np.float32)

    def before_and_after(network, entropy):
        member = Member(0, {}, {"agent": Model(network, None, None)})
        renewed = with_renewed_exploration(member, entropy, NetworkConfig(log_std_init=0)).models["agent"].network
        return [PlainAgent(own).distributions(features)[0] for own in (network, renewed)]

    before, after = before_and_after(random_network(rng), entropy=0.01)
    assert torch.equal(before.mode, after.mode)
    assert (after.entropy() > before.entropy()).all()
    before, after = before_and_after(random_network(rng), entropy=0.5)
    assert torch.equal(before.probs, after.probs)
    network = random_network(rng, CONTINUOUS)
    network.weights["log_std"][:] = -5
    before, after = before_and_after(network, entropy=-7)
    assert torch.equal(before.loc, after.loc)
    np.testing.assert_allclose(after.scale.detach(), 0.25, rtol=1e-5)


@pytest.mark.parametrize("threshold", [None, 0.7])
def test_the_defaults_find_a_sequence_that_one_random_episode_in_millions_would_and_resume_exactly(tmp_path, threshold):
    config = {
        "env": {"id": "stage_envs:Corridor", "workers": 0, "reset_each_generation": True},
        "curriculum": {"parameter": "length", "start": 3, "step": 3, "max": 12, "threshold": threshold},
        "evolution": FIXED_SHAPES,
        "train": {"total_steps": 200_000, "threads": 1, "run_dir": str(tmp_path / "run"), "keep_checkpoints": 99},
    }
    result = evopuffer.train(config, quiet=True)
    assert (result.score, result.stage) == (1, 3)
    rows = read_rows(result.run_dir / "generations.jsonl")
    stuck = max(number for number, row in enumerate(rows) if row["gate"]["is_stuck"])
    assert rows[stuck + 1]["reviews"] == [0] * (rows[stuck]["stage"] - 1) + [0.5]
    if threshold is None:
        assert len(checkpoints(result.run_dir)) > len(rows)
        assert_resumes_exactly(result.run_dir, tmp_path / "resumed", stuck + 1)
