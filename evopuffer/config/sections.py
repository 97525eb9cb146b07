"""The `env`, `agents`, `network`, `train` and `log` sections of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictBool, model_validator

from evopuffer.config.arguments import Arguments, given_under
from evopuffer.config.secrets import holds_secret
from evopuffer.config.values import (
    DERIVED,
    ActionScale,
    ActivationName,
    AutoOrBool,
    CodeName,
    Convolutions,
    Count,
    EmptyDictIfNull,
    Fraction,
    InitialLogStd,
    Integer,
    Nullable,
    Number,
    Positive,
    Section,
    Text,
    Threads,
    Width,
    Widths,
    Word,
    WordOrNone,
    Workers,
    Wrappers,
)

RANDOM = "random"
MOST_STEPS = 10**15
"""The largest budget of steps, which stands for none."""
_COMPETITIVE_ONLY = ("teams", "yardstick", "self_play", "pool_size", "mixed_play")

_Tracker = Annotated[
    Literal["wandb", "tensorboard", "aim", "clearml", "comet_ml", "dvclive", "mlflow", "swanlab", "trackio"], Word
]


class EvaluationConfig(Section):
    kwargs: Annotated[Arguments, given_under("env.evaluation.kwargs", by_name=True)] = Field(default_factory=dict)
    """Added to `env.kwargs` in the score, `evaluate` and `make_env`, and without `env.validation` in the pick."""
    wrappers: Annotated[Wrappers | None, Nullable, given_under("env.evaluation.wrappers")] = None
    """The wrappers that replace `env.wrappers` in evaluation. `null` keeps the training wrappers."""
    num_envs: Annotated[Annotated[Integer, Field(ge=0, le=65_536)] | None, Nullable, DERIVED] = None
    """Evaluation envs per member: 8 if pooled members split theirs, else `null`, for as many. 0 uses training envs."""

    @model_validator(mode="after")
    def _has_envs_to_change(self) -> Self:
        if self.num_envs == 0 and (self.kwargs or self.wrappers is not None):
            raise ValueError("num_envs is 0, so evaluation uses the training envs, and cannot have kwargs or wrappers")
        return self


class ValidationConfig(Section):
    kwargs: Annotated[Arguments, given_under("env.validation.kwargs", by_name=True)] = Field(default_factory=dict)
    """Added to `env.kwargs` in [validation](objectives.md#validation), which chooses the winner among checkpoints."""
    wrappers: Annotated[Wrappers | None, Nullable, given_under("env.validation.wrappers")] = None
    """The wrappers that replace `env.wrappers` in validation. `null` keeps the training wrappers."""
    episodes: Annotated[Count | None, Nullable] = None
    """Episodes in each validation. `null` is as many as fit in 1% of the budget or 5,000 steps, from 4 to 128."""

    @property
    def is_used(self) -> bool:
        return bool(self.kwargs or self.wrappers is not None or self.episodes)


class EnvConfig(Section):
    id: CodeName
    """A Gymnasium id, `module:Id-v0`, `file.py:Class`, a PettingZoo module or `native/cartpole`; [more](envs.md)."""
    kwargs: Annotated[Arguments, given_under("env.kwargs", by_name=True)] = Field(default_factory=dict)
    """Arguments of the env's constructor."""
    backend: Annotated[Literal["gymnasium", "envpool", "torch", "jax"], Word, DERIVED] = "gymnasium"
    """`gymnasium`, `envpool`, or for [device envs](speed.md#device-envs) `torch` or `jax`. `auto` reads the id."""
    wrappers: Annotated[Wrappers, given_under("env.wrappers")] = Field(default_factory=list)
    """The wrappers around each env, innermost first; see [envs.md](envs.md#wrappers)."""
    action_bounds: Annotated[Literal["rescale", "clip", "tanh"], Word] = "rescale"
    """How a Box of actions is kept within finite bounds: `rescale` from [-1, 1] and clip, only `clip`, or `tanh`."""
    action_scale: Annotated[ActionScale, DERIVED] = "auto"
    """How far from 0 a Box's actions are [explored](learner.md#action-bounds). `null` is the whole range."""
    action_mask: Annotated[Literal["auto", "observation", "info", "method", "none"], WordOrNone] = "auto"
    """Where the env gives its action mask: `observation`, `info`, `method` or `none`. `auto` detects it."""
    image_layout: Annotated[Literal["auto", "channels_first", "channels_last", "flat"], Word] = "auto"
    """`channels_first` or `channels_last` treats every Box of 3 or 4 axes as an image. `flat` treats none as one."""
    num_envs: Annotated[Count, Field(le=65_536), DERIVED] = 2
    """Env copies per member. With `auto`, an island's members split 8, and get at least 2. A device env has more."""
    surplus_envs: Annotated[Integer, Field(ge=0, le=65_536)] = 0
    """Extra env copies per member. A rollout then takes steps from whichever envs are ready, and is not repeatable."""
    workers: Workers = "auto"
    """Processes that step the envs. 0 steps them in the trainer's process; `auto` measures the env."""
    timeout: Positive = 600
    """Seconds that building, resetting or stepping the envs may take before the run ends."""
    restarts: Annotated[Integer, Field(ge=0)] = 0
    """How many times, in each trainer process, a worker that raised, died or hung is replaced before the run ends."""
    reset_each_generation: StrictBool = False
    """Start every generation on fresh episodes."""
    evaluation: EvaluationConfig = EvaluationConfig()
    validation: ValidationConfig = ValidationConfig()

    @property
    def is_on_device(self) -> bool:
        return self.backend in ("torch", "jax")

    @property
    def fixed_action_scale(self) -> float | None:
        """A new run resolves `auto` once it has its env. Until then it is the whole range."""
        return None if self.action_scale == "auto" else self.action_scale

    @property
    def least_workers(self) -> int:
        return 2 if self.surplus_envs else 1 if self.restarts else 0

    @property
    def evaluates_on_training_envs(self) -> bool:
        return self.evaluation.num_envs == 0

    @property
    def resets_between_generations(self) -> bool:
        return self.reset_each_generation or self.evaluates_on_training_envs

    def for_evaluation(self) -> Self:
        return self._changed_by(self.evaluation)

    def for_validation(self) -> Self:
        return self._changed_by(self.validation)

    def _changed_by(self, changes: EvaluationConfig | ValidationConfig) -> Self:
        wrappers = self.wrappers if changes.wrappers is None else changes.wrappers
        return self.model_copy(update={"kwargs": self.kwargs | changes.kwargs, "wrappers": wrappers})

    @model_validator(mode="after")
    def _has_envs_to_validate_on(self) -> Self:
        if self.validation.is_used and self.evaluates_on_training_envs:
            raise ValueError("validation needs envs of its own, so evaluation.num_envs cannot be 0")
        return self

    @model_validator(mode="after")
    def _can_scale_actions(self) -> Self:
        if self.fixed_action_scale and self.action_bounds != "rescale":
            raise ValueError(f"action_scale needs action_bounds to be rescale, not {self.action_bounds}")
        return self

    @model_validator(mode="after")
    def _has_the_workers_it_needs(self) -> Self:
        if self.workers != "auto" and self.workers < self.least_workers:
            setting = "surplus_envs" if self.surplus_envs else "restarts"
            raise ValueError(f"{setting} needs workers to be auto, or {self.least_workers} or more")
        return self


def _names(value: Any) -> Any:
    """Split text at its commas. A name may contain spaces."""
    if value is None:
        return []
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    """Split text at its commas and spaces."""
    return value.replace(",", " ").split() if isinstance(value, str) else _names(value)


_Keys = Annotated[
    list[Text], Field(max_length=32), BeforeValidator(_names), AfterValidator(lambda keys: list(dict.fromkeys(keys)))
]
_AgentSets = Annotated[dict[Text, Annotated[list[Text], BeforeValidator(_names)]], EmptyDictIfNull]


class AgentsConfig(Section):
    sharing: Annotated[Literal["groups", "all", "none"], WordOrNone] = "groups"
    """Who shares a network: `groups` of agents, `all` of them, or `none`. See [multi_agent.md](multi_agent.md)."""
    groups: _AgentSets = Field(default_factory=dict)
    """Each group's agents, by name or by a pattern such as `archer_*`. The rest are grouped by name and spaces."""
    central_critic: StrictBool = False
    """Whether critics also read the env's global `state()`. Actors never do."""
    mode: Annotated[Literal["cooperative", "competitive"], Word] = "cooperative"
    """A `cooperative` member plays every agent. A `competitive` one plays a team against other members."""
    reduce: Annotated[Literal["sum", "mean", "min", "max"], Word] = "sum"
    """How the agents' returns are combined into their team's return."""
    teams: _AgentSets = Field(default_factory=dict)
    """In competition, each team's agents. By default, agents with a common name form a team, or else each is one."""
    yardstick: Annotated[CodeName | None, Nullable] = None
    """In competition, a fixed opponent: `random` or `file.py:function`. The return against it replaces the rating."""
    self_play: Fraction = 1
    """In competition, the fraction of training games in which a member plays every team."""
    mixed_play: Annotated[StrictBool, DERIVED] = False
    """In competition, whether the policy [samples its actions](multi_agent.md#mixed-play). `auto` tries the game."""
    pool_size: Annotated[Count, Field(le=256)] = 8
    """In competition, how many past winners are kept as opponents."""

    @property
    def competes(self) -> bool:
        return self.mode == "competitive"

    @property
    def is_rated(self) -> bool:
        return self.competes and self.yardstick is None

    @model_validator(mode="after")
    def _all_take_effect(self) -> Self:
        if self.groups and self.sharing != "groups":
            raise ValueError(f"groups are given, so sharing should be groups, not {self.sharing}")
        for name in self.model_dump(exclude_defaults=True):
            if name in _COMPETITIVE_ONLY and not self.competes:
                raise ValueError(f"{name} does nothing unless mode is competitive")
        return self


class NetworkConfig(Section):
    hidden: Widths = Field(default_factory=lambda: [64, 64])
    """Initial widths of the actor's hidden layers. After a CNN, an LSTM or an encoder, this may be `[]`."""
    critic_hidden: Annotated[Widths | None, Nullable] = None
    """Widths of the critic's hidden layers. `null` copies `hidden`."""
    activation: ActivationName = "tanh"
    """The activation of the hidden layers: `tanh` or `relu`."""
    first_layer_init: Annotated[Literal["fan_in", "orthogonal"], Word] = "fan_in"
    """How the weights that read the observation [start](learner.md#defaults), in a network with no trunk."""
    log_std_init: InitialLogStd = "auto"
    """Initial log standard deviation of continuous actions. `auto` [follows their number](learner.md#exploration)."""
    convolutions: Annotated[Convolutions | None, Nullable] = None
    """Each CNN layer's `[channels, kernel, stride]`, with an optional padding. `null` chooses them by image size."""
    latent: Width = 256
    """Width of the layer after the convolutions."""
    recurrent: Annotated[Literal["none", "lstm"], WordOrNone] = "none"
    """`lstm` puts an LSTM before the hidden layers."""
    lstm_size: Width = 64
    """Initial number of units in the LSTM."""
    frame_stack: Annotated[Count, Field(le=64)] = 1
    """The policy [reads this many observations](learner.md#frame-stacks-and-held-actions), and the actions between."""
    action_repeat: Annotated[Count, Field(le=256)] = 1
    """The policy holds each action for this many env steps. `ppo.gamma` then discounts each of its decisions."""
    shared: AutoOrBool = "auto"
    """Whether actor and critic share the trunk before their hidden layers. `auto` shares it for images."""
    encoder: Annotated[CodeName | None, Nullable] = None
    """`module:Class` or `file.py:Class` of your own `nn.Module`; see [learner.md](learner.md#your-own-encoder)."""
    encoder_kwargs: Annotated[Arguments, given_under("network.encoder_kwargs", by_name=True)] = Field(
        default_factory=dict
    )
    """Arguments of the encoder's constructor, after the observation space."""
    critic_only: _Keys = Field(default_factory=list)
    """Keys of a `Dict` observation that [only the critic reads](learner.md#privileged-observations)."""


class ImitationConfig(Section):
    expert: Annotated[CodeName | None, Nullable] = None
    """`file.py:function` from an observation to an action, which is [cloned](starting.md#from-a-rule) at the start."""
    dataset: Annotated[Text | None, Nullable] = None
    """The id of a local Minari dataset whose actions are cloned, in place of an expert's."""
    steps: Annotated[Count, Field(ge=100)] = 20_000
    """Env steps on which the expert is asked, besides `train.total_steps`, or the most steps drawn from the dataset."""

    @property
    def source(self) -> str | None:
        return self.expert or self.dataset

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.expert and self.dataset:
            raise ValueError("give either an expert or a dataset")
        return self


class TrainConfig(Section):
    total_steps: Annotated[Integer, Field(ge=1, le=MOST_STEPS), DERIVED] = 1_000_000
    """Env steps of all members, with those spent on fitness. `auto` is 1,000,000, or no limit with `max_seconds`."""
    max_seconds: Annotated[Positive | None, Nullable] = None
    """A [time limit](objectives.md#stopping-early) for the run, which includes its final evaluation."""
    target_fitness: Annotated[Number | None, Nullable] = None
    """Stop once the best member is [confirmed](objectives.md#stopping-early) to reach this."""
    stop_after_plateau: Annotated[Annotated[Integer, Field(ge=1, le=MOST_STEPS)] | None, Nullable] = None
    """Stop after this many env steps [without a clear gain](objectives.md#stopping-early)."""
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """The seed from which every random stream is derived."""
    engine: Annotated[Literal["auto", "fused", "stacked"], Word] = "auto"
    """The engine that runs the networks. `auto` is `fused` for MLPs and LSTMs on the CPU, and otherwise `stacked`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$"), Word] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU [where it should be faster](speed.md#gpus)."""
    precision: Annotated[Literal["auto", "float32", "bf16"], Word] = "auto"
    """Precision of the networks. `auto` is `bf16` under `accelerate launch --mixed_precision bf16`, else `float32`."""
    compression: Annotated[Literal["none", "zstd", "lz4"], WordOrNone] = "none"
    """`zstd` or `lz4` compresses the images of a rollout, without loss."""
    memory_gb: Annotated[Positive | None, Nullable] = None
    """A run that could need more GB than this in one process is refused. `null` is the process's part of the RAM."""
    threads: Threads = "auto"
    """Threads for learning, per process. `auto` is one for each core that is allotted to the process."""
    run_dir: Annotated[Text | None, Nullable] = None
    """A new or empty folder for the results. `null` makes one under `runs/`."""
    checkpoint_every: Count = 1
    """Generations between checkpoints."""
    checkpoint_seconds: Positive = 300
    """A checkpoint is also saved after this long without one, in mid-generation if need be."""
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3
    """How many recent checkpoints are kept, besides the best and the winner's. At least 2, for a fallback."""
    warm_start: Annotated[Text | None, Nullable] = None
    """What to [start from](starting.md#warm-starts): a run's folder or checkpoint, a policy file or an SB3 model."""
    warm_start_from: Annotated[Literal["population", "winner"], Word] = "population"
    """`population` starts each island from another of the old run's members, and `winner` all from its best."""
    extra_loss: Annotated[CodeName | None, Nullable] = None
    """`file.py:function` that gives [a loss term of your own](learner.md#your-own-loss), on the stacked engine."""

    @property
    def has_only_a_time_limit(self) -> bool:
        return self.max_seconds is not None and not self.has_typed("total_steps")

    @property
    def starts_from_sb3(self) -> bool:
        return str(self.warm_start).lower().endswith(".zip")

    @property
    def starts_from_file(self) -> bool:
        """Whether the warm start is from one policy, with no optimizer state."""
        return self.starts_from_sb3 or str(self.warm_start).lower().endswith(".safetensors")


def _without_secrets(options: Any) -> Any:
    for key, value in options.items():
        if isinstance(value, dict):
            _without_secrets(value)
        if holds_secret(key, value):
            raise ValueError(f"'{key}' would be saved with the run; log in with the tracker's own tool or variable")
    return options


class LogConfig(Section):
    info_keys: _Keys = Field(default_factory=list)
    """Entries of `info` to [log](runs.md#your-own-metrics), each as the mean over episodes of its last value."""
    trackers: Annotated[list[_Tracker], BeforeValidator(_words)] = Field(default_factory=list)
    """Where to log: `wandb`, `tensorboard` or another Accelerate tracker; see [runs.md](runs.md#trackers)."""
    project: Text = "evopuffer"
    """The project name under which the trackers file the run."""
    options: Annotated[dict[_Tracker, dict[str, JsonValue]], AfterValidator(_without_secrets)] = Field(
        default_factory=dict
    )
    """Each tracker's start-up arguments, such as `wandb: {entity: my-team}`. API keys and other secrets are refused."""
    timeout: Positive = 60
    """Seconds that a finished run waits for its trackers."""
