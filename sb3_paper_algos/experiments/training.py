"""Training a run in its directory, and resuming it."""

import dataclasses
import secrets
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_paper_algos.callbacks.checkpointer import DEFAULT_INTERVAL_SECONDS, Checkpointer, lock_directory
from sb3_paper_algos.callbacks.monitoring import PeriodicEvalCallback, ProgressCallback
from sb3_paper_algos.capabilities import get_capabilities
from sb3_paper_algos.errors import InputError, SettingError
from sb3_paper_algos.evaluation.protocol import evaluate
from sb3_paper_algos.experiments.models import load_stored_run_config, save_model
from sb3_paper_algos.experiments.run_directory import (
    RECORD_FILENAME,
    SCORE_FILENAME,
    Run,
    create_run_directory,
    describe_hardware,
    get_package_versions,
)
from sb3_paper_algos.experiments.run_outputs import (
    list_output_files,
    open_logs,
    read_last_evaluation_step,
    save_evaluation,
)
from sb3_paper_algos.kernels.openmp import MIN_WEIGHTS_PER_THREAD
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.factory import build_model, list_config_notes, pin_policy
from sb3_paper_algos.presets.kwargs_resolution import resolve_class_entries
from sb3_paper_algos.presets.provenance import list_paper_deviations, resolve_values
from sb3_paper_algos.presets.run_config import RunConfig
from sb3_paper_algos.serialization.atomic_files import remove_temporary_files
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from sb3_paper_algos.serialization.rollback import DISK_FULL_ERRNOS, remove_unused_directories, restore_files_on_error
from sb3_paper_algos.settings import PositiveInt, get_init_parameters, validate_value

LogFunction = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Command-line options of a run. None selects the default, and a negative frequency disables, as in RL Zoo.

    :param eval_freq: Agent steps between evaluations. A negative value also skips the final score.
    :param checkpoint_freq: Agent steps between checkpoints. The default interval is five minutes.
    :param num_threads: Torch threads. The default is that of ``select_thread_count``.
    """

    eval_freq: int | None = None
    eval_episodes: int | None = None
    checkpoint_freq: int | None = None
    num_threads: int | None = None
    tensorboard_log: str | None = None
    gym_packages: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.eval_episodes is not None and (self.eval_freq or 0) < 0:
            raise InputError(
                f"--eval-episodes {self.eval_episodes} has no effect, because --eval-freq {self.eval_freq} disables "
                "every evaluation and the final score; remove one of the two"
            )


class _RunCallbacks(CallbackList):
    """A run's callbacks. Tracks whether a rollout and its updates have completed; until then, nothing was learned."""

    # Checkpoints store it as a plain CallbackList.
    stored_name, transient_attributes = "CallbackList", ("_boundary_count",)
    _boundary_count = 0  # starts of a rollout, and the end of training

    @property
    def has_completed_rollout(self) -> bool:
        return self._boundary_count > 1

    def _on_rollout_start(self) -> None:
        self._boundary_count += 1
        super()._on_rollout_start()

    def _on_training_end(self) -> None:
        self._boundary_count += 1
        super()._on_training_end()


