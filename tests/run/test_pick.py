"""A run ships the best policy that it found, in the mode that plays better."""

import json
import shutil
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.loading import load_settings
from evopuffer.errors import EnvError
from evopuffer.run.final_evaluation import FinalEvaluation
from evopuffer.run.pick import Finalist, pick
from evopuffer.storage.store import read_checkpoint

from awkward_envs import Overshoot
from helpers import FIXED_SHAPES, checkpoints, read_rows, train_on_defaults

QUALITY = {"fitness": {"info_key": "quality"}}


def winner_among(means, seed, least_variance=0.0, transform=lambda score: score):
    """Play finalists whose scores have a common part and their own noise. The second half of them sample."""
    rng = np.random.default_rng(seed)
    finalists = [Finalist(None, "member", 0, i < len(means) / 2) for i in range(len(means))]

    def play(playing, episodes, _):
        common = 5 * rng.standard_normal(episodes)
        scores = (means[finalists.index(one)] + common + rng.standard_normal(episodes) for one in playing)
        return [transform(own).tolist() for own in scores]

    return finalists.index(pick(finalists, 16, play, least_variance, {}))


def test_a_clearly_better_finalist_wins_and_luck_seldom_makes_a_policy_sample():
    assert [winner_among([0] * 9 + [4] + [0] * 2, seed) for seed in range(30)] == [9] * 30
    assert sum(winner_among([0] * 12, seed) >= 6 for seed in range(200)) < 20


def test_a_lead_that_a_rare_loss_could_undo_does_not_count():
    assert winner_among([0, 4, 0, 0], 0, least_variance=1000) == 0


def test_an_offset_or_a_scale_of_the_scores_does_not_change_the_winner():
    means = np.linspace(0, 0.5, 8)
    plain = [winner_among(means, seed) for seed in range(30)]
    assert len(set(plain)) > 2
    assert [winner_among(means, seed, transform=lambda score: 1e-3 * score - 77) for seed in range(30)] == plain


@pytest.fixture(scope="module")
def overshot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overshot")
    train_on_defaults(folder, "Overshoot", 25_000, **QUALITY)
    return folder


def quality_of(policy, episodes=50):
    env, qualities = Overshoot(), []
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        policy.reset(seed)
        qualities.append([env.step(policy.act(observation)) for _ in range(10)][-1][4]["quality"])
    return np.mean(qualities)


def test_an_earlier_policy_wins_if_the_fitness_has_fallen(overshot):
    summary = json.loads((overshot / "summary.json").read_text())
    assert summary["winner_generation"] < summary["generations"] / 2
    assert {finalist["origin"] for finalist in summary["finalists"]} == {"average", "member", "best", "before_best"}
    assert quality_of(evopuffer.load_policy(overshot)) > -0.2
    assert quality_of(evopuffer.load_policy(overshot, member=0)) < -0.5


def test_any_checkpoint_can_be_evaluated_and_exported(overshot, tmp_path):
    best = overshot / "checkpoints" / (overshot / "checkpoints/best.txt").read_text().strip()
    early, last = (evopuffer.load_policy(folder, 0).values([[0.0]]) for folder in (best, checkpoints(overshot)[-1]))
    assert early < last
    assert evopuffer.evaluate(best, 5).info["quality"] == pytest.approx(
        quality_of(evopuffer.load_policy(best)), abs=1e-5
    )
    assert evopuffer.evaluate(checkpoints(overshot)[-1], 5).info == evopuffer.evaluate(overshot, 5).info
    copied = shutil.copytree(best, tmp_path / "copied")
    assert main(["export", str(copied), "--format", "onnx", "--out", str(tmp_path / "a.onnx")]) == 0
    (actions,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"observation": np.zeros((1, 1), "f")})
    assert actions[0] == pytest.approx(evopuffer.load_policy(best).act([0.0]), abs=1e-5)
    assert main(["export", str(best), "--format", "onnx", "--out", str(best / "state.json")]) == 2


def test_a_warm_start_from_a_run_begins_on_its_winner(overshot, tmp_path):
    train_on_defaults(tmp_path, "Overshoot", 2000, train={"warm_start": str(overshot)}, **QUALITY)
    assert max(row["fitness"] for row in read_rows(tmp_path / "metrics.jsonl")[:4]) > -0.3


def test_a_clone_that_training_makes_worse_is_shipped_as_it_was(tmp_path):
    imitation = {"expert": "awkward_envs:moderate_push", "steps": 1000}
    summary = train_on_defaults(tmp_path, "Overshoot", 15_000, imitation=imitation, **QUALITY)
    assert quality_of(evopuffer.load_policy(tmp_path)) > -0.02
    assert max(row["fitness"] for row in read_rows(tmp_path / "metrics.jsonl")[-4:]) < -0.2
    assert "did not improve on the starting policy" in summary["diagnosis"][0]


