"""Searching the arguments of the env's constructor."""

import json

import numpy as np
import pytest

import evopuffer
from evopuffer.config.loading import load_config, load_settings
from evopuffer.errors import ConfigError
from evopuffer.pbt.env_genes import distant_env_genes, mutated_env_genes

from helpers import FIXED_SHAPES, NO_RECIPES, play, read_rows, small_config, train_small

AIM = {"aim": {"min": -1, "max": 1}}
SUCCESS = {"info_key": "is_success"}


def default_run(folder, env, genes, steps=60_000, **sections):
    config = {"env": env | {"workers": 0}, "evolution": {"env_genes": genes}}
    return evopuffer.train(config | {"train": {"total_steps": steps, "run_dir": str(folder), "threads": 1}} | sections)


def test_the_default_search_finds_the_reward_that_succeeds_says_so_and_hands_it_on(tmp_path, capsys):
    env = {"id": "objective_envs:Dial", "kwargs": {"aim": -0.7}}
    # Under the usual noise, half of the actions are clipped, and their mean takes long to settle on the aim.
    result = default_run(tmp_path / "run", env, AIM, fitness=SUCCESS, network={"log_std_init": -1.5})
    assert result.score > 0.95
    assert result.steps <= 60_000
    action = evopuffer.load_policy(result.run_dir).act(np.float32([0.5]))[0]
    assert abs(action - 0.7) < 0.25
    summary = json.loads((result.run_dir / "summary.json").read_text())
    assert abs(summary["env_genes"]["aim"] - 0.7) < 0.31
    assert f"ended on the env genes aim {summary['env_genes']['aim']:g}" in capsys.readouterr().out
    # The score's return is that of the env as it was configured.
    assert summary["score_info"]["return"] == pytest.approx(-5 * (action + 0.7) ** 2, rel=0.1)

    again = load_config(result.run_dir / "best/config.yaml", {("train", "run_dir"): str(tmp_path / "again")})
    assert again.env.for_evaluation().kwargs == {"aim": -0.7}
    assert abs(again.env.kwargs["aim"] - 0.7) < 0.31
    assert "env: aim" in [axes.get_title() for axes in evopuffer.plot(result.run_dir).figures["genes"].axes]


@pytest.mark.parametrize(("steps", "warns"), [(100_000, True), (3_000_000, False)])
def test_a_budget_that_leaves_few_episodes_to_judge_on_gets_a_warning(tmp_path, capsys, steps, warns):
    config = {"env": {"id": "Pendulum-v1", "workers": 0}, "evolution": {"env_genes": {"g": {"min": 5, "max": 15}}}}
    with evopuffer.Trainer(config | {"train": {"total_steps": steps, "run_dir": str(tmp_path)}}):
        assert ("env genes are judged on 2 episodes" in capsys.readouterr().err) == warns


def test_a_gene_is_not_judged_by_the_reward_that_it_raises(tmp_path):
    result = default_run(tmp_path, {"id": "objective_envs:Bribe"}, {"bonus": {"min": 0.5, "max": 5}}, 30_000)
    assert len(json.loads((tmp_path / "summary.json").read_text())["challengers"]) > 2
    assert max(row["fitness"] for row in read_rows(tmp_path / "metrics.jsonl")) <= 0
    assert play(evopuffer.load_policy(result.run_dir), 5).mean() > -0.05


