"""The names by which run/memory.py and the scripts reach the search."""

from functools import partial
from types import SimpleNamespace

from evopuffer.config.schema import Config
from evopuffer.pbt.initial import initial_population
from evopuffer.pbt.search import largest_reachable_spec


def strategy_for(config: Config) -> SimpleNamespace:
    return SimpleNamespace(
        initial_population=partial(initial_population, config), largest_spec=partial(largest_reachable_spec, config)
    )
