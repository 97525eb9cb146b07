"""Stored work is never lost or trusted too far: damaged files, folders that are no run, and a run that goes on."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.loading import load_config
from evopuffer.report.record import RunRecord

from helpers import assert_same_tensors, checkpoints, read_rows, small_config, train_small
from hint_envs import Hint

LONGER = {"train.total_steps": 4500}
RESULTS = ("metrics.jsonl", "lineage.jsonl", "best/policy.safetensors")


def contents(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    env = {"id": "native/cartpole", "reset_each_generation": True, "kwargs": {"max_episode_steps": 40}}
    evolution = {"noise_gate": 0, "generations": 4, "architecture": {"rate": 0}}
    sections = {"population": {"size": 2}, "evolution": evolution, "train": {"total_steps": 3000}}
    return train_small(tmp_path_factory.mktemp("finished"), env, **sections)[0].run_dir


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def read_everything(folder):
    """Return each way of reading a run, with the files that it must not change."""
    observations = np.random.default_rng(0).normal(0, 0.1, (20, 4)).astype(np.float32)

    def record():
        run = RunRecord.read(folder)
        return run.metrics, run.generations, run.births, run.config

    def actions(member):
        policy = evopuffer.load_policy(folder, member)
        return [policy.act(observation) for observation in observations]

    return {
        "winner": lambda: actions(None),
        "member": lambda: actions(0),
        "evaluate": lambda: evopuffer.evaluate(folder, 4).returns,
        "plot": record,
    }


def extend(folder):
    result = evopuffer.resume(folder, LONGER, quiet=True)
    return result.score, result.steps, [(folder / name).read_bytes() for name in RESULTS]


@pytest.fixture(scope="module")
def undamaged(finished, tmp_path_factory):
    folder = shutil.copytree(finished, tmp_path_factory.mktemp("undamaged") / "run")
    return {name: read() for name, read in read_everything(folder).items()} | {"extend": extend(folder)}


def damaged(content, damage, place):
    at = min(int(place * len(content)), len(content) - 1)
    return content[:at] if damage == "cut" else content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(("damage", "place"), [("cut", 0), ("cut", 0.5), ("flipped", 0.5), ("deleted", None)])
def test_one_damaged_file_gives_the_same_result_or_an_error_that_names_it(
    finished, undamaged, tmp_path_factory, damage, place
):
    for name, content in contents(finished).items():
        if name == "fitness.png" or not content:
            continue
        folder = shutil.copytree(finished, tmp_path_factory.mktemp("damaged") / "run")
        (folder / name).unlink()
        if damage != "deleted":
            (folder / name).write_bytes(damaged(content, damage, place))
        before = contents(folder)
        for use, function in (read_everything(folder) | {"extend": lambda folder=folder: extend(folder)}).items():
            try:
                outcome, is_refused = function(), False
            except evopuffer.EvopufferError as error:
                outcome, is_refused = str(error), True
            if is_refused:
                assert any(part in outcome for part in (name.split("/")[-1], "no member 0", "upgrade it")), (name, use)
            else:
                assert outcome == undamaged[use], (name, use)
            if is_refused or use != "extend":
                assert contents(folder) == before, (name, use)


def test_a_folder_with_a_users_own_config_and_metrics_is_not_resumed(tmp_path):
    (tmp_path / "config.yaml").write_text("env: {id: CartPole-v1}\n")
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    with pytest.raises(evopuffer.EvopufferError, match=r"config\.yaml was not written by evopuffer"):
        evopuffer.resume(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "metrics.jsonl"]


def test_a_copy_of_a_runs_config_beside_a_users_own_metrics_is_not_resumed(finished, tmp_path):
    shutil.copy(finished / "config.yaml", tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    before = contents(tmp_path)
    with pytest.raises(evopuffer.EvopufferError, match=r"metrics\.jsonl"):
        evopuffer.resume(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("also", [[], ["summary.json", "best/policy.safetensors"]], ids=["finished", "unfinished"])
def test_a_run_whose_checkpoints_were_deleted_is_not_restarted(folder, also):
    shutil.rmtree(folder / "checkpoints")
    for name in also:
        (folder / name).unlink()
    before = contents(folder)
    with pytest.raises(evopuffer.EvopufferError, match="holds no checkpoint to go on from"):
        evopuffer.resume(folder, LONGER)
    assert contents(folder) == before


@pytest.mark.parametrize("use", [lambda folder: evopuffer.resume(folder, LONGER), evopuffer.evaluate])
def test_an_edited_config_is_refused_by_name(folder, use):
    edit(folder / "config.yaml", "max_episode_steps: 40", "max_episode_steps: 20")
    with pytest.raises(evopuffer.EvopufferError, match=r"env\.kwargs\.max_episode_steps is 20, .* saved with 40"):
        use(folder)


def test_a_run_that_goes_on_keeps_its_winner_until_a_better_one_comes(tmp_path, capsys):
    sections = {"population": {"size": 1}, "evolution": {"strategy": "none"}, "train": {"keep_checkpoints": 2}}
    first, _ = train_small(tmp_path, "hint_envs:Hint", **sections)
    won_in, policy = summary_of(tmp_path)["winner_generation"], load_file(tmp_path / "best/policy.safetensors")
    assert first.score == 10

    with evopuffer.Trainer.resume(tmp_path, {"train.total_steps": 30_000}) as trainer:
        for _ in trainer.generations():
            trainer.set_genes(0, entropy_coef=100, learning_rate=1)
        assert trainer.finish().score == 10
    assert f"the earlier winner, from generation {won_in}" in capsys.readouterr().out
    assert summary_of(tmp_path)["winner_generation"] == won_in < summary_of(tmp_path)["generations"]
    assert_same_tensors(load_file(tmp_path / "best/policy.safetensors"), policy)
    assert RunRecord.read(tmp_path).best_lineage()[-1]["generation"] == won_in

    shutil.rmtree(tmp_path / "best")
    with pytest.raises(evopuffer.EvopufferError, match=r"best.policy\.safetensors is missing; resuming"):
        evopuffer.load_policy(tmp_path)
    evopuffer.resume(tmp_path, quiet=True)
    assert_same_tensors(load_file(tmp_path / "best/policy.safetensors"), policy)

    train = {"warm_start": str(tmp_path), "warm_start_from": "winner", "total_steps": 200}
    warm, _ = train_small(tmp_path / "warm", "hint_envs:Hint", population={"size": 1}, train=train)
    assert warm.score == 10


def test_a_better_member_replaces_the_earlier_winner(tmp_path):
    sections = {"population": {"size": 1}, "fitness": {"score_episodes": 16}, "train": {"total_steps": 200}}
    first, _ = train_small(tmp_path, **sections)
    assert evopuffer.resume(tmp_path, {"train.total_steps": 30_000}).score > first.score + 100
    assert "earlier_winner" in [finalist["origin"] for finalist in summary_of(tmp_path)["finalists"]]
    assert summary_of(tmp_path)["winner_generation"] > 1


def test_a_checkpoint_does_not_grow_with_the_generations(tmp_path):
    evolution, train = {"generations": 1000, "strategy": "none"}, {"keep_checkpoints": 200, "total_steps": 28_000}
    train_small(tmp_path, "hint_envs:Hint", population={"size": 2}, evolution=evolution, train=train)
    # An island's fitness curve grows until it has 64 points.
    sizes = [(path / "state.json").stat().st_size for path in checkpoints(tmp_path)[64:-1]]
    assert len(sizes) > 30
    assert max(sizes) < 1.05 * min(sizes)


def test_a_run_reads_back_a_large_argument(tmp_path):
    table = np.arange(10_000.0).reshape(100, 100).tolist()
    train_small(tmp_path, {"id": lambda table: Hint(reward=table[99][99]), "kwargs": {"table": table}})
    changes = {"env.id": lambda table: Hint(reward=0, bonus=table[0][3])}
    assert evopuffer.evaluate(tmp_path, 2, changes=changes).returns == [30, 30]


def test_an_argument_that_was_not_saved_can_be_given_again(tmp_path, capsys):
    env = {"id": "hint_envs:Hint", "kwargs": {"reward": 0, "bonus": np.array(2.0)}}
    train_small(tmp_path, env, population={"size": 1}, train={"total_steps": 1000})
    assert evopuffer.evaluate(tmp_path, 1, changes={"env.kwargs.bonus": np.array(3.0)}).returns == [30]
    changes = {"env.kwargs.bonus": np.array(4.0), "train.total_steps": 2000}
    assert evopuffer.resume(tmp_path, changes, quiet=True).score == 40
    assert "env.kwargs.bonus is not the object that the run began with" in capsys.readouterr().err
    with pytest.raises(evopuffer.EvopufferError, match=r"env\.kwargs\.reward cannot change"):
        evopuffer.resume(tmp_path, {"env.kwargs.reward": 1})


def test_a_run_stays_where_the_command_was_typed_when_its_env_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "simulator").mkdir()
    env = {"id": "hint_envs:Moving", "kwargs": {"folder": str(tmp_path / "simulator")}}
    result, metrics = train_small("runs/moved", env, population={"size": 1}, train={"total_steps": 1000})
    assert str(result.run_dir) == "runs/moved"
    assert metrics == read_rows(tmp_path / "runs/moved/metrics.jsonl")
    assert list((tmp_path / "simulator").iterdir()) == []


def test_an_env_that_misses_its_relative_file_is_told_where_the_run_was_trained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.txt").write_text("2")
    evopuffer.train(small_config("runs/a", "hint_envs:Reading", train={"total_steps": 1000}), quiet=True)
    monkeypatch.chdir(tmp_path / "runs")
    for command in (["evaluate", "a"], ["train", "--resume", "a"]):
        assert main(command) == 2
        assert f"the run was trained in the folder '{tmp_path}'" in capsys.readouterr().err


def test_training_from_a_stored_config_that_has_changed_gets_a_warning(folder, capsys):
    load_config(folder / "best/config.yaml")
    assert capsys.readouterr().err == ""
    edit(folder / "best/config.yaml", "max_episode_steps: 40", "max_episode_steps: 41")
    load_config(folder / "best/config.yaml")
    assert "has changed since evopuffer wrote it" in capsys.readouterr().err
