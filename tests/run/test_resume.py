"""Checkpoints, resuming and warm starts."""

import json
import os
import shlex
import shutil
import signal

import numpy as np
import psutil
import pytest
from searching import actor_of

import evopuffer
from evopuffer import checksums
from evopuffer.cli.main import main
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.run.training import Training
from evopuffer.storage.migrations import RUN_FORMAT
from evopuffer.storage.store import CheckpointStore, read_checkpoint

from helpers import (
    ENGINES,
    FEW_PASSES,
    NO_RECIPES,
    assert_same_tensors,
    background,
    checkpoints,
    needs_posix,
    read_rows,
    run_command,
    small_config,
    train_small,
    wait_until,
    write_config,
)

RESULTS = ("metrics.jsonl", "lineage.jsonl", "best/policy.safetensors", "members/0.safetensors")
EAGER = {"noise_gate": 0, "generations": 8}


def repeatable(folder, env="native/cartpole", **train):
    env = {"id": env, "reset_each_generation": True, "kwargs": {"max_episode_steps": 40}}
    ppo = FEW_PASSES if train.get("engine") == "stacked" else {}
    return small_config(folder, env, ppo=ppo, evolution=EAGER, train={"keep_checkpoints": 1000} | train)


def cut_back(folder, keep):
    """Leave the folder as a kill just before the next checkpoint would: the logs run ahead, and end in half a line."""
    for path in checkpoints(folder)[keep:]:
        shutil.rmtree(path)
    shutil.rmtree(folder / "best")
    (folder / "summary.json").unlink()
    rows = (folder / "generations.jsonl").read_text().splitlines(keepends=True)
    (folder / "generations.jsonl").write_text("".join(rows[: keep + 1]))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"generation": 9')


def assert_same_results(folder, unbroken):
    for name in RESULTS:
        assert (folder / name).read_bytes() == (unbroken / name).read_bytes(), name
    ours, theirs = (json.loads((run_dir / "summary.json").read_text()) for run_dir in (folder, unbroken))
    assert (ours["score"], ours["steps"], ours["finalists"]) == (theirs["score"], theirs["steps"], theirs["finalists"])


def assert_no_row_repeats_or_is_missing(folder):
    rows = [(row["generation"], row["member"]) for row in read_rows(folder / "metrics.jsonl")]
    generations = read_rows(folder / "generations.jsonl")
    assert rows == sorted(set(rows))
    assert [generation["generation"] for generation in generations] == list(range(1, len(generations) + 1))
    assert len(rows) == sum(generation["members"] for generation in generations)
    for field in ("steps", "seconds"):
        assert (np.diff([generation[field] for generation in generations]) > 0).all()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return evopuffer.train(repeatable(tmp_path_factory.mktemp("unbroken")), quiet=True).run_dir


