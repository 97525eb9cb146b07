"""Translate AgileRL's PPO and IPPO configs into evopuffer's settings.

AgileRL has two forms of YAML, the manifest and the older INIT_HP form. Both are first flattened into one table,
under the manifest's dotted names.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from evopuffer.activations import ACTIVATION_BY_CLASS_NAME
from evopuffer.config.genes import RECIPE_GENES, GenesConfig
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.config.values import Integer
from evopuffer.errors import ConfigError

_OLD_SECTIONS = {"INIT_HP": "algorithm", "MUTATION_PARAMS": "mutation", "NET_CONFIG": "network"}
_COUNT = TypeAdapter[int](Annotated[Integer, Field(ge=1, le=10**15)])

# The mappings under these keys are the env's kwargs, and are passed on whole.
_UNFLATTENED_KEYS = ("env_config", "config")

# The manifest's name for each setting that the older form, or an alias, names differently.
_MANIFEST_NAMES = {
    "algorithm.algo": "algorithm.name",
    "algorithm.env_name": "environment.name",
    "algorithm.num_envs": "environment.num_envs",
    "algorithm.tourn_size": "selection_strategy.tournament_size",
    "algorithm.elitism": "selection_strategy.elitism",
    "algorithm.population_size": "training.pop_size",
    **{
        f"algorithm.{key}": f"training.{key}"
        for key in ("pop_size", "max_steps", "evo_steps", "eval_steps", "target_score")
    },
    **{
        f"mutation.{key}": f"mutation.probabilities.{key}"
        for key in ("no_mut", "arch_mut", "params_mut", "act_mut", "rl_hp_mut")
    },
    **{
        f"mutation.{end}_{gene}": f"mutation.rl_hp_selection.{gene}.{end}"
        for gene in ("lr", "batch_size", "ent_coef", "gamma", "gae_lambda", "clip_coef", "vf_coef", "update_epochs")
        for end in ("min", "max")
    },
    # The flat NET_CONFIG of AgileRL before 2.0, whose oldest releases shortened the names of the sizes.
    "network.h_size": "network.hidden_size",
    **{
        f"network.{flat}": f"network.encoder_config.{key}"
        for key in ("channel_size", "kernel_size", "stride_size")
        for flat in (key, f"{key[0]}_size")
    },
    "network.mlp_activation": "network.head_config.activation",
    **{f"network.{key}": f"network.head_config.{key}" for key in ("layer_norm", "min_mlp_nodes", "max_mlp_nodes")},
    "training.population_size": "training.pop_size",
    "environment.config": "environment.env_config",
    "environment.wrappers": "environment.env_wrappers",
}

Section = dict[str, Any]

# Each of AgileRL's PPO settings, with evopuffer's name for it and AgileRL's default.
_PPO = {
    "lr": ("learning_rate", 1e-4),
    "batch_size": ("minibatch_size", 64),
    "gamma": ("gamma", 0.99),
    "gae_lambda": ("gae_lambda", 0.95),
    "clip_coef": ("clip_range", 0.2),
    "ent_coef": ("entropy_coef", 0.01),
    "vf_coef": ("value_coef", 0.5),
    "max_grad_norm": ("max_grad_norm", 0.5),
    "target_kl": ("target_kl", None),
    "update_epochs": ("epochs", 4),
}

# These overrides are applied before the translation, because other settings are derived from them.
_EARLY_OVERRIDES = {
    ("env", "id"): "environment.name",
    ("env", "num_envs"): "environment.num_envs",
    ("population", "size"): "training.pop_size",
}

# Our limits on architecture mutations, by their names in the flat NET_CONFIG.
_FLAT_LIMITS = {
    "min_hidden_layers": "min_depth",
    "max_hidden_layers": "max_depth",
    "min_channel_size": "min_channels",
    "max_channel_size": "max_channels",
    "max_cnn_hidden_layers": "max_convolutions",
}

_OLD_MPE = "pettingzoo.mpe."


def is_agilerl(data: Mapping[str, Any]) -> bool:
    environment = data.get("environment")
    has_agilerl_env = isinstance(environment, Mapping) and ("name" in environment or "entrypoint" in environment)
    return "INIT_HP" in data or ("env" not in data and ("algorithm" in data or has_agilerl_env))


class Settings:
    """AgileRL's settings by manifest name. The translation takes those it can use, and the rest are ignored."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._remaining: dict[str, tuple[str, Any]] = {}
        for path, value in _flattened(data):
            section = _OLD_SECTIONS.get(path[0], path[0]).replace("tournament_selection", "selection_strategy")
            name = ".".join([section, *path[1:]]).lower()
            if value is not None:
                self._remaining[_MANIFEST_NAMES.get(name, name)] = ".".join(path), value

    def put(self, name: str, value: Any, typed_name: str) -> None:
        self._remaining[name] = typed_name, value

    def peek(self, name: str, default: Any = None) -> Any:
        return self._remaining.get(name, ("", default))[1]

    def take(self, name: str, default: Any = None) -> Any:
        return self._remaining.pop(name, ("", default))[1]

    def take_if(self, name: str, *equivalents: Any) -> Any:
        """Take the setting only if it has one of these values, which mean the same in evopuffer."""
        return self.take(name) if self.peek(name) in equivalents else None

    def count(self, name: str, default: int) -> int:
        typed_name, value = self._remaining.pop(name, ("", default))
        try:
            return _COUNT.validate_python(value)
        except ValidationError:
            raise ConfigError(f"{typed_name} should be a whole number above 0, not {value!r}") from None

    def sizes(self, name: str) -> list[Any]:
        value = self.take(name, [])
        return list(value) if isinstance(value, list | tuple) else [value]

    def unused(self) -> list[str]:
        """Return the names of the settings that were never taken, as the user typed them."""
        return [typed_name for typed_name, _ in self._remaining.values()]


