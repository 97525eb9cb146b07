"""The Trainer, and callbacks."""

import json
import signal
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest

import evopuffer
from evopuffer import Callback, EvopufferError, Trainer
from evopuffer.config.ppo import PLAIN_PPO

from helpers import FIXED_SHAPES, checkpoints, play, probe, read_rows, small_config, train_small


class Diary(Callback):
    def __init__(self):
        self.episodes, self.updates, self.generations, self.stages = [], [], [], []

    def on_episode(self, episode, control):
        self.episodes.append(episode)

    def on_update(self, update, control):
        self.updates.append(update)

    def on_generation(self, generation, control):
        self.generations.append(generation)

    def on_stage(self, change, control):
        self.stages.append((change.stage, change.reason))


def test_every_way_to_drive_a_run_gives_the_same_run(tmp_path):
    evolution = {"noise_gate": 0, **FIXED_SHAPES}
    plain, metrics = train_small(tmp_path / "plain", evolution=evolution)
    with Trainer(small_config(tmp_path / "generations", evolution=evolution), quiet=True) as trainer:
        seen = [row for generation in trainer.generations() for _, row in sorted(generation.metrics.items())]
        assert trainer.finish().score == plain.score
    assert [row["fitness"] for row in seen] == [row["fitness"] for row in metrics]
    with Trainer(small_config(tmp_path / "steps", evolution=evolution), quiet=True) as trainer:
        while trainer.running:
            trainer.collect()
            trainer.update()
            trainer.log()
        assert trainer.finish() is trainer.finish()
    for name in ("generations", "steps"):
        assert read_rows(tmp_path / name / "metrics.jsonl") == metrics
        assert json.loads((tmp_path / name / "summary.json").read_text())["ending"] == "steps"


