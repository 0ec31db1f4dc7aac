"""Gorila's worker group: it starts the Ray actors, dispatches work requests, and restarts lost actors."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_paper_algos.algorithms.gorila.parameter_client import ParameterClient
from sb3_paper_algos.algorithms.gorila.remote_replay import ReplayServer
from sb3_paper_algos.algorithms.gorila.shard import Shard, ShardState
from sb3_paper_algos.algorithms.gorila.workers import ActorWorker, BundleWorker, LearnerWorker, WorkRequest
from sb3_paper_algos.distributed import ray_cluster
from sb3_paper_algos.distributed.collector import WorkerMetrics
from sb3_paper_algos.distributed.ray_internals import get_ready_method
from sb3_paper_algos.distributed.retry import RetryPolicy
from sb3_paper_algos.distributed.worker_model import serialize_worker_spec
from sb3_paper_algos.distributed.worker_sync import ChangeTracker
from sb3_paper_algos.envs.vec_env import get_stack_size
from sb3_paper_algos.errors import DivergenceError, InputError, SettingError, WorkerError
from sb3_paper_algos.replay.buffer import Replay
from sb3_paper_algos.system_resources import PROCESS_BYTES, check_memory

START_TIMEOUT_SECONDS = 300  # for Ray to schedule and construct an actor
POLL_TIMEOUT_SECONDS = 0.25
MAX_PENDING_REQUESTS = 2  # per worker, so that it does not idle while the parent processes a result
MAX_CONSECUTIVE_FAILURES = 3
ACTOR_CLASSES = {
    "shard": Shard,
    "replay": ReplayServer,
    "bundle": BundleWorker,
    "actor": ActorWorker,
    "learner": LearnerWorker,
}
MAX_REQUEST_SIZES = {"bundle": 256, "actor": 64, "learner": 32}  # for the roles that hold a model


class WorkerId(NamedTuple):
    """:param role: A key of ``ACTOR_CLASSES``."""

    role: str
    rank: int

    def __str__(self) -> str:
        return f"{self.role} {self.rank}"


class RayCoordinator:
    """The ``WorkerGroup`` of Gorila.

    :ivar shard_states: The state from which a lost shard restarts. ``read_shards`` updates it.
    """

    sync_interval_seconds = 0.5

    def __init__(self, model: Any) -> None:
        self._model, self._tracker, self._client = model, ChangeTracker(model), ParameterClient(model)
        self.shard_states = self._client.create_shard_states()
        self._worker_resources = {"CPU": model.worker_cpus, "GPU": model.worker_gpus}
        self._worker_indices, self._retries = itertools.count(), RetryPolicy[WorkerId](MAX_CONSECUTIVE_FAILURES)
        self._actor_handles: dict[WorkerId, Any] = {}
        self._unsent_changes: dict[WorkerId, list[Any]] = {}
        self._pending_requests: dict[Any, tuple[WorkerId, int]] = {}  # object ref -> worker and request size
        self._pending_gradient_count = 0.0  # due for the actors' steps, and not yet requested from a learner
        actors, learners, is_bundled = model.topology
        counts = {"bundle": actors} if is_bundled else {"actor": actors, "learner": learners, "replay": actors}
        counts = {"shard": model.n_shards} | counts
        with ExitStack() as scope:
            cpus = math.ceil(model.worker_cpus) * model.topology.process_count
            self._ray = scope.enter_context(ray_cluster.connect_ray(model.ray_address, cpus))
            scope.callback(self._kill_actors)
            self._worker_spec = self._ray.put(serialize_worker_spec(model))
            self._check_cluster_capacity()
            if model.checkpoint_directory is not None:
                ray_cluster.check_shared_directory(model.checkpoint_directory)
            self._start_actors([WorkerId(role, rank) for role, count in counts.items() for rank in range(count)])
            self.close = scope.pop_all().close

    def _check_cluster_capacity(self) -> None:
        ray_cluster.check_cluster_capacity(self._model.topology.process_count, self._worker_resources, "Gorila")

    def _kill_actors(self) -> None:
        for handle in self._actor_handles.values():
            self._ray.kill(handle)

    def _list_worker_ids(self, *roles: str) -> list[WorkerId]:
        return [worker_id for worker_id in self._actor_handles if worker_id.role in roles]

    def _list_handles(self, role: str) -> list[Any]:
        return [self._actor_handles[worker_id] for worker_id in self._list_worker_ids(role)]

    # Starting and restarting actors

    def _start_actors(self, worker_ids: list[WorkerId]) -> None:
        """Start an actor for each id, and block until all are constructed."""
        for worker_id in worker_ids:
            options = ray_cluster.to_ray_options(self._worker_resources if worker_id.role in MAX_REQUEST_SIZES else {})
            remote = self._ray.remote(ACTOR_CLASSES[worker_id.role]).options(**options, scheduling_strategy="SPREAD")
            args, kwargs = self._get_actor_arguments(worker_id)
            self._actor_handles[worker_id] = remote.remote(*args, **kwargs)
        ready_refs = [get_ready_method(self._actor_handles[worker_id]).remote() for worker_id in worker_ids]
        _, timed_out = self._ray.wait(ready_refs, num_returns=len(worker_ids), timeout=START_TIMEOUT_SECONDS)
        if timed_out:
            raise WorkerError(
                f"{worker_ids[ready_refs.index(timed_out[0])]} did not start within {START_TIMEOUT_SECONDS} s: the Ray "
                f"cluster's resources are in use; available: {self._ray.available_resources()}"
            )
        self._call_actors(worker_ids, get_ready_method)

    def _get_actor_arguments(self, worker_id: WorkerId) -> tuple[tuple, dict[str, Any]]:
        model = self._model
        directory = model.checkpoint_directory and Path(model.checkpoint_directory, f"replay-{worker_id.rank}")
        if worker_id.role == "shard":
            return (self.shard_states[worker_id.rank], *self._client.get_shard_settings()), {}
        if worker_id.role == "replay":
            spaces = model.observation_space, model.action_space
            replay = Replay(model.buffer_size, *spaces, "cpu", n_steps=model.n_steps, gamma=model.gamma)
            replay.rng = np.random.default_rng(model.generators["replay"].integers(2**31))
            return (replay, directory), {}
        target_weights = {name: tensor.cpu().numpy() for name, tensor in model.q_net_target.state_dict().items()}
        overrides = {
            "device": "cuda" if model.worker_gpus else "cpu",
            "held_out_states": model.held_out_states if worker_id == ("bundle", 0) else 0,
            "target_update_count": model.target_update_count,
        }
        self.send_changes()  # to the other workers, before the complete message marks all values as sent
        self._unsent_changes[worker_id] = [self._tracker.serialize_changes(is_complete=True)]
        return (self._worker_spec, next(self._worker_indices), target_weights, directory), overrides

    def _restart_actor(self, worker_id: WorkerId, error: Any) -> None:
        if isinstance(error, self._ray.exceptions.RayActorError) and error.actor_init_failed:
            raise WorkerError(f"{worker_id} failed to start:\n{error}") from None
        if not self._retries.record_failure(worker_id):
            raise WorkerError(f"{worker_id} was lost {MAX_CONSECUTIVE_FAILURES + 1} times in a row:\n{error}") from None
        self._ray.kill(self._actor_handles[worker_id])  # it may be unreachable but still running
        self._pending_requests = {ref: item for ref, item in self._pending_requests.items() if item[0] != worker_id}
        self._check_cluster_capacity()
        warnings.warn(f"Gorila lost {worker_id} at step {self._model.num_timesteps:,}; restarting it.", stacklevel=2)
        self._start_actors([worker_id])

    def _get_result(self, worker_id: WorkerId, object_ref: Any) -> tuple[bool, Any]:
        """Return whether the call succeeded, and its result. Restarts the actor if it was lost."""
        errors = self._ray.exceptions
        try:
            return True, self._ray.get(object_ref)
        except errors.RayTaskError as error:
            if isinstance(error.cause, DivergenceError):
                cause = str(error.cause).partition(": ")[2]
                raise self._model._make_divergence_error(f"in {worker_id}, {cause}") from None
            if isinstance(error.cause, InputError | OSError):
                raise error.cause from None
            if not isinstance(error.cause, errors.ObjectLostError):
                raise WorkerError(f"{worker_id} failed:\n{error}") from None
        except (errors.RayActorError, errors.OutOfMemoryError) as error:
            self._restart_actor(worker_id, error)
        except errors.ObjectLostError:  # the result's node failed; the next call detects whether the actor did too
            pass
        return False, None

    def _call_actors(self, worker_ids: list[WorkerId], get_method: Callable[[Any], Any]) -> list[Any]:
        """Call an idempotent method on each actor, retrying after a restart, and return the results."""
        object_refs = {worker_id: get_method(self._actor_handles[worker_id]).remote() for worker_id in worker_ids}
        results = []
        for worker_id, object_ref in object_refs.items():
            has_result, result = self._get_result(worker_id, object_ref)
            results.append(result if has_result else self._call_actors([worker_id], get_method)[0])
        return results

    # Training

    def send_changes(self) -> bool:
        """Queue the changes for each worker's next request. ``pull_weights`` rejects those that need a new group."""
        if message := self._tracker.serialize_changes():
            for messages in self._unsent_changes.values():
                messages.append(message)
        return True

    def poll_metrics(self) -> list[WorkerMetrics]:
        self._dispatch_requests()
        object_refs, reports = list(self._pending_requests), []
        gradients_per_step = self._model.gradient_steps / self._model.train_freq.frequency
        self._ray.wait(object_refs, timeout=POLL_TIMEOUT_SECONDS)
        for object_ref in self._ray.wait(object_refs, num_returns=len(object_refs) or 1, timeout=0)[0]:
            if object_ref in self._pending_requests:  # a restart discards the worker's other requests
                worker_id, _ = self._pending_requests.pop(object_ref)
                has_result, result = self._get_result(worker_id, object_ref)
                if has_result:
                    reports.append(result.metrics)
                    self._retries.reset(worker_id)
                    step_count = result.metrics.step_count if result.is_replay_ready else 0
                    self._pending_gradient_count += step_count * gradients_per_step
        return reports

    def has_pending_work(self) -> bool:
        return bool(self._pending_requests) or self._pending_gradient_count >= 1

    def pull_weights(self) -> None:
        if self._tracker.has_new_structure() or self._tracker.get_written_indices():
            raise SettingError(
                "the shards hold the weights during `learn`; change weights, layers, class methods and the optimizer "
                "between two calls of `learn`"
            )
        self._client.load_shard_states(self.read_shards())
        self._tracker.record_weight_checksums()

    def read_shards(self) -> list[ShardState]:
        """Fetch the shards' states. Also restarts lost shards and replay servers, which get no work requests."""
        self.shard_states = self._call_actors(self._list_worker_ids("shard"), lambda shard: shard.get_state)
        self._call_actors(self._list_worker_ids("replay"), lambda server: server.get_size)
        for worker_id in self._list_worker_ids("shard", "replay"):
            self._retries.reset(worker_id)
        return self.shard_states

    def checkpoint_replays(self) -> None:
        self._call_actors(self._list_worker_ids("bundle", "replay"), lambda handle: handle.save_checkpoint)

    def _dispatch_requests(self) -> None:
        """Actors and learners throttle each other, so that ``train_freq`` holds on any hardware."""
        model, pending, shards = self._model, self._pending_requests, self._list_handles("shard")
        request_counts = Counter(worker_id for worker_id, _ in pending.values())
        step_budget = model._total_timesteps - model.num_timesteps
        step_budget -= sum(size for worker_id, size in pending.values() if worker_id.role != "learner")
        if self._pending_gradient_count > MAX_REQUEST_SIZES["learner"] * model.topology.learner_count:
            step_budget = 0
        for depth, worker_id in itertools.product(
            range(MAX_PENDING_REQUESTS), self._list_worker_ids(*MAX_REQUEST_SIZES)
        ):
            is_learner = worker_id.role == "learner"
            budget = int(self._pending_gradient_count) if is_learner else step_budget
            size = min(MAX_REQUEST_SIZES[worker_id.role], budget)
            if request_counts[worker_id] <= depth and size > 0:
                changes, self._unsent_changes[worker_id] = self._unsent_changes[worker_id], []
                servers = self._get_replay_servers(worker_id)
                request = WorkRequest(size, model._current_progress_remaining, shards, servers, changes)
                pending[self._actor_handles[worker_id].execute_request.remote(request)] = worker_id, size
                if is_learner:
                    self._pending_gradient_count -= size
                else:
                    step_budget -= size

    def _get_replay_servers(self, worker_id: WorkerId) -> list[Any]:
        servers = self._list_handles("replay")
        if worker_id.role == "actor":
            return [servers[worker_id.rank]]
        if worker_id.role == "bundle" or self._model.replay == "global":
            return servers
        group_count = min(self._model.topology.actor_count, self._model.topology.learner_count)
        return servers[worker_id.rank % group_count :: group_count]


def check_worker_memory(model: Any, total_timesteps: int) -> None:
    """Raise if the actors of a private Ray instance would not fit in this machine's memory."""
    if not ray_cluster.import_ray().is_initialized() and model.ray_address in (None, ray_cluster.PRIVATE_ADDRESS):
        actor_count, process_count = model.topology.actor_count, model.topology.process_count
        replay_bytes = model.replay_buffer.estimate_bytes(-(-total_timesteps // actor_count), get_stack_size(model.env))
        required = actor_count * replay_bytes + PROCESS_BYTES * process_count + PROCESS_BYTES // 3 * model.n_shards
        advice = "lower n_workers, n_shards or buffer_size, or join a cluster (--ray, or ray_address in Python)"
        check_memory(required, f"a group of {process_count} workers and {model.n_shards} shards", advice)
