"""Worker processes that update weights in shared memory without locks (Hogwild)."""

import copy
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_paper_algos.distributed.collector import Collector, WorkerMetrics
from sb3_paper_algos.distributed.learner import ParameterStore
from sb3_paper_algos.distributed.worker_model import build_worker_model, serialize_worker_spec
from sb3_paper_algos.distributed.worker_sync import ChangeTracker, apply_changes, list_shared_tensors
from sb3_paper_algos.errors import DivergenceError, WorkerError
from sb3_paper_algos.kernels.tensor_views import get_flat_length, unflatten_views
from sb3_paper_algos.kernels.torch_internals import GRADIENT_HOOKS, copy_tensors, get_tensor_hooks
from sb3_paper_algos.optim.target_update import make_polyak_update

REPORT_INTERVAL_STEPS, REPORT_INTERVAL_SECONDS = 256, 0.1  # a worker reports when either is reached
# The shared counters hold one step count per worker, followed by these four.
START_STEP_INDEX, STEP_LIMIT_INDEX, CHANGE_COUNT_INDEX, TARGET_UPDATE_COUNT_INDEX = -4, -3, -2, -1


def _create_shared_views(memory: Any, tensors: list[th.Tensor]) -> list[th.Tensor]:
    return unflatten_views(th.frombuffer(memory, dtype=th.float32), tensors)


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Prevent ``multiprocessing`` from importing the user's script in each worker, whose inputs are all pickled."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if name in main}
    main.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        main.update(hidden)


class HogwildWorkerGroup:
    """The ``WorkerGroup`` of the asynchronous methods: ``model.n_workers`` processes with one set of weights.

    The shared memory is anonymous, so the OS frees it when the last process exits.
    """

    sync_interval_seconds = 0.0

    def __init__(self, model: Any) -> None:
        has_forkserver = "forkserver" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("forkserver" if has_forkserver else "spawn")
        context.set_forkserver_preload([type(model).__module__.replace("__main__", __name__), __name__])
        self._model, self._tracker = model, ChangeTracker(model)
        self._parent_tensors = [tensor.detach() for tensor in list_shared_tensors(model)]
        memory = context.RawArray(ctypes.c_float, get_flat_length(self._parent_tensors))
        self._shared_tensors = _create_shared_views(memory, self._parent_tensors)
        copy_tensors(self._shared_tensors, self._parent_tensors)
        counters = context.RawArray(ctypes.c_int64, model.n_workers + 4)
        self._counters = np.frombuffer(counters, np.int64)
        self._counters[START_STEP_INDEX] = model.num_timesteps
        self._counters[TARGET_UPDATE_COUNT_INDEX] = model.target_update_count[0]

        arguments = serialize_worker_spec(model), self._tracker.serialize_changes(is_complete=True), memory, counters
        self._processes: dict[Any, Any] = {}  # by the parent's end of the pipe
        try:
            for rank in range(model.n_workers):
                pipe, worker_pipe = context.Pipe()
                process = context.Process(None, _run_worker, f"worker {rank}", (rank, worker_pipe, *arguments))
                with _hide_main_module(), worker_pipe:
                    process.start()
                self._processes[pipe] = process
        except BaseException:
            self.close()
            raise

    def send_changes(self) -> bool:
        if self._tracker.has_new_structure():
            return False
        for index in self._tracker.get_written_indices():
            self._shared_tensors[index].copy_(self._parent_tensors[index])
        if message := self._tracker.serialize_changes():
            self._counters[CHANGE_COUNT_INDEX] += 1  # before sending, since a long message blocks until it is read
            for pipe in self._processes:
                with suppress(OSError):  # `poll_metrics` reports a lost worker
                    pipe.send_bytes(message)
        return True

    def poll_metrics(self) -> list[WorkerMetrics]:
        model = self._model
        # Each worker may run two reports ahead of the steps that the parent's callbacks have processed.
        self._counters[STEP_LIMIT_INDEX] = model.num_timesteps + 2 * len(self._processes) * REPORT_INTERVAL_STEPS
        reports = [self._receive_metrics(pipe) for pipe in wait(list(self._processes), REPORT_INTERVAL_SECONDS)]
        update_count = sum(metrics.gradient_count for metrics in reports)
        model._n_updates += update_count
        for group in model.policy.optimizer.param_groups:
            group["step"] += update_count
        return reports

    def _receive_metrics(self, pipe: Any) -> WorkerMetrics:
        process = self._processes[pipe]
        try:
            message = pipe.recv()
        except EOFError, OSError:
            process.join(5)
            raise WorkerError(f"{process.name} was lost, with exit code {process.exitcode}") from None
        if isinstance(message, WorkerMetrics):
            return message
        raise message if isinstance(message, DivergenceError) else WorkerError(f"{process.name} failed:\n{message}")

    def pull_weights(self) -> None:
        copy_tensors(self._parent_tensors, self._shared_tensors)
        self._tracker.record_weight_checksums()
        self._model.target_update_count[0] = self._counters[TARGET_UPDATE_COUNT_INDEX]

    def has_pending_work(self) -> bool:
        return False

    def close(self) -> None:
        for pipe, process in self._processes.items():
            process.kill()
            pipe.close()
        for process in self._processes.values():
            process.join()


