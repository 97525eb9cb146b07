"""Constants, glitches, rare losses and huge penalties in the reward change neither what is best nor what is learned."""

import numpy as np
import pytest

import evopuffer
from evopuffer.envs.buffers import CHOSEN
from evopuffer.errors import EnvError
from evopuffer.ppo.rewards import Outcomes, RewardStatistics

from helpers import train_on_defaults

SHAPE = 60, 8


def transform_after(rollouts, lengths=10, terminates=True, explores=False):
    """Each column's episodes have its own one of `lengths`. With `explores`, only unlikely actions lose much."""
    statistics, episode_steps = RewardStatistics(), np.zeros(SHAPE[1], np.int64)
    ended = np.broadcast_to(np.arange(1, SHAPE[0] + 1)[:, None] % lengths == 0, SHAPE).copy()
    for rewards in rollouts:
        kinds, log_probs = np.full(SHAPE, CHOSEN, np.uint8), np.float32(-5 * explores * (rewards < -100))
        outcomes = Outcomes(rewards, ended & terminates, ended, kinds, log_probs, episode_steps)
        statistics.add([statistics.summarize(outcomes, 2)], bootstraps=True)
    transform = statistics.transform(bootstraps=True, is_time_hidden=True)
    return lambda *rewards: transform(np.array(rewards, float), np.zeros(len(rewards), bool)).tolist()


def small_rewards(rollouts):
    return np.random.default_rng(0).choice([-1.0, 1.0], (rollouts, *SHAPE))


@pytest.mark.parametrize(
    ("lengths", "terminates", "is_centred"),
    [(10, True, True), (np.tile([10, 12], 4), False, True), (np.tile([10, 12], 4), True, False)],
)
def test_a_constant_is_subtracted_unless_the_agent_can_end_an_episode_early(lengths, terminates, is_centred):
    transformed = transform_after(100 + small_rewards(3), lengths, terminates)
    assert transformed(101) == pytest.approx([1 if is_centred else 101], abs=0.1)


def test_a_mean_that_was_not_there_at_first_is_left():
    rollouts = small_rewards(30)
    rollouts[1:] += 4
    assert transform_after(rollouts)(5) == [5]
    assert transform_after(rollouts[1:])(5) == pytest.approx([1], abs=0.1)


def test_a_glitch_is_clipped_until_it_has_recurred():
    rollouts = small_rewards(4)
    rollouts[:3, 5, 0] = 1e9
    assert transform_after(rollouts[1:])(1e9, -1) == [4, -1]
    assert transform_after(rollouts)(1e9, -1) == [1e9, -1]


def test_only_a_common_flat_penalty_that_has_been_avoided_is_lowered():
    def transformed(rollouts_with_penalties, penalties, explores=False):
        rollouts = small_rewards(60)
        rollouts[:rollouts_with_penalties, 1 : 1 + len(penalties), 0] = penalties
        return transform_after(rollouts, explores=explores)(-1e4, -1e4 - 1, 1)

    lowered, lower_still, gain = transformed(6, [-1e4, -1e4 - 1] * 25)
    assert lowered == -12
    assert transformed(60, [-1e4, -1e4 - 1] * 25, explores=True)[0] == -12
    assert (lower_still, gain) == (pytest.approx(lowered - 1), 1)
    kept = [-1e4, -1e4 - 1, 1]
    assert transformed(60, [-1e4, -1e4 - 1] * 25) == kept
    assert transformed(6, [-1e4, -2e4] * 25) == kept
    assert transformed(6, [-1e4]) == kept


@pytest.mark.parametrize(("kwargs", "constant"), [({"each_step": 50}, 500), ({"at_end": -1000}, -1000)], ids=str)
def test_a_constant_changes_neither_the_learning_nor_the_meaning_of_the_values(tmp_path, kwargs, constant):
    summary = train_on_defaults(tmp_path, "Gauge", 12_000, kwargs)
    assert summary["score"] - constant > 9.7
    # The time is not observed, so a value is the mean over an episode's ten steps of what is still to come.
    gamma, rewards = summary["settings"]["ppo"]["gamma"], np.full(10, 0.9 + kwargs.get("each_step", 0))
    rewards[-1] += kwargs.get("at_end", 0)
    expected = np.mean([rewards[t:] @ gamma ** np.arange(10 - t) for t in range(10)])
    assert evopuffer.load_policy(tmp_path).values(np.float32([[-1], [1]])) == pytest.approx([expected] * 2, abs=1.5)


@pytest.mark.parametrize(("loss", "action"), [(1000, 0), (100, 1)])
def test_a_rare_loss_counts_for_what_it_is_worth(tmp_path, loss, action):
    summary = train_on_defaults(tmp_path, "Gamble", 40_000, {"chance": 0.003, "loss": loss})
    assert evopuffer.load_policy(tmp_path).act([0.0]) == action
    if action:
        # A hundred episodes seldom hold the loss, and their mean is then 1.
        true_mean, true_error = 1 - 0.003 * (loss + 1), np.sqrt(0.003 * (loss + 1) ** 2 / 100)
        assert summary["score_standard_error"] > 0.7 * true_error
        low, high = evopuffer.evaluate(tmp_path, 20).interval
        assert low < true_mean < high


def test_small_gains_are_learned_beside_a_huge_penalty(tmp_path):
    assert train_on_defaults(tmp_path, "Gauge", 20_000, {"wrong_penalty": 1e5})["score"] > 9.5


def test_a_reward_too_large_to_compute_with_is_named(tmp_path):
    with pytest.raises(EnvError, match=r"the env gave a reward of -1\.8e\+308"):
        train_on_defaults(tmp_path, "Gauge", 5000, {"wrong_penalty": np.finfo(float).max.item()})
