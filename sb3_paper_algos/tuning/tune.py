"""``tune``: hyperparameter search from a starting preset, with a re-check of the best trials on new seeds."""

import dataclasses
import json
import os
import re
import secrets
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from gymnasium.envs.registration import EnvSpec

from sb3_paper_algos.distributed import ray_cluster
from sb3_paper_algos.distributed.process_executor import ProcessExecutor
from sb3_paper_algos.distributed.ray_executor import RayExecutor
from sb3_paper_algos.distributed.scheduler import Executor, JobScheduler
from sb3_paper_algos.envs import registration
from sb3_paper_algos.errors import InputError, SettingError, TrustError
from sb3_paper_algos.experiments.resource_estimation import estimate_resources
from sb3_paper_algos.experiments.run_directory import format_env_name, to_plain_config, to_zoo_block
from sb3_paper_algos.experiments.training import select_thread_count
from sb3_paper_algos.presets.environments import build_env
from sb3_paper_algos.presets.factory import build_model, pin_policy
from sb3_paper_algos.presets.run_config import NOTES_BLOCK, RunConfig, load_run_config
from sb3_paper_algos.presets.tuple_encoding import dump_yaml
from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.serialization.atomic_files import write_text_atomically
from sb3_paper_algos.serialization.isolated_calls import preserve_global_generators
from sb3_paper_algos.settings import NonNegativeInt, PositiveInt, Seed, validate_arguments
from sb3_paper_algos.system_resources import count_available_cores
from sb3_paper_algos.tuning.results import Selection, select_best_candidate, write_results
from sb3_paper_algos.tuning.search import Pruner, Sampler, StudyRunner, make_pruner
from sb3_paper_algos.tuning.space import SearchSpace
from sb3_paper_algos.tuning.storage import StudyStorage
from sb3_paper_algos.tuning.trial import Objective, TrialConfig

_PREIMPORTED_PACKAGES = ("gymnasium", "ale_py", "sb3_paper_algos")
MAX_CONSECUTIVE_LOSSES = 5  # in addition to n_jobs, since one node failure can end every running job


@dataclasses.dataclass(frozen=True)
class TuningResult:
    """The result of :func:`tune`.

    :param study: The Optuna study, with all its trials.
    :param preset: Config file of the selected candidate, for ``train -conf`` or ``make(conf=...)``.
    :param overrides: The settings in which it differs from the starting preset; empty if that preset was selected.
    :param recheck: The re-check's score for each seed, by trial number. The key None is the starting preset.
    :param verdict: A sentence that names the selected candidate and its score.
    """

    study: optuna.Study
    preset: Path
    overrides: dict[str, Any]
    recheck: dict[int | None, list[float]]
    verdict: str


