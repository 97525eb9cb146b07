"""Limits on the means of entries of `info`."""

import json

import numpy as np
import pytest

import evopuffer
from evopuffer.config.constraints import Constraint
from evopuffer.config.loading import load_settings
from evopuffer.envs.episodes import scorings_of
from evopuffer.errors import ConfigError, EnvError
from evopuffer.pbt.constraints import less_violations, violation_rates
from evopuffer.pbt.fitness import Fitness
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.ppo.penalties import Penalties
from evopuffer.report.constraints import constraint_results
from evopuffer.run.pick import Finalist, pick
from evopuffer.storage.stored_run import newest_state

from helpers import play, read_rows, small_config
from objective_envs import Spender


def default_run(folder, constraints, env="objective_envs:Spender", steps=60_000, kwargs=None, **sections):
    config = {"env": {"id": env, "workers": 0, "kwargs": kwargs or {}}, "constraints": constraints, **sections}
    train = {"total_steps": steps, "run_dir": str(folder), "threads": 1} | sections.get("train", {})
    evopuffer.train(config | {"train": train})
    return json.loads((folder / "summary.json").read_text())


def spent_by(policy):
    env, totals = Spender(), []
    for seed in range(50):
        observation, ended = env.reset(seed=seed)[0], False
        policy.reset(seed)
        while not ended:
            observation, _, ended, _, info = env.step(policy.act(observation))
        totals.append(info["spent"])
    return np.mean(totals)


@pytest.mark.parametrize(
    ("constraints", "unit", "sections"),
    [
        ({"spent": {"max": 3}}, 1, {}),
        ({"cost": {"max": 3000, "reduce": "sum"}}, 1000, {"population": {"size": 1}}),
        ({"left": {"min": 0.007}}, 0.001, {}),
    ],
    ids=["running_total", "sum_with_one_agent", "lower_limit"],
)
def test_the_winner_spends_up_to_the_limit_in_any_units(tmp_path, capsys, constraints, unit, sections):
    summary = default_run(tmp_path, constraints, kwargs={"unit": unit}, **sections)
    policy = evopuffer.load_policy(tmp_path)
    assert 2.5 < spent_by(policy) <= 3.03
    assert play(policy, 20).mean() > 0.85 * 10 * np.sqrt(0.3)
    # At the best policy, one more unit to spend would earn 1 / (2 * sqrt(0.3)).
    (multiplier,) = read_rows(tmp_path / "metrics.jsonl")[-1]["multipliers"].values()
    assert 0.91 / 1.5 < multiplier * unit < 0.91 * 1.5
    ((key, result),) = summary["constraints"].items()
    assert result["is_met"]
    assert "\nmet: " in capsys.readouterr().out
    assert evopuffer.evaluate(tmp_path, 50).info[key] == pytest.approx(result["mean"], rel=0.03)


def test_several_agents_each_pay_for_their_own_costs(tmp_path):
    summary = default_run(tmp_path, {"spent": {"max": 3}}, "objective_envs:Pair", 30_000)
    assert 2 < summary["constraints"]["spent"]["mean"] <= 3.03


def test_a_device_env_is_held_to_its_limit(tmp_path):
    config = {"env": {"id": "device_envs:Spenders", "backend": "torch"}, "constraints": {"spent": {"max": 3}}}
    evopuffer.train(config | {"train": {"total_steps": 60_000, "run_dir": str(tmp_path), "threads": 1}}, quiet=True)
    assert 1.5 < spent_by(evopuffer.load_policy(tmp_path)) <= 3.1
    # The penalties must not widen the score's error, as the env's own rare rewards would.
    (statistics,) = newest_state(tmp_path)["progress"]["env_statistics"].values()
    assert not statistics["has_raw_rewards"]


def test_a_limit_that_no_policy_can_meet_is_reported_with_the_nearest_policy(tmp_path, capsys):
    summary = default_run(tmp_path, {"spent": {"max": -1}}, steps=20_000, train={"target_fitness": 1})
    assert "does not keep to the limit on spent" in summary["diagnosis"][0]
    assert summary["ending"] == "steps"
    assert "nearest to the limits" in summary["reason"]
    assert spent_by(evopuffer.load_policy(tmp_path)) < 0.1
    assert "NOT met: spent at an episode's end is at most -1 on average" in capsys.readouterr().out
    assert "NOT met: spent" in evopuffer.plot(tmp_path).report.read_text()


