"""The acting side of a worker process: stepping its env and accumulating metrics for the parent."""

import time
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq

_REPORTED_INFO_KEYS = ("episode", "is_success", "TimeLimit.truncated")


class WorkerMetrics(NamedTuple):
    """What a worker has done since its last report.

    :param episode_ends: For each finished episode, the index of its last step within the report, and that step's info.
    """

    step_count: int
    gradient_count: int
    outlier_count: int
    episode_ends: list[tuple[int, dict[str, Any]]]
    logged_values: dict[str, float]


class Collector(BaseCallback):
    """Collects rollouts with a worker's ``model``, as its only callback. ``n_calls`` counts the unreported steps."""

    model: Any

    def __init__(self, model: Any, report_interval_seconds: float) -> None:
        super().__init__()
        self.init_callback(model)
        self._report_interval_seconds, self._deadline = report_interval_seconds, 0.0
        self._episode_ends: list[tuple[int, dict[str, Any]]] = []

    def collect_rollout(self, train_freq: TrainFreq) -> None:
        if not self.n_calls:
            self._deadline = time.monotonic() + self._report_interval_seconds
        self.model.collect_rollouts(self.model.env, self, train_freq, None)

    def _on_step(self) -> bool:
        if self.locals["dones"][0]:
            info = self.locals["infos"][0]
            self._episode_ends.append((self.n_calls - 1, {k: info[k] for k in _REPORTED_INFO_KEYS if k in info}))
        return True

    def is_report_due(self, max_steps: int) -> bool:
        """Whether ``max_steps`` steps are unreported, or the first of them is older than the report interval."""
        return self.n_calls >= max_steps or (self.n_calls > 0 and time.monotonic() > self._deadline)

    def flush_metrics(self) -> WorkerMetrics:
        """Return the metrics since the last call, and reset the counters."""
        learner, logged = self.model.learner, dict(self.logger.name_to_value)
        metrics = WorkerMetrics(self.n_calls, learner.gradient_count, learner.outlier_count, self._episode_ends, logged)
        self.n_calls = learner.gradient_count = learner.outlier_count = 0
        self._episode_ends = []
        return metrics