@pytest.fixture
def folder(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize(("engine", "env"), [("fused", "Pendulum-v1"), ("stacked", "native/cartpole")])
def test_a_run_resumed_from_any_checkpoint_equals_the_unbroken_one(tmp_path, engine, env, capsys):
    config = repeatable(tmp_path / "unbroken", env, engine=engine) | {"population": {"size": 4, "island_size": 2}}
    unbroken = evopuffer.train(config, quiet=True).run_dir
    assert "architecture" in (unbroken / "lineage.jsonl").read_text()
    for keep in range(len(checkpoints(unbroken))):
        folder = shutil.copytree(unbroken, tmp_path / str(keep))
        cut_back(folder, keep)
        evopuffer.resume(folder)
        notice = (
            f"resuming from generation {keep}\n" if keep else "no checkpoint yet; restarting it from its saved config"
        )
        assert notice in capsys.readouterr().out
        assert_same_results(folder, unbroken)


def test_resuming_twice_on_one_edge_skips_and_repeats_nothing(folder, unbroken):
    for _ in range(2):
        cut_back(folder, 3)
        evopuffer.resume(folder, {"env.workers": 1, "train.threads": 1}, quiet=True)
    assert_same_results(folder, unbroken)
    assert_no_row_repeats_or_is_missing(folder)


def test_a_checkpoint_in_mid_generation_loses_no_update(tmp_path, capsys):
    train = {"checkpoint_seconds": 1e-9, "keep_checkpoints": 1000}
    _, unbroken = train_small(tmp_path, evolution={"strategy": "none"}, ppo=PLAIN_PPO, train=train)
    saved = [read_checkpoint(path) for path in checkpoints(tmp_path)]
    rollouts = saved[0].run_state.unfinished.rollouts
    assert [checkpoint.run_state.trained_steps for checkpoint in saved[:-1]] == [512 * n for n in range(1, len(saved))]

    cut_back(tmp_path, rollouts + 2)
    evopuffer.resume(tmp_path)
    assert "resuming from generation 1, and 2 rollouts of the next" in capsys.readouterr().out
    resumed = read_rows(tmp_path / "metrics.jsonl")
    assert resumed[:4] == unbroken[:4]
    assert [row["gradient_steps"] for row in resumed[4:8]] == [2 * rollouts] * 4
    assert_no_row_repeats_or_is_missing(tmp_path)
    last = read_checkpoint(checkpoints(tmp_path)[-1])
    model = last.members[0].models[SINGLE_AGENT_GROUP]
    assert model.observation_moments.count == model.return_moments.count == last.run_state.trained_steps / 4
    assert (model.network.optimizer["steps"]["actor.0.bias"] == 2 * last.run_state.trained_steps / 512).all()


def test_a_finished_run_says_so_and_a_larger_budget_extends_it(folder, capsys):
    before, rows = contents(folder), read_rows(folder / "metrics.jsonl")
    finished = evopuffer.resume(folder)
    assert "has already finished" in capsys.readouterr().out
    assert contents(folder) == before

    extended = evopuffer.resume(folder, {"train.total_steps": 2e4, "train.engine": "stacked"}, quiet=True)
    assert finished.steps <= 10_000 < 18_000 < extended.steps <= 20_000
    assert read_rows(folder / "metrics.jsonl")[: len(rows)] == rows
    assert "total_steps: 20000" in (folder / "config.yaml").read_text()
    assert_no_row_repeats_or_is_missing(folder)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    # A rate that rises until it wrecks the policy puts the best generation early in the run.
    sections = {"ppo": {"learning_rate": [1e-9, 1]}, "evolution": {"generations": 20, "strategy": "none"}}
    train_small(tmp_path, "native/pendulum", train={"total_steps": 40_000}, **sections)
    evopuffer.resume(tmp_path, {"train.total_steps": 50_000, "train.keep_checkpoints": 2}, quiet=True)
    metrics = read_rows(tmp_path / "metrics.jsonl")
    best, last = max(metrics, key=lambda row: row["fitness"])["generation"], metrics[-1]["generation"]
    kept = [read_checkpoint(path).run_state.generation for path in checkpoints(tmp_path)]
    assert kept == [best, last, last]
    assert (tmp_path / "checkpoints/best.txt").read_text() == checkpoints(tmp_path)[0].name + "\n"


def test_checkpoint_every_counts_generations(tmp_path):
    last = train_small(tmp_path, evolution=EAGER, train={"checkpoint_every": 3, "keep_checkpoints": 99})[1][-1]
    saved = {read_checkpoint(path).run_state.generation for path in checkpoints(tmp_path)}
    assert saved == {*range(3, last["generation"], 3), last["generation"]}


def test_a_checkpoint_is_synced_before_it_gets_its_name(unbroken, tmp_path, monkeypatch):
    synced = {}

    def note(descriptor):
        synced[os.fstat(descriptor).st_ino] = bool(checkpoints(tmp_path))

    monkeypatch.setattr(os, "fsync", note)
    CheckpointStore(tmp_path / "checkpoints").add(read_checkpoint(checkpoints(unbroken)[0]), keep=2)
    (path,) = checkpoints(tmp_path)
    assert [synced[entry.stat().st_ino] for entry in (*path.iterdir(), path, path.parent)] == [False] * 3 + [True]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("members.safetensors", lambda content: content[:-100]),
        ("members.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("state.json", lambda content: content[:-100]),
        ("state.json", lambda content: b""),
    ],
    ids=["truncated tensors", "flipped bit", "truncated state", "empty state"],
)
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(folder, unbroken, name, damage, capsys):
    cut_back(folder, 4)
    newest = checkpoints(folder)[-1]
    (newest / name).write_bytes(damage((newest / name).read_bytes()))
    evopuffer.resume(folder)
    printed = capsys.readouterr()
    assert f"warning: the checkpoint {newest} is damaged" in printed.err
    assert "resuming from generation 3\n" in printed.out
    assert_same_results(folder, unbroken)


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def as_a_later_release_wrote_it(folder):
    path = checkpoints(folder)[-1] / "state.json"
    state = json.loads(path.read_text()) | {"checksum": checksums.PLACEHOLDER, "format_version": 99}
    path.write_bytes(checksums.with_checksum(json.dumps(state).encode()))