def test_the_average_of_the_last_actors_is_the_favourite(tmp_path):
    summary = train_on_defaults(tmp_path, "Gauge", 5000, fitness={"pick_episodes": 0})
    checkpoint = read_checkpoint(checkpoints(tmp_path)[-1])
    shipped = checkpoint.winner.models["agent"].network.weights
    actors = [member.models["agent"].network.weights["actor.1.weight"] for member in checkpoint.members]
    assert not any(np.array_equal(actor, shipped["actor.1.weight"]) for actor in actors)
    np.testing.assert_allclose(shipped["actor.1.weight"], np.mean(actors, axis=0), atol=1e-6)
    assert summary["pick_steps"] == 0


def test_a_policy_whose_greedy_episodes_never_end_samples_everywhere(tmp_path, capsys):
    fitness = {"info_key": "tries", "minimize": True, "max_episode_steps": 60}
    summary = train_on_defaults(tmp_path / "run", "TwoDoors", 6000, fitness=fitness)
    # A fair coin needs three tries on average.
    assert summary["score"] == pytest.approx(3, abs=0.6)
    assert "never ended" in summary["reason"]
    policy, observations = evopuffer.load_policy(tmp_path / "run"), np.zeros((4000, 1), np.float32)
    probability = policy.probabilities(observations[:1])[0, 1]
    assert np.mean([policy.act(row) for row in observations[:1000]]) == pytest.approx(probability, abs=0.08)
    assert policy.act_batch(observations).mean() == pytest.approx(probability, abs=0.04)
    assert len(set(policy.act_batch(observations, deterministic=True))) == 1

    for flags, kind in (([], "sampled"), (["--greedy"], "greedy")):
        assert main(["evaluate", str(tmp_path / "run"), "--episodes", "5", *flags]) == 0
        assert f"5 fresh {kind} episodes" in capsys.readouterr().out
        assert main(["export", str(tmp_path / "run"), "--format", "onnx", "--out", str(tmp_path / kind), *flags]) == 0
        (actions,) = onnxruntime.InferenceSession(tmp_path / kind).run(None, {"observation": observations})
        assert actions.mean() == pytest.approx(round(probability) if flags else probability, abs=0.04)


def test_the_winner_is_on_disk_before_it_is_scored_and_is_not_picked_again(tmp_path):
    whole = train_on_defaults(tmp_path / "whole", "Gauge", 4000)
    with mock.patch.object(FinalEvaluation, "score", side_effect=EnvError("lost")), pytest.raises(EnvError):
        train_on_defaults(tmp_path / "broken", "Gauge", 4000)
    policy = (tmp_path / "whole/best/policy.safetensors").read_bytes()
    assert (tmp_path / "broken/best/policy.safetensors").read_bytes() == policy
    assert evopuffer.resume(tmp_path / "broken", quiet=True).score == whole["score"]
    assert (tmp_path / "broken/best/policy.safetensors").read_bytes() == policy


@pytest.mark.parametrize("paper", [0, 1])
@pytest.mark.usefixtures("without_images")
def test_a_score_on_held_out_episodes_that_is_far_below_the_fitness_is_named(tmp_path, paper):
    env = {"evaluation": {"kwargs": {"paper": paper, "questions": 200 if paper else 6}}}
    summary = train_on_defaults(tmp_path, "Quiz", 12_000, env=env, log={"info_keys": ["perfect"]})
    assert ["far worse than the fitness" in line for line in summary["diagnosis"]] == [True] * paper
    legend = evopuffer.plot(tmp_path).figures["fitness"].legends[0]
    assert any("on the evaluation env" in text.get_text() for text in legend.get_texts())
    # No early episode is perfect, and the key is logged from when one is.
    assert read_rows(tmp_path / "metrics.jsonl")[-1]["info"] == {"perfect": 1}


def test_a_time_limit_alone_is_the_whole_budget(tmp_path):
    config = {"env": {"id": "native/cartpole"}, "evolution": FIXED_SHAPES}
    for name, seconds in (("short", 1), ("long", 36_000)):
        with evopuffer.Trainer(config | {"train": {"max_seconds": seconds, "run_dir": str(tmp_path / name)}}):
            pass
    short, long = (load_settings(tmp_path / name / "config.yaml") for name in ("short", "long"))
    assert short.train.total_steps == long.train.total_steps == 10**15
    assert (short.ppo.learning_rate[0], short.ppo.horizon) == (1e-3, 64)
    assert (long.ppo.learning_rate[0], long.ppo.horizon) == (3e-4, 32)
    evopuffer.resume(tmp_path / "short", quiet=True)
    assert json.loads((tmp_path / "short/summary.json").read_text())["ending"] == "time"
