"""Whole runs: what they leave, that they repeat, and how they take divergence."""

import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.image import imread

import evopuffer
from evopuffer.config.loading import load_config, load_settings
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.report.fitness_figure import fitness_figure
from evopuffer.report.record import RunRecord

from helpers import ENGINES, FEW_PASSES, first_generation, read_rows, small_config, train_small

engines = pytest.mark.parametrize("engine", ENGINES)
EAGER = {"noise_gate": 0, "generations": 10}
STALLING = {"id": "native/cartpole", "kwargs": {"max_episode_steps": 40}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    result, metrics = train_small(
        tmp_path_factory.mktemp("run"), STALLING, evolution=EAGER | {"generations": 30}, train={"total_steps": 30_000}
    )
    return result, metrics, read_rows(result.run_dir / "lineage.jsonl")


def test_the_summary_describes_the_winner(run):
    result, metrics, _ = run
    summary = json.loads((result.run_dir / "summary.json").read_text())
    last = [row for row in metrics if row["member"] == result.winner][-1]
    assert (summary["winner"], summary["score"], summary["steps"]) == (result.winner, result.score, result.steps)
    assert summary["generations"] == last["generation"] == metrics[-1]["generation"]
    assert metrics[-1]["steps"] == summary["steps"] <= 30_000

    settings = load_settings({"env": {"id": summary["env"]}, **summary["settings"]})
    assert settings.ppo.learning_rate[0] == last["genes"]["learning_rate"]
    assert (settings.ppo.epochs, settings.network.hidden) == (last["genes"]["epochs"], last["network"]["hidden"])


def test_the_lineage_accounts_for_every_change_in_the_metrics(run):
    _, metrics, lineage = run
    rows = {(row["generation"], row["member"]): row for row in metrics}
    births = {(birth["generation"], birth["member"]): birth for birth in lineage}
    assert len(rows) == len(metrics)
    assert set(births) <= set(rows)
    assert {mutation["kind"] for birth in lineage for mutation in birth["mutations"]} == {
        "hyperparameter",
        "architecture",
    }
    for (generation, member), row in rows.items():
        if generation == 1:
            continue
        birth = births.get((generation, member), {"parent": member, "mutations": []})
        before = rows[generation - 1, birth["parent"]]
        genes, network = dict(before["genes"]), dict(before["network"])
        for mutation in birth["mutations"]:
            shape_key = {"actor": "hidden", "critic": "critic_hidden"}.get(mutation.get("network"))
            values, key = (genes, mutation["gene"]) if mutation["kind"] == "hyperparameter" else (network, shape_key)
            assert values[key] == mutation["from"] != mutation["to"]
            values[key] = mutation["to"]
        assert (row["genes"], row["network"]) == (genes, network)


def test_the_metrics_give_each_members_island(run):
    shapes = defaultdict(set)
    for row in run[1]:
        shapes[row["generation"], row["island"]].add(json.dumps(row["network"]))
    assert {len(of_island) for of_island in shapes.values()} == {1}
    assert {island for generation, island in shapes if generation == 1} == {0} < {island for _, island in shapes}


def test_the_logged_genes_are_the_ones_in_use(tmp_path):
    evolution = EAGER | {
        "genes": {"horizon": {"min": 8, "max": 32}, "minibatch_size": {"min": 16}, "reuse_rollouts": "frozen"},
    }
    result, metrics = train_small(tmp_path, evolution=evolution, ppo=PLAIN_PPO, train={"total_steps": 30_000})
    assert {row["genes"]["horizon"] for row in metrics} == {8, 16, 32}
    generations = [{"steps": 0, "evaluation_steps": 0}, *read_rows(result.run_dir / "generations.jsonl")]
    trained = [row["steps"] - row["evaluation_steps"] for row in generations]
    for row in metrics:
        number, genes = row["generation"], row["genes"]
        samples = 4 * genes["horizon"]
        updates = (trained[number] - trained[number - 1]) / generations[number]["members"] / samples
        assert genes["minibatch_size"] <= samples
        assert row["gradient_steps"] == updates * genes["epochs"] * int(samples / genes["minibatch_size"] + 0.5)


def test_the_plot_shows_the_logged_fitness(run):
    result, metrics, lineage = run
    assert imread(result.run_dir / "fitness.png").std() > 0.05
    lines = {
        line.get_label(): line.get_xydata() for line in fitness_figure(RunRecord.read(result.run_dir)).axes[0].lines
    }
    by_island = {int(label.split()[1].strip(":")): line for label, line in lines.items() if label.startswith("island")}
    assert "island 1: new shape" in lines
    by_steps = defaultdict(list)
    for row in metrics:
        by_steps[row["steps"]].append(row["fitness"])
        assert [row["steps"], row["fitness"]] in by_island[row["island"]].tolist()
    assert lines["best"].tolist() == [[steps, max(values)] for steps, values in by_steps.items()]
    reshaped = [birth for birth in lineage if any(change["kind"] == "architecture" for change in birth["mutations"])]
    assert len(lines["child: new shape"]) == len(reshaped)
    assert len(lines["child: new genes"]) + len(lines.get("child: copy", ())) == len(lineage) - len(reshaped)


def test_training_from_the_saved_config_repeats_the_run(run, tmp_path):
    folder = run[0].run_dir
    evopuffer.train(load_config(folder / "config.yaml", {("train", "run_dir"): tmp_path}), quiet=True)
    for name in ("metrics.jsonl", "lineage.jsonl", "best/policy.safetensors"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize(
    ("engine", "env_id"), [("fused", "Pendulum-v1"), ("fused", "native/cartpole"), ("stacked", "native/cartpole")]
)
def test_a_seed_gives_the_same_metrics_at_any_number_of_workers(tmp_path, engine, env_id):
    def metrics(workers, seed):
        env = {"id": env_id, "workers": workers, "num_envs": 3, "kwargs": {"max_episode_steps": 50}}
        train = {"engine": engine, "seed": seed, "total_steps": 6000}
        result, rows = train_small(tmp_path / f"{workers}-{seed}", env, ppo=FEW_PASSES, evolution=EAGER, train=train)
        assert read_rows(result.run_dir / "lineage.jsonl")
        return rows, result.score

    assert metrics(0, seed=0) == metrics(3 if engine == "fused" else 1, seed=0) != metrics(0, seed=1)


def test_the_fused_engine_gives_the_same_metrics_at_any_number_of_threads(tmp_path):
    one, three = (train_small(tmp_path / str(count), train={"threads": count})[1] for count in (1, 3))
    assert one == three


def test_a_member_trains_the_same_whoever_else_is_there(tmp_path):
    def first_member(size):
        sections = {"population": {"size": size}, "evolution": {"strategy": "none", "generations": 1000}}
        ppo = {"learning_rate": 1e-3}
        # Episodes end within a rollout, so that no generation waits for another member's.
        env = {"id": "native/cartpole", "kwargs": {"max_episode_steps": 30}}
        rows = train_small(tmp_path / str(size), env, ppo=ppo, train={"total_steps": 30_000}, **sections)[1]
        return [(row["policy_loss"], row["value_loss"]) for row in rows if row["member"] == 0][:20]

    assert first_member(1) == first_member(3)


def test_strategy_none_keeps_every_member_on_the_configs_values(tmp_path):
    ppo = {"gamma": 0.97, "epochs": 1, "entropy_coef": 0}
    _, metrics = train_small(tmp_path, ppo=ppo, evolution={"strategy": "none", "noise_gate": 0})
    assert [row["member"] for row in metrics] == [0, 1, 2, 3] * metrics[-1]["generation"]
    assert {tuple(row["genes"][name] for name in ppo) for row in metrics} == {(0.97, 1, 0)}
    assert len({row["policy_loss"] for row in metrics}) == len(metrics)
    assert read_rows(tmp_path / "lineage.jsonl") == []


def test_random_search_trains_the_same_initial_population_apart_and_unchanged(tmp_path):
    _, metrics = train_small(tmp_path, evolution=EAGER | {"strategy": "random_search"})
    initial, _ = first_generation(load_settings(small_config(evolution={"pooling": False})))
    assert [row["genes"] for row in metrics] == [member.genes for member in initial] * metrics[-1]["generation"]
    assert read_rows(tmp_path / "lineage.jsonl") == []
    finalists = json.loads((tmp_path / "summary.json").read_text())["finalists"]
    fittest = sorted(metrics[-4:], key=lambda row: -row["fitness"])
    assert [finalist["member"] for finalist in finalists[:4]] == [row["member"] for row in fittest]
    assert "average" not in {finalist["origin"] for finalist in finalists}


@pytest.mark.parametrize(
    ("population", "evolution"),
    [({"size": 1}, {}), ({"size": 2}, {"elites": 0, "tournament_size": 50}), ({"size": 3}, {})],
)
def test_tiny_populations_learn(tmp_path, population, evolution):
    result, metrics = train_small(tmp_path, population=population, evolution=evolution, train={"total_steps": 30_000})
    assert result.score > 100
    assert all(before["steps"] <= after["steps"] for before, after in pairwise(metrics))


@pytest.mark.parametrize(
    ("engine", "env_id"), [("fused", "native/cartpole"), ("fused", "Pendulum-v1"), ("stacked", "Pendulum-v1")]
)
@pytest.mark.filterwarnings("error")
def test_a_diverged_member_is_replaced_and_the_others_never_notice(tmp_path, engine, env_id):
    def run_with(rate):
        sections = {"network": {"activation": "relu"}, "train": {"engine": engine}}
        sections["evolution"] = {"pooling": False, "genes": {"learning_rate": {"max": 3e-3}}}
        # Only member 0 starts on the `ppo` values. Rewards would be centred by the mean of all members' steps.
        return train_small(
            tmp_path / str(rate), env_id, ppo={"learning_rate": rate, "normalize_rewards": False}, **sections
        )[1]

    healthy, metrics = run_with(1e-3), run_with(1e30)
    assert (metrics[0]["diverged"], metrics[0]["fitness"]) == (True, None)
    assert not any(row["diverged"] for row in metrics[1:])
    first_birth = read_rows(tmp_path / "1e+30" / "lineage.jsonl")[0]
    assert (first_birth["generation"], first_birth["member"]) == (2, 0)
    losses = [[row["value_loss"] for row in rows[1:4]] for rows in (metrics, healthy)]
    np.testing.assert_allclose(*losses, rtol=0 if engine == "fused" else 1e-3)


@engines
def test_a_population_that_all_diverges_stops_with_a_message(tmp_path, engine):
    sections = {"network": {"activation": "relu"}, "evolution": {"strategy": "none"}, "train": {"engine": engine}}
    with pytest.raises(evopuffer.EvopufferError, match="every member diverged in generation 1"):
        evopuffer.train(small_config(tmp_path, ppo={"learning_rate": 1e30}, **sections), quiet=True)


def test_runs_without_a_folder_each_get_a_new_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {evopuffer.train(small_config(train={"total_steps": 1000}), quiet=True).run_dir for _ in range(3)}
    assert len(folders) == 3
    assert all(folder.match("runs/native-cartpole-*") for folder in folders)


def test_a_package_that_is_not_installed_has_no_version_and_the_run_still_finishes(tmp_path, monkeypatch):
    monkeypatch.setattr("evopuffer.report.run_log._PACKAGES", ("numpy", "not-installed"))
    train_small(tmp_path, population={"size": 1}, train={"total_steps": 1000})
    versions = json.loads((tmp_path / "summary.json").read_text())["versions"]
    assert (versions["numpy"], versions["not-installed"]) == (np.__version__, None)
