"""Every setting of a run. The descriptions here are the source of docs/config.md."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, StrictBool, model_validator

from evopuffer.config.agents import AgentsConfig
from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.config.genes import PPO_GENES, GenesConfig
from evopuffer.config.log import LogConfig
from evopuffer.config.replay import Change
from evopuffer.config.section import Section
from evopuffer.config.values import (
    ActivationName,
    CodeName,
    Convolutions,
    Count,
    Depth,
    EmptyIfNull,
    Epochs,
    Integer,
    NonNegative,
    Nullable,
    Number,
    Positive,
    Schedule,
    SequenceLength,
    Share,
    Sharing,
    Text,
    Threads,
    Width,
    Widths,
    Word,
    WordOrNone,
    Workers,
    Wrappers,
    schedule_ends,
)


class EvaluationConfig(Section):
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Added to `env.kwargs` for greedy episodes: picking the winner, its score, `evaluate` and `make_env`."""
    wrappers: Annotated[Wrappers | None, Nullable] = None
    """In place of `env.wrappers` for those episodes. `null` keeps them."""
    num_envs: Annotated[Annotated[Count, Field(le=65_536)] | None, Nullable] = None
    """Env copies per member for evaluation. `null` is `env.num_envs`."""


class EnvConfig(Section):
    id: CodeName
    """A Gymnasium id, `module:Id-v0`, `file.py:Class`, a PettingZoo module or `native/cartpole`; [more](envs.md)."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments of the env's constructor."""
    backend: Annotated[Literal["gymnasium", "envpool"], Word] = "gymnasium"
    """`envpool` takes the id, and `kwargs`, to be envpool's."""
    wrappers: Wrappers = Field(default_factory=list)
    """Put around each env, the first innermost; see [wrappers.md](wrappers.md)."""
    action_bounds: Annotated[Literal["rescale", "clip", "tanh"], Word] = "rescale"
    """How a Box of actions is kept within finite bounds: `rescale` from [-1, 1] and clip, only `clip`, or `tanh`."""
    action_mask: Annotated[Literal["auto", "observation", "info", "method", "none"], WordOrNone] = "auto"
    """Where the env says which actions are legal: `observation`, `info`, `method` or `none`. `auto` looks."""
    image_layout: Annotated[Literal["auto", "channels_first", "channels_last", "flat"], Word] = "auto"
    """`channels_first` or `channels_last` makes an image of every Box of 3 or 4 axes, and `flat` of none."""
    num_envs: Annotated[Count, Field(le=65_536)] = 8
    """Env copies per member."""
    surplus_envs: Annotated[Integer, Field(ge=0, le=65_536)] = 0
    """Further copies per member. A rollout then takes its steps from whichever are ready, and is not repeatable."""
    workers: Workers = "auto"
    """Processes that step the envs. 0 steps them in the trainer's process; `auto` measures the env."""
    timeout: Positive = 600
    """Seconds that building, resetting or stepping the envs may take before the run ends."""
    restarts: Annotated[Integer, Field(ge=0)] = 0
    """How many times, in each trainer process, a worker that raised, died or hung is replaced before the run ends."""
    reset_each_generation: StrictBool = False
    """Start every generation on fresh episodes."""
    evaluation: EvaluationConfig = EvaluationConfig()

    @property
    def least_workers(self) -> int:
        return 2 if self.surplus_envs else 1 if self.restarts else 0

    def for_evaluation(self) -> Self:
        wrappers = self.wrappers if self.evaluation.wrappers is None else self.evaluation.wrappers
        return self.model_copy(update={"kwargs": self.kwargs | self.evaluation.kwargs, "wrappers": wrappers})

    @model_validator(mode="after")
    def _has_the_workers_it_needs(self) -> Self:
        if self.workers != "auto" and self.workers < self.least_workers:
            setting = "surplus_envs" if self.surplus_envs else "restarts"
            raise ValueError(f"{setting} needs workers to be auto, or {self.least_workers} or more")
        return self


class PopulationConfig(Section):
    size: Annotated[Count, Field(le=1024)] = 8
    """Members at the start."""
    final_size: Count = 2
    """The tournament halves the population until this many are left; by default, no fewer than the processes."""

    @model_validator(mode="after")
    def _only_narrows(self) -> Self:
        if self.final_size <= self.size:
            return self
        if "final_size" in self.model_fields_set:
            raise ValueError(f"final_size ({self.final_size}) is larger than size ({self.size})")
        object.__setattr__(self, "final_size", self.size)
        return self


