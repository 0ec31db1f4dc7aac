"""The actor-critic losses and policy distributions (Mnih et al. 2016). Every result has shape (batch_size,)."""

import math

from torch import Tensor

from sb3_paper_algos.equations.td import gather_action_values


def compute_softmax_log_prob_and_entropy(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Return log pi(a|s) and the entropy, for ``logits`` of shape (batch_size, n_actions)."""
    log_probabilities = logits.log_softmax(dim=1)
    return gather_action_values(log_probabilities, action), -(log_probabilities.exp() * log_probabilities).sum(dim=1)


def compute_gaussian_log_prob_and_entropy(mean: Tensor, variance: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Return log pi(a|s) and the entropy of a diagonal Gaussian. All arguments have shape (batch_size, action_size)."""
    log_scale = (2 * math.pi * variance).log()
    return -0.5 * ((action - mean).square() / variance + log_scale).sum(dim=1), 0.5 * (log_scale + 1).sum(dim=1)


def actor_critic_losses(log_probability: Tensor, value: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
    """-log pi(a|s) (R - V(s)) with the advantage held constant, and (R - V(s))^2 (Algorithm S3)."""
    advantage = returns - value
    return -log_probability * advantage.detach(), advantage * advantage
