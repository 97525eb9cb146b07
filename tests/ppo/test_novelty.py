"""The bonus for novel states."""

import numpy as np
import pytest
from searching import trajectory_of

import evopuffer
from evopuffer.ppo.novelty import Novelty


def test_a_rare_state_gets_the_largest_bonus_whatever_the_units():
    observations = np.random.default_rng(0).standard_normal((201, 2, 2))
    observations[50, 1] = 6
    (bonus,) = Novelty().bonuses([trajectory_of(observations)])
    assert bonus[49, 1] == bonus.max() == pytest.approx(1, abs=0.01)
    assert bonus.mean() == pytest.approx(0, abs=1e-9)
    (rescaled,) = Novelty().bonuses([trajectory_of(observations * [1024, 1 / 1024])])
    np.testing.assert_allclose(rescaled, bonus, atol=0.01)


@pytest.mark.parametrize(("novelty_coef", "score"), [(0, 0), (0.1, 1)])
def test_the_bonus_finds_a_goal_that_random_play_does_not(tmp_path, novelty_coef, score):
    config = {
        "env": {"id": "recipe_envs:Corridor", "workers": 0},
        "population": {"size": 1},
        "ppo": {"novelty_coef": novelty_coef},
        "train": {"total_steps": 30_000, "run_dir": tmp_path},
    }
    assert evopuffer.train(config, quiet=True).score == score