def damage_all(folder):
    for path in checkpoints(folder):
        (path / "state.json").write_text("{")


@pytest.mark.parametrize(
    ("prepare", "changes", "message"),
    [
        (damage_all, {}, "every checkpoint .* is damaged"),
        (as_a_later_release_wrote_it, {}, "checkpoint format 99"),
        (lambda folder: replace_in(folder / "config.yaml", f"format {RUN_FORMAT}", "format 99"), {}, "run format 99"),
        (
            lambda folder: replace_in(folder / "config.yaml", "cartpole", "acrobot"),
            {},
            "env.id is native/acrobot, and the run was saved with native/cartpole",
        ),
        (lambda folder: None, {"ppo.gamma": 0.5}, "ppo.gamma cannot change on a resume"),
        (lambda folder: None, {"train.total_steps": 5000}, "not lower it"),
        (lambda folder: None, {"train.device": "cuda:99"}, "CUDA devices"),
    ],
    ids=["all damaged", "newer checkpoint", "newer run", "edited config", "gene", "budget", "device"],
)
def test_a_resume_that_cannot_work_is_refused_and_changes_nothing(folder, prepare, changes, message):
    cut_back(folder, 3)
    prepare(folder)
    before = contents(folder)
    with pytest.raises(evopuffer.EvopufferError, match=message):
        evopuffer.resume(folder, changes, quiet=True)
    assert contents(folder) == before


