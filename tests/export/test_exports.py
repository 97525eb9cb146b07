"""What leaves a run: scores, videos, datasets, ONNX models and AgileRL agents."""

import json
from functools import partial

import gymnasium
import imageio.v3 as imageio
import minari
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import evopuffer
from evopuffer.activations import ACTIVATIONS
from evopuffer.cli.main import main
from evopuffer.config.ppo import PPOConfig
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP, AgentSpec, Codecs
from evopuffer.envs.spaces.structure import batch_of, leaves, pick
from evopuffer.errors import ConfigError
from evopuffer.export.onnx import onnx_model
from evopuffer.networks.member import Model
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.policy import Actor
from evopuffer.networks.spec import templates_for

from helpers import random_network, train_small

ALONE = {"population": {"size": 1}}
FAR = spaces.Box(990, 1010, (3,))
LOPSIDED = spaces.Box(np.float32([10, -0.01, 0]), np.float32([30, 0.03, np.inf]))


def random_model(codecs, normalizes=True, **network):
    rng = np.random.default_rng(0)
    spec = templates_for(NetworkConfig(**network), AgentSpec.single_agent(codecs))[SINGLE_AGENT_GROUP].spec
    size = codecs.normalized_size
    # The variances are so small that some observations are clipped.
    moments = Moments(np.full(size, 1000.0), rng.uniform(0.3, 30, size), 1) if size and normalizes else None
    shape = {
        "activation": spec.activation,
        "inputs": spec.inputs,
        "trunk": spec.trunk,
        "state": spec.critic_only_inputs,
    }
    return Model(random_network(rng, spec.head, spec.actor, **shape), moments, None)


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    env = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 15}, "wrappers": [{"scale_reward": 2}]}
    return train_small(tmp_path_factory.mktemp("cartpole"), env, train={"total_steps": 300}, **ALONE)[0].run_dir


def test_evaluate_gives_the_spread_and_students_interval_as_json(cartpole, capsys):
    found = []
    for flags in (["--greedy", "--member", "0"], *[["--sampled", "--member", "0"]] * 2):
        assert main(["evaluate", str(cartpole), "--json", "--episodes", "12", *flags]) == 0
        found.append(json.loads(capsys.readouterr().out))
    greedy, sampled, again = found
    returns = sampled["returns"]
    assert greedy["returns"] != returns == again["returns"]
    assert sampled["standard_deviation"] == pytest.approx(np.std(returns, ddof=1))
    assert sampled["interval"] == pytest.approx(stats.t.interval(0.95, 11, np.mean(returns), stats.sem(returns)))


