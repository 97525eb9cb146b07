import runpy

import pytest

from evopuffer.cli.arguments import parse_overrides, split_overrides
from evopuffer.config.changes import unused_settings
from evopuffer.config.loading import dump_config, load_config, load_settings
from evopuffer.errors import ConfigError

from helpers import ROOT, first_generation, small_config

ENV = "env:\n  id: CartPole-v1\n"
GENES = "evolution:\n  genes:\n    "
SCHEDULE = "evolution:\n  strategy: none\n  schedule: "
CLEAN = ENV + "ppo:\n  learning_rate: 0.0003\nnetwork:\n  hidden: [32, 8]\n  activation: relu\n"
CLEAN += "train:\n  total_steps: 100000\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *arguments):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, parse_overrides(split_overrides(arguments)[1]))

    return load


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.0003", "3e-4"),
        CLEAN.replace("0.0003", "'3E-4'"),
        CLEAN.replace("0.0003", ".0003  # tried 1e-3"),
        CLEAN.replace("100000", "1e5"),
        CLEAN.replace("100000", "100_000"),
        CLEAN.replace("100000", "0100000"),
        CLEAN.replace("100000", "!!float 1e5"),
        CLEAN.replace("[32, 8]", "!!python/tuple [32, 8]"),
        CLEAN.replace("[32, 8]", "(32, 8)"),
        CLEAN.replace("[32, 8]", "\n    - 32\n    - 8"),
        CLEAN.replace("relu", "ReLU"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("ppo:\n", "ppo:\n  value_clip_range: None\n"),
        CLEAN.replace("ppo:\n", "ppo:\n  <<: {learning_rate: 1}\n"),
        CLEAN + "evolution:\n  # generations: 5\n",
        "---\n" + CLEAN + "...\n",
        CLEAN.encode("utf-8-sig"),
        "# réglages\n" + CLEAN,
    ],
)
def test_a_file_as_people_type_it_reads_like_a_clean_one(load, typed):
    config = load(typed)
    assert config.model_dump() == load(CLEAN).model_dump()
    assert (config.ppo.learning_rate, config.network.hidden, config.train.total_steps) == (3e-4, [32, 8], 100_000)
    assert type(config.train.total_steps) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ppo:\n  learning_rat: 1", "line 4: unknown key 'ppo.learning_rat'. Did you mean 'ppo.learning_rate'?"),
        ("ppo:\n  lr: 1", "Did you mean 'ppo.learning_rate'?"),
        ("train:\n  gamma: 1", "Did you mean 'ppo.gamma'?"),
        ("populaton: {size: 3}", "line 3: unknown key 'populaton'. Did you mean 'population'?"),
        ("evolution:\n  genes:\n    gama: {min: 0.9}", "Did you mean 'evolution.genes.gamma'?"),
        ("ppo.gamma: 0.9", "each part of a dotted key"),
        ("ppo:\n  gamma: 0.9\n  gamma: 0.8", "line 5: 'ppo.gamma' is repeated from line 4"),
        ("ppo: !!python/object/apply:os.getcwd []", "line 3: the tag !!python/object/apply:os.getcwd is not allowed"),
        ("ppo:\n  gamma: high", "line 4: ppo.gamma: should be a number (got 'high')"),
        ("ppo:\n  gamma: true", "ppo.gamma: should be a number"),
        ("ppo:\n  gamma: !!float x", "line 4: 'x' is not a valid float"),
        ("ppo:\n  gamma: 1.5", "ppo.gamma: should be less than or equal to 1 (got 1.5)"),
        ("ppo:\n  gamma: .nan", "ppo.gamma: should be a finite number"),
        ("ppo:\n  epochs: 2.5", "ppo.epochs: should be a whole number"),
        ("ppo:\n  learning_rate: [1, 2, 3]", "ppo.learning_rate: should be a number above 0, or [start, end]"),
        ("ppo:\n  learning_rate: -1", "ppo.learning_rate: should be a number above 0"),
        ("ppo:\n  normalize_rewards: 2", "should be true or false"),
        ("ppo: 3", "ppo: should be a section"),
        ("ppo: [", "line 3"),
        ("\tnum_envs: 4", "both tabs and spaces"),
        ("  workers: many", "env.workers: should be 'auto' or a whole number"),
        ("network:\n  convolutions: [32, 8, 4]", "should be a list of [channels, kernel, stride]"),
        ("network:\n  hidden: [64, 0]", "network.hidden: should be greater than or equal to 1 (got 0)"),
        ("population: {final_size: 2}", "line 3: unknown key 'population.final_size'"),
        ("evolution: {shared_rollouts: 3}", "line 3: unknown key 'evolution.shared_rollouts'"),
        (
            "evolution:\n  genes:\n    epochs: {min: 9, max: 3}",
            "evolution.genes.epochs: min (9) is larger than max (3)",
        ),
        (GENES + "entropy_coef: {min: 0}", "line 5: evolution.genes.entropy_coef: a log scale cannot reach 0"),
        (GENES + "gamma: {max: 1}", "evolution.genes.gamma: a 1-x scale cannot reach 1"),
        (GENES + "gamma: {max: 2, scale: linear}", "evolution.genes.gamma: max should be less than or equal to 1"),
        (GENES + "epochs: {choices: [2, 2.5]}", "evolution.genes.epochs: each choice should be a whole number"),
        (GENES + "epochs: {choices: [2], max: 3}", "give either choices, or min, max and scale"),
        (GENES + "epochs: {choices: []}", "evolution.genes.epochs.choices: List should have at least 1 item"),
        (GENES + "epochs: [2, 8]", "evolution.genes.epochs: should be {min: ..., max: ...}, {choices: [...]} or"),
        (GENES + "activation: {choices: [elu]}", "each choice should be 'tanh' or 'relu'"),
        (GENES + "lr: {max: 1}", "Did you mean 'evolution.genes.learning_rate'?"),
        (GENES + "normalize_rewards: {}", "unknown key 'evolution.genes.normalize_rewards'. The genes are learning"),
        (GENES + "horizon: {choices: [100, 128]}", "100 does not divide 128"),
        (GENES + "horizon: {min: 50, max: 127}", "127 has no whole half"),
        ("  surplus_envs: 2\n" + GENES + "horizon: {}", "env.surplus_envs should be 0"),
        (GENES + "sequence_length: {}", "does nothing unless network.recurrent is lstm"),
        ("evolution: {schedule: [{at: 0.5}]}", "strategy should be none"),
        (SCHEDULE + "[{at: 0.5}, {at: 0.6, gene: {}}]", "in entry 2 of the schedule, unknown key"),
        (SCHEDULE + "[{at: 0.5}, {at: 0.2}]", "goes back from 0.5 to 0.2"),
        (SCHEDULE + "[{genes: {epochs: 2}}]", "evolution.schedule.at: is required"),
        (SCHEDULE + "[{at: 0.5, genes: {epoch: 2}}]", "'epoch' is not a gene. Did you mean 'epochs'?"),
        (SCHEDULE + "[{at: 0.5, genes: {gamma: 2}}]", "gamma should be less than or equal to 1"),
        ("train:\n  total_steps: 1e400", "train.total_steps"),
        ("train:\n  device: gpu", "should be auto, cpu, cuda or cuda:N"),
        ("\0", "line 3: holds a character that is not text"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(ConfigError) as raised:
        load(ENV + text)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "env.id is required"), ("env:\n", "env.id is required"), ("- a", "should hold sections")],
)
def test_a_file_without_an_env_is_refused(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 15))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENV + "#" * 1_000_000, "larger than the limit of 1 MB"),
        ("a: " + "[" * 100_000, "nested more than 20"),
        ("- " * 100_000, "nested more than 20"),
        ("a: [" + "1," * 400_000 + "]", "more than 10,000 values"),
        (BOMB, "once aliases are expanded"),
        (MERGE_BOMB, "once aliases are expanded"),
        ("a: &a [*a]", "aliases nest more than 20"),
    ],
    ids=["size", "flow nesting", "block nesting", "values", "aliases", "merges", "cycle"],
)
def test_a_config_past_a_limit_is_refused(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_overrides_take_hyphens_and_either_form(load):
    arguments = "--ppo.learning-rate [1e-3,0] --train.seed=5 --network.hidden 8,4 --env.kwargs.g -9.8 --train.seed 6"
    config = load(CLEAN, *arguments.split(), "--train.run_dir", "007")
    assert (config.ppo.learning_rate, config.train.seed, config.network.hidden) == ((1e-3, 0), 6, [8, 4])
    assert (config.env.kwargs, config.train.run_dir, config.train.total_steps) == ({"g": -9.8}, "007", 100_000)


def test_an_override_does_not_reach_a_section_that_shares_an_alias(load):
    text = ENV + "evolution:\n  genes:\n    gamma: &range {min: 0.5, max: 0.9}\n    gae_lambda: *range"
    genes = load(text, "--evolution.genes.gamma.min", "0.7").evolution.genes
    assert (genes.gamma.min, genes.gae_lambda.min) == (0.7, 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ppo.gama 0.9", "command line: unknown key 'ppo.gama'. Did you mean 'ppo.gamma'?"),
        ("--pop.size 4", "command line: unknown key 'pop.size'. Did you mean 'population.size'?"),
        (
            "--evolution.genes.gama.min 0.9",
            "command line: unknown key 'evolution.genes.gama.min'. Did you mean 'evolution.genes.gamma'?",
        ),
        ("--ppo.gamma", "--ppo.gamma needs a value"),
        ("--ppo.gamma --ppo.epochs 2", "--ppo.gamma needs a value"),
    ],
)
def test_a_bad_override_is_named(load, arguments, message):
    with pytest.raises(ConfigError) as raised:
        load(ENV, *arguments.split())
    assert str(raised.value) == message


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_refused_and_not_misread(load, encoding):
    with pytest.raises(ConfigError, match="not text in UTF-8"):
        load((ENV + "  kwargs: {folder: données}").encode(encoding))


