"""`train.extra_loss`."""

import numpy as np
import pytest
import torch

import evopuffer
from evopuffer.errors import EvopufferError

from helpers import probe, train_small

BRIEF = {"total_steps": 3000}


def entropy_bonus(batch):
    return -0.3 * torch.distributions.Categorical(logits=batch.outputs).entropy()


def mirrored(batch):
    """This is least when the actor prefers action 1 at minus each observation."""
    return 10 * torch.nn.functional.cross_entropy(
        batch.actor(-batch.observations), torch.ones(len(batch.actions)).long()
    )


def test_an_entropy_bonus_of_ones_own_trains_as_the_built_in_one(tmp_path):
    found = {}
    for name, coefficient, loss in (("built in", 0.3, None), ("own", 0, entropy_bonus), ("none", 0, None)):
        train = BRIEF | {"engine": "stacked", "extra_loss": loss}
        settings = {"population": {"size": 2}, "evolution": {"strategy": "none"}, "ppo": {"entropy_coef": coefficient}}
        found[name] = [row["entropy"] for row in train_small(tmp_path / name, train=train, **settings)[1]]
    assert found["own"] == pytest.approx(found["built in"], abs=1e-5)
    assert found["own"] != pytest.approx(found["none"], abs=1e-4)


def test_a_loss_may_run_the_actor_on_other_observations(tmp_path):
    train_small(tmp_path, probe("Lucky"), train=BRIEF | {"extra_loss": mirrored}, ppo={"learning_rate": 1e-2})
    assert evopuffer.load_policy(tmp_path).probabilities(np.zeros((1, 1)))[0, 1] > 0.6


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"extra_loss": entropy_bonus, "engine": "fused"}, "train.engine should be 'stacked'"),
        ({"extra_loss": lambda batch: batch.outputs}, "should give a tensor of shape"),
        ({"extra_loss": lambda batch: batch.returns}, "no gradient"),
        ({"extra_loss": lambda batch: batch.values * torch.nan}, "train.extra_loss"),
        ({"extra_loss": lambda batch: batch.rewards}, "train.extra_loss failed: AttributeError"),
    ],
)
def test_a_loss_that_cannot_be_used_says_why(tmp_path, train, message):
    with pytest.raises(EvopufferError, match=message):
        train_small(tmp_path, train=train)
