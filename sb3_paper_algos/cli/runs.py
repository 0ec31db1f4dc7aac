"""The ``train``, ``resume``, ``evaluate`` and ``enjoy`` commands."""

import dataclasses
import json
import os
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import Any

import torch as th

from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.evaluation import protocol
from sb3_paper_algos.experiments import models, training
from sb3_paper_algos.experiments.rendering import render_episodes
from sb3_paper_algos.experiments.run_directory import Run
from sb3_paper_algos.presets.expressions import parse_assignments
from sb3_paper_algos.presets.run_config import RunConfig, load_run_config
from sb3_paper_algos.setting_limits import check_setting_sizes

print_line = partial(print, flush=True)


def get_flag_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the settings that flags other than ``-params`` change."""
    with prefix_errors("--env-kwargs"):
        env_kwargs = parse_assignments(arguments.env_kwargs)
    overrides = {
        "env_kwargs": env_kwargs,
        "device": arguments.device,
        "n_timesteps": getattr(arguments, "n_timesteps", None),
    }
    return {key: value for key, value in overrides.items() if value}


def build_run_config(arguments: Namespace) -> RunConfig:
    run_config = load_run_config(arguments.algo, arguments.env, arguments.preset, arguments.conf, arguments.trust)
    with prefix_errors("-params"):
        params = parse_assignments(arguments.params)
        run_config.with_overrides(params)  # so that an invalid setting is attributed to its flag
    if arguments.seed is not None and params.get("seed", arguments.seed) != arguments.seed:
        raise InputError(f"seed is given twice, as --seed {arguments.seed} and as -params seed:{params['seed']}")
    return run_config.apply_overrides(params, get_flag_overrides(arguments))


def build_run_options(arguments: Namespace) -> training.RunOptions:
    check_setting_sizes(vars(arguments))
    names = [field.name for field in dataclasses.fields(training.RunOptions)]
    return training.RunOptions(**{name: getattr(arguments, name) for name in names})


def run_train_command(arguments: Namespace) -> None:
    run_config, options = build_run_config(arguments), build_run_options(arguments)
    training.train_run(
        run_config,
        arguments.log_folder,
        arguments.seed,
        options,
        arguments.command_line,
        print_line,
        ray_address=arguments.ray_address,
    )


def run_resume_command(arguments: Namespace) -> None:
    overrides = {"device": arguments.device, "num_threads": arguments.num_threads, "ray_address": arguments.ray_address}
    training.resume_run(arguments.run, arguments.n_timesteps, arguments.trust, print_line, **overrides)


def _load_run_model(arguments: Namespace) -> tuple[Any, RunConfig, dict[str, Any]]:
    """Return the model, its run config, and ``seed`` and ``episodes`` from the flags or else the run's score."""
    check_setting_sizes(vars(arguments))
    run = Run.open(arguments.run)
    th.set_num_threads(arguments.num_threads or run.record.get("num_threads") or 1)
    recorded = {"seed": max(run.record.get("seed") or 0, 0), "episodes": run.record.get("eval_episodes")}
    with suppress(InputError):  # a damaged score.json must not prevent a new evaluation
        recorded |= (run.read_score() or {}).get("protocol", {})
    evaluation_kwargs = {
        name: recorded[name] if (flag := getattr(arguments, name)) is None else flag for name in ("seed", "episodes")
    }
    return *models.load_model(run, arguments.best, arguments.trust, **get_flag_overrides(arguments)), evaluation_kwargs


def run_evaluate_command(arguments: Namespace) -> None:
    model, run_config, evaluation_kwargs = _load_run_model(arguments)
    score = protocol.evaluate(model, run_config.env_id, epsilon=arguments.epsilon, **evaluation_kwargs)
    print_line(json.dumps(dataclasses.asdict(score)) if arguments.json else f"Score: {score}")


def run_enjoy_command(arguments: Namespace) -> None:
    has_display = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")))
    if arguments.video is None and not has_display:
        raise InputError("no display is available (DISPLAY and WAYLAND_DISPLAY are unset); pass --video FILE")
    if arguments.video is not None and arguments.video.suffix not in (".mp4", ".gif", ".mkv", ".mov", ".avi"):
        raise InputError(f"--video {arguments.video}: the name must end in .mp4, .gif, .mkv, .mov or .avi")
    if arguments.video:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # otherwise pygame prints an error without a display
    model, run_config, evaluation_kwargs = _load_run_model(arguments)
    score = render_episodes(model, run_config, arguments.episodes or 1, evaluation_kwargs["seed"], arguments.video)
    print_line(f"Score: {score}")
    if arguments.video:
        print_line(f"Video: {arguments.video}")
