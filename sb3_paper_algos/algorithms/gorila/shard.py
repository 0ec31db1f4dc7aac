"""One slice of the master weights. This module does not import torch, which saves memory in each shard's process."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_paper_algos.kernels.native_calls import plan_elementwise_call
from sb3_paper_algos.optim import update_rules


class ShardState(NamedTuple):
    """:param rows: Shape (3, length): the weights and the optimizer's two statistics."""

    rows: np.ndarray
    update_count: int
    stale_gradient_count: float


class Shard:
    """A Ray actor that applies gradients to its slice. Its ``update_count`` is the version of its weights.

    :param rule: The name of a kernel in :mod:`update_rules`.
    """

    def __init__(self, state: ShardState, rule: str, max_delay_updates: int) -> None:
        self.rows = state.rows.copy()
        self.update_count, self.stale_gradient_count = state.update_count, state.stale_gradient_count
        self._rule, self._max_delay_updates = getattr(update_rules, rule), max_delay_updates

    def get_weights(self, known_version: int) -> tuple[int, np.ndarray | None]:
        """Return the current version, and the weights unless ``known_version`` is current."""
        return self.update_count, None if known_version == self.update_count else self.rows[0]

    def apply_gradient(
        self, gradient: np.ndarray, version: int, constants: np.ndarray, segments: Sequence[slice] = (slice(None),)
    ) -> None:
        """Apply ``gradient``, unless it is more than ``max_delay_updates`` stale.

        :param version: The version of the weights that ``gradient`` was computed with.
        :param segments: The elements to update.
        """
        if self.update_count - version > self._max_delay_updates:
            self.stale_gradient_count += 1
        else:
            rows = [self.rows[0], gradient, *self.rows[1:]]
            for segment in segments:
                plan_elementwise_call(self._rule, constants, [row[segment] for row in rows]).execute()
            self.update_count += 1

    def get_state(self) -> ShardState:
        return ShardState(self.rows, self.update_count, self.stale_gradient_count)
