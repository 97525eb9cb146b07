"""Whole runs that need a recipe, and what they hand on."""

import json

import numpy as np
import pytest

import evopuffer
from evopuffer.config.loading import load_config, load_settings

from helpers import FIXED_SHAPES, NO_RECIPES, ROOT, play, play_game, read_rows, small_config, train_small


def default_run(folder, env, steps, kwargs=None, **sections):
    config = {
        "env": {"id": env, "workers": 0, "kwargs": kwargs or {}},
        "train": {"total_steps": steps, "run_dir": str(folder), "threads": 1},
    }
    return evopuffer.train(config | sections)


def findings_of(folder):
    return json.loads((folder / "summary.json").read_text())["findings"]


@pytest.mark.usefixtures("without_images")
def test_a_default_run_finds_memory_says_so_and_hands_on_the_recipe(tmp_path, capsys):
    default_run(tmp_path / "run", "recipe_envs:Drift", 30_000)
    assert play(evopuffer.load_policy(tmp_path / "run"), 50).mean() > 19
    shown = " ".join(capsys.readouterr().out.split())
    assert "tries memory (4 frames), since earlier observations helped to predict the next" in shown
    (finding, *_) = findings_of(tmp_path / "run")
    assert finding.startswith("needs memory (4 frames): ")
    assert finding in shown
    page = evopuffer.plot(tmp_path / "run").report.read_text()
    assert page.index(finding) < page.index("<img")
    assert "no evidence" not in page
    again = load_config(tmp_path / "run/best/config.yaml", {("train", "run_dir"): str(tmp_path / "again")})
    assert evopuffer.train(again, quiet=True).score > 19

    warm = {"warm_start": str(tmp_path / "run/best/policy.safetensors"), "total_steps": 3000}
    assert train_small(tmp_path / "warm", "recipe_envs:Drift", train=warm)[0].score > 19


def test_a_default_run_finds_that_a_reward_is_for_the_first_action(tmp_path):
    assert default_run(tmp_path, "recipe_envs:LatePayment", 100_000, {"length": 80}).score == 1
    assert load_settings(tmp_path / "best/config.yaml").ppo.horizon >= 160

    train = {"warm_start": str(tmp_path), "warm_start_from": "winner", "run_dir": str(tmp_path / "warm")}
    env = {"id": "recipe_envs:LatePayment", "workers": 0, "kwargs": {"length": 80}}
    evopuffer.train({"env": env, "evolution": {"patience": 1}, "train": train | {"total_steps": 8000}}, quiet=True)
    assert {row["genes"]["gae_lambda"] for row in read_rows(tmp_path / "warm/metrics.jsonl")} == {1}


def test_a_default_run_finds_the_scale_of_its_actions_and_hands_it_on(tmp_path):
    result = default_run(tmp_path, f"{ROOT}/scripts/suite/envs/credit.py:SmallOrders", 100_000)
    # Without its diagnostics, the search scores 0 here.
    assert result.score > 0.5
    assert any(line.startswith(("needs actions on a", "gains from actions on a")) for line in findings_of(tmp_path))
    assert load_settings(tmp_path / "best/config.yaml").network.log_std_init == pytest.approx(np.log(0.1), abs=0.01)


def test_less_noise_is_not_tried_where_it_would_only_flatter_the_sampled_returns(tmp_path):
    default_run(tmp_path, "Reacher-v5", 40_000, evolution=FIXED_SHAPES | {"genes": {"q_critic": "frozen"}})
    assert read_rows(tmp_path / "metrics.jsonl")[-1]["action_std"] < 0.4
    assert "less_noise" not in (tmp_path / "lineage.jsonl").read_text()


def test_rewards_that_dry_up_in_each_episode_point_to_a_long_horizon(tmp_path, capsys):
    default_run(tmp_path, "recipe_envs:Well", 70_000)
    assert "since rewards fell after the first steps" in " ".join(capsys.readouterr().out.split())


