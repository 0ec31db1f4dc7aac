"""The Ray actors that hold a copy of the model: bundles, actors and learners."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch as th

from sb3_paper_algos.algorithms.gorila.parameter_client import ParameterClient
from sb3_paper_algos.algorithms.gorila.remote_replay import RemoteReplay, ReplayServer
from sb3_paper_algos.distributed.collector import Collector, WorkerMetrics
from sb3_paper_algos.distributed.ray_cluster import import_ray
from sb3_paper_algos.distributed.worker_model import build_worker_model
from sb3_paper_algos.distributed.worker_sync import apply_changes

MAX_REQUEST_SECONDS = 0.25  # after this time a worker reports, even if it has not taken all requested steps


class WorkRequest(NamedTuple):
    """:param size: The number of steps to take, or for a learner the number of gradients to compute.
    :param progress_remaining: Of the whole run, for the learning rate schedule.
    :param replay_servers: The handles that an actor sends steps to, or that a learner samples from.
    :param changes: The changes to the parent's model since the last request.
    """

    size: int
    progress_remaining: float
    shards: list[Any]
    replay_servers: list[Any]
    changes: list[bytes]


class WorkResult(NamedTuple):
    """:param is_replay_ready: Whether the steps went to a replay server that has finished its warm-up."""

    metrics: WorkerMetrics
    is_replay_ready: bool


class Worker:
    """:param target_weights: The state dict of the target network, as NumPy arrays.
    :param directory: The checkpoint directory of the worker's replay buffer.
    :param overrides: See ``build_worker_model``.
    """

    def __init__(
        self, worker_spec: bytes, index: int, target_weights: dict[str, Any], directory: Path | None, **overrides: Any
    ) -> None:
        th.set_num_threads(1)
        model = build_worker_model(worker_spec, index, n_actors=None, n_learners=None, replay="local", **overrides)
        model.learner.store = self._client = ParameterClient(model)
        model.q_net_target.load_state_dict({name: th.tensor(array) for name, array in target_weights.items()})
        model.is_memory_checked = True
        with ExitStack() as model.learn_scope:
            model._setup_learn(2**62)
        self._model, self._collector = model, Collector(model, MAX_REQUEST_SECONDS)
        self._setup_replay(directory)

    def _setup_replay(self, directory: Path | None) -> None:
        self._model.replay_buffer = RemoteReplay()

    def _process_request(self, request: WorkRequest) -> bool:
        """Returns ``WorkResult.is_replay_ready``."""
        raise NotImplementedError

    def execute_request(self, request: WorkRequest) -> WorkResult:
        for message in request.changes:
            apply_changes(self._model, message)
        if self._client.shards != request.shards:
            self._client.connect_shards(request.shards)
        is_replay_ready = False
        with suppress(import_ray().exceptions.RayActorError):  # the next request holds the restarted actor's handle
            is_replay_ready = self._process_request(request)
            self._client.wait_for_pushes()  # the shards must hold every reported gradient when the parent reads them
        return WorkResult(self._collector.flush_metrics(), is_replay_ready)

    @property
    def _warm_up_size(self) -> int:
        return min(self._model.learning_starts, self._model.buffer_size - 1)

    def _compute_gradients(self, request: WorkRequest, gradient_count: int) -> None:
        self._model._current_progress_remaining = request.progress_remaining
        self._model.train(gradient_count, self._model.batch_size)


class BundleWorker(Worker):
    """An actor, its replay buffer and a learner in one process (Algorithm 1)."""

    def _setup_replay(self, directory: Path | None) -> None:
        self._replay_server = ReplayServer(self._model.replay_buffer, directory)
        self._model.num_timesteps = self._replay_server.get_size()

    def save_checkpoint(self) -> None:
        self._replay_server.save_checkpoint()

    def _process_request(self, request: WorkRequest) -> bool:
        self._model.learner.pull_weights()
        while not self._collector.is_report_due(request.size):
            self._collector.collect_rollout(self._model.train_freq)
            if self._model.num_timesteps > self._model.learning_starts:
                self._compute_gradients(request, self._model.gradient_steps)
        return False


class ActorWorker(Worker):
    """Collects steps and sends them to its replay server."""

    def _process_request(self, request: WorkRequest) -> bool:
        self._model.learner.pull_weights()
        while not self._collector.is_report_due(request.size):
            self._collector.collect_rollout(self._model.train_freq)
        return self._model.replay_buffer.send_steps(*request.replay_servers) > self._warm_up_size


class LearnerWorker(Worker):
    """Computes gradients on batches from replay servers."""

    def _process_request(self, request: WorkRequest) -> bool:
        if self._model.replay_buffer.select_servers(request.replay_servers, self._warm_up_size):
            self._compute_gradients(request, request.size)
        return False
