"""Competition between members: ratings, the pool of past winners, and the yardstick."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from scipy import optimize

import evopuffer
from evopuffer.cli.main import main
from evopuffer.errors import ConfigError
from evopuffer.multiagent.collect import SELF_PLAY
from evopuffer.multiagent.matches import Opponents
from evopuffer.networks.member import Member
from evopuffer.pbt.fitness import Fitness, Match, entry_rating, ratings
from evopuffer.storage.store import read_checkpoint

import game_envs
from helpers import assert_resumes_exactly, checkpoints, read_rows, small_config, train_small

NIM, PERFECT = "game_envs:Nim", "game_envs:perfect_nim"
COMPETITIVE = {"mode": "competitive"}
QUICK = {"generations": 12, "architecture": {"rate": 0}}


def test_ratings_are_the_most_probable_under_the_elo_model():
    matches = [Match(0, 2, 1)] * 300 + [Match(0, 2, 0)] * 100 + [Match(1, 0, 0.5)] * 50 + [Match(1, 3, 1)] * 3

    def improbability(candidates):
        every = [*candidates, 100, 250]
        odds = [1 / (1 + 10 ** ((every[b] - every[a]) / 400)) for a, b, _ in matches]
        fit = sum(won * math.log(p) + (1 - won) * math.log(1 - p) for p, (*_, won) in zip(odds, matches, strict=True))
        return sum((rating - 250) ** 2 for rating in candidates) / (2 * 400**2) - fit

    found = ratings(matches, 2, [100, 250])
    np.testing.assert_allclose(
        [rating.mean for rating in found], optimize.minimize(improbability, [0, 0], method="Powell").x, atol=0.5
    )
    # Three wins in four is a lead of 191.
    assert found[0].mean == pytest.approx(100 + 191, abs=6)
    assert [rating.episodes for rating in found] == [450, 53]
    assert math.isfinite(ratings([Match(0, 1, 1)] * 1000, 1, [0])[0].mean)


def test_a_lead_that_is_all_noise_does_not_raise_the_pools_ratings():
    def entry(error):
        return entry_rating({0: Fitness(140, error, 9), 1: Fitness(100, error, 9), 2: Fitness.of([])}, 0)

    assert (entry(0), entry(20), entry(50)) == (140, 130, 120)


def test_training_games_are_against_itself_its_peers_and_past_winners_on_every_team():
    members = [Member(number, {}, {}, diverged=number == 7) for number in (1, 4, 5, 7)]
    teams, opponents = Opponents(members, members[:1]).draw_pairings(4, 0.4, 3, np.random.default_rng(0), (9000,)).T
    fractions = {position: count / 9000 for position, count in Counter(opponents.tolist()).items()}
    assert fractions == pytest.approx({SELF_PLAY: 0.4, 0: 0.15, 2: 0.15, 4: 0.3}, abs=0.02)
    np.testing.assert_allclose(np.bincount(teams) / 9000, 1 / 3, atol=0.02)


@pytest.fixture(scope="module")
def nim_run(tmp_path_factory):
    env, train = {"id": NIM, "reset_each_generation": True}, {"total_steps": 40_000, "keep_checkpoints": 99}
    config = small_config(
        tmp_path_factory.mktemp("nim"), env, agents=COMPETITIVE | {"pool_size": 4}, evolution=QUICK, train=train
    )
    return evopuffer.train(config, quiet=True).run_dir


def test_self_play_finds_the_winning_strategy_and_the_rating_shows_it(nim_run):
    policy = evopuffer.load_policy(nim_run)
    assert [policy.act({"player_0": sticks})["player_0"] + 1 for sticks in (7, 5, 4, 2)] == [1, 2, 1, 2]
    metrics = read_rows(nim_run / "metrics.jsonl")
    # A member's return against itself would be 0 throughout.
    assert all(row["fitness"] > 200 for row in metrics if row["generation"] == metrics[-1]["generation"])
    assert json.loads((nim_run / "summary.json").read_text())["steps"] <= 40_000


def test_the_pool_is_bounded_and_keeps_the_first_and_the_newest(nim_run):
    for path in checkpoints(nim_run):
        checkpoint = read_checkpoint(path)
        times = [entry.generation for entry in checkpoint.run_state.pool]
        assert len(checkpoint.pool) == min(checkpoint.run_state.generation + 1, 4)
        assert (times[0], times[-1]) == (0, checkpoint.run_state.generation)
    assert max(np.diff(times)) <= 0.6 * times[-1]
    steps = [member.models["player"].network.optimizer["steps"]["actor.0.bias"][0] for member in checkpoint.pool]
    assert steps[0] == 0 < steps[1] < steps[-1]


def test_a_resume_brings_back_the_pool_and_equals_the_unbroken_run(nim_run, tmp_path):
    assert_resumes_exactly(nim_run, tmp_path / "run", 6)


def test_evaluate_takes_each_side_in_turn_against_any_opponent(nim_run, capsys):
    result = evopuffer.evaluate(nim_run, 20, opponent=game_envs.perfect_nim)
    assert result.returns == [1, -1] * 10
    assert result.outcomes == {"wins": 10, "draws": 0, "losses": 10}
    assert evopuffer.evaluate(nim_run, 100).outcomes["wins"] > 80
    assert main(["evaluate", str(nim_run), "--opponent", PERFECT, "--episodes", "6"]) == 0
    assert "wins 3, draws 0, losses 3" in capsys.readouterr().out
    with pytest.raises(
        evopuffer.EvopufferError, match=r"the opponent 'game_envs:cheat' chose 5, which is not in Discrete\(2\)"
    ):
        evopuffer.evaluate(nim_run, 2, opponent="game_envs:cheat")


def test_swapping_sides_cancels_the_advantage_of_one(tmp_path):
    _, metrics = train_small(tmp_path, "game_envs:FifthWins", agents=COMPETITIVE | {"sharing": "none"}, evolution=QUICK)
    assert {row["fitness"] for row in metrics} == {0}
    assert {(row["groups"]["player_0"]["return"], row["groups"]["player_1"]["return"]) for row in metrics} == {
        (1.25, -1)
    }


def test_a_yardstick_in_the_workers_gives_the_fitness_and_can_confirm_a_target(tmp_path):
    agents, train = COMPETITIVE | {"yardstick": PERFECT}, {"total_steps": 60_000, "target_fitness": -0.4}
    result, metrics = train_small(tmp_path, {"id": NIM, "workers": 2}, agents=agents, evolution=QUICK, train=train)
    # Nobody who moves second can beat the yardstick.
    assert all(-1 <= row["fitness"] <= 0 for row in metrics)
    assert result.score == 0
    assert json.loads((tmp_path / "summary.json").read_text())["ending"] == "target"


@pytest.mark.parametrize(
    ("env", "sections"),
    [
        (
            {"id": "mpe2.simple_adversary_v3", "kwargs": {"max_cycles": 4}},
            {"network": {"recurrent": "lstm", "lstm_size": 4}},
        ),
        ({"id": "native/cover", "kwargs": {"max_episode_steps": 4}}, {"population": {"size": 1}}),
    ],
)
def test_teams_of_several_and_more_than_two_teams_can_compete(tmp_path, env, sections):
    result, metrics = train_small(
        tmp_path, env, agents=COMPETITIVE, train={"total_steps": 4000}, evolution=QUICK, **sections
    )
    assert all(row["episodes"] >= 2 and math.isfinite(row["fitness"]) for row in metrics)
    assert result.steps <= 4000
    assert sum(evopuffer.evaluate(tmp_path, 6).outcomes.values()) == 6


def test_games_that_grow_longer_than_the_first_ones_are_played_to_their_end(tmp_path):
    env, agents = {"id": "game_envs:Long", "kwargs": {"grows": True}}, COMPETITIVE | {"yardstick": "random"}
    sections = {"population": {"size": 1}, "train": {"total_steps": 40_000}, "evolution": {"generations": 20}}
    result, metrics = train_small(tmp_path, env | {"evaluation": {"num_envs": 1}}, agents=agents, **sections)
    assert {row["fitness"] for row in metrics} == {result.score} == {1}
    assert result.steps <= 40_000


def test_a_zero_sum_game_is_refused_unless_its_mode_is_given(tmp_path):
    with pytest.raises(ConfigError, match=r"set agents\.mode to competitive"):
        train_small(tmp_path / "refused", NIM, train={"total_steps": 1000})
    assert not (tmp_path / "refused").exists()
    for name, (env, agents) in enumerate([(NIM, {"mode": "cooperative"}), ("game_envs:FifthWins", {})]):
        assert train_small(tmp_path / str(name), env, agents=agents, train={"total_steps": 1000})[0].steps


@pytest.mark.parametrize(
    ("agents", "sections", "message"),
    [
        ({"teams": {"all": ["player_*"]}}, {}, "there is only one team"),
        ({"teams": {"one": ["player_0"]}}, {}, "puts 'player_1' in no team"),
        ({"yardstick": "randon"}, {}, "should be random, module:function or file.py:function"),
        ({"yardstick": "game_envs:Doubled.step"}, {}, "defines no"),
        ({"yardstick": lambda board, player: 0}, {}, "a function of an observation and any of agent, mask"),
        ({}, {"train": {"target_fitness": 1}}, "train.target_fitness needs agents.yardstick"),
        ({}, {"curriculum": {"stages": [{"threshold": 1}, {}]}}, "a curriculum's gate needs agents.yardstick"),
        ({}, {"curriculum": {"stages": [{}, {}]}}, "a curriculum's gate needs agents.yardstick"),
        ({}, {"curriculum": {"ranges": {"x": {"start": 0, "min": 0, "max": 1}}}}, "say little in competition"),
        ({}, {"fitness": {"source": "training"}}, "fitness.source should be evaluation"),
    ],
)
def test_a_competition_that_cannot_be_scored_is_refused(tmp_path, agents, sections, message):
    with pytest.raises(ConfigError, match=message):
        train_small(tmp_path, NIM, agents=COMPETITIVE | agents, **sections)
