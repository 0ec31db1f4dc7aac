"""Returns of complete episodes."""

from collections.abc import Sequence


def discounted_returns(rewards: Sequence[float], gamma: float) -> list[float]:
    """R_t = r_{t+1} + gamma R_{t+1}, with R = 0 after the last step (Blundell et al. 2016, Algorithm 1)."""
    returns, next_return = [], 0.0
    for reward in reversed(rewards):
        next_return = reward + gamma * next_return
        returns.append(next_return)
    return returns[::-1]
