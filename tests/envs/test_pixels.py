"""Images from the env to the saved policy, memory tasks, and encoders."""

import json
import os

import numpy as np
import pytest
import torch
from gymnasium import spaces

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.random_play import random_play
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.spaces.observations import ObservationCodec, unpack_images
from evopuffer.errors import ConfigError
from evopuffer.ppo.frames import FrameStore

import pixel_envs
from helpers import first_generation, play, read_rows, run_command, small_config, train_small

ALONE = {"population": {"size": 1}}
TINY = {"latent": 16, "lstm_size": 8, "convolutions": [[4, 3, 2]]}


def showing(shape, **kwargs):
    return {"id": "pixel_envs:Showing", "kwargs": {"shape": list(shape), **kwargs}}


@pytest.mark.parametrize(
    ("shape", "layout", "to_planes"),
    [
        ((60, 60, 3), "auto", lambda x: x.transpose(2, 0, 1)),
        ((4, 84, 84), "auto", lambda x: x),
        ((84, 84), "auto", lambda x: x[None]),
        ((4, 84, 84, 3), "auto", lambda x: x.transpose(0, 3, 1, 2).reshape(12, 84, 84)),
        ((4, 3, 20, 30), "auto", lambda x: x.reshape(12, 20, 30)),
        ((19, 19, 17), "auto", lambda x: x.transpose(2, 0, 1)),
        ((7, 7, 3), "channels_last", lambda x: x.transpose(2, 0, 1)),
        ((16, 16, 16), "channels_first", lambda x: x),
    ],
)
@pytest.mark.parametrize(("dtype", "high"), [("uint8", 255), ("float32", 1)])
def test_an_image_keeps_its_dtype_and_gets_convolutions_that_fit(shape, layout, to_planes, dtype, high):
    env = showing(shape, dtype=dtype, high=high) | {"image_layout": layout}
    codec = find_adapter(EnvConfig(**env)).codecs.observations
    image, pixels = codec.space.sample(), np.zeros((2, codec.pixel_bytes), np.uint8)
    codec.write(image, np.zeros((2, 0), np.float32), pixels, 1)
    assert (codec.size, codec.pixel_bytes) == (0, image.nbytes)
    np.testing.assert_allclose(unpack_images(codec.images, pixels)[0][1], to_planes(image) / high, rtol=1e-6)
    _, template = first_generation(load_settings(small_config(env=env, network={"latent": 2}, **ALONE)))
    assert min(template[SINGLE_AGENT_GROUP].spec.trunk.feature_map_shapes(0)[-1]) >= 1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(-np.inf, np.inf, (32, 24)),
        spaces.Box(0, np.inf, (4, 10, 20)),
    ],
    ids=str,
)
def test_a_tiny_board_or_a_table_of_numbers_is_read_flat(space):
    codec = ObservationCodec(space)
    assert (codec.images, codec.size) == ((), np.prod(space.shape))


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.full((10, 10), np.nan), "NaN or inf"), (np.full((10, 10), 0.5), "fractions"), (np.zeros((10, 9)), "shape")],
)
def test_an_image_that_does_not_fit_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        ObservationCodec(spaces.Box(0, 255, (10, 10), np.uint8)).write(
            value, np.zeros((1, 0)), np.zeros((1, 100), np.uint8), 0
        )


@pytest.mark.parametrize(
    ("env", "sections", "message"),
    [
        (showing((16, 16, 16)), {}, "channels could be first or last; set env.image_layout"),
        (
            showing((20, 20, 3)),
            {"network": {"convolutions": [[8, 8, 4], [8, 5, 2]]}},
            "20 by 20, is too small.*layer 2",
        ),
        ("CartPole-v1", {"network": {"convolutions": [[8, 3, 1]]}}, "has no image"),
        ("CartPole-v1", {"network": {"hidden": []}}, "needs a layer"),
        (
            "pixel_envs:Catch",
            {"network": {"encoder": "pixel_envs:Unflattened"}},
            r"gave shape \(3, 3, 12, 12\) for a batch of 3",
        ),
        ("CartPole-v1", {"network": {"encoder": "pixel_envs:Pooling"}}, "fails on Box"),
        ("pixel_envs:Catch", {"train": {"engine": "fused"}}, "needs 'stacked'"),
    ],
)
def test_a_network_that_cannot_be_built_is_named_at_the_start(tmp_path, env, sections, message):
    with pytest.raises(ConfigError, match=message):
        train_small(tmp_path / "run", env, **sections)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("compression", ["none", "zstd", "lz4"])
@pytest.mark.parametrize("dilation", [1, 3])
def test_a_stacked_frame_is_stored_once_and_comes_back_as_it_was(compression, dilation):
    wrappers = [{"atari": {"stack": 1}}, {"frame_stack": {"size": 4, "dilation": dilation}}]
    adapter, seen, ids = find_adapter(EnvConfig(id="ALE/MsPacman-v5", wrappers=wrappers)), [], []
    store = FrameStore(adapter.codecs.observations.images, compression)
    with random_play(adapter, 1, 60) as game:
        game.run(80)
        for _ in range(120):
            game.run(1)
            seen.append(game.buffers.pixels.copy())
            ids.append(store.add(game.buffers.pixels))
    np.testing.assert_array_equal(store.read(np.vstack(ids)[::-1]), np.vstack(seen)[::-1])
    assert len(np.unique(ids)) <= 120 + 3 * dilation


def test_compression_changes_no_bit_of_a_run(tmp_path):
    env = {"id": "pixel_envs:Catch", "wrappers": [{"frame_stack": 2}, {"time_limit": 4}]}
    for name in ("none", "zstd", "lz4"):
        train_small(
            tmp_path / name, env, network=TINY, train={"compression": name, "total_steps": 1000}, population={"size": 2}
        )
    for file in ("metrics.jsonl", "best/policy.safetensors"):
        assert len({(tmp_path / name / file).read_bytes() for name in ("none", "zstd", "lz4")}) == 1


