"""An env may change PyTorch's process-wide settings for a model of its own."""

import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import evopuffer
from evopuffer.gpu import repeatable_arithmetic

from helpers import train_small


class WithModel(CartPoleEnv):
    def __init__(self, changes_torch):
        super().__init__()
        self._changes_torch = changes_torch
        if changes_torch:
            torch.set_default_dtype(torch.float64)
            torch.set_default_device("meta")
            torch.set_grad_enabled(False)

    def step(self, action):
        if self._changes_torch:
            fresh = torch.zeros(1)
            assert (fresh.dtype, fresh.device.type, torch.is_grad_enabled()) == (torch.float64, "meta", False)
        return super().step(action)


class Projection(torch.nn.Linear):
    def __init__(self, space, size):
        super().__init__(space.shape[0], size)


@pytest.fixture(autouse=True)
def torch_as_it_was():
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)


def test_an_env_that_changes_torch_settings_trains_and_mutates_as_any_other_and_keeps_them(tmp_path):
    sections = {
        "network": {"recurrent": "lstm", "lstm_size": 8, "encoder": Projection, "encoder_kwargs": {"size": 4}},
        "ppo": {"epochs": 1, "reuse_rollouts": 1, "minibatch_size": 256},
        "evolution": {
            "pooling": False,
            "generations": 3,
            "noise_gate": 0,
            "architecture": {"rate": 1},
            "genes": {"epochs": "frozen"},
        },
        "population": {"size": 3},
        "fitness": {"max_episode_steps": 30},
        "train": {"total_steps": 5000},
    }
    outcomes = []
    for changes_torch in (False, True):
        env = {"id": WithModel, "kwargs": {"changes_torch": changes_torch}}
        result, _ = train_small(tmp_path / str(changes_torch), env, **sections)
        policy = evopuffer.load_policy(result.run_dir, encoder=Projection)
        lineage = (result.run_dir / "lineage.jsonl").read_text()
        outcomes.append((result.score, lineage, policy.act(policy.make_env().reset(seed=0)[0], deterministic=True)))
    assert '"architecture"' in lineage
    assert outcomes[0] == outcomes[1]


def tf32_settings():
    """Read both of PyTorch's interfaces. The older one raises if they disagree."""
    backends = torch.backends
    newer = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return [
        backends.cuda.matmul.allow_tf32,
        backends.cudnn.allow_tf32,
        *(one.fp32_precision == "tf32" for one in newer),
    ]


def test_tf32_is_off_by_both_interfaces_so_that_an_encoder_can_set_cudnns_flags():
    torch.set_float32_matmul_precision("high")
    try:
        with repeatable_arithmetic():
            assert tf32_settings() == [False] * 5
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cudnn.enabled
        assert tf32_settings() == [True] * 5
    finally:
        torch.set_float32_matmul_precision("highest")
