"""One agent's PPO update in ordinary PyTorch: the reference that both learners are tested against."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal, TanhTransform

# An activation is found by its config name and not through evopuffer's table, so that a wrong entry there is caught.
_ACTIVATION_MODULES = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__}


def _mlp(weights, part, activation):
    modules = []
    while f"{part}.{len(modules) // 2}.weight" in weights:
        prefix = f"{part}.{len(modules) // 2}"
        weight, bias = torch.tensor(weights[f"{prefix}.weight"]), torch.tensor(weights[f"{prefix}.bias"])
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": weight, "bias": bias})
        modules += [linear, _ACTIVATION_MODULES[activation.replace("_", "")]()]
    return nn.Sequential(*modules[:-1])


class PlainAgent(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.actor = _mlp(network.weights, "actor", network.spec.activation)
        self.critic = _mlp(network.weights, "critic", network.spec.activation)
        self.head = network.spec.head
        log_std = network.weights.get("log_std")
        self.log_std = None if log_std is None else nn.Parameter(torch.tensor(log_std))
        self.new_optimizer()

    def new_optimizer(self):
        trainable = [(name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad]
        others = [parameter for name, parameter in trainable if not name.startswith("critic.")]
        self.optimizer = torch.optim.Adam([{"params": others}, {"params": self.critic.parameters()}], eps=1e-5)

    def distributions(self, features, masks=None):
        """Return one distribution for each component of a raw action."""
        outputs, head = self.actor(torch.as_tensor(features)), self.head
        logits = outputs[:, : head.logits]
        if masks is not None and masks.shape[1]:
            logits = torch.where(torch.as_tensor(masks), logits, -torch.inf)
        parts = [Categorical(logits=part) for part in logits.split(head.choices, dim=1)] if head.choices else []
        return parts + [Normal(outputs[:, head.logits + i], self.log_std[i].exp()) for i in range(head.dimensions)]

    def log_prob_and_entropy(self, features, actions, masks=None):
        log_prob = entropy = 0
        for index, part in enumerate(self.distributions(features, masks)):
            action = torch.as_tensor(actions)[:, index]
            log_prob, entropy = log_prob + part.log_prob(action), entropy + part.entropy()
            if index - len(self.head.choices) in self.head.squashed:
                redrawn = part.loc + part.scale * ((action - part.loc) / part.scale).detach()
                log_prob = log_prob - TanhTransform().log_abs_det_jacobian(action, action.tanh())
                entropy = entropy + TanhTransform().log_abs_det_jacobian(redrawn, redrawn.tanh())
        return log_prob, entropy

    def log_prob(self, features, actions, masks=None):
        return self.log_prob_and_entropy(features, actions, masks)[0]

    def value(self, features):
        return self.critic(torch.as_tensor(features))[:, 0]

    def read(self, batch, indices):
        """Return the inputs of the actor's MLP and of the critic's, for some samples."""
        return [torch.tensor(batch.samples.features[indices])] * 2

    def tensors(self, pick=lambda parameter: parameter):
        """Return the weights, or whatever `pick` takes from each parameter, under the names that members use."""
        named = {}
        for name, parameter in self.named_parameters():
            if name.startswith("trunks."):
                continue
            if name != "log_std":
                part, index, kind = name.split(".")
                name = f"{part}.{int(index) // 2}.{kind}"
            named[name] = pick(parameter).detach().numpy().copy()
        return named

    def fit_critic(self, batch):
        """Return the value loss of each step. Adam passes over a parameter that has no gradient."""
        settings, losses = batch.settings, []
        self._set_learning_rates(settings)
        for indices in np.split(batch.order, batch.bounds[1:-1]):
            self.optimizer.zero_grad()
            loss = self._value_loss(batch, indices, self.read(batch, indices)[1])
            (settings.value_coef * loss).backward(inputs=self.critic_parameters())
            nn.utils.clip_grad_norm_(self.critic_parameters(), settings.max_grad_norm)
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def critic_parameters(self):
        return list(self.critic.parameters())

    def _set_learning_rates(self, settings):
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate
        self.optimizer.param_groups[1]["lr"] = settings.learning_rate * settings.critic_lr_scale

    def _value_loss(self, batch, indices, features):
        old_values, returns = torch.tensor(batch.samples.values[indices]), torch.tensor(batch.samples.returns[indices])
        values, limit = self.value(features), batch.settings.value_clip_range
        squares = (values - returns) ** 2
        if np.isfinite(limit):
            squares = torch.max(squares, (old_values + (values - old_values).clamp(-limit, limit) - returns) ** 2)
        return squares.mean() / 2

    def _bound_loss(self, features):
        total = 0
        for dimension, low, high in self.head.bounds:
            normal = self.distributions(features)[len(self.head.choices) + dimension]
            beyond = (normal.loc - normal.loc.clamp(low, high)).abs()
            total = total + (beyond / normal.scale.detach() - 1).relu().sum()
        return total

    def update(self, batch):
        """Return a row of statistics for each step taken."""
        settings = batch.settings
        history = []
        self._set_learning_rates(settings)
        for indices in np.split(batch.order, batch.bounds[1:-1]):
            _, actions, masks, chosen, old_log_probs, _, advantages, _ = (
                torch.tensor(field[indices]) for field in batch.samples
            )
            features, critics_features = self.read(batch, indices)
            log_probs, entropies = self.log_prob_and_entropy(features[chosen], actions[chosen], masks[chosen])
            ratio, advantages = (log_probs - old_log_probs[chosen]).exp(), advantages[chosen]
            clipped_ratio = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
            policy_loss = torch.max(-advantages * ratio, -advantages * clipped_ratio).sum() / len(indices)

            value_loss = self._value_loss(batch, indices, critics_features)
            entropy = entropies.sum() / len(indices)
            count = max(len(ratio), 1)
            kl = (ratio - 1 - ratio.log()).sum() / count
            if kl > settings.target_kl:
                break
            self.optimizer.zero_grad()
            loss = policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy
            (loss + settings.bound_coef * self._bound_loss(features[chosen]) / len(indices)).backward()
            norm = nn.utils.clip_grad_norm_(self.parameters(), settings.max_grad_norm)
            self.optimizer.step()
            outside = (ratio != clipped_ratio).sum() / count
            entropy = entropies.sum() / count
            history.append([statistic.item() for statistic in (policy_loss, value_loss, entropy, kl, outside, norm)])
        return np.array(history).reshape(-1, 6)
