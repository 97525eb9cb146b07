"""Chooses the env adapter for the config's `env` section, by building one env and looking at its type."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium

from evopuffer.config.curriculum import Stage
from evopuffer.config.schema import Config
from evopuffer.config.sections import AgentsConfig, EnvConfig
from evopuffer.config.values import wrapper_parts
from evopuffer.envs.adapters.envpool import EnvpoolVecEnv, check_envpool_settings, lone_action_repeat
from evopuffer.envs.adapters.external import ExternalAdapter
from evopuffer.envs.adapters.external_protocol import ExternalVecEnv
from evopuffer.envs.adapters.gymnasium import GymnasiumAdapter
from evopuffer.envs.adapters.gymnasium_vector import GymnasiumVecEnv
from evopuffer.envs.adapters.pufferlib import PufferVecEnv, is_emulation, is_puffer_env
from evopuffer.envs.adapters.stages import curriculum_adapter
from evopuffer.envs.adapters.tuples import TupleAgents, holds_agents_as_tuples
from evopuffer.envs.buffers import EnvAdapter, StageAdapter, Wrapping, closing_env
from evopuffer.envs.factories import EnvFactory, find_maker, is_native
from evopuffer.envs.failures import cause_of
from evopuffer.envs.stepping import EnvTimeout, Watchdog
from evopuffer.errors import ConfigError, EnvError, EvopufferError

if TYPE_CHECKING:
    from evopuffer.envs.device.adapter import SharedInstance


@dataclass(frozen=True)
class Adapters:
    training: EnvAdapter
    evaluation: EnvAdapter
    """This is the same object as `training`, unless `env.evaluation` changes the env."""
    validation: EnvAdapter | None = None


@contextmanager
def shared_instance(config: EnvConfig, members: int = 1, device: str = "auto") -> Iterator["SharedInstance | None"]:
    """Yield the holder of a device env's one instance in this process, or None for any other env."""
    if not config.is_on_device:
        yield None
        return
    from evopuffer.envs.device.adapter import SharedInstance

    with closing(SharedInstance(config, members, device)) as instance:
        yield instance


def find_adapters(config: Config, index: int = 0, instance: "SharedInstance | None" = None) -> Adapters:
    env, critic_only = config.env, config.network.critic_only
    stages = config.curriculum.resolved_stages()
    find = partial(
        find_adapter, index=index, stages=stages, agents=config.agents, critic_only=critic_only, instance=instance
    )
    training = find(env, reviews=config.curriculum.has_fixed_reviews)
    if training.agent_spec.is_multi_agent:
        _check_multi_agent_settings(config)
    if isinstance(training, ExternalAdapter):
        training.warn_of_unused_reports(config.fitness.info_key)
    # The fixed opponent needs a native env in PettingZoo's form.
    needs_single_envs = config.agents.competes and training.compiled

    def changed_by(section: str, changed: EnvConfig) -> EnvAdapter:
        if changed == env and not needs_single_envs:
            return training
        try:
            adapter = find(changed, needs_single_envs=needs_single_envs)
        except ConfigError as error:
            raise ConfigError(f"with the settings in {section}, {error}") from error
        if difference := training.agent_spec.difference(adapter.agent_spec):
            raise ConfigError("{} changes the {} from {} to {}".format(section, *difference))
        return adapter

    evaluation = changed_by("env.evaluation", env.for_evaluation())
    validation = changed_by("env.validation", env.for_validation()) if env.validation.is_used else None
    return Adapters(training, evaluation, validation)


def find_adapter(
    config: EnvConfig,
    index: int = 0,
    stages: Sequence[Stage] = (),
    agents: AgentsConfig | None = None,
    reviews: bool = False,
    needs_single_envs: bool = False,
    critic_only: Sequence[str] = (),
    instance: "SharedInstance | None" = None,
) -> EnvAdapter:
    """Return the adapter for an env. The sample env that is built gets `index`, and is closed before returning."""
    agents = agents or AgentsConfig()

    def find(config: EnvConfig, wrapping: Wrapping) -> StageAdapter:
        # A central critic reads state(), which a native env has only in its PettingZoo form.
        wrapping = wrapping._replace(
            needs_single_envs=wrapping.needs_single_envs or needs_single_envs or agents.central_critic
        )
        if config.is_on_device:
            adapter = _device_adapter(config, agents, instance)
        else:
            adapter = _host_adapter(config, agents, index, wrapping, bool(stages))
        adapter.agent_spec.hide_from_actors(critic_only)
        return adapter

    return curriculum_adapter(config, stages, find, reviews) if stages else find(config, Wrapping())