@validate_arguments
def tune(
    algo: str,
    env_id: str,
    n_trials: PositiveInt,
    *,
    preset: str | None = None,
    conf: str | None = None,
    params: dict[str, Any] | None = None,
    space: str | dict[str, Any] | None = None,
    n_timesteps: PositiveInt | None = None,
    n_jobs: PositiveInt | None = None,
    ray_address: str | None = None,
    seed: Seed | None = None,
    seeds_per_trial: PositiveInt = 1,
    objective: Objective = "final",
    sampler: Sampler = "tpe",
    pruner: Pruner = "median",
    n_evaluations: PositiveInt = 5,
    eval_episodes: PositiveInt | None = None,
    recheck_trials: NonNegativeInt = 3,
    recheck_seeds: NonNegativeInt = 5,
    storage: str | None = None,
    study_name: str | None = None,
    log_folder: str = "logs",
    num_threads: PositiveInt | None = None,
    trust: bool = False,
    gym_packages: list[str] | None = None,
    say: Callable[[str], Any] = print,
) -> TuningResult:
    """Search for hyperparameters with Optuna, then re-check the best trials and the starting preset on new seeds.

    The starting preset is the first trial. A second call continues the same study. ``<log_folder>/tuning/<study_name>``
    receives ``<algo>.yml``, ``trials.csv`` and ``tuning.html``. Trials run in worker processes, so the caller's random
    state and torch thread count do not change.

    :param algo: Algorithm name, such as ``"dqn2015"``.
    :param env_id: Gymnasium env id.
    :param n_trials: Total number of complete and pruned trials in the study, including those of earlier calls.
    :param preset: Name of the starting preset. None selects the default preset.
    :param conf: Path of an RL Zoo config file to start from, instead of ``preset``.
    :param params: Settings to override and exclude from the search. ``seed`` is not allowed.
    :param space: Search space, as a mapping or the path of a YAML file. Each setting maps to a list of choices or to
        ``{low, high, log, step}``. None selects the space shipped for ``algo``.
    :param n_timesteps: Agent steps of each training run. None takes the preset's value.
    :param n_jobs: Number of concurrent trials. None means 1, or with ``ray_address`` the cluster's capacity.
    :param ray_address: Run the trials on this Ray cluster: ``"HOST:PORT"``, ``"auto"``, or ``"local"`` for a private
        one. All nodes must share ``log_folder``.
    :param seed: Seed of a new study, from which all sampler and training seeds derive. None draws a random seed.
        An existing study keeps its own.
    :param seeds_per_trial: Training runs per trial. The trial's value is the mean of their objectives.
    :param objective: ``"final"`` maximizes the final mean return, ``"auc"`` the mean over all ``n_evaluations``.
    :param sampler: ``"tpe"`` or ``"random"``.
    :param pruner: ``"median"``, ``"halving"``, ``"hyperband"`` or ``"none"``. Pruning starts at the second evaluation.
    :param n_evaluations: Evaluations per run, at equal step intervals, including the final one.
    :param eval_episodes: Episodes per evaluation. None takes the value of the preset's evaluation protocol.
    :param recheck_trials: Number of best trials to re-check.
    :param recheck_seeds: New seeds for each re-checked trial and for the starting preset. 0 skips the re-check.
    :param storage: Path of a journal file, or a database URL. None uses ``study.log`` in the study's directory.
    :param study_name: Name of the study in ``storage``. None joins ``algo``, ``env_id`` and ``preset`` with hyphens.
    :param log_folder: Root directory of the output.
    :param num_threads: Torch threads per trial. None selects a count from the network size and the cores per job.
    :param trust: Allow ``conf`` and ``params`` to name code outside the allow-list.
    :param gym_packages: Modules to import that register the env. The printed training command includes them.
    :param say: Called with each progress message.
    :return: The study, the selected config file and the scores of the re-check.
    :raises InputError: If an argument, the config or the search space is invalid, the stored study has another
        config, space or objective, or the storage or the cluster is unusable.
    :raises WorkerError: If a trial raises an unexpected exception, or workers fail repeatedly. A diverged trial is not
        an error: its value is ``-inf``.
    """
    registration.import_packages(gym_packages or [])
    base_config = load_run_config(algo, env_id, preset, conf, trust)
    step_override = {"n_timesteps": n_timesteps} if n_timesteps else {}
    run_config = base_config.with_overrides(params or {}).with_overrides(step_override)
    if "seed" in (params or {}):
        raise SettingError("params cannot set seed, since each trial has its own; pass seed, which seeds the study")
    if "n_timesteps" not in run_config.config:
        raise SettingError(f"{run_config.location} has no n_timesteps; add it, or pass -n")
    if eval_episodes:
        run_config.protocol = run_config.protocol | {"episodes": eval_episodes, "interval_episodes": eval_episodes}
    search_space = SearchSpace(run_config, space, _list_dotted_names(params or {}))
    total_steps = run_config.config["n_timesteps"]
    base_config.apply_overrides(params or {}, step_override, varying=search_space.distributions)
    with preserve_global_generators():
        model = build_model(run_config, 0)  # raises for an invalid config before any trial starts
    with closing(model.env):
        thread_count = num_threads or select_thread_count(
            model, 1 if ray_address else max(count_available_cores() // (n_jobs or 1), 1)
        )
    trial_config = TrialConfig(registration.find_env_spec(run_config.env_id), objective, n_evaluations, thread_count)

    study_name = study_name or "-".join(filter(None, [algo, format_env_name(run_config.env_id), preset]))
    directory = Path(log_folder, "tuning", re.sub(r"[^\w-]", "_", study_name))
    identity = {
        "algo": algo,
        "env": run_config.env_id,
        "config": to_plain_config(run_config.config),
        "protocol": run_config.protocol,
        "space": search_space.description,
        "objective": objective,
        "seeds_per_trial": seeds_per_trial,
        "n_evaluations": n_evaluations,
    }
    with _silence_optuna(), ExitStack() as cleanup:
        executor: Executor = ProcessExecutor(thread_count)
        if ray_address:
            cleanup.enter_context(ray_cluster.connect_ray(ray_address))
            executor, n_jobs, checkpoint_directory = _create_ray_executor(
                run_config, thread_count, n_jobs, directory, cleanup
            )
            trial_config = dataclasses.replace(trial_config, checkpoint_directory=checkpoint_directory)
        n_jobs = n_jobs or 1
        scheduler = cleanup.enter_context(JobScheduler(executor, say, n_jobs + MAX_CONSECUTIVE_LOSSES))
        study_storage = StudyStorage(storage or os.fspath(directory / "study.log"))
        study = _open_study(study_storage, study_name, identity, seed)
        study.pruner = make_pruner(pruner, -(-total_steps // n_evaluations), total_steps * seeds_per_trial)
        heading = f"Study {study_name} in {study_storage.name} (seed {study.user_attrs['seed']})"
        for line in [*run_config.notes, heading]:
            say(line)
        runner = StudyRunner(study, study_storage, search_space, trial_config, scheduler, n_jobs, say)
        runner.run_trials(n_trials, sampler)
        recheck = runner.recheck_candidates(recheck_trials, recheck_seeds) if recheck_seeds else {}
        selection = select_best_candidate(recheck) if recheck else _select_without_recheck(study)

        best_trial = None if selection.winner is None else study.trials[selection.winner]
        path = directory / f"{algo}.yml"
        _write_preset(path, _pin_policy(runner.get_run_config(best_trial)), selection)
        command = _format_train_command(
            run_config, path, thread_count, gym_packages or _find_env_packages(trial_config.spec)
        )
        write_results(directory, study, recheck, selection, command)
    say(f"{selection.text}\nTrain it with: {command}\nReport: {directory / 'tuning.html'}")
    return TuningResult(study, path, best_trial.user_attrs["overrides"] if best_trial else {}, recheck, selection.text)


def _format_train_command(run_config: RunConfig, path: Path, thread_count: int, packages: list[str]) -> str:
    algo, env_id = run_config.algo, run_config.env_id
    flags = ["--algo", algo, "--env", env_id, "-conf", str(path), "--num-threads", str(thread_count)]
    flags += ["--gym-packages", *packages] if packages else []
    flags += ["--trust"] if _needs_trust(algo, env_id, path) else []
    return f"sb3-paper train {shlex.join(flags)}"


def _pin_policy(run_config: RunConfig) -> RunConfig:
    """Set the policy that the trials inferred from the observation space, since a config file's is not inferred."""
    with preserve_global_generators(), closing(build_env(run_config, training=True, n_envs=1, seed=None)) as env:
        return pin_policy(run_config, env.observation_space)


def _needs_trust(algo: str, env_id: str, path: Path) -> bool:
    try:
        run_config = load_run_config(algo, env_id, conf=path)
        if "." in (policy := run_config.config["policy"]):
            allow_list.resolve_name(policy)
    except TrustError:
        return True
    return False


def _find_env_packages(spec: EnvSpec) -> list[str]:
    """Find the imported module, other than ``__main__``, whose source passes ``spec.id`` to ``register``."""
    pattern = re.compile(rb"register\(\s*(id\s*=\s*)?[\"']" + re.escape(spec.id.encode()) + rb"[\"']")
    for name, module in reversed(list(sys.modules.items())):
        source = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(source, str) and source.endswith(".py"):
            with suppress(OSError):
                if pattern.search(Path(source).read_bytes()):
                    return [] if name.partition(".")[0] in _PREIMPORTED_PACKAGES else [name]
    # No source has the id as a literal, so fall back to the module of the entry point.
    entry_point = spec.entry_point
    name = entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return [] if name.partition(".")[0] in ("", "__main__", *_PREIMPORTED_PACKAGES) else [name]


def _create_ray_executor(
    run_config: RunConfig, thread_count: int, n_jobs: int | None, directory: Path, cleanup: ExitStack
) -> tuple[RayExecutor, int, Path]:
    """Return the executor, the number of concurrent trials, and a checkpoint directory that ``cleanup`` deletes."""
    with preserve_global_generators():
        estimate = estimate_resources(run_config, core_count=1)
    resources = estimate.get_ray_resources(thread_count, run_config)
    ray_cluster.check_cluster_capacity(1, resources, "a trial")
    ray_cluster.check_shared_directory(directory)
    capacity = (
        ray_cluster.count_schedulable_tasks({"CPU": 1}) // estimate.process_count
        if estimate.is_distributed
        else ray_cluster.count_schedulable_tasks(resources)
    )
    temporary = tempfile.TemporaryDirectory(prefix="checkpoints-", dir=directory.resolve(), ignore_cleanup_errors=True)
    return RayExecutor(lambda _: resources), n_jobs or max(capacity, 1), Path(cleanup.enter_context(temporary))


def _list_dotted_names(params: Mapping[str, Any]) -> list[str]:
    """List nested keys as dotted names, so that fixing one of the ``policy_kwargs`` does not fix the others."""
    nested = {key: _list_dotted_names(value) for key, value in params.items() if isinstance(value, Mapping)}
    return [key for key in params if key not in nested] + [f"{key}.{leaf}" for key in nested for leaf in nested[key]]


@contextmanager
def _silence_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def _open_study(storage: StudyStorage, name: str, identity: dict[str, Any], seed: int | None) -> optuna.Study:
    """Create or load the study. Reject one with another ``identity``, since its scores are not comparable."""
    with storage.lock_study():
        study = optuna.create_study(storage=storage.backend, study_name=name, direction="maximize", load_if_exists=True)
        stored = study.user_attrs
        for key, value in json.loads(json.dumps(identity)).items():
            if stored.get(key, None if study.trials else value) != value:
                difference = _describe_difference(stored.get(key), value)
                raise InputError(
                    f"study {name!r} in {storage.name} was created for another {key} ({difference}); "
                    "pass another --study-name"
                )
        for key, value in (identity | {"seed": secrets.randbelow(2**32) if seed is None else seed}).items():
            if key not in stored:
                study.set_user_attr(key, value)
    return study


def _describe_difference(stored: Any, requested: Any) -> str:
    if isinstance(stored, dict) and isinstance(requested, dict):
        key = next(key for key in stored | requested if stored.get(key, ...) != requested.get(key, ...))
        return f"{key}: {_describe_difference(stored.get(key), requested.get(key))}"
    return f"{stored}, not {requested}"


def _select_without_recheck(study: optuna.Study) -> Selection:
    best_trial = study.best_trial
    if best_trial.user_attrs["is_preset"]:
        return Selection(None, "No trial scored higher than the starting preset. The re-check was skipped.")
    return Selection(
        best_trial.number, f"Trial {best_trial.number} scored highest. Without a re-check, this may be seed noise."
    )


def _write_preset(path: Path, run_config: RunConfig, selection: Selection) -> None:
    notes = {"summary": selection.text, "evaluation": {run_config.env_id: run_config.protocol}}
    block = to_zoo_block(to_plain_config(run_config.config))
    write_text_atomically(path, dump_yaml({NOTES_BLOCK: notes, run_config.env_id: block}, sort_keys=False))
