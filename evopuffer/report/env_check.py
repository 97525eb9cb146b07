"""Run `evopuffer check`: describe an env, validate it, time it, and print recommended settings."""

from gymnasium import Space, spaces
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evopuffer.config.names import short_name
from evopuffer.config.resolver import resolve
from evopuffer.config.schema import Config
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import EnvAdapter, round_up_to_multiple
from evopuffer.envs.check import ZERO_SUM, check_at_length, is_zero_sum, try_env_genes, try_stages
from evopuffer.envs.findings import Finding, has_stalls
from evopuffer.envs.lookup import Adapters, find_adapters, shared_instance
from evopuffer.envs.random_play import Probe, random_play
from evopuffer.envs.spaces.actions import MASK_KEY, MASK_METHOD
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.envs.spaces.observations import Field, ImageField
from evopuffer.envs.spaces.structure import leaves, path_name
from evopuffer.errors import ConfigError
from evopuffer.machine import usable_cores
from evopuffer.networks.spec import PARTS, NetworkSpec, templates_for
from evopuffer.report.formatting import agent_lines, listed
from evopuffer.report.terminal import text_console
from evopuffer.run.cluster import Cluster
from evopuffer.run.devices import choose_device
from evopuffer.run.env_facts import kind_of_env
from evopuffer.run.memory import MemoryPlanner
from evopuffer.text import escape_controls

_MEASURE_SECONDS = 1.0
_MOST_ENVS = 64

# An env that takes this long over its start and first steps, or has this many inputs, is timed on fewer copies.
_EXPENSIVE_SECONDS = 1.0
_WIDE_ROW = 100_000

# A smaller speedup from workers than this is within timing noise.
_MIN_WORKER_SPEEDUP = 1.15
_MASKS = {"observation": f"observation['{MASK_KEY}']", "info": f"info['{MASK_KEY}']", "method": f"{MASK_METHOD}()"}
_BOUNDS = {"rescale": "rescaled to the bounds", "clip": "clipped to the bounds", "tanh": "squashed into the bounds"}
Line = tuple[str | Text, ...]


def check_env(typed: Config) -> None:
    """Print the report. A problem that would end a run is raised, and one that is only suspect is a warning."""
    config = resolve(typed)
    device = choose_device(config, Cluster(), {}).name if config.env.is_on_device else "cpu"
    with shared_instance(config.env, config.population.size, device) as instance:
        adapters = find_adapters(config, instance=instance)
        _print_report(resolve(typed, kind_of_env(config, adapters.training, Cluster())), adapters)


def _print_report(config: Config, adapters: Adapters) -> None:
    console = text_console()
    env = config.env
    try_stages(config, adapters)
    try_env_genes(config, adapters.training)
    adapter = adapters.training
    instance_envs = adapter.rows_per_instance // adapter.agent_spec.size
    console.print(
        escape_controls(short_name(env.id)) + f", {instance_envs} envs at a time" * (instance_envs > 1), style="bold"
    )
    _describe(console, config, adapter.agent_spec)

    probe, findings = check_at_length(config, adapter)
    is_expensive = (
        probe.start_seconds + sum(probe.step_seconds[:200]) > _EXPENSIVE_SECONDS
        or adapter.agent_spec.first_codecs.row_size > _WIDE_ROW
    )
    cores = len(usable_cores())
    if adapter.agent_spec.is_multi_agent and not config.agents.competes and is_zero_sum(adapter, config):
        findings.append(Finding("agents", "warning", ZERO_SUM))
    if stages := len(config.curriculum.resolved_stages()):
        findings.append(Finding("stages", "ok", f"all {stages} start and step; the rest is of stage 0"))
    try:
        MemoryPlanner(templates_for(config.network, adapter.agent_spec), adapter, 1, cores, 0).check(config, 1, None)
    except ConfigError as error:
        # Only a warning, since the run may be meant for a larger machine.
        findings.append(Finding("memory", "warning", str(error)))
    _section(console, "Checks", [(finding.subject, _verdict(finding), finding.text) for finding in findings])

    num_envs = config.population.size * env.num_envs
    if not env.is_on_device:
        num_envs = min(num_envs, 2 * cores if is_expensive else max(_MOST_ENVS, 2 * cores))
    rates = _step_rates(adapter, num_envs, env, cores)
    lines: list[Line] = [(f"{count} workers" if count else "serial", f"{rate:,.0f}") for count, rate in rates.items()]
    _section(console, f"Steps per second, {max(num_envs, instance_envs)} envs at random", lines)
    _section(console, "Recommended", _advice(config, adapter, probe, rates))


def _verdict(finding: Finding) -> Text:
    return Text("ok", "green") if finding.level == "ok" else Text("warning", "yellow")