def test_reading_running_after_a_generation_leaves_selection_and_saving_to_collect(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    class Ranker(Callback):
        def fitness(self, member):
            return [member.number, member.number + 0.01]

    evolution = {"patience": 1, **FIXED_SHAPES}
    config = small_config(tmp_path, evolution=evolution, train={"checkpoint_every": 1})
    with Trainer(config, callbacks=[Ranker()], quiet=True) as trainer:
        next(trainer.generations())
        before = files()
        assert [trainer.running, trainer.running] == [True, True]
        assert files() == before
        assert (read_rows(tmp_path / "lineage.jsonl"), checkpoints(tmp_path)) == ([], [])

        trainer.collect()
        assert {birth["generation"] for birth in read_rows(tmp_path / "lineage.jsonl")} == {2}
        assert len(checkpoints(tmp_path)) == 1


def test_callbacks_hear_of_every_episode_update_generation_and_stage(tmp_path):
    diary, curriculum = Diary(), {"parameter": "pay", "stages": [{"value": 9, "threshold": 1}, {"value": 4}]}
    sections = {
        "curriculum": curriculum | {"review_share": 0},
        "ppo": {"horizon": 10},
        "population": {"size": 2},
        "train": {"total_steps": 2000},
    }
    evopuffer.train(small_config(tmp_path, "stage_envs:buried", **sections), callbacks=[diary], quiet=True)
    metrics = read_rows(tmp_path / "metrics.jsonl")
    # A rollout is 10 steps of 4 envs for each of 2 members, and an episode is 5 steps.
    assert len(diary.episodes) == 16 * len(diary.updates) > 0
    assert {(episode.member, episode.score, episode.length) for episode in diary.episodes} == {
        (m, s, 5) for m in (0, 1) for s in (9, 4)
    }
    steps = sum(update.statistics[1]["gradient_steps"] for update in diary.updates)
    assert steps == sum(row["gradient_steps"] for row in metrics if row["member"] == 1)
    assert [generation.number for generation in diary.generations] == list(range(1, metrics[-1]["generation"] + 1))
    assert diary.stages == [(1, "promote")]
    assert play(diary.generations[0].members[0].policy(), 1).tolist() == [9]


def test_genes_that_are_set_are_used_logged_and_replayable(tmp_path):
    class Setter(Callback):
        def on_generation(self, generation, control):
            if generation.number == 1:
                control.set_genes(0, epochs=1, minibatch_size=128, max_grad_norm=3)

    config = small_config(
        tmp_path,
        population={"size": 1},
        evolution={"strategy": "none"},
        ppo={"minibatch_size": 64, "epochs": 6, **PLAIN_PPO},
    )
    evopuffer.train(config, callbacks=[Setter()], quiet=True)
    first, second, *_ = read_rows(tmp_path / "metrics.jsonl")
    assert (second["genes"]["max_grad_norm"], first["gradient_steps"] / second["gradient_steps"]) == (3, 6 * 2)
    (birth,) = read_rows(tmp_path / "lineage.jsonl")
    assert (birth["generation"], {mutation["gene"] for mutation in birth["mutations"]}) == (
        2,
        {"epochs", "minibatch_size", "max_grad_norm"},
    )
    assert "max_grad_norm: 3" in (tmp_path / "best/replay.yaml").read_text().partition("schedule:")[2]


def test_a_supplied_fitness_decides_selection_and_the_winner(tmp_path):
    class Perverse(Callback):
        def fitness(self, member):
            return [member.number, member.number + 0.01]

    result = evopuffer.train(small_config(tmp_path, evolution=FIXED_SHAPES), callbacks=[Perverse()], quiet=True)
    assert all(row["fitness"] == pytest.approx(row["member"] + 0.005) for row in read_rows(tmp_path / "metrics.jsonl"))
    assert result.winner == 3
    births = read_rows(tmp_path / "lineage.jsonl")
    assert births
    assert all(birth["parent"] >= 2 > birth["member"] for birth in births)


def test_a_run_that_a_program_stops_has_a_winner_and_can_be_resumed(tmp_path):
    class Stopper(Callback):
        def on_update(self, update, control):
            if update.steps > 1000:
                control.stop()

    config = small_config(
        tmp_path / "a", probe("Constant", length=4, max_episode_steps=4), evolution={"generations": 1}
    )
    result = evopuffer.train(config, callbacks=[Stopper()], quiet=True)
    assert (read_rows(tmp_path / "a/generations.jsonl")[-1]["steps"], result.score) == (2 * 4 * 4 * 32, 4)
    assert json.loads((tmp_path / "a/summary.json").read_text())["ending"] == "stopped"
    with Trainer.resume(tmp_path / "a", quiet=True) as trainer:
        assert next(trainer.generations()).number == 2
        trainer.finish()
    assert len(read_rows(tmp_path / "a/generations.jsonl")) == 2
    assert evopuffer.resume(tmp_path / "a", quiet=True).steps > 9000


def test_leaving_a_loop_early_loses_no_generation_and_no_gene(tmp_path, capsys):
    config = small_config(tmp_path, population={"size": 1}, train={"checkpoint_every": 99})
    with suppress(ZeroDivisionError), Trainer(config, quiet=True) as trainer:
        next(trainer.generations()).number / 0
    with Trainer.resume(tmp_path, quiet=True) as trainer:
        assert next(trainer.generations()).number == 2
        trainer.set_genes(0, entropy_coef=0.123)
        trainer.finish()
    with Trainer.resume(tmp_path, quiet=True) as trainer:
        assert [generation.members[0].genes["entropy_coef"] for generation in islice(trainer.generations(), 2)][
            -1
        ] == 0.123
    evopuffer.load_policy(tmp_path)
    assert "has trained on since this winner was picked" in capsys.readouterr().err


def test_trainers_may_be_closed_in_any_order_or_dropped(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    first, second = (Trainer(small_config(tmp_path / name), quiet=True) for name in "ab")
    first.close()
    assert signal.getsignal(signal.SIGINT) != before
    del second
    assert signal.getsignal(signal.SIGINT) == before
    assert evopuffer.resume(tmp_path / "b", quiet=True).steps > 5000


def test_a_target_is_confirmed_on_the_envs_return_whatever_fitness_is_supplied(tmp_path):
    class Belittle(Callback):
        def fitness(self, member):
            return member.fitness / 1000

    config = small_config(tmp_path, probe("Constant", length=4, max_episode_steps=4), train={"target_fitness": 3})
    evopuffer.train(config, callbacks=[Belittle()], quiet=True)
    assert json.loads((tmp_path / "summary.json").read_text())["ending"] == "target"


def test_misuse_is_named_and_leaves_the_trainer_usable(tmp_path):
    with Trainer(small_config(tmp_path), quiet=True) as trainer:
        for call, message in [
            (trainer.update, r"collect\(\) comes next, not update\(\)"),
            (lambda: trainer.set_genes(9, gamma=0.9), "there is no member 9"),
            (lambda: trainer.set_genes(0, gama=0.9), "Did you mean 'gamma'"),
            (lambda: trainer.set_genes(0, gamma=1.5), "gamma"),
            (lambda: trainer.set_genes(0, horizon=7), "horizon can only be"),
        ]:
            with pytest.raises(EvopufferError, match=message):
                call()
        trainer.collect()
        assert trainer.finish().steps > 0
    with pytest.raises(EvopufferError, match="the run is over"):
        trainer.collect()
    with pytest.raises(EvopufferError, match="should be an instance"):
        evopuffer.train(small_config(tmp_path / "never"), callbacks=[Diary])
    assert not (tmp_path / "never").exists()


def test_a_callback_that_fails_ends_the_run_and_frees_its_folder(tmp_path):
    class Broken(Callback):
        calls = 0

        def fitness(self, member):
            self.calls += 1
            return np.nan if self.calls > 4 else None

    with pytest.raises(EvopufferError, match=r"Broken\.fitness should give finite numbers"):
        evopuffer.train(small_config(tmp_path), callbacks=[Broken()], quiet=True)
    assert evopuffer.resume(tmp_path, quiet=True).steps > 5000
