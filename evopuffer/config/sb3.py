"""Translate configs for Stable-Baselines3's PPO: RL Zoo's file, and that of DIAMBRA Agents.

Each function pops the settings that it can use from the table it is given, so what is left at the end is ignored.
RL Zoo evaluates some values as Python. Here they are only parsed.
"""

import ast
import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evopuffer.activations import ACTIVATION_BY_CLASS_NAME
from evopuffer.config.evolution import PopulationConfig
from evopuffer.config.ppo import PLAIN_NETWORK, PLAIN_PPO
from evopuffer.config.values import Count, NonNegative
from evopuffer.errors import ConfigError, suggestion

Table = dict[str, Any]
Overrides = Mapping[tuple[str, ...], Any]

# Each of SB3's PPO arguments, with evopuffer's name for it and SB3's default.
_PPO = {
    "learning_rate": ("learning_rate", 3e-4),
    "n_steps": ("horizon", 2048),
    "batch_size": ("minibatch_size", 64),
    "n_epochs": ("epochs", 10),
    "gamma": ("gamma", 0.99),
    "gae_lambda": ("gae_lambda", 0.95),
    "clip_range": ("clip_range", 0.2),
    "clip_range_vf": ("value_clip_range", None),
    "ent_coef": ("entropy_coef", 0.0),
    "max_grad_norm": ("max_grad_norm", 0.5),
}
_OFF_POLICY_ARGUMENTS = ("buffer_size", "learning_starts", "train_freq", "gradient_steps")
_NATURE_CNN = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
_ATARI_ARGUMENTS = {"screen_size": "size", "terminal_on_life_loss": "end_at_lost_life", "clip_reward": "clip_rewards"}
# These wrappers have built-in equivalents, which take their one argument by position.
_WRAPPERS = {"FrameSkip": ("action_repeat", "skip", 4), "YAMLCompatResizeObservation": ("resize", "shape", None)}
_LONGEST_EXPRESSION = 2000
# gSDE sums noise over the last layer's units, so by default it explores more widely than the range of an action.
_DEFAULT_SDE_LOG_STD = 0.5

DIAMBRA_ENV = "evopuffer.envs.diambra_arena:diambra_arena"


def is_zoo(data: Mapping[str, Any]) -> bool:
    return "env" not in data and any(isinstance(entry, Mapping) and "n_timesteps" in entry for entry in data.values())


def is_diambra(data: Mapping[str, Any]) -> bool:
    return "env" not in data and ("ppo_settings" in data or "wrappers_settings" in data)


def from_zoo(data: Mapping[str, Any], overrides: Overrides) -> tuple[Table, str | None]:
    """Return evopuffer's sections for the env's entry, and a notice of all that is not as the entry says."""
    env_id, name = _entry_for(data, overrides.get(("env", "id")))
    given = _table(data[name], name)
    for key in given.keys() & _OFF_POLICY_ARGUMENTS:
        raise ConfigError(f"the entry {name} has {key}, so it is for another algorithm; evopuffer trains only PPO")
    options = _table(given.pop("policy_kwargs", None), "policy_kwargs")
    policy = str(given.pop("policy", "MlpPolicy")).lower()
    if not policy.startswith(("mlp", "cnn", "multiinput")):
        raise ConfigError(f"policy should be MlpPolicy, CnnPolicy or MultiInputPolicy, not '{policy[:40]}'")
    config = _sections(given, options, policy, _checked(Count, "n_envs", given.pop("n_envs", 1)), overrides)
    config["env"] |= {"id": env_id, "kwargs": _table(given.pop("env_kwargs", None), "env_kwargs")}
    config["env"]["wrappers"] = _wrappers(given)
    config["ppo"] |= _normalization(given)
    config["train"] = {"total_steps": given.pop("n_timesteps", 1e6), "seed": given.pop("seed", 0)}
    notices = [] if name in (env_id.rpartition(":")[2], "atari") else [f"{env_id} has no entry, so '{name}' is used"]
    notices += _ignored([*given, *options])
    return config, f"in RL Zoo's file, {'; '.join(notices)}" if notices else None


