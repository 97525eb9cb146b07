"""RL Zoo's own file of hyperparameters, and a DIAMBRA Agents config on DIAMBRA's own mock of its engine."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import pytest
import yaml

from evopuffer.cli.main import main
from evopuffer.config.loading import load_settings
from evopuffer.envs.lookup import find_adapters
from evopuffer.errors import ConfigError
from evopuffer.networks.spec import templates_for

from helpers import read_rows

FIGHTER = """
folders: {parent_dir: ./results/, model_name: first}
settings:
  game_id: doapp
  characters: Kasumi
  frame_shape: !!python/tuple [64, 64, 1]
  action_space: multi_discrete
wrappers_settings:
  normalize_reward: true
  stack_frames: 2
  add_last_action: true
  stack_actions: 3
  scale: true
  exclude_image_scaling: true
  role_relative: true
  flatten: true
  filter_keys: [action, own_health, opp_health, stage]
policy_kwargs:
  net_arch: [32, 16]
ppo_settings:
  gamma: 0.94
  model_checkpoint: "0"
  learning_rate: [2.5e-4, 2.5e-6]
  clip_range: [0.15, 0.025]
  batch_size: 32
  n_epochs: 1
  n_steps: 16
  autosave_freq: 256
  time_steps: 512
"""


@pytest.fixture
def zoo():
    return Path(importlib.util.find_spec("rl_zoo3").origin).parent / "hyperparams/ppo.yml"


def entry(source, env_id, **overrides):
    return load_settings(
        source, {("env", "id"): env_id} | {tuple(key.split("__")): own for key, own in overrides.items()}
    )


def test_every_entry_loads_and_those_of_installed_envs_build_their_networks(zoo):
    import minigrid  # noqa: F401 (it registers its envs)

    built = 0
    for name, settings in yaml.safe_load(zoo.read_text()).items():
        config = entry(zoo, "PongNoFrameskip-v4" if name == "atari" else name)
        assert config.train.total_steps == settings["n_timesteps"]
        assert (config.env.num_envs, config.ppo.horizon) == (settings.get("n_envs", 1), settings.get("n_steps", 2048))
        # Gymnasium keeps the names of MuJoCo's v2 envs, only to say that they are gone.
        if config.env.id in gymnasium.registry and not name.endswith("-v2"):
            built += len(templates_for(config.network, find_adapters(config).training.agent_spec))
    assert built >= 25


def test_an_entry_means_what_it_does_to_sb3(zoo, capsys):
    pole = entry(zoo, "CartPole-v1")
    assert capsys.readouterr().err == ""
    assert (pole.population.size, pole.env.action_bounds, pole.network.hidden) == (1, "clip", [64, 64])
    expected = {"learning_rate": (1e-3, 0), "clip_range": (0.2, 0), "epochs": 20, "value_coef": 1, "target_kl": None}
    expected |= {"normalize_observations": False, "reuse_rollouts": 0, "critic_epochs": 0, "entropy_coef": 0}
    assert {name: getattr(pole.ppo, name) for name in expected} == expected
    search = entry(zoo, "CartPole-v1", population__size=4)
    assert (search.evolution.pooling, search.batch_envs) == (True, 8)

    hopper = entry(zoo, "Hopper-v5")
    assert (hopper.network.activation, hopper.network.log_std_init, hopper.network.hidden) == ("relu", -2, [256, 256])
    assert (hopper.ppo.normalize_rewards, hopper.ppo.value_coef) == (True, 2 * 0.835671)
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.endswith("Hopper-v5 has no entry, so 'Hopper-v4' is used; evopuffer ignores ortho_init")

    car = entry(zoo, "CarRacing-v3")
    assert (car.ppo.normalize_observations, car.ppo.normalize_rewards) == (False, True)
    assert [car.env.wrappers[i] for i in (0, 1, 3)] == [{"action_repeat": 2}, {"resize": [64, 64]}, {"frame_stack": 2}]


def test_cartpole_trains_from_the_file(zoo, tmp_path):
    flags = ["--train.total_steps", "15000", "--fitness.score_episodes", "5", "--train.run_dir", str(tmp_path)]
    assert main(["train", "CartPole-v1", "--config", str(zoo), *flags]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["score"] > 150


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("CartPol-v1", {}, "no entry for 'CartPol-v1'.*CartPole-v1"),
        (None, {}, "has an entry for each env; name one"),
        ("CartPole-v1", {"buffer_size": 5}, "for another algorithm"),
        ("CartPole-v1", {"vf_coef": "much"}, "vf_coef should be a number"),
        ("CartPole-v1", {"n_envs": 0}, "n_envs should be a whole number above 0"),
        ("CartPole-v1", {"policy": "Mine"}, "policy should be MlpPolicy"),
        ("CartPole-v1", {"gamma": 2}, "ppo.gamma"),
        ("CartPole-v1", {"policy_kwargs": "dict(net_arch="}, "policy_kwargs should be like"),
        ("CartPole-v1", {"policy_kwargs": "[" * 5000}, "longer than the limit"),
        ("CartPole-v1", {"policy_kwargs": "__import__('sys').exit()"}, "should be a section"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(env_id, settings, message):
    data = {"CartPole-v1": {"n_timesteps": 100, **settings}, "Acrobot-v1": {"n_timesteps": 100}}
    with pytest.raises(ConfigError, match=message):
        entry(data, env_id) if env_id else load_settings(data)


def test_a_diambra_config_trains_on_the_engines_mock(tmp_path, monkeypatch, capsys):
    from diambra.arena.utils import engine_mock

    engine_mock.load_mocker(SimpleNamespace(patch=monkeypatch.setattr), fps=1e6)
    (tmp_path / "fighter.yaml").write_text(FIGHTER)
    monkeypatch.setenv("DIAMBRA_ENVS", "mock-0 mock-1")
    config = load_settings(tmp_path / "fighter.yaml")
    assert (config.env.num_envs, config.ppo.value_clip_range, config.network.hidden) == (2, (0.15, 0.025), [32, 16])
    assert capsys.readouterr().err.endswith("evopuffer ignores folders, autosave_freq\n")

    # The mock is one game, however many envs connect to it.
    monkeypatch.setenv("DIAMBRA_ENVS", "mock-0")
    flags = ["--env.workers", "0", "--fitness.max_episode_steps", "10", "--fitness.score_episodes", "1"]
    assert main(["train", "--config", str(tmp_path / "fighter.yaml"), *flags, f"--train.run_dir={tmp_path}/run"]) == 0
    last = read_rows(tmp_path / "run/metrics.jsonl")[-1]
    assert last["gradient_steps"] > 0
    assert last["network"]["convolutions"]