def test_a_mistyped_path_is_an_error_and_never_a_fresh_start(tmp_path):
    done = run_command("train", "--resume", "nowhere", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (
        2,
        "error: 'nowhere' is not a run folder: it has no readable config.yaml\n",
    )
    assert list(tmp_path.iterdir()) == []


@needs_posix
def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint_whole(folder, unbroken):
    import resource

    cut_back(folder, 3)
    before = list(map(contents, checkpoints(folder)))
    limit = (checkpoints(folder)[-1] / "members.safetensors").stat().st_size // 3
    done = run_command(
        "train",
        "--resume",
        folder,
        cwd=folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: cannot write {folder}/checkpoints/000004")
    assert done.stderr.count("\n") == 1
    assert list(map(contents, sorted((folder / "checkpoints").glob("0*")))) == before

    evopuffer.resume(folder, quiet=True)
    assert_same_results(folder, unbroken)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
@needs_posix
def test_a_signal_saves_in_mid_generation_and_gives_the_command_to_resume(tmp_path, capsys, sent):
    folder, steps = tmp_path / "my run", tmp_path / "steps"
    env = {"id": "probe_envs:Counted-v0", "kwargs": {"path": str(steps)}, "workers": 2}
    config = write_config(tmp_path / "long.yaml", small_config(folder, env, train={"total_steps": 1e12}))
    command, done = ["train", "--config", config], 0
    for _ in range(2):
        with background("-m", "evopuffer", *command) as trainer:
            wait_until(lambda done=done: steps.exists() and steps.stat().st_size > done + 2000)
            assert (main(list(map(str, command))), "in use" in capsys.readouterr().err) == (2, True)
            # The signal goes to the workers too, as it does from a scheduler.
            for process in (*psutil.Process(trainer.pid).children(), trainer):
                process.send_signal(sent)
            errors = trainer.communicate(timeout=60)[1]
        assert trainer.returncode == 128 + sent
        assert errors.startswith(f"stopped by {sent.name}; continue with:\n")
        command, done = shlex.split(errors)[-3:], steps.stat().st_size
        assert command == ["train", "--resume", str(folder)]
        assert read_checkpoint(checkpoints(folder)[-1]).run_state.steps == done


def test_a_repeatable_run_stopped_by_a_signal_still_equals_the_unbroken_one(tmp_path, unbroken, monkeypatch):
    update, calls = Training.update, iter(range(1000))

    def interrupted(*arguments):
        if next(calls) == 7:
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(Training, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evopuffer.train(repeatable(tmp_path, checkpoint_every=100), quiet=True)
    assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
    (saved,) = map(read_checkpoint, checkpoints(tmp_path))
    assert (saved.run_state.unfinished, saved.run_state.generation > 0) == (None, True)
    evopuffer.resume(tmp_path, quiet=True)
    assert_same_results(tmp_path, unbroken)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("start_from", ["population", "winner"])
def test_a_warm_start_begins_on_the_old_members(tmp_path, unbroken, start_from, engine):
    old = read_checkpoint(checkpoints(unbroken)[-1])
    donors = [old.winner, *(member for member in old.members if member.number != old.winner.number)]
    # The KL limit ends every update after its first step, which at this rate changes nothing that shows.
    ppo, evolution = {"learning_rate": 1e-12, "target_kl": 1e-30}, {"strategy": "none"}
    train = {"warm_start": str(unbroken), "warm_start_from": start_from, "engine": engine, "total_steps": 2000}
    train_small(tmp_path, population={"size": 5}, ppo=ppo, evolution=evolution, train=train)

    new = read_checkpoint(checkpoints(tmp_path)[-1]).members
    for member, donor in zip(new, [0, 1, 2, 3, 0] if start_from == "population" else [0] * 5, strict=True):
        ours, theirs = member.models[SINGLE_AGENT_GROUP], donors[donor].models[SINGLE_AGENT_GROUP]
        assert_same_tensors(actor_of(member), actor_of(donors[donor]), atol=1e-8)
        assert ours.observation_moments.count > theirs.observation_moments.count
        assert (
            ours.network.optimizer["steps"]["actor.0.bias"] >= theirs.network.optimizer["steps"]["actor.0.bias"]
        ).all()


def test_under_a_tournament_a_warm_start_keeps_the_old_genes_and_tries_new_ones(tmp_path, unbroken):
    checkpoint = checkpoints(unbroken)[-1]
    metrics = train_small(tmp_path, population={"size": 6}, train={"warm_start": str(checkpoint), "seed": 1})[1]
    old = [member.genes for member in read_checkpoint(checkpoint).members]
    assert [row["genes"] in old for row in metrics[:6]] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("env", "ppo", "inside", "message"),
    [
        ("native/pendulum", {}, ".", "the checkpoint is for the observation space"),
        ("native/cartpole", {"normalize_observations": False}, ".", "ppo.normalize_observations must be true"),
        ("native/cartpole", {}, "nowhere", "not a run folder"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(tmp_path, unbroken, env, ppo, inside, message):
    with pytest.raises(evopuffer.EvopufferError, match=message):
        train_small(tmp_path / "new", env, ppo=ppo, train={"warm_start": str(unbroken / inside)})
    assert not (tmp_path / "new").exists()


RECIPES = [{"memory": {"choices": ["frames"]}}, {"memory": {"choices": ["lstm"]}}, {"action_repeat": {"choices": [4]}}]


@pytest.mark.parametrize(
    "challenger",
    [{}, NO_RECIPES, *({"genes": NO_RECIPES["genes"] | own} for own in RECIPES)],
    ids=["restart", "shape", "frames", "lstm", "held"],
)
def test_a_run_with_a_challenger_resumes_exactly(tmp_path, challenger):
    env = {"id": "hint_envs:Hint", "reset_each_generation": True, "kwargs": {"reward": 0}}
    sections = {
        "evolution": {"generations": 30, "max_cost": None} | challenger,
        "train": {"total_steps": 20_000, "keep_checkpoints": 1000},
    }
    unbroken = evopuffer.train(small_config(tmp_path / "unbroken", env, **sections), quiet=True).run_dir
    islands = [len(read_checkpoint(path).run_state.search.islands) for path in checkpoints(unbroken)]
    folder = shutil.copytree(unbroken, tmp_path / "broken")
    cut_back(folder, islands.index(2) + 2)
    evopuffer.resume(folder, quiet=True)
    assert_same_results(folder, unbroken)


def test_a_setting_that_a_warm_start_changes_replaces_the_old_gene(tmp_path):
    sections = {"population": {"size": 1}}
    train_small(tmp_path / "old", ppo={"gamma": 0.95}, train={"total_steps": 1000}, **sections)
    train = {"total_steps": 1000, "warm_start": str(tmp_path / "old")}
    _, metrics = train_small(tmp_path / "new", ppo={"gamma": 0.9}, train=train, **sections)
    assert metrics[0]["genes"]["gamma"] == 0.9