class NetworkConfig(Section):
    hidden: Widths = Field(default_factory=lambda: [64, 64])
    """Widths of the actor's hidden layers at the start. Behind a CNN, an LSTM or an encoder, `[]` will do."""
    critic_hidden: Annotated[Widths | None, Nullable] = None
    """Widths of the critic's hidden layers. `null` copies `hidden`."""
    activation: ActivationName = "tanh"
    """`tanh` or `relu`, in the hidden layers."""
    convolutions: Annotated[Convolutions | None, Nullable] = None
    """For images: a `[channels, kernel, stride]` for each layer, with an optional padding. `null` fits the image."""
    latent: Width = 256
    """Width of the layer after the convolutions."""
    recurrent: Annotated[Literal["none", "lstm"], WordOrNone] = "none"
    """`lstm` puts one before the hidden layers."""
    lstm_size: Width = 64
    """Its width at the start."""
    shared: Sharing = "auto"
    """Whether actor and critic share all that comes before their hidden layers. `auto` shares it for images."""
    encoder: Annotated[CodeName | None, Nullable] = None
    """`module:Class` or `file.py:Class` of your own `nn.Module`; see [networks.md](networks.md#your-own-encoder)."""
    encoder_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Its arguments, after the observation space."""


class PPOConfig(Section):
    learning_rate: Schedule = (2e-3, 0.0)
    """Adam's step size: a number, or `[start, end]` for a linear schedule over the run."""
    gamma: Share = 0.99
    """Discount factor."""
    gae_lambda: Share = 0.95
    """Trace decay of the advantage estimate."""
    horizon: Count = 128
    """Steps per env per rollout."""
    minibatch_size: Count = 128
    """Samples per gradient step, at most a whole rollout."""
    epochs: Epochs = 6
    """Passes over each rollout."""
    sequence_length: SequenceLength = 16
    """With an LSTM: how many steps in a row are learned from together, and so how far back a gradient reaches."""
    clip_range: Schedule = 0.2
    """How far the probability ratio may leave 1: a number or `[start, end]`."""
    value_clip_range: Annotated[Schedule | None, Nullable] = None
    """How far a value may move in one update: a number, `[start, end]`, or `null` for no limit."""
    entropy_coef: NonNegative = 1e-3
    """Weight of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """Weight of the value loss, which is half the squared error."""
    max_grad_norm: Annotated[Positive | None, Nullable] = 0.5
    """Limit on the norm of a member's whole gradient. `null` turns it off."""
    target_kl: Annotated[Positive | None, Nullable] = 0.05
    """A member's update stops at the first minibatch whose KL estimate exceeds this. `null` turns it off."""
    normalize_observations: StrictBool = True
    """Standardize Box observations by the member's running mean and variance."""
    normalize_rewards: StrictBool = True
    """Divide rewards by the running deviation of the member's discounted return."""

    def with_genes(self, genes: Mapping[str, float]) -> Self:
        """A gene takes its setting's place. For a schedule it is the start, and scales the end with it."""

        def setting(old: Any, gene: float) -> Any:
            return (gene, gene * old[1] / old[0]) if isinstance(old, tuple) else gene

        return self.model_copy(update={name: setting(getattr(self, name), gene) for name, gene in genes.items()})


class ArchitectureConfig(Section):
    rate: Share = 0.5
    """The share of children whose networks change shape."""
    min_width: Width = 16
    """Mutation narrows no layer below this, and widens first any hidden layer that starts below it."""
    max_width: Width = 256
    """Mutation widens no hidden layer or LSTM beyond this."""
    min_depth: Depth = 1
    """Mutation leaves at least this many hidden layers."""
    max_depth: Depth = 4
    """Mutation adds no hidden layer beyond this many."""
    min_channels: Width = 8
    """Mutation leaves a convolution at least this many channels."""
    max_channels: Width = 96
    """Mutation gives a convolution no more channels than this."""
    max_convolutions: Depth = 4
    """Mutation adds no convolution beyond this many."""
    max_kernel: Annotated[Count, Field(le=64)] = 6
    """Mutation grows no kernel beyond this."""
    max_latent: Width = 512
    """Mutation widens the latent layer no further than this."""

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        for name in ("width", "depth", "channels"):
            if (least := getattr(self, f"min_{name}")) > (most := getattr(self, f"max_{name}")):
                raise ValueError(f"min_{name} ({least}) is larger than max_{name} ({most})")
        return self


class WeightsConfig(Section):
    noise: Share = 0
    """Noise added to the weights of a child's actor, as a share of each layer's root mean square."""
    dormant: Annotated[Share, Field(lt=1)] = 0
    """A child's hidden units that vary less than this share of their layer's mean are made anew."""


