"""Starting from a rule, a dataset or a policy file."""

import re
import time

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import evopuffer
from evopuffer.errors import ConfigError

from helpers import play, small_config, train_small
from space_envs import CASES

# At this rate nothing is learned, so the winner is the policy that the run started with.
STILL = {"population": {"size": 1}, "ppo": {"learning_rate": 1e-12}}
BRIEF = {"total_steps": 1500}
CARTPOLE = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 100}}


def balance(observation):
    return int(observation[2] + 0.3 * observation[3] > 0)


def answer(observation, env):
    return env.unwrapped.answers[env.unwrapped.question]


def highest(observation, mask):
    return np.flatnonzero(mask)[-1]


def seven(observation):
    return 7


def zero(observation):
    return 0


def cloned(folder, env, steps=1500, **source):
    settings = STILL | {"imitation": {"steps": steps, **source}, "train": BRIEF}
    return evopuffer.load_policy(train_small(folder, env, **settings)[0].run_dir)


def test_a_clone_plays_as_its_rule_and_so_does_a_clone_of_its_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    assert play(cloned(tmp_path / "rule", CARTPOLE, expert=balance), 5).tolist() == [100] * 5
    evopuffer.evaluate(tmp_path / "rule", 15, dataset="pole/clone-v0")
    assert play(cloned(tmp_path / "data", CARTPOLE, dataset="pole/clone-v0"), 5).tolist() == [100] * 5
    for env, name, message in (
        ("Pendulum-v1", "pole/clone-v0", "is for the observation space Box.*but 'Pendulum-v1' has"),
        (CARTPOLE, "pole/other-v0", "cannot open 'pole/other-v0'"),
    ):
        with pytest.raises(ConfigError, match=message):
            cloned(tmp_path / "refused", env, dataset=name)


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_action_is_cloned(tmp_path, case):
    policy = cloned(tmp_path, {"id": "space_envs:Echo", "kwargs": {"case": case}}, 400, expert=answer)
    assert play(policy, 6).min() > -0.2


def test_an_expert_may_read_the_mask(tmp_path):
    policy = cloned(tmp_path, {"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, 400, expert=highest)
    assert play(policy, 5).tolist() == [4] * 5


@pytest.mark.parametrize(
    ("env", "expert", "message"),
    [
        (CARTPOLE, seven, "chose 7, which is not in Discrete"),
        ({"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, zero, "chose 0, which the mask rules out"),
        (CARTPOLE, "nothing", "should be random, module:function or file.py:function"),
        ("game_envs:Signal", zero, "only for envs with one agent"),
    ],
)
def test_an_expert_that_cannot_be_cloned_is_named_before_training(tmp_path, env, expert, message):
    with pytest.raises(ConfigError, match=message):
        cloned(tmp_path, env, expert=expert)
    assert not list(tmp_path.glob("*.jsonl"))


def test_the_critic_is_fitted_before_the_actor_moves_and_a_resume_does_not_clone_again(tmp_path, monkeypatch):
    config = {
        "env": CARTPOLE | {"workers": 0},
        "population": {"size": 1},
        "imitation": {"expert": balance, "steps": 400},
        "evolution": {"generations": 40},
        "train": {"total_steps": 40_000, "run_dir": str(tmp_path)},
    }
    observations, seen = np.random.default_rng(0).normal(0, 0.05, (20, 4)).astype(np.float32), []
    with evopuffer.Trainer(config, quiet=True) as trainer:
        for generation in trainer.generations():
            policy = generation.members[0].policy()
            seen.append((generation.steps, policy.probabilities(observations), policy.values(observations)))
            if generation.steps > 6000:
                break
    (_, first, first_values), *later = seen
    *_, (_, frozen, values) = (own for own in later if own[0] <= 4000)
    assert (frozen == first).all()
    assert (values != first_values).all()
    assert (later[-1][1] != first).all()
    monkeypatch.setattr("evopuffer.imitation.cloning.clone", None)
    with evopuffer.Trainer.resume(tmp_path, quiet=True) as trainer:
        assert next(trainer.generations()).steps > seen[-1][0]


def test_a_run_starts_from_one_policy_file(tmp_path):
    no_pick = {"pick_episodes": 0}
    train_small(tmp_path / "old", "Pendulum-v1", train=BRIEF, network={"hidden": [8]}, fitness=no_pick)
    start = BRIEF | {"warm_start": tmp_path / "old/best/policy.safetensors"}
    # All of its rollouts are the critic's, so the normalizer stays as it was too.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evopuffer.run.setup.critic_warm_up_steps", lambda config: np.inf)
        train_small(tmp_path / "new", "Pendulum-v1", train=start, fitness=no_pick)
    old, new = (play(evopuffer.load_policy(tmp_path / name), 2) for name in ("old", "new"))
    assert new == pytest.approx(old, rel=1e-5)
    with pytest.raises(ConfigError, match="observation space"):
        train_small(tmp_path / "other", "CartPole-v1", train=start)


class Copy(gymnasium.Env):
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-0.3, 0.3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(3))
def test_all_of_a_long_dataset_is_drawn_from_and_its_actions_are_clipped(tmp_path, monkeypatch, capsys, seed):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    # The log goes from -1 to 1, so its start alone says nothing of positive observations.
    episodes = [
        EpisodeBuffer(None, None, None, values, values[:-1], [0.0] * 100, [False] * 100, [False] * 100)
        for values in np.linspace(-1, 1, 2020, dtype=np.float32).reshape(20, 101, 1)
    ]
    minari.create_dataset_from_buffers(
        "log-v0", episodes, observation_space=Copy.observation_space, action_space=Copy.action_space
    )
    settings = STILL | {"imitation": {"dataset": "log-v0", "steps": 500}, "train": BRIEF | {"seed": seed}}
    result = evopuffer.train(small_config(tmp_path / "run", f"{__name__}:Copy", **settings))
    observations = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    actions = evopuffer.load_policy(result.run_dir).act_batch(observations)
    np.testing.assert_allclose(actions, observations.clip(-0.3, 0.3), atol=0.05)
    printed = capsys.readouterr()
    assert re.search("cloned 500 of the dataset's 2,000 steps; the clone explains (99|100)%", printed.out)
    assert int(re.search(r"(\d+) of 500 actions from 'log-v0' are clipped", printed.err)[1]) == pytest.approx(
        350, abs=40
    )


def test_the_fit_of_a_clone_shows_an_expert_that_cannot_be_copied_and_cloning_shows_progress(
    tmp_path, monkeypatch, capsys
):
    def tosses_a_coin(observation, rng):
        # It waits for the status line, which comes from another thread.
        while "cloning the expert: " not in printed[0]:
            printed[0] += capsys.readouterr().out
            time.sleep(0.05)
        return int(rng.integers(2))

    printed = [""]
    monkeypatch.setattr("evopuffer.runner._SILENT_START_SECONDS", 0)
    imitation = {"expert": tosses_a_coin, "steps": 1000}
    evopuffer.train(small_config(tmp_path, CARTPOLE | {"timeout": 30}, imitation=imitation, train=BRIEF))
    assert re.search(
        r"cloned 1,000 of the expert's actions; the clone makes the same choice in 5\d%", capsys.readouterr().out
    )


def test_cloning_counts_toward_the_memory_limit(tmp_path):
    settings = {"imitation": {"expert": zero, "steps": 10**6}, "train": {"memory_gb": 1.5}}
    with pytest.raises(ConfigError, match=r"GB of memory, and has 1\.5 GB; it would fit with --imitation\.steps \d+$"):
        train_small(tmp_path, "FrozenLake8x8-v1", **settings)
