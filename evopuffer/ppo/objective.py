"""The gradient steps that both learners take, and the records that describe them.

For each minibatch, with ratio = exp(log_prob - old_log_prob) (Schulman et al., 2017):

    policy loss = -mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A))
    value loss  = mean(max((V - R)^2, (old_V + clip(V - old_V, -cv, cv) - R)^2)) / 2
    bound loss  = mean(sum over clipped dimensions of max(distance of the mean beyond a bound / std - 1, 0))
    loss        = policy loss + value_coef * value loss - entropy_coef * mean(entropy) + bound_coef * bound loss

Far beyond a bound, every sample is clipped to the same action, and no advantage could bring the mean back. The bound
loss does, and leaves std alone.

With a magnet, a slow copy of the policy, magnet_coef * (old_log_prob - the magnet's log_prob) is subtracted from each
standardized advantage A. That adds the gradient of the KL divergence from the magnet (Sokota et al., 2023), at the
policy from before the update.

A sample that is not chosen adds 0 to the sums behind the policy's losses, and is left out of the means of the logged
entropy, KL and clip fraction. Masked actions have a probability of 0.
A squashed Gaussian's log-probability and entropy both include log(1 - tanh(u)^2); the entropy has no
closed form, so it is estimated at the sample, as u = mean + std * z with z held fixed.

The update stops if mean(ratio - 1 - log(ratio)) exceeds `target_kl`, or if the gradient is not finite.
Otherwise the gradient of actor and critic together is clipped by its norm, and Adam takes a step. The
critic's MLP steps at `critic_lr_scale` times the learning rate.

Fitting a critic is the same update with the value loss alone. It changes only the weights that the actor does not
use, so a shared trunk stays as it is, and the gradient's norm is that of those weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.ppo import PPOConfig
from evopuffer.config.values import schedule_ends
from evopuffer.jit import routine
from evopuffer.networks.spec import Floats, NetworkSpec

Array = Any
"""A NumPy array, or in the torch learner a tensor."""
Indices = NDArray[np.int64]

BETA_1 = 0.9
BETA_2 = 0.999
ADAM_EPSILON = 1e-5
NORM_EPSILON = 1e-6
MASKED_LOGIT = -1e30
"""The logit of a masked action. It is finite, so that a probability of 0 times its logarithm is 0."""

# These many images of Atari's size, or other samples, go through a network at once. On a CPU, the activations of more
# would leave the cache. On a GPU, the limits only bound memory.
_IMAGES_AT_ONCE, _SAMPLES_AT_ONCE = {"cpu": 64, "gpu": 4096}, {"cpu": 4096, "gpu": 2**20}
_ATARI_BYTES = 4 * 84 * 84

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_FOUR = math.log(4)

STATISTICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")


class Settings(NamedTuple):
    """One network's hyperparameters for one update. A limit that is switched off is inf."""

    learning_rate: float
    clip_range: float
    value_clip_range: float
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    target_kl: float
    critic_lr_scale: float
    bound_coef: float = 0.0
    magnet_coef: float = 0.0


def settings_at(config: PPOConfig, progress: float) -> Settings:
    """Return the hyperparameters that a learner needs, at that point of their schedules."""

    def value(schedule: float | tuple[float, float] | None) -> float:
        if schedule is None:
            return math.inf
        start, end = schedule_ends(schedule)
        return start + (end - start) * progress

    return Settings._make(value(getattr(config, name)) for name in Settings._fields)


class Samples(NamedTuple):
    features: Array
    actions: Array
    masks: Array
    """[samples, logits], or no columns if nothing is masked."""
    chosen: Array
    """Whether the actor learns from the sample. It does not from a forced action, or from an LSTM's rejected step."""
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array


class Sequences(NamedTuple):
    """What an LSTM needs besides Samples."""

    states: Array
    """[samples, trunks, 2, units]: the LSTM's state before each sample."""
    uses_stored: Array
    """True where a sample does not follow the one before it, so that the LSTM starts from its entry in `states`."""
    length: int
    """`Batch.order` holds sequences of this many consecutive samples. Each one starts from its entry in `states`."""


@dataclass(frozen=True)
class Batch:
    """Minibatch i is the samples `order[bounds[i] : bounds[i + 1]]`; `order` runs through every epoch."""

    samples: Samples
    order: Array
    bounds: Indices
    settings: Settings
    sequences: Sequences | None = None
    pixels: Callable[[Array], Array] | None = None
    """With images, this returns the pixels of the samples at the given indices."""

    @property
    def sequence_length(self) -> int:
        return self.sequences.length if self.sequences else 1


@dataclass(frozen=True)
class Update:
    steps: int = 0
    diverged: bool = False
    totals: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(STATISTICS)))
    """The sum of each of STATISTICS over the gradient steps taken."""
    explained_variance: float = math.nan
    kept_fraction: float = math.nan
    """The fraction of the offered steps that the importance ratios kept."""


def samples_at_once(spec: NetworkSpec, on_cpu: bool) -> int:
    """Return the most samples, over all members, that the torch learner takes in one pass."""
    kind = "cpu" if on_cpu else "gpu"
    if not spec.images:
        return _SAMPLES_AT_ONCE[kind]
    return min(_SAMPLES_AT_ONCE[kind], _IMAGES_AT_ONCE[kind] * max(_ATARI_BYTES // spec.pixel_bytes, 1))


def bias_correction(beta: float, steps: NDArray[np.int64]) -> Floats:
    """Return Adam's 1 - beta^t. Learners then update it as a moving average of ones: c += (1 - beta) * (1 - c)."""
    # The floor avoids 0 / 0 for a weight that has not taken a step yet.
    return np.maximum(-np.expm1(np.log(beta) * steps), 1e-20).astype(np.float32)


@routine
def log_tanh_derivative(x: float) -> float:
    """Return log(1 - tanh(x)^2), in a form that holds where tanh rounds to 1."""
    return LOG_FOUR - 2 * abs(x) - 2 * math.log1p(math.exp(-2 * abs(x)))