def from_diambra(data: Mapping[str, Any], overrides: Overrides) -> tuple[Table, str | None]:
    """Return evopuffer's sections, and a notice of what is ignored. Each engine of `diambra run` gets an env."""
    rest = dict(data)
    given, options = (_table(rest.pop(name, None), name) for name in ("ppo_settings", "policy_kwargs"))
    # DIAMBRA's training script clips the values as it does the ratios.
    given.setdefault("clip_range_vf", given.get("clip_range"))
    engines = len(os.environ.get("DIAMBRA_ENVS", "").split()) or 1
    config = _sections(given, options, "multiinputpolicy", engines, overrides)
    config["env"]["evaluation"] = {"num_envs": 0}
    if overrides.get(("env", "id"), DIAMBRA_ENV) == DIAMBRA_ENV:
        kwargs = {name: _table(rest.pop(name, None), name) for name in ("settings", "wrappers_settings")}
        config["env"] |= {"id": DIAMBRA_ENV, "kwargs": kwargs}
        # DIAMBRA's scaling wrapper fails under Gymnasium 1.4. Our normalizer and one-hot coding do its job.
        wrappers = kwargs["wrappers_settings"]
        config["ppo"]["normalize_observations"] = wrappers.pop("scale", False)
        for name in ("exclude_image_scaling", "process_discrete_binary"):
            wrappers.pop(name, None)
    config["train"] = {"total_steps": given.pop("time_steps", 1e6)}
    if str(given.get("model_checkpoint")) == "0":
        del given["model_checkpoint"]
    return config, next((f"in DIAMBRA's file, {notice}" for notice in _ignored([*rest, *given, *options])), None)


def _ignored(names: list[str]) -> list[str]:
    return [f"evopuffer ignores {', '.join(map(str, names))[:300]}"] if names else []


def _entry_for(data: Mapping[str, Any], env_id: Any) -> tuple[str, str]:
    """Return the env's id and the name of its entry: its own, or else that of another version, or the default."""
    names = [str(name) for name in data]
    if env_id is None and len(names) == 1 and names[0] not in ("default", "atari"):
        return names[0], names[0]
    if not isinstance(env_id, str):
        raise ConfigError("RL Zoo's file has an entry for each env; name one, as in `evopuffer train CartPole-v1`")
    bare_id = env_id.rpartition(":")[2]
    atari = ["atari"] if bare_id.startswith("ALE/") or "NoFrameskip-v" in bare_id else []
    versions = [name for name in names if re.sub(r"-v\d+$", "", name) == re.sub(r"-v\d+$", "", bare_id)]
    for name in (env_id, bare_id, *atari, *sorted(versions, reverse=True), "default"):
        if name in data:
            return env_id, name
    raise ConfigError(
        f"RL Zoo's file has no entry for '{env_id}', and none called default.{suggestion(bare_id, names)}"
    )


