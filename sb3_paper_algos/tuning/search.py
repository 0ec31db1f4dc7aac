"""Running a study. Only this process accesses Optuna; the workers only train and evaluate."""

import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_paper_algos.distributed.scheduler import JobEvent, JobScheduler
from sb3_paper_algos.errors import InputError, WorkerError
from sb3_paper_algos.evaluation.statistics import format_score
from sb3_paper_algos.presets.run_config import RunConfig
from sb3_paper_algos.tuning.space import SearchSpace
from sb3_paper_algos.tuning.storage import HEARTBEAT_INTERVAL_SECONDS, StudyStorage
from sb3_paper_algos.tuning.trial import TrialConfig, run_trial

Sampler = Literal["tpe", "random"]
Pruner = Literal["median", "halving", "hyperband", "none"]
FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)
_SAMPLING, _TRAINING, _RECHECKING = range(3)  # independent seed streams


def make_pruner(name: Pruner, interval: int, total_steps: int) -> optuna.pruners.BasePruner:
    """No trial is pruned before its second evaluation. ``interval`` and ``total_steps`` are in agent steps."""
    return {
        "median": optuna.pruners.MedianPruner(n_warmup_steps=2 * interval),
        "halving": optuna.pruners.SuccessiveHalvingPruner(2 * interval, reduction_factor=2),
        "hyperband": optuna.pruners.HyperbandPruner(2 * interval, max(total_steps, 2 * interval), reduction_factor=2),
        "none": optuna.pruners.NopPruner(),
    }[name]


def is_preset_trial(trial: FrozenTrial) -> bool:
    return trial.user_attrs.get("is_preset", False)


