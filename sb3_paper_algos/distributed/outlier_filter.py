"""Gorila's safeguard against outlier losses (Nair et al. 2015)."""

import math
from typing import ClassVar

from sb3_paper_algos.stateful import Stateful


class LossOutlierFilter(Stateful):
    """Rejects a loss that is more than ``stds`` standard deviations above the running mean of the earlier losses.

    Rejected losses update the statistics too. Otherwise a target network update, which raises every loss, could cause
    all later gradients to be rejected.

    :param stds: None accepts every loss.
    :param window: The averages are arithmetic for this many losses, and then exponential with this horizon.
    """

    WARM_UP_LOSS_COUNT = 100  # the first losses are accepted unconditionally
    saved_fields: ClassVar = {"loss_count": "count", "loss_mean": "mean", "loss_variance": "variance"}
    transient_attributes = ("stds", "window")

    def __init__(self, stds: float | None, window: int) -> None:
        self.stds, self.window = stds, window
        self.count, self.mean, self.variance = 0, 0.0, 0.0

    def accept_loss(self, loss: float) -> bool:
        """Add ``loss`` to the statistics, and return whether its gradient should be applied."""
        deviation, is_warm_up = abs(loss) - self.mean, self.count < self.WARM_UP_LOSS_COUNT
        is_accepted = self.stds is None or is_warm_up or deviation <= self.stds * math.sqrt(self.variance)
        self.count += 1
        rate = 1 / min(self.count, self.window)
        self.mean += rate * deviation
        self.variance = (1 - rate) * (self.variance + rate * deviation * deviation)
        return is_accepted
