"""Whatever an earlier release stored opens whole, acts as it did, and goes on.

Each folder in tests/stored/ is named after its checkpoint format. Its actions.json has the actions and values that its
policies gave before any upgrade.
"""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.loading import load_settings
from evopuffer.errors import ConfigError
from evopuffer.networks.normalizer import Moments, Scaler
from evopuffer.report.record import RunRecord
from evopuffer.storage import migrations
from evopuffer.storage.configs import read_config
from evopuffer.storage.store import read_checkpoint
from evopuffer.storage.stored_run import stored_config

from helpers import ROOT, assert_same_tensors, checkpoints, play, read_rows

STORED = ROOT / "tests" / "stored"
RECORDED = sorted(path.parent.name for path in STORED.glob("*/actions.json"))
# These were stopped on the way. Each has the islands that it was stopped with.
STOPPED = {
    "format-5-two-islands": [[0, 2], [1, 3]],
    "format-5-shape-on-trial": [[0, 2, 3], [1]],
    "format-5-mid-halving": [[0], [2], [3], [6]],
    "format-5-mid-generation": [[0, 1]],
    "format-5-random-search": [[0], [1], [2]],
    "format-5-schedule": [[0]],
    "format-5-competition": [[0], [1], [2]],
    "format-5-warm-start": [[0, 1, 2, 3]],
    "format-5-six-members": [[0, 1, 2, 3, 4, 5]],
    "format-7": [[0, 2], [1, 3]],
    "format-8": [[0, 3], [1, 2]],
    "format-9": [[0, 2, 3], [1]],
    "format-10": [[0, 1]],
    "format-10-q-critic": [[0]],
}
# These had finished. Each has a budget that lets it go on, and a score that only a policy that has learned reaches.
FINISHED = {
    "format-1": (450_000, -300),
    "format-2": (62_000, 0.8),
    "format-4-curriculum": (33_000, 0.5),
    "format-4-release": (8000, 9),
    "format-5": (8000, 9),
    "format-5-pendulum": (80_000, -400),
    "format-6": (80_000, -400),
}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def as_arrays(value):
    return {key: as_arrays(item) for key, item in value.items()} if isinstance(value, dict) else np.array(value)


def as_vector(value):
    return np.concatenate([np.ravel(value[key]) for key in sorted(value)]) if isinstance(value, dict) else value


def assert_acts_as_recorded(policy, name, key):
    recorded = as_arrays(json.loads((STORED / name / "actions.json").read_text()))
    observations, expected = recorded["observations"], recorded["policies"][key]
    # Another processor rounds its matrix products differently.
    tolerances = {"rtol": 1e-5, "atol": 1e-5}
    np.testing.assert_allclose(as_vector(policy.values(observations)), as_vector(expected["values"]), **tolerances)
    actions = policy.act_batch(observations, deterministic=True)
    np.testing.assert_allclose(as_vector(actions), as_vector(expected["actions"]), **tolerances)


def resumed(folder, changes=None):
    """Resume a run to its end, and check that its logs go on from the old rows with none missing or repeated."""
    before = RunRecord.read(folder)
    result = evopuffer.resume(folder, changes, quiet=True)
    after = RunRecord.read(folder)
    assert after.metrics[: len(before.metrics)] == before.metrics
    assert after.births[: len(before.births)] == before.births
    assert len(after.generations) > len(before.generations)
    assert [row["generation"] for row in after.generations] == list(range(1, len(after.generations) + 1))
    assert (np.diff([row["steps"] for row in after.generations]) > 0).all()
    rows = [(row["generation"], row["member"]) for row in after.metrics]
    assert rows == sorted(set(rows))
    assert len(rows) == sum(row["members"] for row in after.generations)
    return result, after.metrics[len(before.metrics) :]


@pytest.mark.filterwarnings("ignore:this policy trained with an action mask")
@pytest.mark.parametrize("name", RECORDED)
def test_every_policy_acts_as_it_did_from_its_own_file_and_from_the_checkpoint(name):
    folder = STORED / name
    for key in json.loads((folder / "actions.json").read_text())["policies"]:
        member = None if key == "winner" else int(key)
        assert_acts_as_recorded(evopuffer.load_policy(checkpoints(folder)[-1], member), name, key)
        if member is None or (folder / "members").exists():
            assert_acts_as_recorded(evopuffer.load_policy(folder, member), name, key)


