"""Callbacks for periodic evaluation and the progress bar."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_paper_algos.evaluation.protocol import build_evaluation_env, run_episodes
from sb3_paper_algos.evaluation.statistics import format_score
from sb3_paper_algos.exploration.schedules import has_crossed_multiple
from sb3_paper_algos.presets.run_config import RunConfig
from sb3_paper_algos.serialization.isolated_calls import preserve_global_generators
from sb3_paper_algos.stateful import Stateful


class PeriodicEvalCallback(Stateful, BaseCallback):
    """Evaluate the model periodically. Each evaluation has its own seed, so the env carries no state between them.

    :param run_config: Defines the evaluation env and protocol.
    :param interval: Env steps between evaluations.
    :param episodes: The number of episodes in each evaluation.
    :param on_result: Called with this callback after each evaluation. Training stops if it returns False.
    :param before_evaluation: Evaluate only while ``num_timesteps`` is below this value.
    """

    stored_name = "PeriodicEvaluation"
    saved_fields: ClassVar = {"history": "history"}
    transient_attributes = ("_run_config", "_interval", "_episode_count", "_on_result", "_before_evaluation", "_env")

    def __init__(
        self,
        run_config: RunConfig,
        interval: int,
        episodes: int,
        on_result: Callable[[PeriodicEvalCallback], bool],
        before_evaluation: float = np.inf,
    ) -> None:
        super().__init__()
        self._run_config, self._interval, self._episode_count, self._on_result = (
            run_config,
            interval,
            episodes,
            on_result,
        )
        self._before_evaluation = before_evaluation
        self._env: VecEnv | None = None
        self.history: dict[str, list[Any]] = {"timesteps": [], "results": [], "ep_lengths": []}  # RL Zoo's names

    @property
    def mean_returns(self) -> list[float]:
        return [float(np.mean(returns)) for returns in self.history["results"]]

    def _on_step(self) -> bool:
        model = self.model
        if (
            not has_crossed_multiple(model.num_timesteps, model.n_envs, self._interval)
            or model.num_timesteps >= self._before_evaluation
        ):
            return True
        if self._env is None:
            with preserve_global_generators():
                self._env = build_evaluation_env(self._run_config)
        seed = int(np.random.default_rng([model.seed or 0, model.num_timesteps]).integers(2**31))
        score = run_episodes(model, self._env, self._episode_count, self._run_config.protocol, seed)
        for entries, entry in zip(
            self.history.values(), (model.num_timesteps, score.returns, score.lengths), strict=True
        ):
            entries.append(entry)
        self.logger.record("eval/mean_reward", score.mean_return)
        self.logger.record("eval/mean_ep_length", float(np.mean(score.lengths)))
        self.logger.record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
        self.logger.dump(model.num_timesteps)
        return self._on_result(self)

    def _on_training_end(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None


class ProgressCallback(Stateful, BaseCallback):
    """Show the step count and the mean return of recent episodes; once a minute if stderr is not a terminal."""

    stored_name = "ProgressBar"
    transient_attributes = ("_progress_bar", "_displayed_episode")
    REFRESH_INTERVAL_CALLS = 64
    _progress_bar: Any = None

    def _on_training_start(self) -> None:
        interval, total = 0.2 if sys.stderr.isatty() else 60.0, self.locals["total_timesteps"]
        self._progress_bar = tqdm(
            total=total, initial=min(self.model.num_timesteps, total), unit="step", mininterval=interval
        )
        self._displayed_episode: Any = None

    def _on_step(self) -> bool:
        if self.n_calls % self.REFRESH_INTERVAL_CALLS == 0:
            self._refresh_bar()
        return True

    def _refresh_bar(self) -> None:
        episodes = self.model.ep_info_buffer
        if episodes and episodes[-1] is not self._displayed_episode:
            self._displayed_episode = episodes[-1]
            mean_return = sum(episode["r"] for episode in episodes) / len(episodes)
            self._progress_bar.set_postfix_str(f"return {format_score(mean_return)}", refresh=False)
        self._progress_bar.update(min(self.model.num_timesteps, self._progress_bar.total) - self._progress_bar.n)

    def _on_training_end(self) -> None:
        self._refresh_bar()
        self.close()

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()
