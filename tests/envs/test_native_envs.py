import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import evopuffer
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import Buffers, BufferShape
from evopuffer.envs.importing import Reference
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.vec_env import VecEnv
from evopuffer.errors import ConfigError, EnvError
from evopuffer.native import NativeEnv, mask_function, reset_function, step_function
from evopuffer.ppo.collect import Collector

from helpers import ROOT, play, train_small


def balance(row, observation):
    position, velocity, angle, spin = observation
    # Odd rows lean on purpose, and so drift off the track.
    return 3 * (angle - 0.03) + spin > 0 if row % 2 else 0.05 * position + 0.2 * velocity + 3 * angle + spin > 0


# For each env: its Gymnasium twin, a policy that reaches states that random play does not, and its range of starts.
ENVS = {
    "cartpole": ("CartPole-v1", balance, [[-0.05] * 4, [0.05] * 4]),
    "acrobot": ("Acrobot-v1", lambda row, observation: 2 * (observation[5] > 0), [[-0.1] * 4, [0.1] * 4]),
    "mountain_car": ("MountainCar-v0", lambda row, observation: 2 * (observation[1] >= 0), [[-0.6, 0], [-0.4, 0]]),
    "pendulum": ("Pendulum-v1", lambda row, observation: np.sign(observation[2]), [[-np.pi, -1], [np.pi, 1]]),
}
for_every_env = pytest.mark.parametrize("name", ENVS)


def started_batch(name, seeds):
    adapter = find_adapter(EnvConfig(id=f"native/{name}"))
    buffers = Buffers(BufferShape.of(adapter.agent_spec, len(seeds)))
    batch = adapter.open_batch(buffers, np.arange(len(seeds)))
    buffers.active[:], buffers.seeds[:] = True, seeds
    batch.reset()
    return batch, buffers


@for_every_env
def test_every_step_equals_gymnasiums(name):
    twin, policy, _ = ENVS[name]
    batch, buffers = started_batch(name, range(6))
    envs = [gymnasium.make(twin) for _ in range(6)]
    for row, env in enumerate(envs):
        env.reset()
        env.action_space.seed(row)
    endings = set()
    for _ in range(1200):
        actions = []
        for row, env in enumerate(envs):
            # Some of the systems are chaotic, so each step starts from one state and not merely each episode.
            env.unwrapped.state = batch.state[row].copy()
            action = env.action_space.sample() if row < 2 else policy(row, buffers.observations[row])
            actions.append(np.float32(action).reshape(1) if name == "pendulum" else int(action))
        buffers.actions[:] = np.reshape(actions, (6, 1)) / (2 if name == "pendulum" else 1)
        batch.step()
        for row, env in enumerate(envs):
            observation, reward, *flags, _ = env.step(actions[row])
            assert [buffers.terminated[row], buffers.truncated[row]] == flags
            assert buffers.rewards[row] == pytest.approx(reward, abs=1e-6)
            seen = buffers.final_observations if any(flags) else buffers.observations
            np.testing.assert_allclose(seen[row], observation, rtol=1e-6, atol=1e-6)
            if any(flags):
                off_track = name == "cartpole" and abs(observation[0]) > 2.4
                endings.add("time" if flags[1] else "track" if off_track else "terminal")
                env.reset()
    assert endings == {"cartpole": {"time", "track", "terminal"}, "pendulum": {"time"}}.get(name, {"time", "terminal"})


@for_every_env
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
def test_spaces_and_time_limit_are_gymnasiums(name):
    adapter = find_adapter(EnvConfig(id=f"native/{name}"))
    theirs, ours = gymnasium.make(ENVS[name][0]), adapter.make_env()
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert adapter.time_limit == theirs.spec.max_episode_steps
    check_env(ours, skip_render_check=True)


@for_every_env
def test_starts_are_uniform_and_depend_only_on_the_seed(name):
    starts, (low, high) = started_batch(name, range(5000))[0].state, np.array(ENVS[name][2])
    quantiles = np.linspace(0, 1, 11)
    expected = low + quantiles[:, None] * (high - low)
    assert (np.abs(np.quantile(starts, quantiles, axis=0) - expected) <= 0.03 * (high - low)).all()
    assert np.abs(np.triu(np.atleast_2d(np.corrcoef(starts.T[high > low])), 1)).max() < 0.06
    np.testing.assert_array_equal(started_batch(name, [77, 3])[0].state, starts[[77, 3]])


def test_an_inactive_row_stands_still():
    batch, buffers = started_batch("cartpole", [0, 1])
    before = buffers.observations.copy()
    buffers.active[0] = False
    batch.step()
    assert (buffers.observations == before).all(axis=1).tolist() == [True, False]


TEMPLATES = ROOT / "envs" / "templates"
ALONE = {"population": {"size": 1}, "ppo": {"learning_rate": [0.01, 0]}, "train": {"total_steps": 20_000}}


def test_the_single_agent_template_is_learned_under_its_mask(tmp_path):
    train_small(tmp_path, str(TEMPLATES / "single_agent.py"), **ALONE)
    policy = evopuffer.load_policy(tmp_path)
    env = policy.make_env()
    for seed, score in enumerate(play(policy, 40)):
        (position, distance), info = env.reset(seed=seed)
        assert score == pytest.approx(1 - 0.05 * (12 * abs(distance) - 1))
        assert info["action_mask"].tolist() == [position > 0, position < 0.9]