class StudyRunner:
    """Runs the trials and the re-check of ``study`` on ``scheduler``, at most ``n_jobs`` at a time."""

    def __init__(
        self,
        study: optuna.Study,
        storage: StudyStorage,
        space: SearchSpace,
        trial_config: TrialConfig,
        scheduler: JobScheduler,
        n_jobs: int,
        log: Callable[[str], Any],
    ) -> None:
        self.study, self.storage, self.space, self.trial_config = study, storage, space, trial_config
        self.scheduler, self.n_jobs, self.log = scheduler, n_jobs, log
        self._running_trials: dict[int, optuna.Trial] = {}

    def derive_seeds(self, *stream: int, count: int) -> list[int]:
        """Derive ``count`` seeds from the study's seed and ``stream``, so a continued study never repeats one."""
        return np.random.SeedSequence([self.study.user_attrs["seed"], *stream]).generate_state(count).tolist()

    def get_run_config(self, trial: FrozenTrial | optuna.Trial | None) -> RunConfig:
        return self.space.run_config.with_overrides(trial.user_attrs["overrides"] if trial else {})

    def run_trials(self, n_trials: int, sampler: Sampler) -> None:
        """Return once ``n_trials`` are finished or pruned, by this process or by others."""
        last_heartbeat_time = time.monotonic()
        try:
            while self._start_trials(n_trials, sampler):
                if event := self.scheduler.poll_event(timeout=5 if self._running_trials else 1):
                    self._handle_event(event)
                if time.monotonic() > last_heartbeat_time + HEARTBEAT_INTERVAL_SECONDS:
                    last_heartbeat_time = time.monotonic()
                    for trial in self._running_trials.values():
                        self.storage.record_heartbeat(trial)
        finally:
            for trial in self._running_trials.values():
                self.study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)

    def _start_trials(self, n_trials: int, sampler: Sampler) -> bool:
        """Start trials until ``n_jobs`` are running. Return False once the study has ``n_trials`` finished trials."""
        while len(self._running_trials) < self.n_jobs:
            with self.storage.lock_study():
                self.storage.fail_orphaned_trials(self.study)
                trials = self.study.get_trials(deepcopy=False)
                counted_trials = [trial for trial in trials if trial.state in (*FINISHED_STATES, TrialState.RUNNING)]
                if len(counted_trials) >= n_trials:
                    return (
                        bool(self._running_trials)
                        or sum(trial.state in FINISHED_STATES for trial in counted_trials) < n_trials
                    )
                trial = self._create_trial(
                    len(trials), sampler, is_preset=not any(map(is_preset_trial, counted_trials))
                )
            prunable = not trial.user_attrs["is_preset"] and not isinstance(self.study.pruner, optuna.pruners.NopPruner)
            self._submit_job(trial.number, trial, trial.user_attrs["seeds"], prunable)
        return True

    def _submit_job(self, job: int | str, trial: Any, seeds: list[int], prunable: bool) -> None:
        self.scheduler.submit(job, run_trial, str(job), self.get_run_config(trial), seeds, self.trial_config, prunable)

    def _create_trial(self, number: int, sampler: Sampler, is_preset: bool) -> optuna.Trial:
        (seed,), distributions = self.derive_seeds(_SAMPLING, number, count=1), self.space.distributions
        sampler_class = optuna.samplers.TPESampler if sampler == "tpe" else optuna.samplers.RandomSampler
        self.study.sampler = sampler_class(seed=seed)
        if is_preset:
            params = self.space.get_initial_params()
            distributions = {name: distributions[name] for name in params}
            if not self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
                self.study.enqueue_trial(params)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Heartbeat of storage")  # `run_trials` records the heartbeats
            trial = self.study.ask(distributions)
        self._running_trials[trial.number] = trial
        self.storage.claim_trial(trial)
        trial.set_user_attr("is_preset", is_preset)
        trial.set_user_attr("overrides", {} if is_preset else self.space.get_overrides(trial.params))
        trial.set_user_attr(
            "seeds", self.derive_seeds(_TRAINING, trial.number, count=self.study.user_attrs["seeds_per_trial"])
        )
        trial.set_user_attr("evaluation_seeds", "own")  # absent in format 1, whose trials were all scored with seed 0
        trial.set_user_attr("num_threads", self.trial_config.thread_count)
        return trial

    def _handle_event(self, event: JobEvent) -> None:
        trial = self._running_trials[event.job]
        if event.kind == "request":
            step, value = event.value
            try:
                with warnings.catch_warnings(action="ignore"):  # a restarted job may report a step twice
                    trial.report(value, step)
                return self.scheduler.send_response(event.job, not trial.should_prune())
            except optuna.exceptions.UpdateFinishedTrialError:  # another process marked the trial as failed
                return self.scheduler.send_response(event.job, False)
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            for key, value in (event.value if event.kind == "result" else {"error": event.value}).items():
                trial.set_user_attr(key, _to_json_value(value))
        if self._check_job_result(event, f"trial {trial.number} {trial.user_attrs['overrides']}"):
            pruned = event.value.get("pruned", False)
            value = None if pruned else float(np.mean(event.value["scores"]))
            self.study.tell(trial, value, TrialState.PRUNED if pruned else TrialState.COMPLETE, skip_if_finished=True)
            status = "pruned" if pruned else event.value.get("diverged") or format_score(value)
            self.log(f"Trial {trial.number}{' (the preset)' * trial.user_attrs['is_preset']}: {status}")
        else:
            self.study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
        del self._running_trials[event.job]

    def _check_job_result(self, event: JobEvent, description: str) -> bool:
        """Delete the ended job's checkpoints. Return True for a result, False for a lost worker; raise for an error."""
        if self.trial_config.checkpoint_directory is not None:
            shutil.rmtree(self.trial_config.checkpoint_directory / str(event.job), ignore_errors=True)
        if event.kind == "rejected":
            raise InputError(f"{description}: {event.value}")
        if event.kind == "error":
            raise WorkerError(f"{description} failed:\n{event.value}")
        if event.kind == "lost":
            self.log(f"Lost {description}: {event.value}. It does not count toward --n-trials.")
        return event.kind == "result"

    def recheck_candidates(self, trial_count: int, seed_count: int) -> dict[int | None, list[float]]:
        """Score the preset (key None) and the ``trial_count`` best trials (by number) on ``seed_count`` new seeds.

        Scores that the study already stores are reused.
        """
        complete_trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        ranked = [trial for trial in complete_trials if not is_preset_trial(trial) and np.isfinite(trial.values[0])]
        ranked.sort(key=lambda trial: -trial.values[0])
        candidates: dict[int | None, Any] = {None: None} | {trial.number: trial for trial in ranked[:trial_count]}
        seeds = self.derive_seeds(_RECHECKING, count=seed_count)
        # Format 1 stored its scores under "recheck ...". They used the trials' evaluation seed, so they are ignored.
        jobs = {
            f"recheck-v2 {'preset' if key is None else key} {seed}": (key, seed) for key in candidates for seed in seeds
        }
        running_jobs = self.scheduler.running_jobs
        while missing_jobs := [job for job in jobs if job not in self.study.user_attrs]:
            for job in [job for job in missing_jobs if job not in running_jobs][: self.n_jobs - len(running_jobs)]:
                key, seed = jobs[job]
                self._submit_job(job, candidates[key], [seed], prunable=False)
            if (event := self.scheduler.poll_event()) and self._check_job_result(event, event.job):
                self.study.set_user_attr(event.job, _to_json_value(event.value["scores"][0]))
        stored = self.study.user_attrs
        return {
            key: [float(stored[job]) for job, (candidate, _) in jobs.items() if candidate == key] for key in candidates
        }


def _to_json_value(value: Any) -> Any:
    """Convert non-finite floats to strings, because Optuna stores attributes as JSON."""
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
