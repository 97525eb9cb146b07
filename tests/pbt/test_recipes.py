"""Challengers that try another recipe: what points to one, and how it is judged."""

import gymnasium
import numpy as np
import pytest
from searching import Search, random_play, trajectory_of

from evopuffer.config.loading import load_settings
from evopuffer.errors import ConfigError
from evopuffer.networks.forward import layer_outputs
from evopuffer.pbt.diagnostics import RewardDecline
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import Challenge, Island
from evopuffer.pbt.verdicts import difference, verdict

from helpers import FIXED_SHAPES, NO_RECIPES, small_config
from hint_envs import Hint
from recipe_envs import Drift, LatePayment, hidden_cartpole, slow_pendulum


def search_on(env_id, env, **sections):
    search = Search(env=env_id, **sections)
    search.recent_steps = {"agent": random_play(env)}
    return search


def choices(search):
    running = [island.challenge for island in search.state.islands if island.challenge]
    return [value for one in (*search.state.results, *running) for value in one.changes.values()]


def rise(search, generations=4):
    for generation in range(1, generations + 1):
        search.step([10 * generation] * 4, 0.02 * generation)


def stay_flat(search):
    for progress in np.arange(0.01, 1, 0.01):
        search.step([10] * 4, progress)


@pytest.mark.parametrize(
    ("env_id", "make", "expected"),
    [
        ("recipe_envs:hidden_cartpole", hidden_cartpole, ["frames"]),
        ("hint_envs:Hint", Hint, ["immediate"]),
        ("recipe_envs:LatePayment", LatePayment, ["episode"]),
        ("recipe_envs:slow_pendulum", slow_pendulum, [16]),
        *((name, lambda name=name: gymnasium.make(name), []) for name in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")),
    ],
)
def test_an_island_that_is_learning_is_challenged_only_where_its_steps_point_to_a_choice(env_id, make, expected):
    search = search_on(env_id, make())
    rise(search)
    assert choices(search) == expected


def test_a_frame_stack_starts_as_the_same_function_with_inputs_of_unit_size():
    search = search_on("recipe_envs:Drift", Drift())
    search.stall()
    older, stacked = (search.members[island[0]].models["agent"] for island in search.islands)
    rng = np.random.default_rng(0)
    present, earlier = rng.standard_normal((9, 2), np.float32), rng.standard_normal((9, 12), np.float32)
    outputs = [
        layer_outputs(model.network.spec, model.network.weights, "actor", model.scaler(features))[-1]
        for model, features in ((older, present), (stacked, np.hstack([earlier, present])))
    ]
    np.testing.assert_allclose(*outputs, atol=1e-6)
    # The point moves by 0.02 in every step but an episode's first.
    assert stacked.observation_moments.deviation[0] == pytest.approx(0.02 * (19 / 20) ** 0.5, rel=0.02)


def test_a_hold_rescales_a_frame_stack_and_its_genes_go_with_it_if_it_loses():
    evolution = FIXED_SHAPES | {"genes": NO_RECIPES["genes"] | {"action_repeat": {"choices": [16]}}}
    search = search_on("recipe_envs:slow_pendulum", slow_pendulum(), network={"frame_stack": 2}, evolution=evolution)
    rise(search, 2)
    held = search.members[search.islands[1][0]]
    steps = search.recent_steps["agent"].observations[:200, 0]
    # The angle's cosine moves far further in 16 steps than in one.
    assert held.models["agent"].observation_moments.deviation[0] > 5 * np.diff(steps[:, 0]).std()
    assert held.genes["epochs"] == 8
    for progress in np.arange(0.06, 0.3, 0.02):
        search.step([20 - 9 * (member.first_spec.action_repeat > 1) for member in search.members.values()], progress)
    assert search.islands == [[0, 1, 2, 3]]
    assert max(member.genes["epochs"] for member in search.members.values()) <= 4


def test_a_flat_run_keeps_trying_and_one_that_has_learned_does_not_guess():
    flat, learned = Search(evolution=FIXED_SHAPES), Search(evolution=FIXED_SHAPES)
    stay_flat(flat)
    for progress in np.arange(0.01, 1, 0.01):
        learned.step([min(progress, 0.05) * 1000] * 4, progress)
    assert choices(flat) == ["long", "frames", "noise"]
    assert choices(learned) == []


@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_decline_of_rewards_is_read_across_rollouts_that_cut_episodes_anywhere(offset):
    ages = (np.arange(3000)[:, None] + [0, 350]) % 1000
    rewards = np.random.default_rng(0).standard_normal(ages.shape) + 2 * (ages < 100)
    decline = RewardDecline()
    for part in np.split(np.arange(3000), [64, 999, 1000, 1700]):
        steps = trajectory_of(np.zeros((len(part) + 1, 2, 1)), rewards=rewards[part] + offset, ended=ages[part] == 999)
        decline.add(steps, ages[part[0]])
    assert decline.value == pytest.approx((rewards[ages < 100].mean() - rewards[ages >= 100].mean()) / rewards.std())


def test_an_island_has_its_spread_of_discounts_again_after_a_recipe_has_lost():
    search = Search(evolution=FIXED_SHAPES)
    before = [member.genes["gamma"] for member in search.members.values()]
    search.stall()
    for progress in (0.25, 0.3, 0.35, 0.4):
        search.step([10, 5, 5, 10], progress)
    assert search.islands == [[0, 1, 2, 3]]
    assert [member.genes["gamma"] for member in search.members.values()] == before


def test_winning_choices_combine_and_their_genes_do_not_mutate():
    search = Search(evolution=FIXED_SHAPES | {"patience": 1})
    for progress in np.arange(0.01, 1, 0.01):
        search.step([10 + 50 * len(search.state.island_of(number).recipe) for number in range(4)], progress)
    assert search.state.islands[0].recipe.items() >= {"return_horizon": "long", "memory": "frames"}.items()
    for member in search.members.values():
        assert (member.first_spec.frame_stack, member.genes["gamma"], member.genes["gae_lambda"]) == (4, 0.9995, 0.99)


@pytest.mark.parametrize(
    ("env_id", "make", "genes"),
    [
        ("recipe_envs:Drift", Drift, {"memory": "frozen", "gamma": "frozen", "entropy_coef": "frozen"}),
        ("recipe_envs:slow_pendulum", slow_pendulum, {"action_repeat": "frozen"}),
        ("hint_envs:Hint", Hint, {"gamma": {"min": 0.95}}),
        ("recipe_envs:LatePayment", LatePayment, {"horizon": "frozen"}),
        ("recipe_envs:LatePayment", LatePayment, {"gae_lambda": "frozen", "novelty_coef": "frozen"}),
    ],
)
def test_what_a_user_has_frozen_or_bounded_is_kept(env_id, make, genes):
    search = search_on(env_id, make(), evolution=FIXED_SHAPES | {"genes": genes})
    stay_flat(search)
    changes = [mutation for birth in search.births for mutation in birth.mutations if "gene" in mutation]
    assert changes
    assert not [change for change in changes if genes.get(change["gene"]) == "frozen"]
    assert all(change["to"] >= 0.95 for change in changes if change["gene"] == "gamma" and "gamma" in genes)


def test_a_recipe_gene_takes_only_its_choices():
    for gene in ({"min": 2, "max": 8}, {"choices": [1]}):
        with pytest.raises(ConfigError, match="action_repeat"):
            load_settings(small_config(evolution={"genes": {"action_repeat": gene}}))


@pytest.mark.parametrize("episodes", [4, 64])
def test_a_challenger_that_is_no_better_seldom_wins(episodes):
    """No margin for a tie helps the test here."""
    rng, wins = np.random.default_rng(0), 0
    for _ in range(400):
        challenge = Challenge(changes={"memory": "frames"}, began=0.2)
        older, challenger = (Island(number=n, members=[n], leader=n, curve=[(0, 9)]) for n in range(2))
        challenger.challenge, outcome, progress = challenge, None, 0.2
        while not outcome:
            progress += 0.025
            other, own = map(Fitness.of, rng.standard_normal((2, episodes)).tolist())
            challenger.record(progress, own.mean)
            older.record(progress, other.mean)
            challenge.generations += 1
            challenge.record_lead(difference(own, other), 0, 2)
            outcome = verdict(challenger, older, progress, 2)
        wins += outcome == "won"
    assert wins / 400 < 0.03


@pytest.mark.parametrize(("last", "expected"), [(30, "won"), (-2, "lost")])
def test_new_weights_go_on_while_they_gain_on_an_island_that_has_stalled(last, expected):
    """They draw level only after the fifth of the schedule that a challenger with no lead gets."""
    older = Island(number=0, members=[0], leader=0, curve=[(0, -100), *((at / 50, 0) for at in range(1, 10))])
    challenge = Challenge(changes={"return_horizon": "short"}, is_restart=True, began=0.2)
    challenger, outcome, progress = Island(number=1, members=[1], leader=1, challenge=challenge), None, 0.2
    while not outcome:
        progress += 0.02
        own = min(-120 + 10 * challenge.generations, last)
        challenger.record(progress, own)
        challenge.generations += 1
        challenge.record_lead(difference(Fitness(own, 1, 64), Fitness(0, 1, 64)), 0, 2)
        outcome = verdict(challenger, older, progress, 2)
    assert outcome == expected
    assert 0.45 < progress < 0.59


def test_a_lead_that_is_sure_but_tiny_leaves_the_policy_without_state():
    search = search_on("recipe_envs:Drift", Drift(), evolution=FIXED_SHAPES)
    for progress in np.arange(0.02, 0.4, 0.02):
        leads = [search.members[number].first_spec.frame_stack > 1 for number in range(4)]
        search.step(100 * (progress > 0.03) + np.array(leads), progress, error=0.2)
    assert (search.state.results[0].changes, search.state.results[0].won) == ({"memory": "frames"}, False)
