"""The strategies that `evolution.strategy` can name."""

from evopuffer.config.schema import Config
from evopuffer.pbt.pooled import PooledTournament
from evopuffer.pbt.strategy import Replay, Strategy, Tournament

STRATEGIES: dict[str, type[Strategy]] = {"tournament": Tournament, "random_search": Strategy, "none": Replay}


def strategy_for(config: Config) -> Strategy:
    return (PooledTournament if config.pools else STRATEGIES[config.evolution.strategy])(config)