def _describe(console: Console, config: Config, agent_spec: AgentSpec) -> None:
    for line in agent_lines(agent_spec):
        console.print(escape_controls(line))
    templates = templates_for(config.network, agent_spec)
    shown = set()
    for group, codecs in agent_spec.codecs.items():
        if group in shown:
            continue
        alike = [other for other, other_codecs in agent_spec.codecs.items() if not codecs.difference(other_codecs)]
        shown.update(alike)
        title_suffix = f" of {listed(alike)}" * agent_spec.is_multi_agent
        observations = codecs.observations
        inputs = [
            *map(_image_line, observations.image_fields),
            *(_vector_line(field, config, codecs.critic_only) for field in observations.fields),
        ]
        inputs += [("state()", "", f"{codecs.state_size:,} inputs, for the critic")] * bool(codecs.state_size)
        _section(console, f"Observations{title_suffix}", inputs)
        _section(console, f"Actions{title_suffix}", _actions(codecs))
        _section(console, f"Network{title_suffix} at the start", _network(templates[group].spec))


def _section(console: Console, title: str, lines: list[Line]) -> None:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for _ in lines[0]:
        table.add_column(overflow="fold")
    for line in lines:
        table.add_row(*(escape_controls(cell) if isinstance(cell, str) else cell for cell in line))
    console.print(f"\n{escape_controls(title)}", style="bold")
    console.print(table)


def _vector_line(field: Field, config: Config, critic_only: tuple[str, ...]) -> Line:
    is_standardized = isinstance(field.space, spaces.Box) and config.ppo.normalize_observations
    how = "one-hot" if field.one_hot else "standardized" if is_standardized else "as given"
    how += ", for the critic" * bool(field.path and field.path[0] in critic_only)
    return field.name, _brief(field.space), f"{field.size:,} input{'s' * (field.size > 1)}, {how}"


def _image_line(field: ImageField) -> Line:
    image, order = field.image, "last" if field.channels_last else "first"
    how = f"image of {image.height} by {image.width}, {image.channels} channel{'s' * (image.channels > 1)} {order}"
    return field.name, _brief(field.space), how


def _actions(codecs: Codecs) -> list[Line]:
    lines: list[Line] = []
    for path, leaf in leaves(codecs.actions.space):
        how = f"Gaussian, {_BOUNDS[codecs.actions.bounds]}" if isinstance(leaf, spaces.Box) else "categorical"
        lines.append((path_name("action", path), _brief(leaf), how))
    return lines + ([("mask", _MASKS[codecs.mask_origin], "")] if codecs.mask_size else [])


def _network(spec: NetworkSpec) -> list[Line]:
    lines: list[Line] = []
    if trunk := spec.trunk:
        for image in range(len(trunk.convs)):
            lines.append(
                ("convolutions", " > ".join("x".join(map(str, shape)) for shape in trunk.feature_map_shapes(image)))
            )
        sizes = {"encoder": trunk.encoder.outputs if trunk.encoder else 0, "latent": trunk.latent, "LSTM": trunk.lstm}
        lines += [(name, f"{size:,}") for name, size in sizes.items() if size]
        lines.append(("these are", "shared" if trunk.shared else "separate for actor and critic"))
    for part in PARTS:
        widths = [inputs for inputs, _ in spec.layers(part)[:1]] + [outputs for _, outputs in spec.layers(part)]
        lines.append((part, " > ".join(f"{width:,}" for width in widths) or "the encoder's own logits"))
    return [*lines, ("in all", f"{spec.parameter_count:,} weights")]


def _brief(space: Space[object]) -> str:
    shown = str(space)
    return shown if len(shown) < 30 and "\n" not in shown else f"{type(space).__name__} {space.shape} {space.dtype}"


def _step_rates(adapter: EnvAdapter, num_envs: int, config: EnvConfig, cores: int) -> dict[int, float]:
    """Return the env steps per second under random actions, by number of workers."""
    rates = {}
    for workers in (0, max(cores, 2)) if not config.is_on_device else (0,):
        with random_play(adapter, num_envs, config.timeout, workers, cores) as play:
            rates[workers] = play.steps_per_second(_MEASURE_SECONDS)
    return rates


def _advice(config: Config, adapter: EnvAdapter, probe: Probe, rates: dict[int, float]) -> list[Line]:
    workers = max(rates, key=lambda count: rates[count] / (_MIN_WORKER_SPEEDUP if count else 1))
    why = f"{rates[workers] / rates[0]:.1f} times serial" if workers else "workers gain nothing here"
    lines: list[Line] = [] if config.env.is_on_device else [(f"--env.workers {workers}", why)]
    if has_stalls(probe) and adapter.rows_per_instance == 1 and not config.env.is_on_device:
        lines = lines if workers else [("--env.workers 2", "surplus envs need two workers or more")]
        lines.append((f"--env.surplus_envs {config.env.num_envs}", "a few slow steps take much of the time"))
    if not probe.lengths and not adapter.time_limit:
        lines.append(("--fitness.max_episode_steps 1000", "or however long it takes to judge a policy"))
    if config.env.num_envs % (instance_envs := adapter.rows_per_instance // adapter.agent_spec.size):
        lines.append((f"--env.num_envs {round_up_to_multiple(config.env.num_envs, instance_envs)}", "whole batches"))
    seconds = config.train.total_steps / rates[workers]
    duration = (
        f"{seconds:,.0f} s" if 1 <= seconds < 600 else "under a second" if seconds < 1 else f"{seconds / 60:,.0f} min"
    )
    return [*lines, (f"--train.total_steps {config.train.total_steps}", f"the env alone will take {duration}")]