def test_a_dumped_config_reads_back_the_same(load):
    text = ENV + "  kwargs: {a: '1e3', b: 1e-7, c: '089', d: [1, {e: null}], f: 2026-01-31, g: \"é\\t\\xa0\"}\n"
    genes = "epochs: {max: 3}\n    gamma: Frozen\n    width: {choices: [8, 4]}\n    gae_lambda: {scale: 1 - x}"
    config = load(text + GENES + genes, "--train.run_dir", "1e5")
    assert config.env.kwargs == {
        "a": "1e3",
        "b": 1e-7,
        "c": "089",
        "d": [1, {"e": None}],
        "f": "2026-01-31",
        "g": "é\t\xa0",
    }
    assert load(dump_config(config)).model_dump() == config.model_dump()


def test_a_name_is_looked_for_as_given_then_in_configs_then_among_the_bundled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("ppo.yaml").env.id == "Acrobot-v1"
    (tmp_path / "configs").mkdir()
    for folder in ("configs", "."):
        (tmp_path / folder / "ppo.yaml").write_text(f"env: {{id: '{folder}'}}")
        assert load_config("ppo.yaml").env.id == folder
    with pytest.raises(ConfigError, match=r"Did you mean 'pendulum\.yaml'"):
        load_config("pendulum.yml")


