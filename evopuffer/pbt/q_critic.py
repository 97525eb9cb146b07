"""Where a Q-critic on replay can be used.

It trains an actor of its own. As a term in PPO's loss it scores less, and would have to follow four actors. Its update
depends only on the replay and the seed, so every process that holds one of its members computes the same one.
"""

from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.networks.spec import Templates


def q_critic_obstacle(config: Config, templates: Templates) -> str | None:
    """Return why this run cannot have a Q-critic, if it cannot."""
    template = next(iter(templates.values()))
    spec = template.spec
    is_bounded = spec.head.has_all_bounds and not isinstance(config.env.action_scale, float)
    reasons = {
        "the env has several agents": template.is_multi_agent,
        "the env steps on a device": config.env.is_on_device,
        "the action space is not a Box": spec.head.choices,
        "env.action_bounds is tanh": spec.head.squashed,
        "the actions have no bounds, or loose ones": not is_bounded,
        "the network has a CNN, an LSTM, an encoder or a shared trunk": not spec.is_mlp,
        "network.frame_stack or network.action_repeat is set; the wrappers of those names would do": spec.history,
        "a curriculum changes the env, so earlier steps would mislead it": config.curriculum.resolved_stages(),
        "evolution.env_genes change the env, so other islands' steps would mislead it": config.evolution.env_genes,
        "constraints change the rewards, so earlier steps would mislead it": config.constraints,
        "it would undo a warm start or a clone": config.starts_trained,
        "train.extra_loss is a part of PPO's loss": config.train.extra_loss,
        "ppo.novelty_coef is a part of PPO's rewards": config.ppo.novelty_coef,
        "ppo.gamma is 1, so its values have no bound": config.ppo.gamma == 1,
    }
    return next(filter(reasons.get, reasons), None)


def check_q_critic(config: Config, templates: Templates) -> None:
    if config.q_critic.alone and (reason := q_critic_obstacle(config, templates)):
        raise ConfigError(f"q_critic.alone cannot be used here, since {reason}")