def test_a_limit_that_is_never_passed_changes_no_weight(tmp_path):
    for name, constraints in {"free": {}, "limited": {"spent": {"max": 11}}}.items():
        config = small_config(tmp_path / name, "objective_envs:Spender", population={"size": 1})
        evopuffer.train(config | {"constraints": constraints}, quiet=True)
    free, limited = ((tmp_path / name / "members/0.safetensors").read_bytes() for name in ("free", "limited"))
    assert free == limited


def test_an_episodes_penalties_sum_to_the_multiplier_times_its_entry():
    constraints = {"total": {"max": 1}, "each": {"min": 1, "reduce": "sum"}}
    config = load_settings({"env": {"id": "unused"}, "constraints": constraints, "log": {"info_keys": ["other"]}})
    penalties, rows = Penalties(config.constraints, scorings_of(config), 1), np.array([0])
    penalties.set_multipliers(rows, {"total": 10, "each": 1})
    steps = [(2, 1, False), (np.nan, np.nan, False), (5, 3, True), (1, np.nan, False)]
    found = [penalties.of_step(rows, np.array([[99, total, each]]), np.array([end])) for total, each, end in steps]
    assert np.ravel(found).tolist() == [20 - 1, 0, 30 - 3, 10]


def test_selection_prefers_the_member_within_the_limit_to_one_that_scores_more_beyond_it():
    scores = {0: [1.0, 1.0], 1: [2.0, 2.0], 2: [5.0, 5.0]}
    costs = {number: {"cost": [10 * score for score in own]} for number, own in scores.items()}
    rates = violation_rates({}, scores, costs)
    lowered = [less_violations(Fitness.of(scores[n]), costs[n], {"cost": Constraint(max=20)}, rates) for n in scores]
    assert [fitness.mean for fitness in lowered] == pytest.approx([1, 2, 5 - 2 * 3])
    assert violation_rates({"cost": 7}, scores, costs) == {"cost": 7}


@pytest.mark.parametrize(("limit", "winner"), [(9, 0), (2.5, 2), (1.5, 1), (0, 1)])
def test_the_pick_takes_the_best_finalist_within_the_limit_or_else_the_nearest(limit, winner):
    means = [4.0, 1.0, 2.0, 3.0]
    finalists = [Finalist(None, "member", 0, costs={"cost": [mean] * 4}) for mean in means]

    def play_round(playing, count, _):
        return [[means[finalists.index(one)]] * count for one in playing]

    assert pick(finalists, 16, play_round, 0, {"cost": Constraint(max=limit)}) is finalists[winner]


def test_an_event_that_a_hundred_episodes_never_showed_is_not_clearly_rarer_than_one_in_a_thousand():
    config = load_settings({"env": {"id": "unused"}, "constraints": {"crashed": {"max": 0.001}}})
    result = constraint_results(EvaluationResult(info={"crashed": [0.0] * 100}), config)["crashed"]
    assert (result["is_met"], result["is_clear"]) == (True, False)


@pytest.mark.parametrize(
    ("env", "constraints", "error", "message"),
    [
        ("objective_envs:Spender", {"spend": {"max": 3}}, EnvError, "constraints has 'spend', but no step's info"),
        ("native/cartpole", {"spent": {"max": 3}}, ConfigError, "constraints has 'spent', but a native env"),
        ("objective_envs:Spender", {"spent": 3}, ConfigError, "constraints.spent: should be {max"),
        ("objective_envs:Spender", {"spent": {}}, ConfigError, "either max or min"),
        ("objective_envs:Spender", {"spent": {"most": 3}}, ConfigError, "A constraint takes max, min, reduce"),
    ],
)
def test_a_bad_constraint_is_named_by_the_first_episode(tmp_path, env, constraints, error, message):
    with pytest.raises(error, match=message):
        evopuffer.train(small_config(tmp_path, env, constraints=constraints), quiet=True)
    assert not list(tmp_path.glob("checkpoints/*-generation-*"))
