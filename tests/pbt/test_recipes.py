"""Challengers that try another recipe: what points to one, how it is judged, and whole runs that need one."""

import json

import gymnasium
import numpy as np
import pytest
from searching import Search, random_play

import evopuffer
from evopuffer.config.loading import load_config, load_settings
from evopuffer.errors import ConfigError
from evopuffer.networks.forward import layer_outputs
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import Challenge, Island
from evopuffer.pbt.verdicts import least_lead, verdict

from helpers import FIXED_SHAPES, NO_RECIPES, play, read_rows, small_config, train_small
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


def test_a_flat_run_keeps_trying_and_one_that_has_learned_stops_guessing():
    flat, learned = Search(evolution=FIXED_SHAPES), Search(evolution=FIXED_SHAPES)
    stay_flat(flat)
    for progress in np.arange(0.01, 1, 0.01):
        learned.step([min(progress, 0.05) * 1000] * 4, progress)
    assert choices(flat) == ["long", "frames", "noise"]
    assert choices(learned) == ["long", "noise"]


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
    """The older island has gained nothing here, so no margin helps the test."""
    rng, wins = np.random.default_rng(0), 0
    for _ in range(400):
        challenge = Challenge(changes={"memory": "frames"}, began=0.2)
        older, challenger = (Island(number=n, members=[n], leader=n, curve=[(0, 9)]) for n in range(2))
        challenger.challenge, outcome, progress = challenge, None, 0.2
        while not outcome:
            progress += 0.025
            own, other = (Fitness.of(rng.standard_normal(episodes).tolist()) for _ in range(2))
            challenger.record(progress, own.mean)
            older.record(progress, other.mean)
            challenge.generations += 1
            challenge.record_lead(own, other, least_lead(challenger, older), 2)
            outcome = verdict(challenger, older, progress, 2)
        wins += outcome == "won"
    assert wins / 400 < 0.03


def test_a_lead_that_is_sure_but_tiny_leaves_the_policy_without_state():
    search = search_on("recipe_envs:Drift", Drift(), evolution=FIXED_SHAPES)
    for progress in np.arange(0.02, 0.4, 0.02):
        leads = [search.members[number].first_spec.frame_stack > 1 for number in range(4)]
        search.step(100 * (progress > 0.03) + np.array(leads), progress, error=0.01)
    assert (search.state.results[0].changes, search.state.results[0].won) == ({"memory": "frames"}, False)


def default_run(folder, env, steps, **kwargs):
    config = {
        "env": {"id": env, "workers": 0, "kwargs": kwargs},
        "train": {"total_steps": steps, "run_dir": str(folder)},
    }
    return evopuffer.train(config)


def test_a_default_run_finds_memory_says_so_and_hands_on_the_recipe(tmp_path, capsys):
    default_run(tmp_path / "run", "recipe_envs:Drift", 30_000)
    assert play(evopuffer.load_policy(tmp_path / "run"), 50).mean() > 19
    shown = " ".join(capsys.readouterr().out.split())
    assert "tries memory (4 frames), since earlier observations helped to predict the next" in shown
    (finding, *_) = json.loads((tmp_path / "run/summary.json").read_text())["findings"]
    assert finding.startswith("needs memory (4 frames): ")
    assert finding in shown
    page = evopuffer.plot(tmp_path / "run").report.read_text()
    assert page.index(finding) < page.index("<img")
    assert "no evidence" not in page
    again = load_config(tmp_path / "run/best/config.yaml", {("train", "run_dir"): str(tmp_path / "again")})
    assert evopuffer.train(again, quiet=True).score > 19

    warm = {"warm_start": str(tmp_path / "run/best/policy.safetensors"), "total_steps": 3000}
    assert train_small(tmp_path / "warm", "recipe_envs:Drift", train=warm)[0].score > 19


def test_a_default_run_finds_that_a_reward_is_for_the_first_action(tmp_path):
    assert default_run(tmp_path, "recipe_envs:LatePayment", 100_000, length=80).score == 1
    assert load_settings(tmp_path / "best/config.yaml").ppo.horizon >= 160

    train = {"warm_start": str(tmp_path), "warm_start_from": "winner", "run_dir": str(tmp_path / "warm")}
    env = {"id": "recipe_envs:LatePayment", "workers": 0, "kwargs": {"length": 80}}
    evopuffer.train({"env": env, "evolution": {"patience": 1}, "train": train | {"total_steps": 8000}}, quiet=True)
    assert {row["genes"]["gae_lambda"] for row in read_rows(tmp_path / "warm/metrics.jsonl")} == {1}


def test_a_warm_start_keeps_its_weights_through_every_challenge(tmp_path):
    train_small(tmp_path / "old", "recipe_envs:Drift", evolution=FIXED_SHAPES | {"genes": {"memory": "frozen"}})
    train = {"warm_start": str(tmp_path / "old"), "total_steps": 100_000}
    evolution = FIXED_SHAPES | {"generations": 30}
    result, _ = train_small(tmp_path / "new", "recipe_envs:Drift", train=train, evolution=evolution)
    assert result.score > 18
    assert '"restart"' not in (tmp_path / "new/lineage.jsonl").read_text()


@pytest.mark.parametrize("env", ["native/cue_recall", "recipe_envs:Drift"])
@pytest.mark.parametrize("engine", ["fused", "stacked"])
def test_an_lstm_trains_beside_an_mlp_and_its_run_resumes(tmp_path, env, engine):
    genes = NO_RECIPES["genes"] | {"memory": {"choices": ["lstm"]}, "learning_rate": "frozen"}
    evolution = FIXED_SHAPES | {"generations": 20, "genes": genes, "max_cost": None}
    sections = {
        "network": {"lstm_size": 8},
        "ppo": {"learning_rate": 1e-7, "normalize_observations": False},
        "train": {"engine": engine},
    }
    _, metrics = train_small(tmp_path, env, evolution=evolution, **sections)
    with_lstm = [row for row in metrics if "recurrent" in row["network"]]
    assert with_lstm
    # The weights hardly move, so a step is rejected only if the update does not see what the policy saw as it acted.
    assert all(row["gradient_steps"] and row["kept_fraction"] > 0.999 for row in metrics)
    evopuffer.resume(tmp_path, {"train.total_steps": 12_000}, quiet=True)


def test_a_run_says_what_its_env_rules_out(tmp_path, capsys):
    evopuffer.train(small_config(tmp_path, "Taxi-v4", train={"total_steps": 2000}))
    assert "the search leaves out action_repeat, since the env masks its actions" in capsys.readouterr().out


def test_a_run_that_stays_flat_says_what_was_tried(tmp_path, capsys):
    evopuffer.train(small_config(tmp_path, "hint_envs:Lottery", evolution=FIXED_SHAPES | {"generations": 20}))
    assert "may have learned nothing; the search also tried a horizon of one step" in capsys.readouterr().err