@pytest.mark.parametrize("name", RECORDED)
def test_a_run_is_evaluated_and_plotted(name, tmp_path, monkeypatch):
    # Every figure is still built from the run's rows. Rendering them would take seconds, and reads nothing more.
    monkeypatch.setattr("evopuffer.report.plots.image_of", lambda figure, kind="png": b"")
    folder = STORED / name
    member = None if (folder / "best").exists() else 0
    assert np.isfinite(evopuffer.evaluate(folder, 2, member=member).returns).sum() == 2
    report = evopuffer.plot(folder, tmp_path).report.read_text()
    assert ("winner" if member is None else "fittest") in report


@pytest.mark.parametrize(
    "name", [name for name in RECORDED if stored_config(STORED / name).env.id.endswith("pendulum")]
)
def test_an_export_gives_the_recorded_actions(name, tmp_path):
    recorded = json.loads((STORED / name / "actions.json").read_text())
    key = list(recorded["policies"])[-1]
    member = [] if key == "winner" else ["--member", key]
    options = ["--format", "onnx", "--greedy", "--out", str(tmp_path / "p.onnx")]
    assert main(["export", str(STORED / name), *options, *member]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    observation, *states = session.get_inputs()
    inputs = {state.name: np.zeros((len(recorded["observations"]), *state.shape[1:]), np.float32) for state in states}
    actions = session.run(None, inputs | {observation.name: np.float32(recorded["observations"])})[0]
    np.testing.assert_allclose(actions, recorded["policies"][key]["actions"], atol=1e-4)


@pytest.mark.parametrize(("name", "islands"), STOPPED.items())
def test_a_stopped_run_goes_on_to_its_end_with_its_members_and_islands(copy, name, islands):
    folder = copy(name)
    before = read_checkpoint(checkpoints(folder)[-1])
    result, rows = resumed(folder)
    assert 0.85 < result.steps / before.config["train"]["total_steps"] <= 1
    first = {row["member"]: row for row in rows if row["generation"] == before.run_state.generation + 1}
    for member in before.members:
        assert first[member.number]["genes"] == member.genes
        assert first[member.number]["network"] == member.first_spec.describe()
    by_island = {}
    for member, row in first.items():
        by_island.setdefault(row["island"], []).append(member)
    assert sorted(by_island.values()) == islands
    assert {row["member"] for row in rows} == set(first)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_goes_on_with_a_larger_budget(copy, name):
    folder, (steps, least_score) = copy(name), FINISHED[name]
    assert play(evopuffer.load_policy(folder), 20).mean() > least_score
    assert resumed(folder, {"train.total_steps": steps})[0].score > least_score


def test_a_policy_with_a_frame_stack_and_held_actions_acts_through_an_episode_as_it_did():
    recorded = json.loads((STORED / "format-8/actions.json").read_text())
    policy = evopuffer.load_policy(STORED / "format-8")
    actions = [policy.act(np.float32(observation), deterministic=True) for observation in recorded["observations"]]
    np.testing.assert_allclose(actions, recorded["actions_in_turn"], atol=1e-5)


def test_a_restarted_island_keeps_its_record():
    (path,) = checkpoints(STORED / "format-5-two-islands")
    old, new = (
        json.loads((path / "state.json").read_text())["progress"]["search"],
        read_checkpoint(path).run_state.search,
    )
    assert [island.curve for island in new.islands] == [list(map(tuple, old["curve"])) for old in old["lineages"]]
    assert [island.challenge and island.challenge.changes for island in new.islands] == [
        None,
        {"return_horizon": "long"},
    ]
    assert new.evidence[2] == old["evidence"]["2"]


def test_the_newest_stored_run_has_the_newest_formats():
    """A new format needs a stored run, which later releases are then tested on."""
    folder = STORED / f"format-{migrations.CHECKPOINT_FORMAT}"
    assert json.loads((folder / "summary.json").read_text())["format_version"] == migrations.RUN_FORMAT
    with safe_open(folder / "best/policy.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["evopuffer.policy"])["format_version"] == migrations.POLICY_FORMAT


def test_a_schedule_goes_on_from_the_change_that_it_had_reached(copy):
    folder = copy("format-5-schedule")
    _, rows = resumed(folder)
    assert (rows[-1]["genes"]["epochs"], rows[-1]["genes"]["gamma"], rows[-1]["network"]["hidden"]) == (3, 0.9, [6])
    assert len(read_rows(folder / "lineage.jsonl")) == 2


def test_stored_seeds_that_were_stopped_with_two_islands_go_on_to_the_end(copy):
    folder = copy("format-5-pooled-seeds")
    before = (folder / "seed-0/metrics.jsonl").read_text()
    assert main(["train", "--resume", str(folder)]) == 0
    assert (folder / "seed-0/metrics.jsonl").read_text().startswith(before)
    assert json.loads((folder / "seeds.json").read_text())["scores"] == [10, 10]


def test_a_curriculum_stays_on_its_stage(copy):
    folder = copy("format-4-curriculum")
    env = evopuffer.load_policy(folder).make_env()
    env.reset()
    assert env.unwrapped.difficulty == 4
    assert evopuffer.resume(folder, {"train.total_steps": 33_000}, quiet=True).stage == 2


def test_a_competition_keeps_its_past_winners(copy):
    folder = copy("format-4-games")
    assert evopuffer.evaluate(folder, 2, opponent="game_envs:perfect_nim").returns == [1, -1]
    before = read_checkpoint(checkpoints(folder)[-1])
    resumed(folder, {"train.total_steps": 34_000})
    after = read_checkpoint(checkpoints(folder)[-1])
    assert after.run_state.pool[-1].generation > before.run_state.generation
    for group, model in before.pool[0].models.items():
        assert_same_tensors(after.pool[0].models[group].network.weights, model.network.weights)


def test_a_run_that_reached_its_target_goes_on_only_without_it(copy):
    folder = copy("format-3")
    steps = json.loads((folder / "summary.json").read_text())["steps"]
    assert evopuffer.resume(folder, quiet=True).steps == steps
    assert resumed(folder, {"train.target_fitness": None})[0].steps > steps


def test_the_first_format_keeps_its_optimizer_and_plain_ppo():
    (path,) = checkpoints(STORED / "format-1")
    tensors = load_file(path / "members.safetensors")
    for member in read_checkpoint(path).members:
        moments = member.models["agent"].network.optimizer["second_moments"]["critic.0.weight"]
        np.testing.assert_array_equal(moments, tensors[f"{member.number}/agent/second_moments/critic.0.weight"])
    config = stored_config(STORED / "format-1")
    ppo, network = config.ppo, config.network
    assert (ppo.reuse_rollouts, ppo.noise_correlation, ppo.critic_epochs, ppo.critic_lr_scale) == (0, 0, 0, 1)
    assert (ppo.learning_rate, network.first_layer_init, network.log_std_init) == ((2e-3, 0), "orthogonal", 0)
    assert config.evolution.genes.reuse_rollouts.frozen


def test_a_winner_with_a_fixed_epsilon_acts_as_it_did_after_its_run_has_gone_on(copy):
    """Its scaling makes much of the two features that were constant in training."""
    folder = copy("format-4-release")
    # No later member can beat a winner that is always right.
    assert evopuffer.resume(folder, {"train.total_steps": 8000}, quiet=True).score == 10
    policy = evopuffer.load_policy(folder)
    observations = (np.random.default_rng(0).standard_normal((200, 3)) * 1e-4).astype(np.float32)
    assert "".join(str(policy.act(row)) for row in observations) == (folder / "actions.txt").read_text().strip()


@given(st.integers(0, 2**32))
def test_a_fixed_epsilon_is_folded_into_the_variance_without_changing_a_bit_of_the_scale(seed):
    variance = np.append(10 ** np.random.default_rng(seed).uniform(-20, 4, 1000), [0, 1e-6])
    header = {"format_version": 3, "env": {}, "groups": {"agent": {}}}
    _, tensors = migrations.upgraded_policy(header, {"agent/observations.variance": variance})
    moments = replace(Moments.empty(len(variance)), variance=tensors["agent/observations.variance"])
    np.testing.assert_array_equal(Scaler.of(moments, len(variance)).scale, np.float32(1 / np.sqrt(variance + 1e-8)))
    assert header == {"format_version": 3, "env": {}, "groups": {"agent": {}}}


def test_an_edited_config_without_a_checksum_is_refused_unless_a_resume_could_make_that_change(copy):
    folder = copy("format-4-release")
    edit(folder / "config.yaml", "total_steps: 6000", "total_steps: 7000")
    edit(folder / "config.yaml", "gamma: 0.99", "gamma: 0.5")
    with pytest.raises(evopuffer.EvopufferError, match=r"ppo\.gamma is 0\.5"):
        evopuffer.resume(folder)
    edit(folder / "config.yaml", "gamma: 0.5", "gamma: 0.99")
    assert 6000 < evopuffer.resume(folder, quiet=True).steps <= 7000


def test_damaged_logs_inside_a_checkpoint_never_replace_good_ones(copy):
    folder = copy("format-4-release")
    before = (folder / "metrics.jsonl").read_text()
    edit(checkpoints(folder)[-1] / "state.json", '{\\"generation\\": 1,', '{\\"generation\\": 1;')
    evopuffer.resume(folder, {"train.total_steps": 7000}, quiet=True)
    assert (folder / "metrics.jsonl").read_text().startswith(before)


@pytest.mark.parametrize("path", sorted(STORED.glob("**/*.yaml")), ids=lambda path: str(path.relative_to(STORED)))
def test_a_stored_config_file_keeps_every_setting_that_still_exists(path):
    written = yaml.safe_load(path.read_text())
    settings = load_settings(read_config(path)).model_dump(mode="json")
    for section in ("ppo", "network", "fitness", "train"):
        assert written[section].items() <= settings[section].items()
    members, is_pooled = written["population"]["size"], written["evolution"].get("pooling", False)
    islands = load_settings(settings).population.islands()
    assert [len(island) for island in islands] == ([members] if is_pooled else [1] * members)
    # What was added since is switched off.
    assert settings["ppo"]["reuse_rollouts"] == written["ppo"].get("reuse_rollouts", 0)
    assert settings["ppo"]["bound_coef"] == written["ppo"].get("bound_coef", 0)
    assert settings["env"]["action_scale"] == written["env"].get("action_scale")


@pytest.mark.parametrize(
    ("name", "members"),
    [("format-5-pooled/config.yaml", 4), ("format-5-pooled/best/config.yaml", 1), ("format-3/best/replay.yaml", 1)],
)
def test_a_stored_config_file_starts_a_new_run(name, members, tmp_path):
    overrides = ["--train.run_dir", str(tmp_path), "--train.total_steps", "6000", "--train.target_fitness", "null"]
    assert main(["train", "--config", str(STORED / name), *overrides]) == 0
    assert {row["members"] for row in read_rows(tmp_path / "generations.jsonl")} == {members}


def test_the_removed_keys_are_unknown_in_a_typed_file(tmp_path):
    lines = (STORED / "format-5-pooled/config.yaml").read_text().splitlines()
    (tmp_path / "typed.yaml").write_text("\n".join(line for line in lines if not line.startswith("#")))
    with pytest.raises(ConfigError, match=r"unknown key 'population\.final_size'"):
        read_config(tmp_path / "typed.yaml")


def test_a_secret_that_a_release_saved_among_a_trackers_options_is_left_out(capsys):
    options = {"mlflow": {"run_name": "mine", "uri": "https://user:hunter2@example.com"}}
    settings = migrations.upgraded_run_config({"env": {"id": "x"}, "log": {"options": options}}, 2)
    assert settings["log"]["options"] == {"mlflow": {"run_name": "mine"}}
    assert "log.options.mlflow has a secret in uri" in capsys.readouterr().err
