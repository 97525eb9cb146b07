"""The settings that a typed config resolves to."""

import re

import pytest

from evopuffer import Config
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_config, load_settings, settings
from evopuffer.config.resolver import EnvFacts, resolve
from evopuffer.config.yaml_reader import read_text
from evopuffer.errors import ConfigError

from helpers import ROOT

COMPETITIVE = {"agents.mode": "competitive"}
DEVICE = {"env.id": "tensor/cartpole"}
HORIZON_GENE = {"evolution.genes.horizon": {}}
RUNS = {
    "default": {},
    "short": {"train.total_steps": 1e5},
    "long": {"train.total_steps": 1e9},
    "timed": {"train.max_seconds": 60},
    "device": DEVICE,
    "large batch": {"env.num_envs": 256},
    "lstm": {"network.recurrent": "lstm"},
    "alone": {"population.size": 1},
    "64 members": {"population.size": 64},
    "no pooling": {"evolution.pooling": False},
    "random search": {"evolution.strategy": "random_search"},
    "horizon gene": HORIZON_GENE,
    "competition": COMPETITIVE,
    "curriculum": {"curriculum.stages": [{}] * 9, "curriculum.threshold": 1},
    "warm start": {"train.warm_start": "runs/example"},
    "SB3 model": {"train.warm_start": "model.zip"},
}


def typed(keys):
    return load_config({"env": {"id": "native/cartpole"}}, by_key_path(keys))


def resolved(keys):
    return resolve(typed(keys))


def documented_defaults(competes):
    """Read the tables of the config reference."""
    defaults, row = {}, re.compile(r"^\| `(.+?)` \| `(.+?)`(?:; in competition `(.+?)`)?(?: \||: )", re.MULTILINE)
    for part in (ROOT / "docs/config.md").read_text().split("\n## ")[1:]:
        for key, usual, competitive in row.findall(part):
            text = competitive if competes and competitive else usual
            defaults[f"{part.split()[0]}.{key}".removeprefix("Common.")] = read_text(text, key).data
    return defaults


@pytest.mark.parametrize("keys", RUNS.values(), ids=RUNS)
def test_typing_a_documented_default_changes_nothing(keys):
    defaults = documented_defaults(keys == COMPETITIVE)
    assert {"env.id", "constraints", *defaults} == {".".join(path) for path, field in settings() if field.description}
    facts = EnvFacts(action_scale=0.5, steps_in_time=50_000 if "train.max_seconds" in keys else None)
    expected = resolve(typed(keys), facts)
    for key, value in defaults.items():
        assert resolve(typed({key: value} | keys), facts).model_dump() == expected.model_dump(), key
    assert resolve(typed(defaults | keys), facts).model_dump() == expected.model_dump()


@pytest.mark.parametrize("keys", RUNS.values(), ids=RUNS)
def test_resolving_leaves_the_config_as_typed_and_its_result_is_final(keys):
    config = typed(keys)
    before = config.model_dump(), config.model_dump(exclude_unset=True)
    result = resolve(config, EnvFacts(action_scale=None))
    assert (config.model_dump(), config.model_dump(exclude_unset=True)) == before
    other = EnvFacts(action_scale=2, steps_in_time=10**9, is_native=True, has_images=True, has_one_cpu_process=True)
    assert resolve(result, other, gpus=4).model_dump() == result.model_dump()


@pytest.mark.parametrize(
    ("keys", "islands", "envs"),
    [
        ({}, [4], 2),
        ({"population.size": 2}, [2], 4),
        ({"population.size": 3}, [3], 3),
        ({"population.size": 9}, [5, 4], 2),
        ({"population.size": 64}, [4] * 16, 2),
        ({"population.island_size": 2}, [2, 2], 4),
        ({"population.island_size": 8}, [8], 2),
        ({"env.num_envs": 16}, [4], 16),
        ({"train.warm_start": "runs/example", "train.warm_start_from": "population"}, [4], 2),
        ({"population.size": 1, "population.island_size": 4, "evolution.pooling": True}, [1], 8),
        ({"population.island_size": 1}, [1] * 8, 8),
        ({"evolution.pooling": False}, [1] * 8, 8),
        ({"evolution.strategy": "random_search", "evolution.pooling": True}, [1] * 8, 8),
        (HORIZON_GENE, [1] * 8, 8),
        (COMPETITIVE, [4], 2),
        (DEVICE | {"train.total_steps": 2**24}, [2], 256),
        (DEVICE | {"train.total_steps": 2**24, "population.size": 16}, [2] * 8, 32),
    ],
)
def test_members_pool_in_islands_that_split_their_envs(keys, islands, envs):
    config = resolved(keys)
    assert ([len(island) for island in config.population.islands()], config.env.num_envs) == (islands, envs)
    assert config.evolution.pooling is (islands[0] > 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"evolution.pooling": True} | HORIZON_GENE, "pooling does not work with evolution.genes.horizon"),
        ({"evolution.pooling": True, "population.island_size": 1}, "pooling does not work with population.island_size"),
        ({"population.island_size": 2, "evolution.pooling": False}, "island_size: 2 .* evolution.pooling: false"),
        ({"population.island_size": 4, "evolution.strategy": "none"}, "island_size: 4 .* evolution.strategy: none"),
        (DEVICE | {"env.evaluation.num_envs": 65}, "remove env.evaluation.num_envs above env.num_envs"),
    ],
)
def test_conflicting_keys_are_refused_as_the_config_is_loaded(keys, message):
    with pytest.raises(ConfigError, match=message):
        typed(keys)