def test_a_dataset_replays_on_the_raw_env_and_a_video_has_its_frames(cartpole, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    result = evopuffer.evaluate(
        cartpole, 4, deterministic=False, dataset="pole/winner-v0", video=tmp_path / "a.mp4", render=True
    )
    dataset, env = minari.load_dataset("pole/winner-v0"), gymnasium.make("CartPole-v1", max_episode_steps=15)
    seeds = [metadata["seed"] for metadata in dataset.storage.get_episode_metadata(range(4))]
    for episode, seed, score in zip(dataset, seeds, result.returns, strict=True):
        first, steps = env.reset(seed=int(seed))[0], [env.step(action) for action in episode.actions]
        np.testing.assert_array_equal(episode.observations, [first, *(step[0] for step in steps)])
        assert (episode.terminations.tolist(), episode.truncations.tolist()) == (
            [s[2] for s in steps],
            [s[3] for s in steps],
        )
        assert episode.rewards.sum() == 2 * score == 2 * len(steps)
    assert imageio.imread(tmp_path / "a.mp4", plugin="FFMPEG").shape == (sum(result.returns[:3]) + 3, 400, 600, 3)
    for options, message in [
        ({"dataset": "pole/winner-v0"}, "is already in"),
        ({"dataset": "../elsewhere"}, "should have a Minari id"),
        ({"video": tmp_path / "a.txt"}, "should end in .gif, .mp4"),
    ]:
        with pytest.raises(ConfigError, match=message):
            evopuffer.evaluate(cartpole, 1, **options)


def test_a_multi_agent_run_can_be_recorded_and_exported_and_impossible_requests_are_refused(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    agents, short = {"mode": "competitive", "sharing": "none"}, {"total_steps": 1000}
    train_small(tmp_path / "game", "pettingzoo.classic.tictactoe_v3", agents=agents, train=short, **ALONE)
    train_small(tmp_path / "native", train=short, **ALONE)
    evopuffer.evaluate(tmp_path / "game", 1, video=tmp_path / "game.gif")
    assert 6 <= len(imageio.imread(tmp_path / "game.gif", index=None)) <= 10
    export = ["export", str(tmp_path / "game"), "--format", "onnx", "--out", str(tmp_path / "game.onnx")]
    for command, message in [
        (export, "give one of player_1, player_2 as --group"),
        (["evaluate", str(tmp_path / "game"), "--dataset", "a-v0"], "holds one agent's episodes"),
        (["evaluate", str(tmp_path / "native"), "--video", str(tmp_path / "a.mp4")], "the env cannot be rendered"),
        ([*export[:-1], str(tmp_path / "game/members/0.safetensors"), "--group", "player_1"], "a part of the run"),
        (["export", str(tmp_path), *export[2:]], "is not a run folder"),
    ]:
        assert main(command) == 2
        assert message in capsys.readouterr().err
    assert main([*export, "--group", "player_2"]) == 0
    inputs = {"observation.observation": np.ones((1, 3, 3, 2), np.int8), "action_mask": np.arange(9)[None] == 7}
    assert onnxruntime.InferenceSession(tmp_path / "game.onnx").run(None, inputs)[0].tolist() == [7]


@pytest.mark.parametrize(
    ("codecs", "network"),
    [
        (Codecs(FAR, spaces.Discrete(4, start=5), mask_origin="info", state_size=2), {}),
        *((Codecs(spaces.Discrete(5, start=-2), LOPSIDED), {"activation": name}) for name in ACTIVATIONS),
        (Codecs(FAR, LOPSIDED, "tanh"), {"shared": True}),
        (Codecs(spaces.MultiDiscrete([[2, 3], [4, 2]]), spaces.Box(0, 5, (), np.int64)), {"recurrent": "lstm"}),
        (Codecs(spaces.Box(0, 255, (2, 24, 20, 3), np.uint8), spaces.MultiBinary([2, 2])), {"hidden": []}),
        (
            Codecs(
                spaces.Dict({"z": FAR, "view": spaces.Box(0, 1, (2, 12, 12)), "bits": spaces.MultiBinary(3)}),
                spaces.Tuple([LOPSIDED, spaces.MultiDiscrete([3, 4], start=[1, -1])]),
                mask_origin="method",
            ),
            {"recurrent": "lstm", "shared": False, "convolutions": [[4, 3, 2, 1]]},
        ),
    ],
)
def test_onnxruntime_gives_the_policys_actions_for_a_batch_over_several_steps(codecs, network):
    model = random_model(codecs, **network)
    observation_space = codecs.observations.space
    rng = np.random.default_rng(0)
    session = onnxruntime.InferenceSession(onnx_model(model, codecs).SerializeToString())
    actors = [Actor(model, codecs, None) for _ in range(20)]
    recurrent_state = [np.zeros((20, 2, 64), np.float32)] * ("recurrent" in network)
    observation_space.seed(0)
    for _ in range(3):
        observations, masks = [observation_space.sample() for _ in actors], rng.random((20, codecs.mask_size)) < 0.5
        masks[:, ::3] = True
        inputs = (
            [pick(batch_of(observation_space, observations), path, "") for path, _ in leaves(observation_space)]
            + [masks] * bool(masks.size)
            + recurrent_state
        )
        outputs = session.run(
            None, {node.name: value for node, value in zip(session.get_inputs(), inputs, strict=True)}
        )
        recurrent_state = [outputs.pop()] if recurrent_state else []
        wanted = [
            actor.act(observation, mask, None, None)
            for actor, observation, mask in zip(actors, observations, masks if masks.size else [None] * 20, strict=True)
        ]
        for (path, _), output in zip(leaves(codecs.actions.space), outputs, strict=True):
            expected = pick(batch_of(codecs.actions.space, wanted), path, "")
            assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("codecs", "options"),
    [
        (Codecs(FAR, spaces.Discrete(4)), {}),
        *(
            (Codecs(spaces.Discrete(5), spaces.MultiBinary(3)), {"hidden": [8], "activation": name})
            for name in ACTIVATIONS
        ),
        (Codecs(spaces.Box(-50, 50, (4,)), LOPSIDED), {"normalizes": False}),
        (Codecs(FAR, spaces.Box(10, 30, (2,)), "tanh"), {}),
    ],
)
def test_an_agilerl_agent_draws_its_actions_as_the_policy_does(tmp_path, codecs, options):
    from agilerl.algorithms import PPO

    from evopuffer.export.agilerl import agent_bytes

    model = random_model(codecs, **options)
    action_space = codecs.actions.space
    draws = 4000
    (tmp_path / "agent.pt").write_bytes(agent_bytes(model, codecs, PPOConfig(gamma=0.9), 1))
    agent, rng = PPO.load(str(tmp_path / "agent.pt")), np.random.default_rng(0)
    agent.set_training_mode(False)
    torch.manual_seed(0)
    codecs.observations.space.seed(0)
    assert agent.gamma == 0.9
    for observation in (codecs.observations.space.sample() for _ in range(2)):
        act = partial(Actor(model, codecs, None).act, observation, None, None, rng)
        ours, theirs = np.array([act() for _ in range(draws)]), agent.get_action(np.array([observation] * draws))[0]
        assert action_space.contains(np.asarray(theirs[0], action_space.dtype).reshape(action_space.shape))
        for one, other in zip(ours.reshape(draws, -1).T, np.reshape(theirs, (draws, -1)).T, strict=True):
            assert stats.ks_2samp(one.round(4), other.round(4)).statistic < 0.05


def test_the_agilerl_export_refuses_what_it_cannot_represent_and_nothing_is_written(tmp_path, capsys):
    train_small(tmp_path / "run", "probe_envs:FarSign-v0", train={"total_steps": 300}, **ALONE)
    assert main(["export", str(tmp_path / "run"), "--format", "agilerl", "--out", str(tmp_path / "agent.pt")]) == 2
    assert "cannot stand for a discrete space that does not start at 0" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def push_right(observation):
    return 1


def test_a_baseline_plays_the_same_seeds_of_a_changed_env_and_the_difference_is_paired(cartpole, capsys):
    command = ["evaluate", str(cartpole), "--episodes", "12", "--env.kwargs.max_episode_steps", "9"]
    assert main([*command, "--json", "--baseline", f"{__name__}:push_right"]) == 0
    result = json.loads(capsys.readouterr().out)
    gaps = np.subtract(result["returns"], result["baseline"]["returns"])
    assert set(result["baseline"]["returns"]) == {8, 9}
    # CartPole pays 1 for each step.
    for part in (result, result["baseline"], result["difference"]):
        assert part["mean_length"] == pytest.approx(np.mean(part["returns"]))
    assert result["difference"]["interval"] == pytest.approx(stats.t.interval(0.95, 11, gaps.mean(), stats.sem(gaps)))
    policy = evopuffer.load_policy(cartpole)
    itself = evopuffer.evaluate(
        cartpole, 12, deterministic=True, baseline=lambda seen: policy.act(seen, deterministic=True)
    )
    assert (itself.difference.returns, len(set(itself.returns)) > 1) == ([0] * 12, True)
    with pytest.raises(evopuffer.EvopufferError, match="chose 5, which is not in Discrete"):
        evopuffer.evaluate(cartpole, 2, baseline=lambda observation: 5)


class Mixer(torch.nn.Module):
    def __init__(self, space, width=5):
        super().__init__()
        self.image, self.rest = torch.nn.Conv2d(3, 2, 3, 2), torch.nn.Linear(5, width)

    def forward(self, observation):
        rest = torch.cat([observation["place"], observation["kind"]], 1)
        return torch.cat([self.image(observation["image"]).flatten(1), torch.sin(self.rest(rest))], 1)


class Scene(gymnasium.Env):
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 3), np.uint8), place=FAR, kind=spaces.Discrete(2))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), True, False, {}


