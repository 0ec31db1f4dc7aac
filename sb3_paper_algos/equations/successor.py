"""The equations of Deep Successor RL (Kulkarni et al. 2016). ``maps`` is (batch_size, n_actions, feature_size)."""

from torch import Tensor

from sb3_paper_algos.equations.td import summed_td_loss


def successor_values(maps: Tensor, reward_weights: Tensor) -> Tensor:
    """Q(s, a) = m(s, a) . w."""
    return maps @ reward_weights


def gather_successor_features(maps: Tensor, action: Tensor) -> Tensor:
    """Return m(s, a) for each row's ``action``, with shape (batch_size, feature_size)."""
    return maps.gather(1, action.view(-1, 1, 1).expand(-1, 1, maps.shape[2])).squeeze(1)


def successor_target(
    features: Tensor, next_features: Tensor, next_map: Tensor, discount: Tensor, gamma: float | Tensor
) -> Tensor:
    """y = phi(s) + gamma m(s', a'), or phi(s) + gamma phi(s') where ``discount`` is 0.

    Rewards are predicted from the next state, so masking a terminal state would remove its reward from Q.
    """
    weight = discount.view(-1, 1)
    return features + weight * next_map + (gamma - weight) * next_features


def reward_phase_losses(
    predicted_reward: Tensor, reward: Tensor, reconstruction: Tensor, obs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the reward's Huber loss and the decoder's squared error, each summed over all elements."""
    error = reconstruction - obs
    return summed_td_loss(predicted_reward, reward, "huber"), (error * error).sum()
