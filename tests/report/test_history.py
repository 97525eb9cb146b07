"""The winner's history, and replaying it."""

import json
import shutil
from itertools import groupby

import pytest

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.errors import ConfigError
from evopuffer.report.winner_history import ancestry

import pixel_envs
from helpers import FEW_PASSES, NO_RECIPES, read_rows, small_config, train_small


def test_ancestry_follows_parents_and_not_those_who_took_their_numbers():
    births = [(2, 1, 3), (3, 3, 0), (4, 1, 0), (4, 2, 1), (5, 0, 2), (6, 2, 3)]
    lineage = [dict(zip(("generation", "member", "parent"), birth, strict=True)) for birth in births]
    assert ancestry(0, lineage) == (3, [lineage[0], lineage[3], lineage[4]])
    assert ancestry(5, lineage) == (5, [])


def states(rows):
    return [state for state, _ in groupby((row["genes"], row["network"]) for row in rows)]


CASES = {
    "mlp": ("native/cartpole", {}, {"horizon": {"min": 16, "max": 32}, "width": {}}),
    "trunk": (pixel_envs.Noise, {"recurrent": "lstm", "lstm_size": 24, "latent": 24, "convolutions": [[4, 3, 2]]}, {}),
}


@pytest.mark.parametrize(("env", "network", "genes"), CASES.values(), ids=CASES)
def test_one_agent_replays_the_genes_and_shapes_of_the_winners_ancestors(tmp_path, env, network, genes):
    evolution = {"patience": 1, "generations": 12, "genes": genes, "architecture": {"rate": 1}, "max_cost": None}
    evolution["pooling"] = False
    sections = {"population": {"size": 2}, "network": network, "train": {"total_steps": 5000}, "ppo": FEW_PASSES}
    sections["fitness"] = {"pick_episodes": 0}
    result, metrics = train_small(tmp_path / "search", {"id": env}, evolution=evolution, **sections)
    rows = {(row["generation"], row["member"]): row for row in metrics}
    parents = {(row["generation"], row["member"]): row["parent"] for row in read_rows(result.run_dir / "lineage.jsonl")}
    line, member = [], result.winner
    for generation in range(metrics[-1]["generation"], 0, -1):
        line, member = [rows[generation, member], *line], parents.get((generation, member), member)
    assert len(states(line)) > 2

    def rows_of(name):
        config = load_settings(result.run_dir / "best" / name, {("train", "run_dir"): tmp_path / name})
        assert (config.population.size, config.train.seed) == (1, 1)
        evopuffer.train(config, quiet=True)
        return read_rows(tmp_path / name / "metrics.jsonl"), config

    def settings(folder):
        return json.loads((folder / "summary.json").read_text())["settings"]

    replayed, config = rows_of("replay.yaml")
    assert len(states(replayed)) == len(states(line))
    for (genes_used, shape_used), (genes_wanted, shape_wanted) in zip(states(replayed), states(line), strict=True):
        assert (config.ppo.model_dump() | genes_used).items() >= genes_wanted.items()
        assert shape_used == shape_wanted
    shares = [row["schedule_share"] for row in read_rows(tmp_path / "replay.yaml/generations.jsonl")]
    made_at = [shares[birth["generation"] - 2] for birth in read_rows(tmp_path / "replay.yaml/lineage.jsonl")]
    # A change comes late by at most a rollout and a top-up.
    assert all(0 <= made - due.at < 0.08 for made, due in zip(made_at, config.evolution.schedule, strict=True))

    assert len(states(rows_of("config.yaml")[0])) == 1
    for name in ("replay.yaml", "config.yaml"):
        assert settings(tmp_path / name)["network"] == settings(result.run_dir)["network"]
        assert settings(tmp_path / name)["ppo"]["learning_rate"] == settings(result.run_dir)["ppo"]["learning_rate"]


def test_the_history_of_an_extended_run_spans_the_whole_of_it(tmp_path):
    evolution = {"patience": 1, "generations": 12, "architecture": {"rate": 0}} | NO_RECIPES
    # Returns on this env are pure luck, so the lead changes often, and in the same way on any processor.
    train_small(
        tmp_path, "probe_envs:Lucky-v0", evolution=evolution, population={"size": 2}, train={"total_steps": 8000}
    )
    # Without them, the earlier winner does not compete, and the winner is from the last generation.
    shutil.rmtree(tmp_path / "best")
    (tmp_path / "summary.json").unlink()
    result = evopuffer.resume(tmp_path, {"train.total_steps": 24_000}, quiet=True)
    generations = read_rows(tmp_path / "generations.jsonl")
    trained = [row["steps"] - row["evaluation_steps"] for row in generations]
    births = ancestry(result.winner, read_rows(tmp_path / "lineage.jsonl"))[1]
    assert trained[births[0]["generation"] - 2] < 8000 < trained[births[-1]["generation"] - 2]
    expected = [trained[birth["generation"] - 2] / trained[-1] for birth in births]
    schedule = load_settings(tmp_path / "best/replay.yaml").evolution.schedule
    assert [change.at for change in schedule] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"operation": "wider", "network": "actor", "to": [17, 17]}, r"can give \[48, 16\] or \[16, 48\]"),
        ({"operation": "wider_lstm", "network": "lstm", "to": 96}, "'wider_lstm' cannot make 'lstm' 96"),
    ],
)
def test_a_scheduled_change_that_cannot_be_made_is_refused_before_training(tmp_path, change, message):
    evolution = {"strategy": "none", "schedule": [{"at": 0.9, "shape": [change]}]}
    with pytest.raises(ConfigError, match=f"evolution.schedule, at 0.9: .*{message}"):
        evopuffer.train(small_config(tmp_path / "run", evolution=evolution), quiet=True)
    assert not (tmp_path / "run").exists()
