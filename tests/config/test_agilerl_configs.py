"""AgileRL's two forms of YAML."""

import re

import pytest

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.errors import ConfigError

from helpers import read_rows

MANIFEST = """
algorithm: {name: PPO, lr: 0.002, batch_size: 32, learn_step: 128, ent_coef: 0.02, target_kl: , action_std_init: 0.3}
environment: {name: CartPole-v1, num_envs: 4}
mutation:
  probabilities: {arch_mut: 0, act_mut: 0.1}
  rl_hp_selection:
    lr: {min: 0.0005, max: 0.004}
    learn_step: {min: 64, max: 512}
  rand_seed: 7
network:
  latent_dim: 24
  encoder_config: {hidden_size: [16], activation: Tanh, layer_norm: true}
  head_config: {hidden_size: [8], activation: ReLU, max_mlp_nodes: 90, layer_norm: false}
tournament_selection: {tournament_size: 3, elitism: false}
training: {max_steps: 2_000, pop_size: 3, evo_steps: 500}
"""
OLD = """
INIT_HP: {ALGO: PPO, ENV_NAME: CartPole-v1, NUM_ENVS: 4, LR: 0.002, BATCH_SIZE: 32, LEARN_STEP: 128, ENT_COEF: 0.02,
  MAX_STEPS: 2_000, POP_SIZE: 3, EVO_STEPS: 500, TOURN_SIZE: 3, ELITISM: false, WANDB: false, CHANNELS_LAST: false}
MUTATION_PARAMS: {ARCH_MUT: 0, MIN_LR: 0.0005, MAX_LR: 0.004, RAND_SEED: 7, MUT_SD: 0.1}
NET_CONFIG:
  latent_dim: 24
  encoder_config: {hidden_size: [16]}
  head_config: {hidden_size: [8], activation: ReLU, max_mlp_nodes: 90}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "theirs.yaml").write_text(text)
        return load_settings(tmp_path / "theirs.yaml", {("train", key): value for key, value in overrides.items()})

    return load


def test_both_forms_mean_the_same_and_each_setting_without_an_equal_is_named(load, capsys):
    config = load(MANIFEST)
    assert re.findall(r"AgileRL's (\S+): evopuffer has no such setting", capsys.readouterr().err) == [
        "algorithm.action_std_init",
        "mutation.probabilities.act_mut",
        *(f"mutation.rl_hp_selection.learn_step.{end}" for end in ("min", "max")),
        *(f"network.encoder_config.{key}" for key in ("activation", "layer_norm")),
    ]
    assert load(OLD) == config == load(MANIFEST.replace("tournament_selection", "selection_strategy"))
    assert "MUTATION_PARAMS.MUT_SD: evopuffer has no such setting" in capsys.readouterr().err
    ppo, evolution = config.ppo, config.evolution
    assert (ppo.learning_rate, ppo.horizon, ppo.minibatch_size, ppo.epochs, ppo.target_kl) == (0.002, 32, 32, 4, None)
    assert (config.network.hidden, config.network.activation, config.train.seed) == ([16, 24, 8], "relu", 7)
    assert {name: (gene.min, gene.max) for name, gene in evolution.genes.searched().items()} == {
        "learning_rate": (0.0005, 0.004)
    }
    assert (evolution.generations, evolution.tournament_size, evolution.elites) == (4, 3, 0)


def test_max_steps_counts_for_each_member(load, tmp_path):
    result = evopuffer.train(load(MANIFEST, run_dir=tmp_path / "run"), quiet=True)
    assert 5000 < result.steps <= 3 * 2000
    assert {row["members"] for row in read_rows(tmp_path / "run/generations.jsonl")} == {3}


def test_the_budget_follows_a_population_size_from_the_command_line(tmp_path):
    (tmp_path / "theirs.yaml").write_text(OLD.replace("ARCH_MUT: 0", "ARCH_MUT: 0.2, NO_MUT: 0.6"))
    config = load_settings(tmp_path / "theirs.yaml", {("population", "size"): 2})
    assert (config.population.size, config.train.total_steps, config.evolution.architecture.rate) == (2, 4000, 0.25)


def test_ippo_a_cnn_and_an_lstm_carry_over(load):
    ippo = load(
        OLD.replace("ALGO: PPO", "ALGO: IPPO").replace("CartPole-v1", "pettingzoo.mpe.simple_speaker_listener_v4")
    )
    assert ippo.env.id == "mpe2.simple_speaker_listener_v4"
    cnn = load(
        OLD.replace("{hidden_size: [16]}", "{channel_size: [8, 4], kernel_size: [3, 2], stride_size: [2, 1]}")
    ).network
    assert (cnn.convolutions, cnn.latent, cnn.hidden) == ([(8, 3, 2), (4, 2, 1)], 24, [8])
    lstm = load(
        OLD.replace("ALGO: PPO", "RECURRENT: true").replace("hidden_size: [16]", "hidden_state_size: 12")
    ).network
    assert (lstm.recurrent, lstm.lstm_size) == ("lstm", 12)


def flat(net_config):
    return OLD.partition("MUTATION_PARAMS")[0] + f"NET_CONFIG: {{{net_config}}}"


@pytest.mark.parametrize("key", ["hidden_size", "h_size"])
def test_the_flat_network_of_agilerl_1_carries_over_without_a_warning(load, capsys, key):
    limits = "min_hidden_layers: 2, max_hidden_layers: 3, min_mlp_nodes: 8, max_mlp_nodes: 90"
    config = load(flat(f"arch: mlp, {key}: [32, 16], mlp_activation: ReLU, layer_norm: false, {limits}"))
    assert (config.network.hidden, config.network.activation) == ([32, 16], "relu")
    architecture = config.evolution.architecture
    assert (architecture.min_depth, architecture.max_depth) == (2, 3)
    assert (architecture.min_width, architecture.max_width) == (8, 90)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("sizes", "hidden"),
    [
        ("channel_size: [8, 4], kernel_size: [3, 2], stride_size: [2, 1], hidden_size: [48, 12]", [12]),
        ("c_size: [8, 4], k_size: [3, 2], s_size: [2, 1], h_size: [48]", []),
    ],
)
def test_the_flat_cnn_of_agilerl_1_carries_over_and_what_cannot_is_named(load, capsys, sizes, hidden):
    config = load(flat(f"arch: cnn, {sizes}, normalize: true, cnn_activation: ELU, max_channel_size: 40"))
    network = config.network
    assert (network.convolutions, network.latent, network.hidden) == ([(8, 3, 2), (4, 2, 1)], 48, hidden)
    assert config.evolution.architecture.max_channels == 40
    assert re.findall(r"NET_CONFIG\.(\w+)", capsys.readouterr().err) == ["cnn_activation"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ALGO: PPO", "ALGO: DQN", "config for DQN, and evopuffer trains only PPO and IPPO"),
        ("POP_SIZE: 3", "POP_SIZE: many", "INIT_HP.POP_SIZE should be a whole number"),
        ("ENV_NAME: CartPole-v1,", "", "names no env"),
        (" LR: 0.002", " LR: -1", "ppo.learning_rate: should be a number above 0"),
    ],
)
def test_what_cannot_be_translated_is_refused(load, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load(OLD.replace(old, new))