class EvolutionConfig(Section):
    strategy: Annotated[Literal["tournament", "random_search", "none"], WordOrNone] = "tournament"
    """`random_search` trains the founders to the end, unchanged. Under `none` all of them have the config's values."""
    generations: Count = 20
    """About how many generations the budget is cut into. A [curriculum](curriculum.md#the-gate) raises the default."""
    tournament_size: Count = 2
    """A parent is the best of this many draws from the top half."""
    elites: Annotated[Integer, Field(ge=0)] = 1
    """The best members, which are never replaced."""
    replace_share: Share = 0.25
    """The worst share of the population, rounded up, that may be replaced after a generation."""
    noise_gate: NonNegative = 2.0
    """A member is replaced, or the leader deposed, only by one that is this many standard errors ahead."""
    patience: Annotated[Count | None, Nullable] = None
    """After this many generations without a birth, the means decide alone. `null` always waits for a clear gap."""
    gene_rate: Share = 0.4
    """Chance that each of a child's genes mutates. Above 0, at least one does."""
    shared_rollouts: Annotated[Integer, Field(ge=0, le=64)] = 3
    """Each member also learns from the rollouts of this many others. Only in a tournament, and only for MLPs."""
    max_cost: Annotated[Annotated[Number, Field(ge=1)] | None, Nullable] = 3
    """No mutation raises a member's [compute](evolution.md#compute) above this many times the config's."""
    schedule: Annotated[list[Change], Field(max_length=1000), EmptyIfNull] = Field(default_factory=list)
    """Under `none`: changes of genes and shape to [replay](evolution.md#the-winners-history)."""
    genes: GenesConfig = GenesConfig()
    architecture: ArchitectureConfig = ArchitectureConfig()
    weights: WeightsConfig = WeightsConfig()

    @model_validator(mode="after")
    def _schedule_can_be_followed(self) -> Self:
        if self.schedule and self.strategy != "none":
            raise ValueError(f"a schedule takes the place of a search, so strategy should be none, not {self.strategy}")
        for before, after in pairwise(self.schedule):
            if after.at < before.at:
                raise ValueError(f"the schedule goes back from {before.at:g} to {after.at:g}")
        return self


class FitnessConfig(Section):
    source: Annotated[Literal["training", "evaluation"], Word] = "training"
    """`training` episodes cost nothing more. `evaluation` plays greedy ones out of the budget."""
    info_key: Annotated[Text | None, Nullable] = None
    """Score an episode by this entry of `info`, such as `is_success`, in place of its return."""
    info_reduce: Annotated[Literal["last", "sum"], Word] = "last"
    """The `last` value that the episode gave, or the `sum` of all."""
    episodes: Count = 64
    """The most training episodes behind a fitness, rounded up to the same number from each env."""
    min_episodes: Count = 4
    """With fewer training episodes than this, evaluation episodes make up the difference."""
    evaluation_episodes: Count = 8
    """Under `source: evaluation`, the episodes of each member after each generation."""
    pick_episodes: Count = 16
    """Greedy episodes for each finalist, on shared seeds, that pick the winner."""
    target_episodes: Annotated[Count, Field(ge=2)] = 64
    """Fresh greedy episodes that confirm `train.target_fitness`, or as many as a tenth of the budget holds."""
    score_episodes: Count = 100
    """Greedy episodes on other seeds that give the winner's reported score."""
    max_episode_steps: Annotated[Count | None, Nullable] = None
    """Evaluation episodes are cut off here. `null` is the env's time limit, or 10,000 without one."""


class TrainConfig(Section):
    total_steps: Annotated[Integer, Field(ge=1, le=10**15)] = 1_000_000
    """Env steps summed over the population, including those spent on selection."""
    max_seconds: Annotated[Positive | None, Nullable] = None
    """Training also ends after this long. Schedules follow whichever of the two limits is nearer."""
    target_fitness: Annotated[Number | None, Nullable] = None
    """Stop once the best member is [confirmed](evolution.md#stopping-early) to reach this."""
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """The root of every random stream."""
    engine: Annotated[Literal["auto", "fused", "stacked"], Word] = "auto"
    """`auto` is `fused` for separate MLPs on the CPU, and otherwise `stacked`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$"), Word] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU, if there is one, for several processes or for `stacked`."""
    precision: Annotated[Literal["auto", "float32", "bf16"], Word] = "auto"
    """Of the networks' passes. `auto` is `bf16` under `accelerate launch --mixed_precision bf16`, else `float32`."""
    compression: Annotated[Literal["none", "zstd", "lz4"], WordOrNone] = "none"
    """`zstd` or `lz4` compresses the images of a rollout, without loss."""
    memory_gb: Annotated[Positive | None, Nullable] = None
    """A run that could need more in one process is refused. `null` is the process's share of the machine."""
    threads: Threads = "auto"
    """Threads for learning, per process. `auto` is one for each core of the process's share."""
    run_dir: Annotated[Text | None, Nullable] = None
    """A new or empty folder for the results. `null` makes one under `runs/`."""
    checkpoint_every: Count = 1
    """Generations between checkpoints."""
    checkpoint_seconds: Positive = 300
    """A checkpoint is also saved after this long without one, in mid-generation if need be."""
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3
    """How many of the latest are kept, besides the best. At least 2, so that there is one to fall back on."""
    warm_start: Annotated[Text | None, Nullable] = None
    """An old run's folder, or one of its checkpoints, whose members this run starts from."""
    warm_start_from: Annotated[Literal["population", "winner"], Word] = "population"
    """`population` takes all of its members, and `winner` only the best."""


