"""Planning a suite's jobs and running them in parallel, within the core and memory limits."""

import dataclasses
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_paper_algos.callbacks.checkpointer import LOCK_NAME, lock_directory, wait_for_unlock
from sb3_paper_algos.distributed import ray_cluster
from sb3_paper_algos.distributed.process_executor import ProcessExecutor
from sb3_paper_algos.distributed.ray_executor import RayExecutor
from sb3_paper_algos.distributed.scheduler import Executor, JobScheduler, RequestFunction
from sb3_paper_algos.envs import registration
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.evaluation.statistics import format_score
from sb3_paper_algos.experiments import training
from sb3_paper_algos.experiments.resource_estimation import ResourceEstimate, estimate_resources
from sb3_paper_algos.experiments.run_directory import FAILURES_DIRECTORY, RECORD_FILENAME, Run, format_env_name
from sb3_paper_algos.experiments.suites import Job
from sb3_paper_algos.experiments.training import LogFunction, RunOptions
from sb3_paper_algos.serialization.atomic_files import write_text_atomically
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from sb3_paper_algos.system_resources import count_available_cores, get_available_memory


@dataclasses.dataclass
class ExecutionPlan:
    """The jobs of a suite, with their estimates and the limits on running them concurrently.

    :param started_runs: The existing run of each job that has one.
    :param n_jobs: Maximum number of busy processes.
    :param estimate_errors: The message for each entry whose estimate failed. Its jobs run one at a time.
    """

    jobs: list[Job]
    started_runs: dict[Job, Run]
    estimates: dict[int, ResourceEstimate]  # by entry
    n_jobs: int
    memory_bytes: int
    on_ray: bool = False
    estimate_errors: dict[int, str] = dataclasses.field(default_factory=dict)

    @property
    def pending_jobs(self) -> list[Job]:
        finished_jobs = {job for job, run in self.started_runs.items() if run.record.get("finished")}
        return [job for job in self.jobs if job not in finished_jobs]

    def can_run_concurrently(self, jobs: list[Job]) -> bool:
        """Whether ``jobs`` together are within ``n_jobs`` and ``memory_bytes``. True for any single job."""
        if any(job.entry in self.estimate_errors for job in jobs):
            return len(jobs) == 1
        estimates = [self.estimates[job.entry] for job in jobs]
        is_within_cores = sum(estimate.process_count for estimate in estimates) <= self.n_jobs
        is_within_memory = sum(estimate.memory_bytes for estimate in estimates) <= self.memory_bytes
        return len(jobs) == 1 or (is_within_cores and is_within_memory)

    def format_table(self) -> list[list[str]]:
        """Return a header row, and one row for each entry."""
        rows = [["agent", "envs", "steps", "runs", "pending", "time per run", "memory per run"]]
        pending_counts = Counter(job.entry for job in self.pending_jobs)
        for entry, run_count in Counter(job.entry for job in self.jobs).items():
            jobs = [job for job in self.jobs if job.entry == entry]
            run_config, env_count = jobs[0].run_config, len({job.run_config.env_id for job in jobs})
            row = [jobs[0].agent, run_config.env_id if env_count == 1 else str(env_count)]
            row += [f"{run_config.config['n_timesteps']:,}", str(run_count), str(pending_counts[entry])]
            if entry in self.estimate_errors:
                rows.append([*row, "unknown", "unknown"])
            elif estimate := self.estimates.get(entry):
                rows.append([*row, _format_duration(estimate.seconds), _format_bytes(estimate.memory_bytes)])
            else:
                rows.append([*row, "", ""])
        return rows

    def format_summary(self) -> str:
        estimates = [self.estimates[job.entry] for job in self.pending_jobs]
        if not estimates:
            return f"All {len(self.jobs)} runs are finished."
        largest_estimate = max(estimates, key=lambda estimate: estimate.memory_bytes)
        min_process_count = min(estimate.process_count for estimate in estimates)
        concurrency = max(
            min(self.n_jobs // min_process_count, len(estimates), self.memory_bytes // largest_estimate.memory_bytes), 1
        )
        # A run occupies the larger of its fraction of the cores and its fraction of the memory.
        fractions = [
            min(max(estimate.process_count / self.n_jobs, estimate.memory_bytes / self.memory_bytes), 1)
            for estimate in estimates
        ]
        busy_seconds = sum(estimate.seconds * fraction for estimate, fraction in zip(estimates, fractions, strict=True))
        seconds = max(busy_seconds, *(estimate.seconds for estimate in estimates))
        # The checkpoints of the running jobs, plus 20 MB of models and logs for each run.
        disk_bytes = 1.2 * concurrency * max(estimate.state_bytes for estimate in estimates) + 2e7 * len(estimates)
        resumed_count = sum(job in self.started_runs for job in self.pending_jobs)
        totals = (
            f"{len(estimates)} of {len(self.jobs)} runs pending ({resumed_count} to resume), {concurrency} at a time. "
            f"Estimate: {_format_duration(seconds)}, {_format_bytes(concurrency * largest_estimate.memory_bytes)} of "
            f"memory, up to {_format_bytes(disk_bytes)} of disk."
        )
        return "\n".join([totals, *self.estimate_errors.values()])


def _format_duration(seconds: float) -> str:
    unit_seconds, unit = next(
        (pair for pair in ((86_400, "days"), (3600, "h"), (60, "min")) if seconds >= 2 * pair[0]), (1, "s")
    )
    return f"{seconds / unit_seconds:,.0f} {unit}"


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB"


def _find_started_runs(jobs: list[Job], directory: Path, pattern: str = "*/*") -> dict[Job, Run]:
    run_by_key = {}
    for record_path in sorted(directory.glob(f"{pattern}/{RECORD_FILENAME}")):
        # A run with a corrupt record is repeated. A concurrent job that fails may remove its directory.
        with suppress(InputError, FileNotFoundError):
            run = Run.open(record_path.parent)
            run_by_key[run.record.get("job")] = run
    return {job: run_by_key[job.key] for job in jobs if job.key in run_by_key}


def make_plan(jobs: list[Job], directory: Path, n_jobs: int | None, on_ray: bool = False) -> ExecutionPlan:
    """Estimate each entry that has pending jobs. With ``on_ray``, the limits are those of the connected cluster."""
    core_count, memory_bytes = count_available_cores(), get_available_memory()
    if on_ray:
        core_count, memory_bytes = (
            int(sum(node.get(name, 0) for node in ray_cluster.get_node_resources())) for name in ("CPU", "memory")
        )
    plan = ExecutionPlan(
        jobs, _find_started_runs(jobs, directory), {}, n_jobs or max(core_count, 1), memory_bytes, on_ray
    )
    for entry in dict.fromkeys(job.entry for job in plan.pending_jobs):
        plan.estimates[entry] = ResourceEstimate(0, 0)
        for job in {job.run_config.env_id: job for job in plan.pending_jobs if job.entry == entry}.values():
            try:
                plan.estimates[entry] = estimate_resources(job.run_config, max(core_count, 1))
            except Exception as error:  # an error in one entry's env or settings must not stop the other entries
                plan.estimate_errors.setdefault(
                    entry,
                    f"The estimate for {job.agent} on {job.run_config.env_id} failed ({type(error).__name__}: "
                    f"{error}). Its runs are excluded from the totals, and run one at a time.",
                )
            else:
                plan.estimate_errors.pop(entry, None)
                break
    return plan


def run_job(
    _: RequestFunction,
    job: Job,
    spec: EnvSpec,
    path: Path | None,
    directory: Path,
    options: RunOptions,
    core_count: int,
    command: str,
) -> str:
    """Resume the job's run at ``path``, or start it under ``directory``. Return its formatted score."""
    gym.registry.setdefault(spec.id, spec)
    pattern = f"{job.run_config.algo}/{format_env_name(job.run_config.env_id)}_*"
    if path is None and (run := _find_started_runs([job], directory, pattern).get(job)):
        path = run.path  # created before the scheduler restarted this job
    if path is None:
        metadata = {"job": job.key, "label": job.label}
        run = training.train_run(
            job.run_config, directory, job.seed, options, command, core_count=core_count, metadata=metadata
        )
    else:
        wait_for_unlock(path)
        overrides = {key: getattr(options, key) for key in ("num_threads", "checkpoint_freq", "tensorboard_log")}
        run = training.resume_run(path, trust=job.run_config.trust, **overrides)
    with suppress(OSError):
        (run.checkpoint_directory / LOCK_NAME).unlink(missing_ok=True)  # left by a killed job
        # The replay buffers of a 49-game suite would take terabytes.
        CheckpointStore(run.checkpoint_directory).delete_checkpoints()
    return format_score(score["mean_return"]) if (score := run.read_score()) else "finished"


def _check_flags_apply(started_runs: dict[Job, Run], options: RunOptions) -> None:
    """Reject ``options`` that change a started run's evaluation, or disable an unfinished run's checkpoints."""
    for run in started_runs.values():
        disables_checkpoints = (options.checkpoint_freq or 0) < 0 and not run.record.get("finished")
        for key in ("eval_freq", "eval_episodes", *["checkpoint_freq"] * disables_checkpoints):
            if (requested := getattr(options, key)) not in (None, stored := run.record.get(key)):
                flag = f"--{key.replace('_', '-')}"
                original = f"without {flag}" if stored is None else f"with {flag} {stored}"
                raise InputError(
                    f"{flag} {requested} cannot apply to {run.path}, which began {original}; pass another -f"
                )


def _create_executor(plan: ExecutionPlan, directory: Path, thread_count: int) -> Executor:
    if not plan.on_ray:
        return ProcessExecutor(thread_count)
    resources = {
        job: plan.estimates[job.entry].get_ray_resources(thread_count, job.run_config) for job in plan.pending_jobs
    }
    for job in {job.entry: job for job in resources}.values():
        ray_cluster.check_cluster_capacity(1, resources[job], job.agent)
    ray_cluster.check_shared_directory(directory)
    return RayExecutor(resources.__getitem__)


def execute_plan(
    plan: ExecutionPlan, directory: Path, options: RunOptions, command: str, log: LogFunction
) -> list[Job]:
    """Run the pending jobs, and return those that failed. Each failure is also written to a file for the report."""
    failed_jobs: list[Job] = []
    concurrency = max(min(plan.n_jobs, len(plan.pending_jobs)), 1)
    core_count = 1 if plan.on_ray else max(count_available_cores() // concurrency, 1)
    directory, thread_count = directory.resolve(), options.num_threads or core_count
    with lock_directory(directory), JobScheduler(_create_executor(plan, directory, thread_count), log) as scheduler:
        plan.started_runs = _find_started_runs(plan.jobs, directory)
        _check_flags_apply(plan.started_runs, options)
        pending_jobs, running_jobs = plan.pending_jobs, scheduler.running_jobs
        job_count = len(pending_jobs)
        while pending_jobs or running_jobs:
            if job := next((job for job in pending_jobs if plan.can_run_concurrently([*running_jobs, job])), None):
                pending_jobs.remove(job)
                (directory / FAILURES_DIRECTORY / f"{job.key}.txt").unlink(missing_ok=True)
                spec = registration.find_env_spec(job.run_config.env_id)
                path = plan.started_runs[job].path if job in plan.started_runs else None
                scheduler.submit(job, run_job, job, spec, path, directory, options, core_count, command)
            elif event := scheduler.poll_event():
                status = event.value if event.kind == "result" else f"FAILED: {event.value}"
                log(f"[{job_count - len(pending_jobs) - len(running_jobs)}/{job_count}] {event.job}: {status}")
                if event.kind != "result":
                    failed_jobs.append(event.job)
                    failure_path = directory / FAILURES_DIRECTORY / f"{event.job.key}.txt"
                    write_text_atomically(failure_path, f"{event.job} failed:\n{event.value}")
    if failed_jobs:
        log(f"To retry the failed runs, from their checkpoints if they have any: {command}")
    return failed_jobs
