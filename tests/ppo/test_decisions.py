"""Frame stacks, held actions and long rollouts in training, against what the env itself saw and paid."""

import numpy as np
import pytest
from scipy import stats

from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.networks.forward import layer_outputs

from helpers import ENGINES
from learning import collect_and_update, recorded_batches, started_training
from recipe_envs import Squares

RAW = PLAIN_PPO | {"normalize_observations": False, "normalize_rewards": False, "bootstrap_truncation": True}


def first_batch(engine, rollouts, genes=None, **sections):
    """Return the first batch of one agent with one env, and the actions of that env's episodes."""
    config = {
        "env": {"id": "recipe_envs:Squares", "workers": 0, "num_envs": 1, "action_bounds": "clip"},
        "population": {"size": 1},
        "network": sections.get("network", {}),
        "ppo": RAW | {"gamma": 0.5, "gae_lambda": 0} | sections["ppo"],
    }

    def change(members):
        return [type(member)(member.number, genes or member.genes, member.models) for member in members]

    with started_training(config, engine=engine, change=change) as training, recorded_batches() as found:
        del Squares.actions[:-1]
        for _ in range(rollouts):
            assert not found
            collect_and_update(training)
    ((batch, network),) = found
    return batch.samples._make(np.asarray(field) for field in batch.samples), network, Squares.actions


def value(network, features):
    return layer_outputs(network.spec, network.weights, "critic", np.float32([features]))[-1].item()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_decision_has_the_stacked_frames_and_the_rewards_of_its_held_steps(engine):
    history = {"frame_stack": 3, "action_repeat": 3}
    samples, network, episodes = first_batch(engine, 3, network=history, ppo={"horizon": 6})
    assert [len(episode) for episode in episodes] == [7, 11, 0]
    for episode in episodes[:2]:
        assert episode == np.repeat(episode[::3], 3)[: len(episode)].tolist()

    features, returns = [], []
    for episode in episodes[:2]:
        times = [*range(0, len(episode), 3), len(episode)]

        def inputs(decision, episode=episode, times=times):
            now, row = times[decision] ** 2, []
            for earlier in (decision - 1, decision - 2):
                row += [now - times[max(earlier, 0)] ** 2, episode[times[earlier]] if earlier >= 0 else 0]
            return [*row, now]

        for decision, time in enumerate(times[:-1]):
            paid = sum(step**2 for step in range(time + 1, times[decision + 1] + 1))
            is_terminal = times[decision + 1] == len(episode) == 7
            features.append(inputs(decision))
            returns.append(paid + 0.5 * value(network, inputs(decision + 1)) * (not is_terminal))
    np.testing.assert_allclose(samples.features, features, atol=1e-5)
    np.testing.assert_allclose(samples.returns, returns, rtol=1e-4)
    # The actions were drawn from the actor's outputs for just these features.
    means = layer_outputs(network.spec, network.weights, "actor", samples.features)[-1]
    log_probs = stats.norm.logpdf(samples.actions, means, np.exp(network.weights["log_std"]))
    np.testing.assert_allclose(samples.log_probs, log_probs.ravel(), atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_horizon_of_several_rollouts_gives_the_returns_of_whole_episodes(engine):
    genes = {"horizon": 18, "gamma": 1.0, "gae_lambda": 1.0}
    samples, network, _ = first_batch(engine, 6, genes, ppo={"horizon": 3})
    expected = [sum(step**2 for step in range(time + 1, 8)) for time in range(7)]
    expected += [sum(step**2 for step in range(time + 1, 12)) + value(network, [121]) for time in range(11)]
    np.testing.assert_allclose(samples.returns, expected, rtol=1e-4)


def test_a_hold_that_began_in_the_last_update_trains_only_the_critic():
    config = {
        "env": {"id": "recipe_envs:Squares", "workers": 0, "num_envs": 1, "action_bounds": "clip"},
        "population": {"size": 1},
        "network": {"action_repeat": 3},
        "ppo": RAW | {"gamma": 0, "horizon": 3},
    }
    with started_training(config) as training, recorded_batches() as found:
        for _ in range(6):
            collect_and_update(training)
    # The second update begins two steps into the second episode.
    assert found[1].batch.samples.chosen.tolist() == [False, True, True, True]
    assert found[1].batch.samples.returns == pytest.approx([9, 16 + 25 + 36, 49 + 64 + 81, 100 + 121])
