"""Starting from a rule, a dataset, a policy file or a Stable-Baselines3 model."""

import io
import pickle
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import evopuffer
from evopuffer.errors import ConfigError

from helpers import play, train_small
from probe_envs import Probe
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
    train_small(tmp_path / "old", "Pendulum-v1", train=BRIEF, network={"hidden": [8]})
    start = BRIEF | {"warm_start": tmp_path / "old/best/policy.safetensors"}
    # All of its rollouts are the critic's, so the normalizer stays as it was too.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evopuffer.run.rank_trainer.critic_warm_up_steps", lambda config: np.inf)
        train_small(tmp_path / "new", "Pendulum-v1", train=start)
    old, new = (play(evopuffer.load_policy(tmp_path / name), 2) for name in ("old", "new"))
    assert new == pytest.approx(old, rel=1e-5)
    with pytest.raises(ConfigError, match="observation space"):
        train_small(tmp_path / "other", "CartPole-v1", train=start)


class Spaces(Probe):
    def __init__(self, case):
        self.observation_space, self.action_space = (SB3_SPACES | OTHER_SPACES)[case]

    def observe(self):
        return self.observation_space.sample()

    def outcome(self, action):
        return 0.0, True


SB3_SPACES = {
    "discrete": (spaces.Box(-3, 3, (4,)), spaces.Discrete(5)),
    "box": (spaces.Discrete(7), spaces.Box(np.float32([-2, 0]), np.float32([1, 9]))),
    "bits": (spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)),
    "dict": (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-3, 3, (2, 2))), spaces.MultiDiscrete([3, 4])),
}
B_THEN_A = spaces.Dict([(key, SB3_SPACES["dict"][0][key]) for key in "ba"])
OTHER_SPACES = {
    "reordered": (B_THEN_A, spaces.MultiDiscrete([3, 4])),
    "renamed": (spaces.Dict(a=B_THEN_A["a"], c=B_THEN_A["b"]), spaces.MultiDiscrete([3, 4])),
    "image": (spaces.Box(0, 255, (3, 5, 5), np.uint8), spaces.Discrete(2)),
}


def spaces_env(case):
    return {"id": f"{__name__}:Spaces", "kwargs": {"case": case}, "image_layout": "flat"}


def saved_model(path, env, policy="MlpPolicy", **options):
    model = PPO(policy, env, n_steps=8, batch_size=8, seed=0, **options)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save(path)
    return model


@pytest.mark.parametrize("case", [*SB3_SPACES, "reordered"])
def test_an_sb3_model_acts_as_it_did_on_1000_observations(tmp_path, case, monkeypatch):
    layers = {"net_arch": {"pi": [24, 8], "vf": [12]}, "activation_fn": torch.nn.ReLU} if case == "box" else {}
    kind = "MultiInputPolicy" if case in ("dict", "reordered") else "MlpPolicy"
    model = saved_model(tmp_path / "model.zip", env := Spaces(case), kind, policy_kwargs=layers)
    monkeypatch.setattr("cloudpickle.loads", None)
    start = BRIEF | {"warm_start": tmp_path / "model.zip"}
    train_small(tmp_path / "run", spaces_env(case.replace("reordered", "dict")), train=start, **STILL)
    (batch := batch_space(env.observation_space, 1000)).seed(0)
    observations = batch.sample()
    expected = model.predict(observations, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(evopuffer.load_policy(tmp_path / "run").act_batch(observations), expected, atol=1e-4)


@pytest.mark.parametrize("normalizes", [True, False])
def test_an_sb3_critic_is_kept_only_if_its_values_are_in_the_runs_units(tmp_path, normalizes):
    model = saved_model(tmp_path / "model.zip", "CartPole-v1")
    ppo, start = STILL["ppo"] | {"normalize_rewards": normalizes}, BRIEF | {"warm_start": tmp_path / "model.zip"}
    train_small(tmp_path / "run", "CartPole-v1", train=start, **STILL | {"ppo": ppo})
    theirs = model.policy.predict_values(torch.ones(1, 4)).item()
    ours = evopuffer.load_policy(tmp_path / "run").values(np.ones((1, 4)))
    assert ours == pytest.approx([0 if normalizes else theirs], abs=1e-4)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_sb3_model_that_cannot_be_used_is_named_and_its_pickles_never_run(tmp_path):
    saved_model(tmp_path / "pole.zip", "CartPole-v1")
    saved_model(tmp_path / "gelu.zip", "CartPole-v1", policy_kwargs={"activation_fn": torch.nn.GELU})
    saved_model(tmp_path / "dict.zip", Spaces("dict"), "MultiInputPolicy")
    saved_model(tmp_path / "image.zip", Spaces("image"))
    torch.save({"weight": Trap(tmp_path / "ran")}, weights := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "pole.zip") as good, zipfile.ZipFile(tmp_path / "trap.zip", "w") as trap:
        trap.writestr("data", good.read("data"))
        trap.writestr("policy.pth", weights.getvalue())
    (tmp_path / "pickle.zip").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    for name, env, message in (
        ("pole", "Acrobot-v1", "is for the observation space Box \\(shape \\[4\\].*but 'Acrobot-v1' has"),
        ("dict", spaces_env("renamed"), "is for the observation space Dict"),
        ("image", spaces_env("image"), "the observation has an image"),
        ("gelu", "CartPole-v1", "its activation is GELU"),
        ("trap", "CartPole-v1", "hold more than tensors"),
        ("pickle", "CartPole-v1", "is not a Stable-Baselines3 model"),
        ("missing", "CartPole-v1", "there is no file"),
    ):
        with pytest.raises(ConfigError, match=message):
            train_small(tmp_path / "run", env, train={"warm_start": tmp_path / f"{name}.zip"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("normalizes", [True, False])
def test_an_sb3_model_that_needs_vec_normalize_gets_a_warning(tmp_path, capsys, normalizes):
    env = make_vec_env(lambda: gymnasium.make("CartPole-v1"))
    env = VecNormalize(env) if normalizes else env
    PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1).learn(8).save(tmp_path / "model.zip")
    train_small(tmp_path / "run", "CartPole-v1", train=BRIEF | {"warm_start": tmp_path / "model.zip"})
    assert ("VecNormalize" in capsys.readouterr().err) == normalizes