def translated(
    data: Mapping[str, Any], overrides: Mapping[tuple[str, ...], Any]
) -> tuple[dict[str, Section], list[str]]:
    """Return evopuffer's config sections, and the names of the AgileRL settings that have no equivalent."""
    given = Settings(data)
    for ours, theirs in _EARLY_OVERRIDES.items():
        if ours in overrides:
            given.put(theirs, overrides[ours], ".".join(ours))
    name = str(given.take("algorithm.name", "PPO"))
    if name.upper().replace(" ", "") not in ("PPO", "IPPO", "RECURRENTPPO"):
        raise ConfigError(f"this is an AgileRL config for {name[:40]}, and evopuffer trains only PPO and IPPO")
    env = _env(given)
    size = given.count("training.pop_size", 1)
    steps = given.count("training.max_steps", 1_000_000)
    ppo = {ours: given.take(f"algorithm.{theirs}", default) for theirs, (ours, default) in _PPO.items()}
    is_recurrent = bool(given.take("algorithm.recurrent")) or "RECURRENT" in name.upper()
    ppo["horizon"] = -(-given.count("algorithm.learn_step", 4096) // env["num_envs"])
    sections = {
        "env": env,
        "agents": {"reduce": "sum" if given.take_if("training.sum_scores", True) else None},
        # AgileRL has no successive halving: every member trains for max_steps.
        "population": {"size": size},
        "network": _network(given, is_recurrent),
        "ppo": {"sequence_length": given.take("algorithm.max_seq_len")},
        "evolution": _evolution(given, steps),
        "fitness": {"max_episode_steps": given.take("training.eval_steps")},
        "train": {
            "total_steps": size * steps,
            "target_fitness": given.take("training.target_score"),
            "max_seconds": given.take("training.max_wall_seconds"),
            "seed": given.take("mutation.rand_seed"),
        },
        "log": {"trackers": ["wandb"] if given.take("algorithm.wandb") else None},
    }
    config = {name: _without_none(section) for name, section in sections.items()}
    # The file's learning rate and epochs were chosen for the usual PPO.
    config["ppo"] |= ppo | PLAIN_PPO
    return config, given.unused()


def _env(given: Settings) -> Section:
    env_id = given.take("environment.name")
    if entrypoint := given.take("environment.entrypoint"):
        module, _, factory = str(entrypoint).rpartition(":")
        folder = given.take("environment.path")
        env_id = f"{folder}/{module.replace('.', '/')}.py:{factory}" if folder and module else entrypoint
    if env_id is None:
        raise ConfigError("this AgileRL config names no env; give environment.name, or INIT_HP.ENV_NAME")
    if str(env_id).startswith(_OLD_MPE):
        env_id = "mpe2." + env_id.removeprefix(_OLD_MPE)
    wrappers = [
        {str(entry[0]): entry[1]} if isinstance(entry, list | tuple) and len(entry) == 2 else entry
        for entry in given.sizes("environment.env_wrappers")
    ]
    # evopuffer infers an image's channel axis from its shape.
    given.take("algorithm.channels_last")
    kwargs = given.take("environment.env_config")
    return {"id": env_id, "num_envs": given.count("environment.num_envs", 32), "kwargs": kwargs, "wrappers": wrappers}


def _network(given: Settings, is_recurrent: bool) -> Section:
    """AgileRL's encoder, latent layer and head become one MLP, unless the encoder is a CNN or an LSTM."""
    encoder, head = "network.encoder_config.", "network.head_config."
    network: Section = {"recurrent": "lstm" if is_recurrent else None}
    convolutions = [given.sizes(encoder + key) for key in ("channel_size", "kernel_size", "stride_size")]
    hidden = given.sizes(head + "hidden_size")
    if len(set(map(len, convolutions))) > 1:
        raise ConfigError("the encoder's channel_size, kernel_size and stride_size should be equally long")
    if all(convolutions):
        network |= {"convolutions": [list(layer) for layer in zip(*convolutions, strict=True)]}
        network |= {"latent": given.take("network.latent_dim"), "shared": given.take("algorithm.share_encoders")}
    elif not is_recurrent and (hidden or given.peek(encoder + "hidden_size")):
        hidden = given.sizes(encoder + "hidden_size") + given.sizes("network.latent_dim") + hidden
        given.take_if("algorithm.share_encoders", False)
    if is_recurrent:
        network["lstm_size"] = given.take(encoder + "hidden_state_size")
    for part in (head, encoder):
        # evopuffer has one activation for all layers. The head's is preferred, if it is supported.
        allowed = [network["activation"]] if network.get("activation") else list(ACTIVATION_BY_CLASS_NAME)
        network["activation"] = given.take_if(part + "activation", *allowed) or network.get("activation")
        given.take_if(part + "layer_norm", False)
    given.take_if("network.squash_output", False)
    return network | {"hidden": hidden or None} | _flat_network(given, is_cnn=all(convolutions))


def _flat_network(given: Settings, is_cnn: bool) -> Section:
    """Before AgileRL 2.0, `hidden_size` listed all the dense layers. After a CNN, the first is our latent layer."""
    given.take_if("network.arch", "cnn" if is_cnn else "mlp")
    # In evopuffer, convolutions always use ReLU and pixels are always scaled.
    given.take_if("network.cnn_activation", "ReLU")
    given.take_if("network.normalize", True)
    if not (widths := given.sizes("network.hidden_size")):
        return {}
    return {"latent": widths[0], "hidden": widths[1:]} if is_cnn else {"hidden": widths}


def _evolution(given: Settings, steps: int) -> Section:
    """Only the hyperparameters that AgileRL's config lists for mutation are searched."""
    genes: Section = dict.fromkeys([*GenesConfig().searched(), *RECIPE_GENES], "frozen")
    listed = given.take("mutation.rl_hp_selection")
    for theirs, (ours, _) in _PPO.items():
        bounds = _without_none({end: given.take(f"mutation.rl_hp_selection.{theirs}.{end}") for end in ("min", "max")})
        if theirs in listed if isinstance(listed, list) else bounds:
            genes[ours] = bounds
    if given.take_if("mutation.probabilities.rl_hp_mut", 0) is not None:
        genes = dict.fromkeys(genes, "frozen")
    weights = [given.peek(f"mutation.probabilities.{kind}_mut", 0) for kind in ("no", "arch", "params", "act", "rl_hp")]
    rate = given.take("mutation.probabilities.arch_mut")
    if rate and all(type(weight) in (int, float) and weight >= 0 for weight in weights):
        rate /= sum(weights)
    head = "network.head_config."
    elitism = given.take("selection_strategy.elitism")
    architecture = {
        "rate": rate,
        "min_width": given.take(head + "min_mlp_nodes"),
        "max_width": given.take(head + "max_mlp_nodes"),
        **{ours: given.take(f"network.{theirs}") for theirs, ours in _FLAT_LIMITS.items()},
    }
    given.take_if("selection_strategy.strategy", "tournament")
    return {
        "strategy": "none" if given.take("training.hpo") is False else None,
        "generations": max(round(steps / given.count("training.evo_steps", max(steps // 20, 1))), 1),
        "tournament_size": given.take("selection_strategy.tournament_size"),
        "elites": None if elitism is None else int(bool(elitism)),
        "genes": genes,
        "architecture": _without_none(architecture),
    }


def _flattened(data: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping) and key not in _UNFLATTENED_KEYS:
            yield from _flattened(value, (*path, str(key)))
        else:
            yield (*path, str(key)), value


def _without_none(section: Section) -> Section:
    return {key: value for key, value in section.items() if value is not None}