def _sections(given: Table, options: Table, policy: str, envs: int, overrides: Overrides) -> Table:
    """Return one agent on SB3's PPO. If the overrides ask for a population, its members split the envs."""
    size = _checked(Count, "population.size", overrides.get(("population", "size"), 1))
    ppo = {ours: _schedule(given.pop(theirs, default)) for theirs, (ours, default) in _PPO.items()}
    ppo |= PLAIN_PPO | {"normalize_observations": False, "normalize_rewards": False, "bootstrap_truncation": True}
    # Our value loss is half the squared error, and SB3 stops an update at 1.5 times its target.
    ppo["value_coef"] = 2 * _checked(NonNegative, "vf_coef", given.pop("vf_coef", 0.5))
    target = given.pop("target_kl", None)
    ppo["target_kl"] = target and 1.5 * _checked(NonNegative, "target_kl", target)
    network, has_sde = _network(options, policy), bool(given.get("use_sde"))
    if has_sde:
        # evopuffer's own correlated noise stands in for gSDE, whose deviation is in other units.
        del ppo["noise_correlation"]
        network["log_std_init"] = "auto" if "log_std_init" in options else _DEFAULT_SDE_LOG_STD
    elif "log_std_init" in options:
        network["log_std_init"] = options.pop("log_std_init")
    for table, name, ours in (
        (given, "use_sde", False),
        (given, "normalize_advantage", True),
        (options, "ortho_init", True),
    ):
        if table.get(name) is ours:
            del table[name]
    layout = "flat" if policy.startswith("mlp") else "auto"
    island = PopulationConfig().islands(size)[0]
    env = {
        "num_envs": max(envs // len(island), 1),
        "action_bounds": "rescale" if has_sde else "clip",
        "image_layout": layout,
    }
    return {"env": env, "population": {"size": size}, "network": network, "ppo": ppo}


def _network(options: Table, policy: str) -> Table:
    network: Table = dict(PLAIN_NETWORK)
    if policy.startswith("cnn"):
        network |= {"convolutions": _NATURE_CNN, "latent": 512}
    if "lstm" in policy:
        network |= {"recurrent": "lstm", "lstm_size": options.pop("lstm_hidden_size", 256)}
    layers = options.pop("net_arch", [] if policy.startswith("cnn") else [64, 64])
    # Before SB3 1.8 the table was the last item of a list, after any shared layers.
    if isinstance(layers, list) and layers and isinstance(layers[-1], dict):
        layers = {
            part: [*layers[:-1], *widths] if isinstance(widths, list) else widths for part, widths in layers[-1].items()
        }
    if isinstance(layers, dict):
        network |= {"hidden": layers.get("pi", []), "critic_hidden": layers.get("vf", [])}
    else:
        network["hidden"] = layers
    if (activation := str(options.get("activation_fn")).rpartition(".")[2]) in ACTIVATION_BY_CLASS_NAME:
        network["activation"] = activation
        del options["activation_fn"]
    return network


def _normalization(given: Table) -> Table:
    value = _parsed(given.pop("normalize", False), "normalize")
    options = value if isinstance(value, dict) else {"norm_obs": value, "norm_reward": value}
    names = {"normalize_observations": "norm_obs", "normalize_rewards": "norm_reward"}
    settings = {ours: options.pop(theirs, True) for ours, theirs in names.items()}
    given.update({f"normalize.{name}": None for name in options})
    return settings


def _wrappers(given: Table) -> list[Any]:
    listed, stack, wrappers = given.pop("env_wrapper", None) or [], given.pop("frame_stack", 1), list[Any]()
    for entry in listed if isinstance(listed, list) else [listed]:
        path, value = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
        name, arguments = str(path).rpartition(".")[2], _table(value, str(path))
        if name == "AtariWrapper":
            arguments = {_ATARI_ARGUMENTS.get(key, key): value for key, value in arguments.items()}
            wrappers.append({"atari": {"stack": stack, "end_at_lost_life": True} | arguments})
            stack = 1
        elif name in _WRAPPERS:
            ours, argument, default = _WRAPPERS[name]
            wrappers.append({ours: arguments.get(argument, default)})
        else:
            wrappers.append(entry)
    return wrappers if stack == 1 else [*wrappers, {"frame_stack": stack}]


def _schedule(value: Any) -> Any:
    return [value.removeprefix("lin_"), 0] if isinstance(value, str) and value.startswith("lin_") else value


def _checked(kind: Any, name: str, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        number = "a whole number above 0" if kind is Count else "a number of 0 or more"
        raise ConfigError(f"{name} should be {number}, not {str(value)[:40]!r}") from None


def _table(value: Any, name: str) -> Table:
    if not isinstance(table := {} if value is None else _parsed(value, name), Mapping):
        raise ConfigError(f"{name} should be a section of keys and values, not {str(value)[:40]!r}")
    return dict(table)


def _parsed(value: Any, name: str) -> Any:
    """Read text such as `dict(net_arch=[64], activation_fn=nn.ReLU)`. Whatever is no literal stays text."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {keyword.arg: read(keyword.value) for keyword in node.keywords}
        if isinstance(node, ast.Dict):
            return {str(key and read(key)): read(item) for key, item in zip(node.keys, node.values, strict=True)}
        if isinstance(node, ast.List | ast.Tuple):
            return [read(item) for item in node.elts]
        return ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else ast.unparse(node)

    if not isinstance(value, str):
        return dict(value) if isinstance(value, Mapping) else value
    if len(value) > _LONGEST_EXPRESSION:
        raise ConfigError(f"{name} is longer than the limit of {_LONGEST_EXPRESSION:,} characters")
    try:
        return read(ast.parse(" ".join(value.split()), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise ConfigError(f"{name} should be like dict(key=value), not {value[:60]!r}") from None
