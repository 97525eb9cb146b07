"""Starting from a Stable-Baselines3 model, and refusing a warm start that has lost what it had learned."""

import base64
import io
import json
import pickle
import re
import shlex
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import evopuffer
from evopuffer.errors import ConfigError
from evopuffer.imitation import vec_normalize

from helpers import small_config, train_small
from probe_envs import Probe

# At this rate nothing is learned, so the winner is the policy that the run started with.
STILL = {"population": {"size": 1}, "ppo": {"learning_rate": 1e-12}}
BRIEF = {"total_steps": 1500}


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
    "wider": (spaces.Discrete(7), spaces.Box(np.float32([-2, 0]), np.float32([1, 9.01]))),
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
    np.testing.assert_allclose(
        evopuffer.load_policy(tmp_path / "run").act_batch(observations, deterministic=True), expected, atol=1e-4
    )


@pytest.mark.parametrize("normalizes", [True, False])
def test_an_sb3_critic_is_kept_only_if_its_values_are_in_the_runs_units(tmp_path, normalizes):
    model = saved_model(tmp_path / "model.zip", "CartPole-v1")
    ppo, start = STILL["ppo"] | {"normalize_rewards": normalizes}, BRIEF | {"warm_start": tmp_path / "model.zip"}
    train_small(tmp_path / "run", "CartPole-v1", train=start, **STILL | {"ppo": ppo})
    theirs = model.policy.predict_values(torch.ones(1, 4)).item()
    ours = evopuffer.load_policy(tmp_path / "run").values(np.ones((1, 4)))
    assert ours == pytest.approx([0 if normalizes else theirs], abs=1e-4)


def rewrite(source, target, change, rename=str):
    """Copy a model's file, with a change to its `data` and to the names of its tensors."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        change(data := json.loads(old.read("data")))
        new.writestr("data", json.dumps(data))
        tensors = torch.load(io.BytesIO(old.read("policy.pth")))
        torch.save({rename(name): tensor for name, tensor in tensors.items() if rename(name)}, weights := io.BytesIO())
        new.writestr("policy.pth", weights.getvalue())


class Box:
    """Pickles as a Box of Gym 0.18 did, which has `shape`, and no text of its bounds."""

    def __init__(self, space):
        self.dtype, self.shape, self.low, self.high = space.dtype, space.shape, space.low, space.high
        self._np_random = np.random.RandomState(0)


def test_a_model_in_the_form_of_rl_zoo_acts_as_it_did(tmp_path):
    model = saved_model(tmp_path / "new.zip", "Pendulum-v1", use_sde=True)

    def as_in_old_gym(data):
        for key in ("observation_space", "action_space"):
            content = pickle.dumps(Box(getattr(model, key)), 3).replace(f"c{__name__}\n".encode(), b"cgym.spaces.box\n")
            data[key] = {":type:": "<class 'gym.spaces.box.Box'>", ":serialized:": base64.b64encode(content).decode()}

    def with_shared_layers(name):
        return "" if "mlp_extractor.value_net" in name else name.replace("policy_net", "shared_net")

    rewrite(tmp_path / "new.zip", tmp_path / "old.zip", as_in_old_gym, with_shared_layers)
    env = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 5}}
    train_small(tmp_path / "run", env, train=BRIEF | {"warm_start": tmp_path / "old.zip"}, **STILL)
    observations = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(
        evopuffer.load_policy(tmp_path / "run").act_batch(observations, deterministic=True), expected, atol=1e-4
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_sb3_model_that_cannot_be_used_is_named_and_its_pickles_never_run(tmp_path):
    saved_model(tmp_path / "pole.zip", "CartPole-v1")
    saved_model(tmp_path / "gelu.zip", "CartPole-v1", policy_kwargs={"activation_fn": torch.nn.GELU})
    saved_model(tmp_path / "dict.zip", Spaces("dict"), "MultiInputPolicy")
    saved_model(tmp_path / "box.zip", Spaces("box"))
    trapped = {":serialized:": base64.b64encode(pickle.dumps(Trap(tmp_path / "ran"))).decode()}
    rewrite(tmp_path / "pole.zip", tmp_path / "space.zip", lambda data: data.update(action_space=trapped))
    saved_model(tmp_path / "image.zip", Spaces("image"))
    torch.save({"weight": Trap(tmp_path / "ran")}, weights := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "pole.zip") as good, zipfile.ZipFile(tmp_path / "trap.zip", "w") as trap:
        trap.writestr("data", good.read("data"))
        trap.writestr("policy.pth", weights.getvalue())
    (tmp_path / "pickle.zip").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    for name, env, message in (
        ("pole", "Acrobot-v1", r"(?s)is for the observation space Box.*\(4,\).*but 'Acrobot-v1' has"),
        ("dict", spaces_env("renamed"), "is for the observation space Dict"),
        ("box", spaces_env("wider"), "is for the action space Box"),
        ("space", "CartPole-v1", "is not a Stable-Baselines3 model"),
        ("image", spaces_env("image"), "the observation has an image"),
        ("gelu", "CartPole-v1", "its activation is GELU"),
        ("trap", "CartPole-v1", "hold more than tensors"),
        ("pickle", "CartPole-v1", "is not a Stable-Baselines3 model"),
        ("missing", "CartPole-v1", "there is no file"),
    ):
        with pytest.raises(ConfigError, match=message):
            train_small(tmp_path / "run", env, train={"warm_start": tmp_path / f"{name}.zip"})
    assert not (tmp_path / "ran").exists()


class Gauge(gymnasium.Env):
    """Say for ten steps whether a reading is above `centre`. Chance scores half of the best, which is 10 * `prize`."""

    observation_space, action_space = spaces.Box(-1000, 1000, (1,)), spaces.Discrete(2)

    def __init__(self, centre=0.0, prize=1.0, is_blind=False, is_reversed=False):
        self.centre, self.prize, self.is_blind, self.is_reversed = centre, prize, is_blind, is_reversed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.offset = self.np_random.standard_normal()
        return np.float32([self.centre + self.offset * (not self.is_blind)])

    def step(self, action):
        is_right = (action == (self.offset > 0)) != self.is_reversed
        self.steps += 1
        return self.observe(), self.prize * is_right, self.steps == 10, False, {}


class Centred(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation - np.float32(self.unwrapped.centre)


def gauge(wrappers=(), **kwargs):
    return {"id": f"{__name__}:Gauge", "kwargs": kwargs, "wrappers": [f"{__name__}:{name}" for name in wrappers]}


def save_gauge_model(path, env):
    """Save a model that says whether its input is positive, with SB3's own record of the episodes that it played."""
    model = PPO("MlpPolicy", env, learning_rate=0, n_steps=100, batch_size=100, n_epochs=1, seed=0)
    with torch.no_grad():
        for name, parameter in model.policy.named_parameters():
            parameter.fill_(name.endswith("weight"))
        model.policy.action_net.weight[0] *= -1
    model.learn(200).save(path)


