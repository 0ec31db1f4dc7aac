"""Gorila's parameter stores: an in-process server, and the client of the shards on Ray."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th

from sb3_paper_algos.algorithms.gorila.shard import ShardState
from sb3_paper_algos.distributed.learner import ParameterStore
from sb3_paper_algos.distributed.ray_cluster import import_ray
from sb3_paper_algos.kernels.tensor_views import get_flat_length, unflatten_views
from sb3_paper_algos.kernels.torch_internals import copy_tensors


class LocalParameterServer(ParameterStore):
    """Without Ray, the policy and its optimizer are the parameter server."""

    def pull_weights(self) -> None:
        self._model.set_server_update_count(self._model.server_update_count)

    def push_gradients(self) -> None:
        model = self._model
        for group in model.policy.optimizer.param_groups:
            group["step"] = group.get("step") or model.server_update_count  # 0 if shards made the earlier updates
        super().push_gradients()
        model.set_server_update_count(model.server_update_count + 1)


class ParameterClient(ParameterStore):
    """Flattens the parameters of ``model.q_net`` into one vector, of which each shard holds a slice.

    :ivar shards: The handles of the ``Shard`` actors.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._optimizer, self._weights = model.policy.optimizer, list(model.q_net.parameters())
        vectors = [th.zeros(get_flat_length(self._weights)) for _ in range(2)]
        self._weight_views, self._gradient_views = (unflatten_views(vector, self._weights) for vector in vectors)
        self._flat_weights, self._flat_gradient = (vector.numpy() for vector in vectors)
        boundaries = np.linspace(0, len(vectors[0]), model.n_shards + 1).astype(int)
        self._slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self.connect_shards([])

    def connect_shards(self, shards: Sequence[Any]) -> None:
        self.shards = shards
        self._pulled_versions = [-1] * len(shards)
        self._pending_pushes: list[Any] = []

    def _call_shards(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        """Return one object ref per shard. Ray never retries such a call, so no gradient is applied twice."""
        return [getattr(shard, method).remote(*args) for shard, *args in zip(self.shards, *arguments, strict=True)]

    @th.no_grad()
    def pull_weights(self) -> None:
        pushes, self._pending_pushes = self._pending_pushes, []
        replies = import_ray().get(self._call_shards("get_weights", self._pulled_versions) + pushes)[: len(self.shards)]
        self._pulled_versions = [version for version, _ in replies]
        changed = [(span, array) for span, (_, array) in zip(self._slices, replies, strict=True) if array is not None]
        for span, array in changed:
            self._flat_weights[span] = array
        if changed:
            copy_tensors(self._weights, self._weight_views)
        self._model.set_server_update_count(max(self._pulled_versions))

    def push_gradients(self) -> None:
        """Send the gradients without blocking. This replaces the optimizer's step, so it calls the step hooks."""
        th.optim.Optimizer.profile_hook_step(lambda _: self._send_gradients())(self._optimizer)

    @th.no_grad()
    def _send_gradients(self) -> None:
        pairs = [(view, weight.grad) for view, weight in zip(self._gradient_views, self._weights, strict=True)]
        updated = [(view, grad) for view, grad in pairs if grad is not None]
        if updated:
            copy_tensors(*zip(*updated, strict=True))
        # Skip parameters without a gradient: with momentum, even a zero gradient would change them.
        ranges = [(view.storage_offset(), view.storage_offset() + view.numel()) for view, _ in updated]
        segments = [
            [
                slice(max(start - span.start, 0), stop - span.start)
                for start, stop in ranges
                if start < span.stop and stop > span.start
            ]
            for span in self._slices
        ]
        groups = [self._optimizer.param_groups[0] | {"step": version + 1} for version in self._pulled_versions]
        constants = [np.float32(self._optimizer.get_rule_constants(group)) for group in groups]
        gradients = [self._flat_gradient[span] for span in self._slices]
        self._pending_pushes = self._call_shards(
            "apply_gradient", gradients, self._pulled_versions, constants, segments
        )

    def wait_for_pushes(self) -> None:
        """Block until the shards have applied or dropped the last gradient."""
        pushes, self._pending_pushes = self._pending_pushes, []
        import_ray().get(pushes)

    # The parent's policy and optimizer serve as the shards' checkpoint.

    def _list_state_tensors(self) -> list[list[th.Tensor]]:
        statistics = self._optimizer.list_statistics()
        return [list(self._weights), statistics[0::2], statistics[1::2]]

    def get_shard_settings(self) -> tuple[str, int]:
        """The ``rule`` and ``max_delay_updates`` of ``Shard``."""
        max_delay, default = self._model.max_delay_updates, 10 * self._model.topology.learner_count
        return self._optimizer.compiled_kernel.__name__, default if max_delay is None else max_delay

    @th.no_grad()
    def create_shard_states(self) -> list[ShardState]:
        rows = [th.zeros(len(self._flat_weights)) for _ in range(3)]
        for row, tensors in zip(rows, self._list_state_tensors(), strict=True):
            copy_tensors(unflatten_views(row, tensors), tensors)
        counts = self._model.server_update_count, self._model.stale_gradient_count
        return [ShardState(np.stack([row.numpy()[span] for row in rows]), *counts) for span in self._slices]

    @th.no_grad()
    def load_shard_states(self, states: Sequence[ShardState]) -> None:
        for index, tensors in enumerate(self._list_state_tensors()):
            row = th.from_numpy(np.concatenate([state.rows[index] for state in states]))
            copy_tensors(tensors, unflatten_views(row, tensors))
        self._model.stale_gradient_count = sum(state.stale_gradient_count for state in states) / len(states)
        self._model.set_server_update_count(max(state.update_count for state in states))
        self._optimizer.param_groups[0]["step"] = self._model.server_update_count
