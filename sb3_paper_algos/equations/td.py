"""Temporal-difference targets and losses.

Q-values have shape (batch_size, n_actions), and all other tensors (batch_size,). ``discount`` is 0 on termination and
gamma otherwise, including on truncation.
"""

from typing import Literal

from torch import Tensor
from torch.nn import functional

LossName = Literal["huber", "squared"]


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """y = r + gamma V(s')."""
    return reward + discount * next_value


def q_learning_target(reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """y = r + gamma max_a Q(s', a) (Mnih et al. 2013 and 2015, Algorithm 1)."""
    return td_target(reward, discount, next_q.amax(dim=1))


def double_q_target(reward: Tensor, discount: Tensor, next_q_online: Tensor, next_q_target: Tensor) -> Tensor:
    """y = r + gamma Q'(s', argmax_a Q(s', a)) (van Hasselt et al. 2016)."""
    return td_target(reward, discount, gather_action_values(next_q_target, next_q_online.argmax(dim=1)))


def gather_action_values(q: Tensor, action: Tensor) -> Tensor:
    """Return Q(s, a) for each row's ``action``."""
    return q.gather(1, action.view(-1, 1)).view(-1)


def summed_td_loss(value: Tensor, target: Tensor, loss: LossName) -> Tensor:
    """The sum of half the squared errors (Mnih et al. 2013), or of their Huber form.

    The Huber form's gradient is the error clipped to [-1, 1] (Mnih et al. 2015, Methods).
    """
    if loss == "huber":
        return functional.huber_loss(value, target, reduction="sum")
    return 0.5 * functional.mse_loss(value, target, reduction="sum")
