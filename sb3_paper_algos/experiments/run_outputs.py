"""The logs and evaluations that training writes into a run directory."""

import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from stable_baselines3.common.logger import (
    CSVOutputFormat,
    HumanOutputFormat,
    KVWriter,
    Logger,
    TensorBoardOutputFormat,
)
from stable_baselines3.common.monitor import ResultsWriter

from sb3_paper_algos.callbacks.monitoring import PeriodicEvalCallback
from sb3_paper_algos.envs.vec_env import list_monitors
from sb3_paper_algos.experiments.models import NORMALIZER_FILENAME, save_model
from sb3_paper_algos.experiments.run_directory import RECORD_FILENAME, SCORE_FILENAME, Run
from sb3_paper_algos.serialization.atomic_files import atomic_write

EVALUATIONS_FILENAME, PROGRESS_FILENAME = "evaluations.npz", "progress.csv"


def open_logs(run: Run, model: Any, cleanup: ExitStack) -> None:
    """Create new log files for a checkpoint to fill. Truncating the old files would empty their hard-link backups."""
    for rank, monitor in enumerate(list_monitors(model.env)):
        if monitor.results_writer is None:  # a Monitor with its own `filename` keeps its writer
            header = {"t_start": monitor.t_start, "env_id": run.record["env"]}
            keys = monitor.reset_keywords + monitor.info_keywords
            (path := run.path / f"{rank}.monitor.csv").unlink(missing_ok=True)
            monitor.results_writer = cleanup.enter_context(closing(ResultsWriter(str(path), header, keys)))
    (run.path / PROGRESS_FILENAME).unlink(missing_ok=True)
    outputs: list[KVWriter] = [CSVOutputFormat(str(run.path / PROGRESS_FILENAME))]
    if directory := run.record["tensorboard_log"] or model.tensorboard_log:
        outputs.append(TensorBoardOutputFormat(str(Path(directory, run.record["algo"], run.path.name))))
    if model.verbose:
        outputs.append(HumanOutputFormat(sys.stdout))
    model.set_logger(cleanup.enter_context(closing(Logger(str(run.path), outputs))))


def save_evaluation(run: Run, evaluation: PeriodicEvalCallback) -> bool:
    """Write the evaluation history, and the model if its score is the best so far. True continues training."""
    with atomic_write(run.path / EVALUATIONS_FILENAME) as stream:
        np.savez(stream, **evaluation.history)  # type: ignore[arg-type]
    *previous_returns, latest_return = evaluation.mean_returns
    if latest_return > max(previous_returns, default=-np.inf):
        save_model(evaluation.model, run, run.best_model_path)
    return True


def read_last_evaluation_step(run: Run) -> int:
    """After a kill, this step and that of ``best_model.zip`` can be later than the checkpoint's."""
    with suppress(OSError, ValueError, KeyError, BadZipFile), np.load(run.path / EVALUATIONS_FILENAME) as evaluations:
        return int(evaluations["timesteps"].max())
    return 0


def list_output_files(run: Run, model: Any) -> list[Path]:
    """List the files of ``run`` that training replaces."""
    names = [
        RECORD_FILENAME,
        SCORE_FILENAME,
        EVALUATIONS_FILENAME,
        PROGRESS_FILENAME,
        *(f"{rank}.monitor.csv" for rank in range(len(list_monitors(model.env)))),
    ]
    config_paths = [
        run.config_directory / name for name in ("config.yml", "args.yml", "command.txt", NORMALIZER_FILENAME)
    ]
    return [run.model_path, run.best_model_path, *(run.path / name for name in names), *config_paths]
