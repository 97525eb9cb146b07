"""Envs made with the real pufferlib-core, which `scripts/setup.sh dev` installs where it has a wheel."""

import signal
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

import evopuffer
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import Buffers, BufferShape
from evopuffer.envs.lookup import find_adapter
from evopuffer.errors import ConfigError, EnvError

from helpers import play, small_config, train_small
from learning import batches_learned_from

# Unlike `importorskip`, this does not skip the tests when a module that PufferLib imports is missing.
pytestmark = pytest.mark.skipif(not find_spec("pufferlib"), reason="PufferLib has no wheel for this system")

ALONE = {"population": {"size": 1}}
BRIEF = {"train": {"total_steps": 1500}, **ALONE}
MULTIPROCESSING = {"backend": "Multiprocessing", "num_workers": 2}
RAW = {"gamma": 0.5, "gae_lambda": 0, "normalize_rewards": False, "normalize_observations": False}


def env(maker, **kwargs):
    return {"id": f"puffer_envs:{maker}", "kwargs": kwargs}


def started(section, info_keys=()):
    adapter = find_adapter(EnvConfig(**section))
    buffers = Buffers(BufferShape.of(adapter.agent_spec, adapter.rows_per_instance, info_keys))
    batch = adapter.open_batch(buffers, np.arange(adapter.rows_per_instance))
    buffers.active[:], buffers.seeds[:] = True, 7
    batch.reset()
    return batch, buffers


def test_a_vectorizer_is_learned_and_gives_the_same_run_in_workers(tmp_path):
    sections = {"ppo": {"learning_rate": 0.01}, "train": {"total_steps": 5000}, **ALONE}
    result, metrics = train_small(tmp_path / "here", env("vectorized"), **sections)
    assert result.score == 5
    assert play(evopuffer.load_policy(result.run_dir), 2).tolist() == [5, 5]
    assert train_small(tmp_path / "workers", env("vectorized") | {"workers": 1}, **sections)[1] == metrics


def test_multiprocessing_steps_as_serial_does_and_leaves_no_process_though_sigterm_is_handled():
    def trajectory(**options):
        batch, buffers = started(env("vectorized", name="emulated_counter", **options))
        with closing(batch):
            steps = []
            for _ in range(20):
                batch.step()
                steps.append([*buffers.observations[:, 0], *buffers.rewards, *buffers.kinds])
        return steps

    before, usual = set(psutil.Process().children()), signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert trajectory(**MULTIPROCESSING) == trajectory()
        with pytest.raises(ConfigError, match=r"only 4 of its 8 envs.*Leave batch_size out"):
            started(env("vectorized", batch_size=1, **MULTIPROCESSING))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("emulated", "itself"), [("emulated_cartpole", "CartPole-v1"), ("emulated_game", "game_envs:Comings")]
)
def test_an_emulated_env_gives_the_run_of_the_env_inside_it(tmp_path, emulated, itself):
    assert train_small(tmp_path / "a", env(emulated), **BRIEF)[1] == train_small(tmp_path / "b", itself, **BRIEF)[1]


def test_the_reset_step_of_an_emulated_env_is_in_no_loss_and_its_last_observation_is_kept():
    section = env("vectorized", name="emulated_counter")
    rollouts, _ = batches_learned_from(small_config(env=section, ppo=RAW, **ALONE), 2)
    times = np.concatenate([samples.features[:, 0] for samples in rollouts])
    assert set(times) == {0, 1, 2, 3}
    assert (times == 3).sum() < 0.7 * (times == 0).sum()
    batch, buffers = started(section)
    while not buffers.truncated.any():
        batch.step()
    assert set(buffers.final_observations[buffers.truncated, 0]) == {4}


def test_emulated_actions_arrive_as_chosen_and_packed_observations_get_a_warning(capsys):
    batch, buffers = started(env("vectorized", name="emulated_buttons"))
    buffers.actions[:] = [[1, 2], [2, 1]]
    batch.step()
    assert buffers.rewards.tolist() == [12, 21]
    assert "raw bytes" in capsys.readouterr().err


@pytest.mark.parametrize("section", [env("Leaving"), env("vectorized", name="Leaving")])
def test_the_steps_of_a_masked_agent_are_in_no_loss_or_return(tmp_path, section):
    [samples], _ = batches_learned_from(small_config(env=section, ppo=RAW, **ALONE), 1)
    # Each of two envs plays 8 rounds, in which both agents act twice and then one acts twice more.
    assert np.bincount(samples.features[:, 0].astype(int)).tolist() == [32, 32, 16, 16]
    assert samples.returns.max() < 10
    result, metrics = train_small(tmp_path, section, **BRIEF)
    assert {result.score, *(row["fitness"] for row in metrics)} == {(4 + 2) / 2}


def test_an_endless_env_is_selected_on_its_reports_and_without_a_key_they_are_named(tmp_path, capsys):
    endless, fitness = env("Echo", length=0), {"max_episode_steps": 16}
    train_small(tmp_path / "without", endless, fitness=fitness, **BRIEF)
    assert "have the keys accuracy, clock/time. To select" in capsys.readouterr().err
    result, metrics = train_small(
        tmp_path / "with",
        endless,
        fitness=fitness | {"info_key": "accuracy"},
        population={"size": 2},
        ppo={"learning_rate": 0.01},
    )
    assert result.score == 1
    assert all(0 < row["fitness"] <= 1 for row in metrics)
    assert "have the keys" not in capsys.readouterr().err


def test_an_episode_between_two_reports_gets_the_earlier_and_none_is_scored_before_the_first(tmp_path):
    batch, buffers = started(env("vectorized", env_kwargs={"length": 3}), ("clock/time",))
    values, ends = {}, []
    for time in range(1, 19):
        batch.step()
        assert buffers.terminated.all() == (time % 3 == 0)
        if not np.isnan(buffers.info_values[:, 0]).all():
            values[time] = np.nanmax(buffers.info_values[:, 0])
        ends += [time] * bool(buffers.raw_ended.all())
    assert (values, ends) == ({8: 8, 12: 8, 15: 8, 16: 16}, [9, 12, 15, 18])
    with pytest.raises(EnvError, match="info_key is 'acuracy'"):
        train_small(tmp_path, env("Echo"), fitness={"info_key": "acuracy", "max_episode_steps": 16}, **BRIEF)