class SnapshotStore(ParameterStore):
    """For the n-step methods, which act and compute gradients with the weights of the rollout's start."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.policy_copy = copy.deepcopy(model.policy, {id(model): model})  # a hook may be a method of the model
        copies, shared = (list(model._online_network(each).parameters()) for each in (self.policy_copy, model.policy))
        for parameter_copy, parameter in zip(copies, shared, strict=True):
            for hook in get_tensor_hooks(parameter, GRADIENT_HOOKS):
                parameter_copy.register_hook(hook)
        self._update_copy = make_polyak_update(enumerate(copies), enumerate(shared))

    def pull_weights(self) -> None:
        self._update_copy(1.0)


def _exit_on_parent_death() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run_worker(rank: int, pipe: Any, worker_spec: bytes, changes: bytes, memory: Any, raw_counters: Any) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the parent needs its workers until it has a checkpoint
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_on_parent_death, daemon=True).start()
    th.set_num_threads(1)
    try:
        model, counters = build_worker_model(worker_spec, rank), np.frombuffer(raw_counters, np.int64)
        apply_changes(model, changes)
        tensors = list_shared_tensors(model)
        for tensor, shared in zip(tensors, _create_shared_views(memory, tensors), strict=True):
            tensor.data = shared
        model._setup_learn(model._total_timesteps - model.num_timesteps, reset_num_timesteps=False)
        model.target_update_count = counters[TARGET_UPDATE_COUNT_INDEX:]
        _run_training_loop(model, rank, counters, pipe)
    except Exception as error:
        pipe.send(error if isinstance(error, DivergenceError) else traceback.format_exc())
    threading.Event().wait()  # the parent would report an exit as a lost worker


def _run_training_loop(model: Any, rank: int, counters: np.ndarray, pipe: Any) -> None:
    """Run the single-worker algorithm, ``n_steps`` at a time, with ``num_timesteps`` summed over all workers."""
    collector, train_freq = Collector(model, REPORT_INTERVAL_SECONDS), TrainFreq(model.n_steps, TrainFrequencyUnit.STEP)
    received_change_count, is_policy_changed = 0, True
    while True:
        *step_counts, step_limit, change_count, _ = counters.tolist()
        while received_change_count < change_count:
            received_change_count += 1
            is_policy_changed |= apply_changes(model, pipe.recv_bytes())
        if is_policy_changed and model.is_n_step:
            model.learner.store, is_policy_changed = SnapshotStore(model), False
        model.num_timesteps = sum(step_counts)
        if can_step := model.num_timesteps < min(step_limit, model._total_timesteps):
            collector.collect_rollout(train_freq)
            counters[rank] += model.n_steps
        if collector.is_report_due(REPORT_INTERVAL_STEPS if can_step else 1):
            pipe.send(collector.flush_metrics())
        elif not can_step:
            time.sleep(0.002)