def test_the_graph_of_a_box_policy_has_no_booleans_since_opencv_cannot_read_them():
    codecs = Codecs(spaces.Box(-1, 1, (2,)), spaces.Box(-3, 3, (2,)), "rescale", None, "flat")
    graph = onnx.shape_inference.infer_shapes(onnx_model(random_model(codecs), codecs)).graph
    types = {tensor.data_type for tensor in graph.initializer} | {
        v.type.tensor_type.elem_type for v in graph.value_info
    }
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.BOOL not in types


def test_a_sampled_box_policy_draws_the_same_actions_in_onnx(tmp_path):
    train_small(tmp_path, "Pendulum-v1", train={"total_steps": 600}, **ALONE)
    assert main(["export", str(tmp_path), "--format", "onnx", "--sampled", "--out", str(tmp_path / "a.onnx")]) == 0
    observations = np.tile(np.float32([1, 0, 0.5]), (20_000, 1))
    (actions,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"observation": observations})
    own = evopuffer.load_policy(tmp_path).act_batch(observations, deterministic=False)
    assert own.std() > 0.3
    assert stats.ks_2samp(actions[:, 0], own[:, 0]).statistic < 0.03


def test_a_policy_with_ones_own_encoder_exports_to_onnx(tmp_path, capsys):
    network = {"encoder": f"{__name__}:Mixer", "encoder_kwargs": {"width": 7}}
    train_small(tmp_path, f"{__name__}:Scene", network=network, train={"total_steps": 600}, **ALONE)
    command = ["export", str(tmp_path), "--format", "onnx", "--out", str(tmp_path / "policy.onnx")]
    assert main(command) == 2
    assert "--encoder" in capsys.readouterr().err
    assert main([*command, "--encoder", network["encoder"]]) == 0
    batch = gymnasium.vector.utils.batch_space(Scene.observation_space, 11).sample()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(None, {f"observation.{key}": values for key, values in batch.items()})
    np.testing.assert_allclose(actions, evopuffer.load_policy(tmp_path, encoder=Mixer).act_batch(batch), atol=1e-5)