class Config(Section):
    """The settings of a run. Only `env.id` has no default."""

    env: EnvConfig
    agents: AgentsConfig = AgentsConfig()
    population: PopulationConfig = PopulationConfig()
    network: NetworkConfig = NetworkConfig()
    ppo: PPOConfig = PPOConfig()
    evolution: EvolutionConfig = EvolutionConfig()
    fitness: FitnessConfig = FitnessConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    train: TrainConfig = TrainConfig()
    log: LogConfig = LogConfig()

    @property
    def horizons(self) -> list[int]:
        """Every horizon that a member may have, in ascending order."""
        evolution, gene = self.evolution, self.evolution.genes.horizon
        searched = (gene.choices or []) if evolution.strategy != "none" and not gene.frozen else []
        scheduled = [change.genes["horizon"] for change in evolution.schedule if "horizon" in change.genes]
        return sorted({self.ppo.horizon, *searched, *scheduled})

    @property
    def rollout_steps(self) -> int:
        """Env steps in one member's rollout. One with a shorter horizon than the longest learns in parts of it."""
        return self.env.num_envs * self.horizons[-1]

    @model_validator(mode="after")
    def _defaults_enter_given_ranges(self) -> Self:
        """Member 0 starts on the `ppo` values, and one left at its default must not defy a given range."""
        moved, genes = {}, self.evolution.genes
        for name in (genes.model_fields_set & genes.searched().keys() & set(PPO_GENES)) - self.ppo.model_fields_set:
            if (default := getattr(self.ppo, name)) is not None:
                moved[name] = getattr(genes, name).nearest(schedule_ends(default)[0])
        object.__setattr__(self, "ppo", self.ppo.with_genes(moved))
        return self

    @model_validator(mode="after")
    def _competition_can_be_judged(self) -> Self:
        if self.agents.competes and self.fitness.source == "training":
            if "source" in self.fitness.model_fields_set:
                raise ValueError(
                    "in competition, training games say little of skill; fitness.source should be evaluation"
                )
            # A game that is won or lost says less than a return does.
            more = {"evaluation_episodes": 64, "pick_episodes": 256}
            given = self.fitness.model_dump(exclude_unset=True)
            object.__setattr__(self, "fitness", FitnessConfig.model_validate(more | given | {"source": "evaluation"}))
        stages = self.curriculum.course()
        levels = {
            "train.target_fitness": self.train.target_fitness is not None,
            "fitness.info_key": self.fitness.info_key,
            "a curriculum's gate": any((stage.threshold, stage.demote_below) != (None, None) for stage in stages),
        }
        for setting in filter(levels.get, levels) if self.agents.is_rated else ():
            raise ValueError(f"a rating only compares members, so {setting} needs agents.yardstick, such as random")
        return self

    @model_validator(mode="after")
    def _genes_can_take_effect(self) -> Self:
        for shorter, longer in pairwise(self.horizons):
            if longer % shorter:
                raise ValueError(
                    "ppo.horizon and the values of evolution.genes.horizon should each divide the next, "
                    f"and {shorter} does not divide {longer}"
                )
        if len(self.horizons) > 1 and self.env.surplus_envs:
            raise ValueError("evolution.genes.horizon needs envs that step together, so env.surplus_envs should be 0")
        genes = self.evolution.genes
        if not genes.sequence_length.frozen and self.network.recurrent == "none":
            raise ValueError("evolution.genes.sequence_length does nothing unless network.recurrent is lstm")
        if not self.network.hidden and genes.width.frozen != genes.depth.frozen:
            raise ValueError("network.hidden is empty, so evolution.genes.width and depth are searched both or neither")
        return self