def test_a_challenger_plays_the_same_episodes_as_the_older_island(tmp_path):
    """Nothing is learned and no action matters, so only the seeds decide a score."""
    evolution = FIXED_SHAPES | {"generations": 20}
    _, metrics = train_small(tmp_path, "hint_envs:Lottery", evolution=evolution)
    split = [[row for row in metrics if row["generation"] == n] for n in range(1, metrics[-1]["generation"])]
    split = [sorted(rows, key=lambda row: row["island"]) for rows in split if len({row["island"] for row in rows}) > 1]
    assert split
    for rows in split:
        assert [row["fitness"] for row in rows[:2]] == [row["fitness"] for row in rows[2:]]
    assert any(rows[0]["fitness"] != rows[1]["fitness"] for rows in split)


def test_memory_is_found_on_a_curriculums_first_stage_and_kept(tmp_path):
    stages = [{"parameters": {"length": 10}, "threshold": 8}, {}]
    result = default_run(tmp_path, "recipe_envs:Drift", 40_000, curriculum={"stages": stages})
    assert read_rows(tmp_path / "generations.jsonl")[-1]["stage"] == 1
    assert result.score > 19


def test_a_clone_gets_the_memory_that_its_expert_did_not_need(tmp_path):
    imitation = {"expert": "recipe_envs:drift_expert", "steps": 2000}
    assert default_run(tmp_path, "recipe_envs:Drift", 40_000, imitation=imitation).score > 19
    assert '"restart"' not in (tmp_path / "lineage.jsonl").read_text()


def test_several_agents_get_memory(tmp_path):
    default_run(tmp_path, "recipe_envs:TwoDrifts", 40_000)
    assert "memory (4 frames)" in findings_of(tmp_path)[0]
    assert np.mean(play_game(evopuffer.load_policy(tmp_path), 30)) > 2 * 19


def test_a_warm_start_keeps_its_weights_through_every_challenge(tmp_path):
    train_small(tmp_path / "old", "recipe_envs:Drift", evolution=FIXED_SHAPES | {"genes": {"memory": "frozen"}})
    train = {"warm_start": str(tmp_path / "old"), "total_steps": 100_000}
    evolution = FIXED_SHAPES | {"generations": 30}
    result, _ = train_small(tmp_path / "new", "recipe_envs:Drift", train=train, evolution=evolution)
    assert result.score > 18
    assert '"restart"' not in (tmp_path / "new/lineage.jsonl").read_text()


@pytest.mark.parametrize("env", ["native/cue_recall", "recipe_envs:Drift"])
@pytest.mark.parametrize("engine", ["fused", "stacked"])
def test_an_lstm_trains_beside_an_mlp_and_its_run_resumes(tmp_path, env, engine):
    genes = NO_RECIPES["genes"] | {"memory": {"choices": ["lstm"]}, "learning_rate": "frozen"}
    evolution = FIXED_SHAPES | {"generations": 20, "genes": genes, "max_cost": None}
    sections = {
        "network": {"lstm_size": 8},
        "ppo": {"learning_rate": 1e-7, "normalize_observations": False},
        "train": {"engine": engine},
    }
    _, metrics = train_small(tmp_path, env, evolution=evolution, **sections)
    with_lstm = [row for row in metrics if "recurrent" in row["network"]]
    assert with_lstm
    # The weights hardly move, so a step is rejected only if the update does not see what the policy saw as it acted.
    assert all(row["gradient_steps"] and row["kept_fraction"] > 0.999 for row in metrics)
    evopuffer.resume(tmp_path, {"train.total_steps": 12_000}, quiet=True)


def test_a_run_says_what_its_env_rules_out(tmp_path, capsys):
    evopuffer.train(small_config(tmp_path, "Taxi-v4", train={"total_steps": 2000}))
    assert "the search leaves out action_repeat, since the env masks its actions" in capsys.readouterr().out


def test_a_run_that_stays_flat_says_what_was_tried(tmp_path, capsys):
    evopuffer.train(small_config(tmp_path, "hint_envs:Lottery", evolution=FIXED_SHAPES | {"generations": 20}))
    assert "may have learned nothing; the search also tried a horizon of one step" in capsys.readouterr().err