class Tuned(Mixer):
    def __init__(self, space, sizes, scale, table):
        assert (sizes, type(scale), table.tolist()) == ((3, 4), np.float32, [1, 2])
        super().__init__(space, sizes[0])


def test_an_encoders_arguments_keep_their_types_and_an_array_is_given_again(tmp_path):
    table = np.array([1, 2])
    network = {
        "encoder": f"{__name__}:Tuned",
        "encoder_kwargs": {"sizes": (3, 4), "scale": np.float32(2), "table": table},
    }
    train_small(tmp_path, f"{__name__}:Scene", network=network, train={"total_steps": 600}, **ALONE)
    policy = evopuffer.load_policy(tmp_path, encoder=partial(Tuned, table=table))
    assert Scene.action_space.contains(policy.act(Scene.observation_space.sample()))
    assert len(evopuffer.evaluate(tmp_path, 3, changes={"network.encoder_kwargs.table": table}).returns) == 3


def test_a_change_that_the_evaluation_env_overrides_gets_a_warning(tmp_path, capsys):
    env = {"id": "native/acrobot", "evaluation": {"kwargs": {"max_episode_steps": 5}}}
    train_small(tmp_path, env, train={"total_steps": 3000}, **ALONE)
    assert evopuffer.evaluate(tmp_path, 2, changes={"env.kwargs.max_episode_steps": 7}).mean == -5
    assert "the run sets env.evaluation.kwargs.max_episode_steps" in capsys.readouterr().err
    assert evopuffer.evaluate(tmp_path, 2, changes={"env.evaluation.kwargs.max_episode_steps": 7}).mean == -7
    assert "warning" not in capsys.readouterr().err


class Coin(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.random() < 0.5)
        return 0, {}

    def step(self, action):
        return 0, float(action == self.side), True, False, {}


def test_neither_a_random_baseline_nor_sampled_actions_share_the_envs_random_numbers(tmp_path):
    train_small(tmp_path, f"{__name__}:Coin", train={"total_steps": 300}, **ALONE)
    result = evopuffer.evaluate(tmp_path, 400, deterministic=False, baseline="random")
    assert (result.mean, result.baseline.mean) == pytest.approx((0.5, 0.5), abs=0.08)