def test_the_reference_page_matches_the_schema():
    script = runpy.run_path(ROOT / "scripts" / "write_config_reference.py")
    assert script["PAGE"].read_text().partition(script["MARKER"])[2] == script["reference"]()


def test_tabs_and_no_break_spaces_stay_in_quoted_strings_and_blocks(load):
    text = "env:\n\tid:\tx\n\tkwargs:\n\t\ta: 'x\ty\xa0z'\t# note\n\t\tb: |\t\n\t\t\t1\t2\n\t\tc:\xa01\n"
    kwargs = load(text, "--env.kwargs.d", '"\t"').env.kwargs
    assert kwargs == {"a": "x\ty\xa0z", "b": "1\t2\n", "c": 1, "d": "\t"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env:\n\tid: x\n\t\tnum_envs: 4", "line 3 is indented with a tab"),
        ("env:\n    id: x\n    kwargs:\n\tsize: 4", "line 4 (indented with a tab, unlike others): unknown key"),
    ],
)
def test_a_mistake_in_tabs_names_the_tab(load, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert message in str(raised.value)


def test_a_runs_own_config_has_wider_limits_but_no_room_for_a_bomb(load):
    own = "# evopuffer run format 1\n"
    assert len(load(own + ENV + "  kwargs: {a: " + "x" * 1_100_000 + "}").env.kwargs["a"]) == 1_100_000
    with pytest.raises(ConfigError, match="once aliases are expanded"):
        load(own + BOMB)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ppo.reuse_rollouts", "-1"),
        ("ppo.reuse_rollouts", "1.5"),
        ("ppo.reuse_rollouts", "65"),
        ("ppo.noise_correlation", "1"),
        ("ppo.critic_lr_scale", "0"),
        ("ppo.critic_epochs", "-1"),
        ("ppo.critic_epochs", "many"),
        ("network.first_layer_init", "xavier"),
        ("network.log_std_init", "100"),
        ("network.log_std_init", ".nan"),
    ],
)
def test_an_impossible_setting_of_the_learner_is_refused_by_name(load, key, value):
    with pytest.raises(ConfigError, match=f"{key}.* should be"):
        load(ENV, f"--{key}={value}")


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        (
            {"network": {"lstm_size": 32}, "evolution": {"pooling": False}},
            "network.lstm_size has no effect without network.recurrent",
        ),
        ({"fitness": {"info_reduce": "sum"}}, "fitness.info_reduce has no effect"),
        ({"log": {"options": {"wandb": {"group": "a"}}}}, "wandb is not in log.trackers"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(sections, expected):
    env = {"env": {"id": "CartPole-v1"}}
    (warning,) = unused_settings(load_config(env | sections))
    assert expected in warning
    assert not list(unused_settings(load_settings(env)))


@pytest.mark.parametrize("pooling", [True, False])
def test_a_named_gene_that_is_auto_starts_at_the_value_for_the_network(pooling):
    evolution = {"pooling": pooling, "genes": {"critic_epochs": {}, "reuse_rollouts": {"min": 4}}}
    members, _ = first_generation(load_settings(small_config(network={"recurrent": "lstm"}, evolution=evolution)))
    assert (members[0].genes["critic_epochs"], members[0].genes["reuse_rollouts"]) == (0, 4)


def test_quoted_numbers_of_a_curriculum_keep_their_type():
    curriculum = {"parameter": ["size", "slip"], "start": ["2", "0.5"], "step": ["2", "0.25"], "max": ["4", "0.75"]}
    config = load_config({"env": {"id": "maze"}, "curriculum": curriculum | {"threshold": 1}})
    assert repr(config.curriculum.resolved_stages()[-1].parameters) == "{'size': 4, 'slip': 0.75}"