def select_thread_count(model: Any, core_count: int) -> int:
    """Return at most ``core_count``. Threads speed up convolutions and wide layers, and slow down small networks."""
    if get_capabilities(model).uses_worker_processes:
        return 1  # the workers need the cores
    if any(isinstance(layer, th.nn.Conv2d) for layer in model.policy.modules()):
        return core_count
    max_weight_count = max((weight.numel() for weight in model.policy.parameters()), default=0)
    return max(min(max_weight_count // MIN_WEIGHTS_PER_THREAD, core_count), 1)


def train_run(
    run_config: RunConfig,
    directory: Path,
    seed: int | None,
    options: RunOptions,
    command: str,
    log: LogFunction | None = None,
    core_count: int | None = None,
    metadata: dict[str, Any] | None = None,
    ray_address: str | None = None,
) -> Run:
    """Build the model, create a run directory under ``directory``, and train.

    :param command: The command line, which is stored in the record.
    :param log: Called with each progress message. If None, the run shows no messages and no progress bar.
    :param core_count: Cores available to the run. The default is torch's thread count.
    :param metadata: Additional fields of the record.
    """
    if "n_timesteps" not in run_config.config:
        raise SettingError(f"{run_config.location} has no n_timesteps; add it, or pass -n")
    seed = next(
        choice for choice in (seed, run_config.config.get("seed"), secrets.randbelow(2**32)) if choice is not None
    )
    if "seed" in run_config.config:
        # The recorded config must hold the seed that the run uses.
        run_config = run_config.with_overrides({"seed": seed})
    model = _build_run_model(run_config, seed, ray_address)
    run_config = pin_policy(run_config, model.observation_space)
    thread_count = options.num_threads or select_thread_count(model, core_count or th.get_num_threads())
    record: dict[str, Any] = {
        "algo": run_config.algo,
        "env": run_config.env_id,
        "preset": run_config.preset,
        "source": Path(run_config.source).name,
        "block": run_config.block,
        "seed": seed,
        "config": run_config.config,
        "settings": resolve_values(run_config),
        "departures": list_paper_deviations(run_config),
        "notes": list_config_notes(run_config),
        "protocol": run_config.protocol,
        "versions": get_package_versions(),
        "hardware": describe_hardware(model.device),
        "command": command,
        "finished": False,
        "wall_seconds": 0.0,
    } | dataclasses.asdict(
        dataclasses.replace(options, num_threads=thread_count, gym_packages=list(options.gym_packages))
    )
    with closing(model.env), remove_unused_directories(directory / run_config.algo):
        run = Run(create_run_directory(directory / run_config.algo, run_config.env_id), record | (metadata or {}))
        hint = _make_resume_hint(run, run_config.trust, {"--ray": ray_address})
        callbacks = _RunCallbacks([])
        try:
            with lock_directory(run.path):
                callbacks.callbacks += _make_callbacks(run, run_config)
                checkpointer = _make_checkpointer(run, run_config.trust, hint)
                run.write_record()
                for line in [*record["notes"], f"Run: {run.path} (seed {seed})"]:
                    (log or str)(line)
                _execute_run(run, run_config, model, callbacks, checkpointer, log)
        except BaseException as error:
            if callbacks.has_completed_rollout or (_is_transient(error) and (run.path / RECORD_FILENAME).exists()):
                _add_hint(error, hint)
            else:  # this call created the directory, and it holds no trained state
                shutil.rmtree(run.path, ignore_errors=True)
                if _is_transient(error):
                    error.add_note(f"No run was started. Start it with: {command}")
            raise
    return run


def _is_transient(error: BaseException) -> bool:
    """Whether ``error`` is an interruption or a full disk, after which the same run can succeed."""
    return not isinstance(error, Exception) or getattr(error, "errno", None) in DISK_FULL_ERRNOS


def _build_run_model(run_config: RunConfig, seed: int, ray_address: str | None) -> Any:
    if ray_address and "ray_address" not in get_init_parameters(registry.get_algorithm_class(run_config.algo)):
        raise InputError(
            f"--ray is unsupported for one run of {run_config.algo}; use it with gorila, reproduce or tune"
        )
    model = build_model(run_config, seed, **({"ray_address": ray_address} if ray_address else {}))
    get_capabilities(model).precheck_memory(run_config.config["n_timesteps"])
    return model


def resume_run(
    path: Path, n_timesteps: int | None = None, trust: bool = False, log: LogFunction | None = None, **overrides: Any
) -> Run:
    """Resume the run at ``path``. If given, ``n_timesteps`` is the new total of agent steps.

    :param changes: ``ray_address``, ``device``, ``num_threads``, ``checkpoint_freq`` and ``tensorboard_log``.
    """
    run = Run.open(path)
    if run.record.get("made_by"):
        raise InputError(f"{path} was created by RL Zoo, and has no checkpoint to resume from")
    flags = {"-n": n_timesteps, "--device": overrides.get("device"), "--num-threads": overrides.get("num_threads")}
    hint = _make_resume_hint(run, trust, flags | {"--ray": overrides.get("ray_address")})
    try:
        with lock_directory(path):
            run = Run.open(path)  # the previous owner of the lock may have changed the record
            _resume_locked_run(run, n_timesteps, trust, log, hint, overrides)
    except BaseException as error:
        _add_hint(error, hint)
        raise
    return run


def _resume_locked_run(
    run: Run, n_timesteps: int | None, trust: bool, log: LogFunction | None, hint: str, overrides: dict[str, Any]
) -> None:
    record, stored_total, was_finished = run.record, run.record["config"]["n_timesteps"], run.record["finished"]
    requested_total = stored_total if n_timesteps is None else validate_value("-n", n_timesteps, PositiveInt)
    if was_finished and requested_total == stored_total:
        (log or str)(f"{run.path} is finished, at {stored_total:,} steps. To extend it, pass a larger -n.")
        return
    record["config"] |= {"n_timesteps": requested_total} | (
        {"device": overrides["device"]} if overrides.get("device") else {}
    )
    record |= {
        key: overrides[key] for key in ("num_threads", "checkpoint_freq", "tensorboard_log") if overrides.get(key)
    }
    run_config = load_stored_run_config(run, trust)
    model = _build_run_model(run_config, record["seed"], overrides.get("ray_address"))
    with closing(model.env):
        callbacks = _RunCallbacks(_make_callbacks(run, run_config))
        checkpointer = _make_checkpointer(run, run_config.trust, hint)
        step = checkpointer and checkpointer.load(model)
        if was_finished and step is None:
            raise InputError(f"{run.path} has no checkpoint, so it cannot be extended")
        if requested_total != stored_total:
            if requested_total < (current_step := max(step or 0, read_last_evaluation_step(run))):
                raise InputError(
                    f"-n {requested_total:,} is the new total, and cannot be below the run's step {current_step:,}"
                )
            record |= {
                "settings": resolve_values(run_config),
                "departures": list_paper_deviations(run_config),
                "finished": False,
            }
        if log and step is not None:
            log(f"Resuming {run.path} from step {step:,}.")

        store = CheckpointStore(run.checkpoint_directory)
        manifests = store.list_manifests()

        def is_committed() -> bool:
            """A finished run changes with its next checkpoint; an unfinished one after its first rollout."""
            return store.list_manifests() != manifests or (not was_finished and callbacks.has_completed_rollout)

        for directory in (run.path, run.config_directory):
            remove_temporary_files(directory)
        with restore_files_on_error(list_output_files(run, model), is_committed):
            run.write_record()
            _execute_run(run, run_config, model, callbacks, checkpointer, log)


def _make_resume_hint(run: Run, trust: bool, flags: dict[str, Any]) -> str:
    packages = ["--gym-packages", *run.record["gym_packages"]] if run.record["gym_packages"] else []
    arguments = [str(argument) for flag in flags.items() if flag[1] for argument in flag]
    return "Resume with: " + shlex.join(
        ["sb3-paper", "resume", str(run.path), *arguments, *packages, *["--trust"] * trust]
    )


def _add_hint(error: BaseException, hint: str) -> None:
    if hint not in str(error):
        error.add_note(hint)


def _make_callbacks(run: Run, run_config: RunConfig) -> list[BaseCallback]:
    """Create the config's callbacks and the periodic evaluation."""
    record, callbacks = run.record, []
    for cls, kwargs in resolve_class_entries(run_config.config.get("callback"), run_config.trust):
        if not isinstance(callback := cls(**kwargs), BaseCallback):
            raise SettingError(
                f"{run_config.location}: callback {cls.__name__} is invalid; expected an SB3 BaseCallback"
            )
        callbacks.append(callback)
    if (record["eval_freq"] or 0) >= 0:
        interval = record["eval_freq"] or run_config.protocol["interval_steps"]
        episodes = record["eval_episodes"] or run_config.protocol["interval_episodes"]
        callbacks.append(PeriodicEvalCallback(run_config, interval, episodes, partial(save_evaluation, run)))
    return callbacks


def _execute_run(
    run: Run,
    run_config: RunConfig,
    model: Any,
    callbacks: CallbackList,
    checkpointer: Checkpointer | None,
    log: LogFunction | None,
) -> None:
    """Train to the run's total, from its newest checkpoint if it has one; then save and score the final model."""
    record, start_time = run.record, time.monotonic()
    th.set_num_threads(record["num_threads"])
    with ExitStack() as cleanup:
        if checkpointer is not None:
            callbacks.callbacks.append(cleanup.enter_context(checkpointer))
        if log:
            callbacks.callbacks.append(cleanup.enter_context(closing(ProgressCallback())))
        open_logs(run, model, cleanup)
        try:
            model.learn(run_config.config["n_timesteps"], callbacks, progress_bar=False)
        finally:
            record["wall_seconds"] += time.monotonic() - start_time
            with suppress(OSError):  # on a full disk, do not mask the error that stopped the run
                run.write_record()
        if model.ep_info_buffer:
            model.dump_logs()
        save_model(model, run, run.model_path)
        (run.path / SCORE_FILENAME).unlink(missing_ok=True)
        if (record["eval_freq"] or 0) >= 0:
            score = evaluate(model, episodes=record["eval_episodes"], seed=record["seed"])
            run.write_score(dataclasses.asdict(score))
            (log or str)(f"Score: {score}")
    record |= {"finished": True, "steps": model.num_timesteps}
    run.write_record()


def _make_checkpointer(run: Run, trust: bool, hint: str) -> Checkpointer | None:
    frequency = run.record["checkpoint_freq"] or 0
    if frequency < 0:
        return None
    return Checkpointer(str(run.checkpoint_directory), frequency or None, DEFAULT_INTERVAL_SECONDS, trust, hint)
