"""When a run pools, and the defaults that follow from that."""

import pytest

from evopuffer.config.loading import load_config
from evopuffer.config.resolving import as_saved, for_new_run
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError


def config_of(**sections):
    return load_config({"env": {"id": "native/cartpole"} | sections.pop("env", {}), **sections})


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, (True, 4, 2)),
        ({"population": {"size": 2}}, (True, 2, 4)),
        ({"population": {"size": 8}}, (True, 8, 2)),
        ({"env": {"num_envs": 16}, "evolution": {"pooling": "auto"}}, (True, 4, 16)),
        ({"population": {"size": 12}, "evolution": {"pooling": True}}, (True, 12, 2)),
        ({"population": {"size": 1}, "evolution": {"pooling": True}}, (False, 1, 8)),
        ({"population": {"size": 12}}, (False, 12, 8)),
        ({"population": {"final_size": 2}}, (False, 8, 8)),
        ({"evolution": {"pooling": False}}, (False, 8, 8)),
        ({"evolution": {"shared_rollouts": 3}}, (False, 8, 8)),
        ({"evolution": {"strategy": "random_search"}}, (False, 8, 8)),
        ({"evolution": {"genes": {"horizon": {}}}}, (False, 8, 8)),
        ({"agents": {"mode": "competitive"}}, (False, 8, 8)),
    ],
)
def test_a_run_pools_unless_a_setting_asks_for_separate_members(sections, expected):
    config = config_of(**sections)
    saved = as_saved(for_new_run(config, 2).model_dump(mode="json"))
    for own in (config, saved):
        assert (own.pools, own.population.size, own.env.num_envs) == expected


@pytest.mark.parametrize(
    ("sections", "named"),
    [({"evolution": {"genes": {"horizon": {}}}}, "horizon"), ({"agents": {"mode": "competitive"}}, "competitive")],
)
def test_pooling_beside_a_setting_that_rules_it_out_is_refused(sections, named):
    with pytest.raises(ConfigError, match=f"pooling does not work with .*{named}"):
        load_config({"env": {"id": "native/cartpole"}, **sections}, {("evolution", "pooling"): True})


@pytest.mark.parametrize("key", [("population", "size"), ("population", "final_size")])
def test_an_override_that_ends_pooling_leaves_none_of_its_defaults_behind(key):
    assert load_config(config_of(), {key: 1}).model_dump() == config_of(population={key[1]: 1}).model_dump()


def test_pooled_members_have_the_batch_and_the_ppo_settings_of_one_agent():
    for steps in (1e4, 1e6):
        pooled, alone = (config_of(train={"total_steps": steps}, population=given) for given in ({}, {"size": 1}))
        assert pooled.ppo == alone.ppo
        assert pooled.population.size * pooled.env.num_envs == alone.env.num_envs


def test_sections_of_a_pooled_config_lose_its_defaults_in_one_that_does_not_pool():
    pooled = config_of()
    reused = Config(env=pooled.env, evolution=pooled.evolution, fitness=pooled.fitness, population={"size": 16})
    assert reused.model_dump() == config_of(population={"size": 16}).model_dump()


def test_a_stored_pooled_config_takes_another_size():
    stored = for_new_run(config_of(), 1).model_dump()
    assert all(load_config(stored, {("population", "size"): size}).pools for size in (2, 8))