@pytest.mark.parametrize(
    "env",
    [
        {"id": "native/cartpole", "kwargs": {"max_episode_steps": 14}},
        {"id": "native/pendulum", "kwargs": {"max_episode_steps": 9}, "action_bounds": "tanh"},
        {"id": str(TEMPLATES / "single_agent.py")},
    ],
    ids=["cut off or ended", "squashed", "masked"],
)
def test_steps_taken_in_one_kernel_give_the_run_that_single_steps_give(tmp_path, monkeypatch, env):
    def run(name):
        evolution = {"genes": {"horizon": {"min": 16, "max": 32}, "width": {"min": 4, "max": 40}}}
        _, metrics = train_small(tmp_path / name, env, evolution=evolution)
        return metrics, (tmp_path / name / "best/policy.safetensors").read_bytes()

    with monkeypatch.context() as patch:
        patch.delattr(Collector, "_step_in_lockstep")
        compiled = run("compiled")
    monkeypatch.setattr(VecEnv, "batch_in_process", lambda vec_env, buffer_group: None)
    assert run("single") == compiled


def echo(action_space):
    """Return an env that observes its last action. After action 7 none is legal, and action 8 gets a NaN reward."""
    spaces = {"observation_space": gymnasium.spaces.Box(-np.inf, np.inf, (1,)), "action_space": action_space}
    functions = {"reset": echo_reset, "step": echo_step, "mask": None if action_space.shape else echo_mask}
    return type("Echo", (NativeEnv,), spaces | functions | {"state_size": 1, "max_episode_steps": 50})


@reset_function
def echo_reset(state, random, observation):
    state[0] = observation[0] = 0


@step_function
def echo_step(state, random, action, observation, reward):
    # A step after the fault would cover it up.
    state[0] = observation[0] = action[0] if state[0] != 7 else 0
    reward[0] = np.nan if state[0] == 8 else 0
    return False


@mask_function
def echo_mask(state, legal):
    legal[0] = legal[1] = state[0] != 7


@pytest.mark.parametrize(
    ("space", "bounds", "raw", "expected"),
    [
        (gymnasium.spaces.Discrete(2, start=-3), "rescale", [0, 1], [-3, -2]),
        (gymnasium.spaces.Box(2, 6), "rescale", [-3, 0.5, 1.5], [2, 5, 6]),
        (gymnasium.spaces.Box(2, 6), "clip", [0.5, 3], [2, 3]),
        (gymnasium.spaces.Box(2, 6), "tanh", [np.arctanh(0.5)], [5]),
        (gymnasium.spaces.Box(0, np.inf), "rescale", [-1, 90], [0, 90]),
        (gymnasium.spaces.Box(0, 3, dtype=np.int64), "rescale", [-0.6, -0.4, 0.1, 2], [0, 1, 2, 3]),
    ],
)
def test_compiled_code_gets_actions_of_its_own_space(space, bounds, raw, expected):
    adapter = find_adapter(EnvConfig(id=echo(space), action_bounds=bounds))
    buffers = Buffers(BufferShape.of(adapter.agent_spec, len(raw)))
    batch = adapter.open_batch(buffers, np.arange(len(raw)))
    buffers.active[:], buffers.actions[:, 0] = True, raw
    batch.reset()
    batch.step()
    np.testing.assert_allclose(buffers.observations[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(("start", "fault"), [(6, "an action mask that allows no action"), (8, "NaN .* its reward")])
def test_a_fault_inside_the_kernel_is_named_before_anything_learns(tmp_path, monkeypatch, start, fault):
    monkeypatch.setattr("evopuffer.runner.warn_of_faults", lambda *arguments: None)
    with pytest.raises(EnvError, match=rf"env \d+ returned {fault}"):
        train_small(tmp_path, {"id": echo(gymnasium.spaces.Discrete(2, start=start))})
    assert (tmp_path / "metrics.jsonl").read_text() == ""


def test_each_agent_of_a_copy_has_a_row_of_its_own():
    adapter = find_adapter(EnvConfig(id=str(TEMPLATES / "multi_agent.py")))
    buffers = Buffers(BufferShape.of(adapter.agent_spec, 6))
    batch = adapter.open_batch(buffers, np.arange(6))
    buffers.active[:], buffers.seeds[:] = True, np.arange(6)
    batch.reset()
    batch.state[:], buffers.actions[:, 0] = [[0, 0, 0], [0.5, 0.5, -0.4]], [1, -1, 0, 0, 0, 0]
    batch.step()
    np.testing.assert_allclose(buffers.observations[:, 0], [0.1, -0.1, 0, 0.5, 0.5, -0.4], atol=1e-6)
    np.testing.assert_allclose(buffers.raw_rewards, [-0.1, -0.1, 0, -0.3, -0.3, -0.6], atol=1e-6)


def test_the_multi_agent_template_is_learned_at_any_number_of_workers(tmp_path):
    env = {"id": str(TEMPLATES / "multi_agent.py"), "num_envs": 6}
    (result, metrics), (_, again) = (train_small(tmp_path / str(n), env | {"workers": n}, **ALONE) for n in (0, 2))
    assert metrics == again
    # For each of the three agents, random play returns -10, and walking straight to the centre about -1.
    assert evopuffer.evaluate(result.run_dir, 60).mean > 3 * -2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_size": 0}, "state_size should be"),
        ({"step": lambda *_: False}, "decorated with @step_function"),
        ({"observation_space": gymnasium.spaces.Discrete(3)}, "should be a Box"),
        ({"action_space": gymnasium.spaces.Box(0, 1)}, "cannot have a mask"),
    ],
)
def test_a_native_env_that_would_write_out_of_bounds_is_refused(change, message):
    corridor = Reference(f"{TEMPLATES}/single_agent.py:Corridor").load()
    with pytest.raises(ConfigError, match=message):
        find_adapter(EnvConfig(id=type("Changed", (corridor,), change)))