def start_from(path, env, seed=0):
    train = BRIEF | {"warm_start": path, "seed": seed}
    return evopuffer.train(small_config(path.parent / f"run-{seed}", env, train=train, **STILL))


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_needs_vec_normalize_is_refused_and_the_advice_works(tmp_path, monkeypatch, capsys, seed):
    save_gauge_model(path := tmp_path / "model.zip", trained_on := VecNormalize(make_vec_env(lambda: Gauge(300))))
    trained_on.save(tmp_path / "vecnormalize.pkl")
    monkeypatch.chdir(tmp_path)
    for env in (gauge(centre=300), gauge(centre=300, prize=0)):
        with pytest.raises(ConfigError, match=r"no better than random.*VecNormalize") as refusal:
            start_from(path, env, seed)
    assert not (tmp_path / f"run-{seed}").exists()
    wrappers = yaml.safe_load(shlex.split(str(refusal.value).partition("--env.wrappers")[2])[0])
    assert start_from(path, gauge(centre=300) | {"wrappers": wrappers}, seed).score > 9
    printed = capsys.readouterr()
    assert re.search(r"the warm start scores (9\.\d+|10) in \d+ episodes", printed.out)
    assert "VecNormalize" not in printed.err


@pytest.mark.parametrize(("case", "options"), [("discrete", {"clip_obs": 1}), ("dict", {"norm_obs_keys": ["b"]})])
def test_our_wrapper_gives_the_observations_of_vec_normalize_and_runs_no_pickle(tmp_path, case, options):
    theirs = VecNormalize(make_vec_env(lambda: Spaces(case)), **options)
    for _ in range(5):
        theirs.reset()
    theirs.save(path := tmp_path / "statistics.pkl")
    ours = vec_normalize.VecNormalize(Spaces(case), path)
    observation = Spaces(case).observation_space.sample()
    np.testing.assert_equal(ours.observation(observation), theirs.normalize_obs(observation))
    with pytest.raises(ConfigError, match="is for observations of shape"):
        vec_normalize.VecNormalize(Gauge(), path)
    path.write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(ConfigError, match="cannot read VecNormalize's file"):
        vec_normalize.VecNormalize(Gauge(), path)
    assert not (tmp_path / "ran").exists()


def test_under_vec_normalize_a_model_is_refused_if_it_has_lost_most_of_its_lead_and_not_if_it_has_kept_it(tmp_path):
    save_gauge_model(path := tmp_path / "model.zip", VecNormalize(make_vec_env(Gauge), norm_obs=False))
    # A shift of one deviation leaves two answers in three right.
    with pytest.raises(ConfigError, match=r"lost most of its lead.*VecNormalize"):
        start_from(path, gauge(centre=1))
    assert start_from(path, gauge()).score == 10
    assert start_from(path, gauge(["Centred"], prize=0), 1).score == 0


def test_a_model_that_lacks_another_wrapper_is_refused_but_not_on_a_sparse_task(tmp_path):
    save_gauge_model(path := tmp_path / "model.zip", make_vec_env(Gauge))
    with pytest.raises(ConfigError, match=r"needs a wrapper that env\.wrappers lacks.* it scored 10 in its own"):
        start_from(path, gauge(centre=300))
    assert start_from(path, gauge(prize=0)).score == 0


def test_our_own_policy_is_refused_for_a_lost_wrapper_or_another_task_but_not_for_a_harder_one(tmp_path):
    imitation = {"expert": lambda observation: int(observation[0] > 0), "steps": 200}
    train_small(tmp_path / "old", gauge(["Centred"], centre=300), imitation=imitation, train=BRIEF, **STILL)
    for path in (tmp_path / "old", tmp_path / "old/best/policy.safetensors"):
        with pytest.raises(ConfigError, match=r"needs the env\.wrappers that it was trained with.*Centred"):
            start_from(path, gauge(centre=300))
    with pytest.raises(ConfigError, match=r"for another task, since env\.kwargs"):
        start_from(tmp_path / "old", gauge(["Centred"], is_reversed=True))
    assert start_from(tmp_path / "old", gauge(["Centred"], is_blind=True)).steps