def _check_multi_agent_settings(config: Config) -> None:
    unsupported = {"env.surplus_envs": config.env.surplus_envs, "evolution.genes.horizon": len(config.horizons) > 1}
    if setting := next(filter(unsupported.get, unsupported), None):
        raise ConfigError(f"{setting} is only for envs with one agent, and '{config.env.id}' has several")


@contextmanager
def _starting(config: EnvConfig, index: int) -> Iterator[None]:
    with closing(Watchdog(config.timeout)) as watchdog:
        try:
            with watchdog:
                yield
        except EnvTimeout:
            raise EnvError(f"env {index} hung for {config.timeout:g} s (env.timeout) as it started") from None


def _device_adapter(config: EnvConfig, agents: AgentsConfig, instance: "SharedInstance | None") -> StageAdapter:
    from evopuffer.envs.device.adapter import DeviceAdapter, SharedInstance

    if settings := list(agents.model_dump(exclude_defaults=True)):
        raise ConfigError(f"a device env's agents share one network and act alone; remove agents.{settings[0]}")
    with _starting(config, 0):
        return DeviceAdapter(config, instance or SharedInstance(config))


def _host_adapter(
    config: EnvConfig, agents: AgentsConfig, index: int, wrapping: Wrapping, has_stages: bool
) -> StageAdapter:
    if config.backend == "envpool":
        check_envpool_settings(config)
        # A wrapper needs a pool for each env, which is much slower. So do stages' wrappers and workers' options.
        repeats = None if has_stages or config.least_workers else lone_action_repeat(config)
        if repeats:
            config = config.model_copy(update={"wrappers": []})
        make: EnvFactory = partial(_make_envpool, config, config.num_envs, repeats or 1)
    else:
        make = find_maker(config.id, _with_atari_defaults(config))
    with _starting(config, index):
        adapter = _adapter_of(config, agents, make, index, wrapping)
    adapter.takes_index = getattr(make, "takes_index", False) and not adapter.compiled
    return adapter


def _adapter_of(
    config: EnvConfig, agents: AgentsConfig, make: EnvFactory, index: int, wrapping: Wrapping
) -> StageAdapter:
    sample = _build_sample(config, make, index)
    if is_emulation(sample):
        # The emulation hides the spaces, time limit and action masks of the env inside it.
        sample, make = sample.env, _converting(make, lambda emulation: emulation.env)
    # A wrapper may make one agent of several, by summing their rewards.
    if not config.wrappers and holds_agents_as_tuples(sample):
        sample, make = TupleAgents(sample), _converting(make, TupleAgents)
    if _is_multi_agent(sample):
        # This import is deferred because it loads PettingZoo.
        from evopuffer.envs.adapters.pettingzoo import PettingZooAdapter

        with closing_env(sample):
            return PettingZooAdapter(config, agents, make, sample, index, wrapping.scored_wrappers)
    adapter: StageAdapter
    needs_single_envs = wrapping.needs_single_envs or bool(config.wrappers)
    has_several_agents = is_native(sample) and sample.agents != 1
    if not has_several_agents and (settings := list(agents.model_dump(exclude_defaults=True))):
        raise ConfigError(f"agents.{settings[0]} is only for PettingZoo envs and native envs with several agents")
    if is_native(sample):
        from evopuffer.envs.adapters.native_adapter import NativeAdapter

        adapter = NativeAdapter(config, agents, make, sample)
        config = config.model_copy(update={"image_layout": "flat"}) if adapter.agent_spec.is_multi_agent else config
    elif isinstance(sample, EnvpoolVecEnv):
        make_single = partial(_make_envpool, config, 1, sample.repeats)
        with closing_env(make_single(index)) as single_env:
            adapter = ExternalAdapter(config, make, single_env, index, make_single)
            adapter.rows_per_instance = sample.size
    elif external_env := _as_external_env(sample):
        with closing_env(external_env):
            if needs_single_envs:
                raise ConfigError(
                    f"env.wrappers wrap single envs, and '{config.id}' is a batch; wrap it in its own code"
                )
            return ExternalAdapter(config, _converting(make, _as_external_env), external_env, index)
    elif isinstance(sample, gymnasium.Env):
        with closing_env(sample):
            return GymnasiumAdapter(config, make, sample, index, wrapping.scored_wrappers)
    else:
        raise _not_an_env(config.id, sample)
    if not needs_single_envs:
        return adapter
    # Wrappers need single envs, which costs native and envpool envs much of their speed.
    single_adapter: Any = _adapter_of(config, agents, partial(_make_single_env, adapter), index, wrapping)
    single_adapter.has_info, single_adapter.takes_options = adapter.has_info or bool(config.wrappers), False
    single_adapter.takes_env_genes = False
    return single_adapter