def learn_catch(folder, **network):
    ppo = {"learning_rate": [3e-3, 0], "horizon": 20, "minibatch_size": 80, "epochs": 4, "gamma": 0.9}
    env, train = {"id": "pixel_envs:Catch", "num_envs": 16}, {"total_steps": 25_000}
    return train_small(folder, env, network={"hidden": [64]} | network, ppo=ppo, train=train, **ALONE)[0]


def test_a_cnn_learns_to_catch(tmp_path):
    learn_catch(tmp_path, latent=64)
    assert play(evopuffer.load_policy(tmp_path), 100).mean() >= 0.95


def test_a_users_encoder_learns_and_has_to_be_passed_to_load_its_policy(tmp_path):
    learn_catch(tmp_path, encoder="pixel_envs:Pooling", encoder_kwargs={"width": 64})
    with pytest.raises(ConfigError, match="pass the class"):
        evopuffer.load_policy(tmp_path)
    with pytest.raises(ConfigError, match="other parameters"):
        evopuffer.load_policy(tmp_path, encoder=lambda space, width: torch.nn.Flatten())
    assert play(evopuffer.load_policy(tmp_path, encoder=pixel_envs.Pooling), 100).mean() >= 0.9
    assert evopuffer.evaluate(tmp_path).mean >= 0.9


@pytest.mark.parametrize(("recurrent", "least", "most"), [("lstm", 1, 1), ("none", 0.1, 0.4)])
def test_an_earlier_observation_is_recalled_with_an_lstm_and_not_without(tmp_path, recurrent, least, most):
    ppo = {"learning_rate": [0.01, 0], "minibatch_size": 256, "epochs": 4}
    env, network = {"id": "native/cue_recall", "num_envs": 16}, {"recurrent": recurrent, "lstm_size": 16}
    train_small(tmp_path, env, network=network, ppo=ppo, train={"total_steps": 40_000}, **ALONE)
    assert least <= play(evopuffer.load_policy(tmp_path), 100).mean() <= most
    assert least <= evopuffer.evaluate(tmp_path).mean <= most


@pytest.mark.parametrize(
    ("env", "network"),
    [
        ("pixel_envs:Noise", TINY | {"recurrent": "lstm", "shared": False}),
        ({"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, {"recurrent": "lstm", "lstm_size": 8}),
        ("pixel_envs:Catch", {"encoder": "pixel_envs:Pooling", "recurrent": "lstm", "lstm_size": 8}),
    ],
    ids=["cnn and lstm", "masked lstm", "encoder"],
)
def test_through_mutations_the_ratio_starts_at_one_and_a_resume_repeats_the_run(tmp_path, env, network):
    env = ({"id": env} if isinstance(env, str) else env) | {"reset_each_generation": True}
    one = {"min": 1, "max": 1}
    genes = {"epochs": one, "minibatch_size": {"min": 128, "max": 128}, "clip_range": {"min": 1e-3, "max": 1e-3}}
    evolution = {
        "generations": 8,
        "pooling": False,
        "noise_gate": 0,
        "genes": genes,
        "architecture": {"rate": 1, "min_width": 4, "min_channels": 2},
    }
    sections = {"network": network, "evolution": evolution, "train": {"total_steps": 4000, "keep_checkpoints": 99}}
    _, metrics = train_small(tmp_path, env, population={"size": 3}, **sections)
    assert len({json.dumps(row["network"]) for row in metrics}) > 2
    assert {row["clip_fraction"] for row in metrics} == {0}

    for path in sorted(tmp_path.glob("checkpoints/*-generation-*"))[3:]:
        path.rename(tmp_path / path.name)
    (tmp_path / "summary.json").unlink()
    evopuffer.resume(tmp_path, quiet=True)
    assert read_rows(tmp_path / "metrics.jsonl") == metrics


def test_a_warm_start_needs_the_same_kind_of_network(tmp_path):
    train_small(tmp_path / "old", train={"total_steps": 500}, **ALONE)
    with pytest.raises(ConfigError, match=r"network\.recurrent is not as it was"):
        train_small(tmp_path / "new", network={"recurrent": "lstm"}, train={"warm_start": tmp_path / "old"})


def test_a_run_that_cannot_fit_is_refused_with_settings_that_do_fit(tmp_path):
    config = small_config(tmp_path, "pixel_envs:Catch", train={"memory_gb": 0.8, "total_steps": 3000}, network=TINY)
    config["evolution"]["architecture"] = {"max_latent": 4096}
    with pytest.raises(
        ConfigError, match=r"can need \d+\.\d GB of memory, and has 0\.8 GB; it would fit with"
    ) as refusal:
        evopuffer.train(config)
    assert "it would fit with --evolution.architecture.rate 0" in str(refusal.value)
    config["evolution"]["architecture"]["rate"] = 0
    assert evopuffer.train(config, quiet=True).steps > 2000


@pytest.mark.parametrize(("precision", "expected"), [("bf16", "stacked engine"), ("fp16", "use bf16")])
def test_accelerates_mixed_precision_is_followed(tmp_path, precision, expected):
    arguments = ["native/cartpole", "--train.total_steps=3000", "--population.size=1", "--fitness.score_episodes=2"]
    done = run_command("train", *arguments, cwd=tmp_path, env=os.environ | {"ACCELERATE_MIXED_PRECISION": precision})
    assert expected in done.stdout + done.stderr
    assert done.returncode == (2 if precision == "fp16" else 0)
