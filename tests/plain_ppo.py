"""One agent's PPO update in ordinary PyTorch: the yardstick for both engines."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal


def _mlp(weights, part, activation):
    modules = []
    while f"{part}.{len(modules) // 2}.weight" in weights:
        prefix = f"{part}.{len(modules) // 2}"
        weight, bias = torch.tensor(weights[f"{prefix}.weight"]), torch.tensor(weights[f"{prefix}.bias"])
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": weight, "bias": bias})
        modules += [linear, {"tanh": nn.Tanh, "relu": nn.ReLU}[activation]()]
    return nn.Sequential(*modules[:-1])


class PlainAgent(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.actor = _mlp(network.weights, "actor", network.spec.activation)
        self.critic = _mlp(network.weights, "critic", network.spec.activation)
        log_std = network.weights.get("log_std")
        self.log_std = None if log_std is None else nn.Parameter(torch.tensor(log_std))
        self.optimizer = torch.optim.Adam(self.parameters(), eps=1e-5)

    def distribution(self, features):
        outputs = self.actor(torch.as_tensor(features))
        if self.log_std is None:
            return Categorical(logits=outputs)
        return Independent(Normal(outputs, self.log_std.exp()), 1)

    def log_prob(self, features, actions):
        actions = torch.as_tensor(actions)
        return self.distribution(features).log_prob(actions[:, 0].long() if self.log_std is None else actions)

    def value(self, features):
        return self.critic(torch.as_tensor(features))[:, 0]

    def tensors(self, pick=lambda parameter: parameter):
        """Weights, or whatever `pick` takes from each, under the names that members use."""
        named = {}
        for name, parameter in self.named_parameters():
            if name != "log_std":
                part, index, kind = name.split(".")
                name = f"{part}.{int(index) // 2}.{kind}"
            named[name] = pick(parameter).detach().numpy().copy()
        return named

    def update(self, batch):
        """Returns a row of statistics for each step taken."""
        settings, history = batch.settings, []
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate
        for indices in np.split(batch.order, batch.bounds[1:-1]):
            features, actions, old_log_probs, old_values, advantages, returns = (
                torch.tensor(field[indices]) for field in batch.samples
            )
            ratio = (self.log_prob(features, actions) - old_log_probs).exp()
            clipped_ratio = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
            policy_loss = torch.max(-advantages * ratio, -advantages * clipped_ratio).mean()

            values = self.value(features)
            squares = (values - returns) ** 2
            if np.isfinite(settings.value_clip_range):
                moved = (values - old_values).clamp(-settings.value_clip_range, settings.value_clip_range)
                squares = torch.max(squares, (old_values + moved - returns) ** 2)
            value_loss = squares.mean() / 2

            entropy = self.distribution(features).entropy().mean()
            kl = (ratio - 1 - ratio.log()).mean()
            if kl > settings.target_kl:
                break
            self.optimizer.zero_grad()
            (policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy).backward()
            norm = nn.utils.clip_grad_norm_(self.parameters(), settings.max_grad_norm)
            self.optimizer.step()
            outside = (ratio != clipped_ratio).float().mean()
            history.append([each.item() for each in (policy_loss, value_loss, entropy, kl, outside, norm)])
        return np.array(history).reshape(-1, 6)