def _not_an_env(env_id: str, sample: Any) -> ConfigError:
    if any(kind.__module__ == "gym.core" for kind in type(sample).__mro__):
        return ConfigError(
            f"'{env_id}' is an env of the old gym package. Derive it from gymnasium.Env, and take its spaces from "
            "gymnasium.spaces; reset(seed, options) then returns (observation, info), and step returns "
            "(observation, reward, terminated, truncated, info)."
        )
    hint = "; derive its class from gymnasium.Env" * hasattr(sample, "step")
    return ConfigError(
        f"'{env_id}' gave a {type(sample).__module__}.{type(sample).__name__}, which is not a Gymnasium env "
        f"or vector env, a PettingZoo env, a PufferEnv or a native env{hint}"
    )


def _build_sample(config: EnvConfig, make: EnvFactory, index: int) -> Any:
    try:
        return make(index)
    except EvopufferError:
        raise
    except (Exception, SystemExit) as error:
        hint = "; for a device env, set env.backend to torch or jax" * ("'num_envs' and 'device'" in str(error))
        raise ConfigError(f"cannot build env '{config.id}': {cause_of(error)}{hint}") from error


def _is_multi_agent(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    is_subclass = bool(pettingzoo and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv))
    return is_subclass or (hasattr(env, "possible_agents") and callable(getattr(env, "observation_space", None)))


def _as_external_env(env: Any) -> ExternalVecEnv | None:
    if type(env).__module__.startswith("envpool") or hasattr(env, "all_env_ids"):
        raise ConfigError("for envpool, give the task's id as env.id and set env.backend to envpool")
    if isinstance(env, gymnasium.vector.VectorEnv):
        return GymnasiumVecEnv(env)
    return PufferVecEnv(env) if is_puffer_env(env) else None


def _converting(make: EnvFactory, convert: Callable[[Any], Any]) -> EnvFactory:
    return lambda index, /, **genes: convert(make(index, **genes))


def _make_envpool(config: EnvConfig, size: int, repeats: int, index: int) -> EnvpoolVecEnv:
    return EnvpoolVecEnv(config.id, config.kwargs, size, repeats)


def _make_single_env(adapter: EnvAdapter, index: int) -> Any:
    env = adapter.make_env(index)
    # The env already enforces this limit. The wrapper only lets the Gymnasium adapter discover it.
    return (
        gymnasium.wrappers.TimeLimit(env, adapter.time_limit)
        if adapter.time_limit and not adapter.agent_spec.is_multi_agent
        else env
    )


def _with_atari_defaults(config: EnvConfig) -> dict[str, Any]:
    """Return `env.kwargs` with ALE's frame skip and colour off where the atari wrapper does that work itself."""
    is_first = bool(config.wrappers) and wrapper_parts(config.wrappers[0])[0] == "atari"
    has_wrapper = any(wrapper_parts(entry)[0] == "atari" for entry in config.wrappers)
    defaults = {"frameskip": 1, **({"obs_type": "grayscale"} if is_first else {})}
    return defaults | config.kwargs if has_wrapper and "ALE/" in config.id else dict(config.kwargs)