@pytest.mark.parametrize(
    ("env", "sections"),
    [
        ({"id": "objective_envs:Dial"}, {}),
        ({"id": "objective_envs:Dial", "workers": 2}, {"evolution": {"pooling": False, "noise_gate": 0}}),
        ({"id": "objective_envs:dial_on_a_server", "evaluation": {"num_envs": 0}}, {"population": {"size": 8}}),
        ({"id": "objective_envs:Pair", "kwargs": {"kind": "Dial"}}, {}),
        (
            {"id": "objective_envs:Dial"},
            {"curriculum": {"parameter": "length", "start": 3, "step": 1, "max": 5, "max_steps": 2000}},
        ),
    ],
    ids=["challengers", "copies_in_workers", "kept_envs", "several_agents", "curriculum"],
)
def test_every_member_trains_on_the_value_that_is_logged_for_it(tmp_path, env, sections):
    evolution = {"env_genes": AIM, "generations": 16} | FIXED_SHAPES | NO_RECIPES | sections.get("evolution", {})
    fitness = SUCCESS | {"source": "training"}
    sections = sections | {"evolution": evolution, "fitness": fitness, "log": {"info_keys": ["aim"]}}
    _, rows = train_small(tmp_path, env, train={"total_steps": 20_000}, **sections)
    assert len({row["info"]["aim"] for row in rows}) > 2
    assert [row["info"]["aim"] for row in rows] == pytest.approx([row["env_genes"].get("aim", -0.7) for row in rows])


def test_a_choice_reaches_the_env_as_it_was_typed(tmp_path):
    evolution = {"env_genes": {"shape": {"choices": ["square", "absolute"]}}, "strategy": "random_search"}
    sections = {"fitness": SUCCESS | {"source": "training"}, "log": {"info_keys": ["is_square"]}}
    _, rows = train_small(tmp_path, "objective_envs:Dial", evolution=evolution, **sections)
    assert {(row["env_genes"].get("shape"), row["info"]["is_square"]) for row in rows} == {
        (None, 1),
        ("square", 1),
        ("absolute", 0),
    }


def test_distant_values_go_to_each_corner_once_and_mutations_stay_near():
    genes = {"a": {"min": 0.01, "max": 100, "scale": "log"}, "b": {"min": 0, "max": 2}}
    config = load_settings({"env": {"id": "unused", "kwargs": {"a": 1, "b": 1}}, "evolution": {"env_genes": genes}})
    rng, tried = np.random.default_rng(0), [{}]
    for _ in range(4):
        tried.append(distant_env_genes(tried, config, rng))
    assert len({(values["a"] > 1, values["b"] > 1) for values in tried[1:]}) == 4
    moved = [mutated_env_genes({"a": 100.0}, config, rng) for _ in range(200)]
    assert {"a": 100.0} not in moved
    assert all(9.9 <= values["a"] <= 100 and 0.5 <= values.get("b", 1) <= 1.5 for values in moved)


@pytest.mark.parametrize(
    ("env", "genes", "fitness", "message"),
    [
        ("objective_envs:Dial", {"aims": AIM["aim"]}, {}, "evolution.env_genes.aims at -1.0.*unexpected keyword"),
        ("objective_envs:Dial", {"size": {"choices": [1, 2]}}, {}, "env_genes.size at 2 changes the observation"),
        ("objective_envs:Dial", {"shape": {"choices": ["square", "round"]}}, {}, "env_genes.shape at 'round'"),
        ("objective_envs:Dial", {"aim": {"max": 1}}, {}, "env_genes.aim: should be {min"),
        ("objective_envs:Dial", {"aim": [0, 1]}, {}, "env_genes.aim: should be {min"),
        ("objective_envs:Dial", {"aim": {"min": 1, "max": 1}}, {}, "nothing to search"),
        ("objective_envs:Dial", {"aim": {"min": 0, "max": 1, "scale": "log"}}, {}, "cannot reach 0"),
        ("objective_envs:Dial", AIM, {"source": "training"}, "rewards that they shape"),
        ("native/cartpole", AIM, {}, "built one copy at a time"),
        ("tensor/cartpole", AIM, {}, "built once for all members"),
    ],
)
def test_a_bad_gene_is_named_before_training(tmp_path, env, genes, fitness, message):
    with pytest.raises(ConfigError, match=message):
        evopuffer.train(small_config(tmp_path / "run", env, evolution={"env_genes": genes}, fitness=fitness))
    assert not (tmp_path / "run").exists()
