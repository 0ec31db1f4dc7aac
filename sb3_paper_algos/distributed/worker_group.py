"""The parent's training loop over a group of worker processes."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_paper_algos.distributed.collector import WorkerMetrics
from sb3_paper_algos.envs.vec_env import list_monitors


class WorkerGroup(Protocol):
    """Worker processes that train one model. The constructor takes the parent's model and starts them.

    :ivar sync_interval_seconds: The minimum time between two periodic calls of ``pull_weights``.
    """

    sync_interval_seconds: float

    def send_changes(self) -> bool:
        """Send the user's changes to the parent's model. Returns False if they require a new group."""

    def poll_metrics(self) -> list[WorkerMetrics]:
        """Let the workers continue, and return their reports after a short wait. Raises if a worker has failed."""

    def pull_weights(self) -> None:
        """Copy the master weights into the parent's model, where they stay constant until the next call."""

    def has_pending_work(self) -> bool:
        """Whether ``learn`` must wait for further reports after its last step."""

    def close(self) -> None:
        """Terminate the workers."""


class WorkerSupervisor[Group: WorkerGroup]:
    """Replaces the collection loop of ``model`` when its workers run in other processes.

    :ivar group: The running workers. They exist from the first rollout until ``learn`` ends.
    """

    def __init__(self, model: Any, start_group: Callable[[Any], Group]) -> None:
        self._model, self._start_group, self._next_sync_time = model, start_group, 0.0
        self.group: Group | None = None

    def collect_rollouts(self, callback: BaseCallback, log_interval: int | None) -> RolloutReturn:
        """Process one round of reports, or after the last step all remaining ones."""
        model, start_step = self._model, self._model.num_timesteps
        callback.on_rollout_start()
        while True:
            if self.group is None or not self.group.send_changes():
                self._stop_workers()
                model._check_workers()
                model.learn_scope.callback(self._stop_workers)
                self.group = self._start_group(model)
                self._next_sync_time = time.monotonic() + self.group.sync_interval_seconds
            reports = self._poll_group(self.group)
            if not all(self._forward_metrics(metrics, callback, log_interval) for metrics in reports):
                return RolloutReturn(model.num_timesteps - start_step, 0, False)
            if model.num_timesteps < model._total_timesteps or not self.group.has_pending_work():
                callback.on_rollout_end()
                return RolloutReturn(model.num_timesteps - start_step, 0, True)

    def _stop_workers(self) -> None:
        group, self.group = self.group, None
        if group is not None:
            group.close()

    def _poll_group(self, group: Group) -> list[WorkerMetrics]:
        model, reports = self._model, group.poll_metrics()
        is_last = model.num_timesteps + sum(metrics.step_count for metrics in reports) >= model._total_timesteps
        if is_last or time.monotonic() >= self._next_sync_time:
            group.pull_weights()
            self._next_sync_time = time.monotonic() + group.sync_interval_seconds
        model.learner.gradient_count += sum(metrics.gradient_count for metrics in reports)
        model.learner.outlier_count += sum(metrics.outlier_count for metrics in reports)
        return reports

    def _forward_metrics(self, metrics: WorkerMetrics, callback: BaseCallback, log_interval: int | None) -> bool:
        """Count a report's steps and call ``callback`` once for each. Returns False if it stops training."""
        model = self._model
        for key, value in metrics.logged_values.items():
            model.logger.record(key, value)
        has_callback = not (isinstance(callback, ConvertCallback) and callback.callback is None)
        start_step, end_step = model.num_timesteps, model.num_timesteps + metrics.step_count
        for index, info in [*metrics.episode_ends, (metrics.step_count, None)]:
            callback.update_locals({"dones": np.array([False]), "infos": [{}]})
            while has_callback and model.num_timesteps < start_step + index:
                model.num_timesteps += 1
                if not callback.on_step():
                    return False
            model.num_timesteps = min(start_step + index + 1, end_step)
            if info is not None and not self._end_episode(info, callback, log_interval):
                return False
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        return True

    def _end_episode(self, info: dict[str, Any], callback: BaseCallback, log_interval: int | None) -> bool:
        model, dones, infos = self._model, np.array([True]), [info]
        callback.update_locals({"dones": dones, "infos": infos})
        continue_training = callback.on_step()
        model._update_info_buffer(infos, dones)
        for monitor in list_monitors(model.env) if "episode" in info else []:
            if monitor.results_writer is not None:
                monitor.results_writer.write_row(info["episode"] | {"t": round(time.time() - monitor.t_start, 6)})
        model._episode_num += 1
        if log_interval and model._episode_num % log_interval == 0:
            model.dump_logs()
        return continue_training
