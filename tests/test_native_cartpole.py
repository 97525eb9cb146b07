import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from evopuffer.config.schema import EnvConfig
from evopuffer.sources.batch import Buffers, BufferShape
from evopuffer.sources.lookup import find_source

SOURCE = find_source(EnvConfig(id="native/cartpole"))


def started_batch(seeds):
    buffers = Buffers(BufferShape(len(seeds), 4, 1))
    batch = SOURCE.open_batch(buffers, np.arange(len(seeds)))
    buffers.active[:], buffers.seeds[:] = True, seeds
    batch.reset()
    return batch, buffers


def test_every_step_equals_gymnasiums():
    batch, buffers = started_batch(range(6))
    envs = [gymnasium.make("CartPole-v1") for _ in range(6)]
    for env in envs:
        env.reset()
    rng, endings = np.random.default_rng(0), set()
    for _ in range(1200):
        # Two copies act at random and fall, two balance to the time limit, and two drift off the track.
        position, velocity, angle, spin = buffers.observations.T
        balancing = 0.05 * position + 0.2 * velocity + 3 * angle + spin > 0
        drifting = 3 * (angle - 0.03) + spin > 0
        actions = np.concatenate([rng.integers(2, size=2), balancing[2:4], drifting[4:]])
        # The system is chaotic, so each step starts from one state and not merely each episode.
        for env, state in zip(envs, batch.state, strict=True):
            env.unwrapped.state = state.copy()
        buffers.actions[:, 0] = actions
        batch.step()
        for row, env in enumerate(envs):
            observation, reward, terminated, truncated, _ = env.step(int(actions[row]))
            assert (buffers.rewards[row], buffers.terminated[row], buffers.truncated[row]) == (
                reward,
                terminated,
                truncated,
            )
            if terminated or truncated:
                np.testing.assert_allclose(buffers.final_observations[row], observation, rtol=1e-6)
                assert np.abs(buffers.observations[row]).max() <= 0.05
                endings.add("time" if truncated else "track" if abs(observation[0]) > 2.4 else "angle")
                env.reset()
            else:
                np.testing.assert_allclose(batch.state[row], env.unwrapped.state, rtol=0, atol=1e-13)
                np.testing.assert_allclose(buffers.observations[row], observation, rtol=1e-6)
    assert endings == {"time", "track", "angle"}


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_spaces_and_time_limit_are_gymnasiums():
    theirs, ours = gymnasium.make("CartPole-v1"), SOURCE.make_env()
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert SOURCE.time_limit == theirs.spec.max_episode_steps
    check_env(ours, skip_render_check=True)


def test_starts_are_uniform_and_depend_only_on_the_seed():
    starts = started_batch(range(5000))[1].observations
    quantiles = np.linspace(0, 1, 11)
    np.testing.assert_allclose(np.quantile(starts, quantiles, axis=0).T, [quantiles / 10 - 0.05] * 4, atol=3e-3)
    assert np.abs(np.corrcoef(starts.T) - np.eye(4)).max() < 0.06
    np.testing.assert_array_equal(started_batch([77, 3])[1].observations, starts[[77, 3]])


def test_an_inactive_row_stands_still():
    batch, buffers = started_batch([0, 1])
    before = buffers.observations.copy()
    buffers.active[0] = False
    batch.step()
    assert (buffers.observations == before).all(axis=1).tolist() == [True, False]