@pytest.mark.parametrize(
    ("keys", "rate", "horizon", "minibatch_size"),
    [
        ({"train.total_steps": 1e5}, 1e-3, 64, 64),
        ({"train.total_steps": 5e5}, 6e-4, 128, 128),
        ({"train.total_steps": 1e9}, 3e-4, 128, 128),
        ({"train.total_steps": 5e5, "population.size": 1}, 6e-4, 128, 128),
        ({"train.total_steps": 8e6, "population.size": 64}, 6e-4, 128, 128),
        ({"train.total_steps": 1e6, "evolution.pooling": False}, 1e-3, 64, 64),
        ({"train.total_steps": 1e5, "network.recurrent": "lstm"}, 1e-3, 128, 128),
        ({"train.total_steps": 1e7, "ppo.horizon": 64}, 3e-4, 64, 128),
        ({"train.total_steps": 4e6, "env.num_envs": 64}, 6e-4, 32, 1024),
        ({"train.total_steps": 1e5} | COMPETITIVE, 1e-3, 64, 64),
    ],
)
def test_the_default_rate_and_batch_follow_the_steps_of_one_island(keys, rate, horizon, minibatch_size):
    ppo = resolved(keys).ppo
    assert (ppo.learning_rate, ppo.horizon, ppo.minibatch_size) == ((rate, 0), horizon, minibatch_size)


def test_the_facts_of_the_env_fill_only_what_was_left_open():
    facts = EnvFacts(action_scale=0.25, envs_per_instance=3, steps_in_time=500_000)
    config = resolve(typed({"train.max_seconds": 60}), facts)
    assert (config.env.action_scale, config.env.num_envs) == (0.25, 3)
    assert (config.ppo.learning_rate, config.train.total_steps) == ((6e-4, 0), 10**15)
    config = resolve(typed({"env.action_scale": None, "env.num_envs": 4, "train.total_steps": 1e5}), facts)
    assert (config.env.action_scale, config.env.num_envs, config.train.total_steps) == (None, 6, 100_000)


def test_a_default_moves_into_its_genes_range_and_a_typed_value_stays():
    narrow = {"evolution.genes.learning_rate.max": 2e-4, "evolution.genes.epochs.min": 3}
    config = resolved(narrow)
    assert (config.evolution.genes.learning_rate.min, config.ppo.learning_rate, config.ppo.epochs) == (
        1e-4,
        (2e-4, 0),
        3,
    )
    assert resolved(narrow | {"ppo.epochs": 1}).ppo.epochs == 1


@pytest.mark.parametrize("keys", [{"evolution.pooling": False}, {"ppo.epochs": 30}])
def test_a_gene_has_the_same_range_in_every_search_and_when_it_is_named(keys):
    usual = resolved({}).evolution.genes.model_dump()
    named = {f"evolution.genes.{name}": {} for name, gene in usual.items() if gene != "frozen"}
    assert resolved(keys).evolution.genes.model_dump() == usual
    assert resolved(keys | named).evolution.genes.model_dump() == usual


def test_competition_changes_only_the_entropy_and_the_magnet_of_the_learner():
    usual, config = resolved({}), resolved(COMPETITIVE)
    assert config.ppo.model_dump() == usual.ppo.model_dump() | {"entropy_coef": 0.1, "magnet_coef": 0.5}
    assert config.network == usual.network
    assert (config.fitness.evaluation_episodes, config.fitness.pick_episodes) == (64, 256)
    assert resolved(COMPETITIVE | {"ppo.entropy_coef": 0.25}).evolution.genes.entropy_coef.frozen


@pytest.mark.parametrize(
    ("keys", "is_tried"),
    [
        ({"train.total_steps": 3e5}, True),
        ({}, False),
        ({"evolution.genes.q_critic": {"choices": ["replay"]}}, True),
        ({"train.total_steps": 3e5, "train.max_seconds": 60}, False),
    ],
)
def test_a_q_critic_is_tried_by_default_only_if_few_steps_are_the_limit(keys, is_tried):
    assert resolved(keys).evolution.genes.q_critic.frozen is not is_tried


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"population.size": 1}),
        ({"population.size": 1}, {"population.size": 16}),
        ({"ppo.horizon": 64, "train.total_steps": 1e5}, {"train.total_steps": 1e7}),
        ({"evolution.genes.epochs.min": 3}, {"evolution.genes.epochs.max": 9}),
        (DEVICE, {"env.id": "CartPole-v1"}),
        (COMPETITIVE, {"agents.mode": "cooperative"}),
    ],
)
def test_overriding_a_config_equals_typing_all_at_once(first, second):
    assert load_settings(typed(first), by_key_path(second)).model_dump() == resolved(first | second).model_dump()


def test_a_config_object_shows_the_usual_defaults_and_keeps_changes_in_place():
    config = Config(env={"id": "CartPole-v1"})
    assert (config.ppo.gamma, config.population.size, config.env.num_envs) == (0.99, 4, 2)
    assert config.ppo == resolve(config).ppo
    config.env.kwargs["goal"] = (1, 2)
    config.network.hidden.append(8)
    assert (resolve(config).env.kwargs, resolve(config).network.hidden) == ({"goal": (1, 2)}, [64, 64, 8])
    assert resolved({}).network.hidden == [64, 64]
