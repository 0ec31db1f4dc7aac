"""The ``tune``, ``reproduce``, ``report`` and ``zoo`` commands."""

import shlex
import signal
import sys
from argparse import Namespace
from contextlib import nullcontext

from sb3_paper_algos.cli.presets import print_table
from sb3_paper_algos.cli.runs import build_run_options, get_flag_overrides, print_line
from sb3_paper_algos.distributed import ray_cluster
from sb3_paper_algos.errors import prefix_errors
from sb3_paper_algos.presets.expressions import parse_assignments
from sb3_paper_algos.presets.run_config import nest_overrides

_TUNE_FLAGS = [
    *("preset", "conf", "space", "seed", "seeds_per_trial", "objective", "sampler", "pruner", "n_evaluations"),
    *("eval_episodes", "recheck_trials", "recheck_seeds", "storage", "study_name", "log_folder"),
    *("n_jobs", "ray_address", "num_threads", "trust", "gym_packages"),
]


def _stop_workers_on_sigterm() -> None:
    """Raise ``SystemExit`` on SIGTERM, so that the scheduler shuts down and the workers write checkpoints."""
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))


def _parse_params(arguments: Namespace) -> dict:
    with prefix_errors("-params"):
        params = parse_assignments(arguments.params)
    return nest_overrides(params, get_flag_overrides(arguments))


def run_tune_command(arguments: Namespace) -> None:
    from sb3_paper_algos.tuning.tune import tune

    _stop_workers_on_sigterm()
    kwargs = {name: getattr(arguments, name) for name in _TUNE_FLAGS if getattr(arguments, name) is not None}
    tune(arguments.algo, arguments.env, arguments.n_trials, params=_parse_params(arguments), say=print_line, **kwargs)


def run_reproduce_command(arguments: Namespace) -> None:
    from sb3_paper_algos.experiments import reproduction, suites

    jobs = suites.load_suite(
        arguments.suite, arguments.seeds, arguments.envs, _parse_params(arguments), arguments.trust
    )
    _stop_workers_on_sigterm()
    with ray_cluster.connect_ray(arguments.ray_address) if arguments.ray_address else nullcontext():
        plan = reproduction.make_plan(jobs, arguments.log_folder, arguments.n_jobs, bool(arguments.ray_address))
        print_table(plan.format_table())
        print_line(plan.format_summary())
        if arguments.dry_run:
            return
        try:
            failed_jobs = reproduction.execute_plan(
                plan, arguments.log_folder, build_run_options(arguments), arguments.command_line, print_line
            )
        except KeyboardInterrupt, SystemExit:
            print(f"\nStopped. Resume with: {arguments.command_line}", file=sys.stderr)
            raise
    print_line(f"Write the report with: sb3-paper report {shlex.quote(str(arguments.log_folder))}")
    if failed_jobs:
        print(f"sb3-paper: error: {len(failed_jobs)} of {len(jobs)} runs failed", file=sys.stderr)
        sys.exit(1)


def run_report_command(arguments: Namespace) -> None:
    from sb3_paper_algos.reporting.report import write_report

    report = write_report(arguments.directory, arguments.output)
    for problem in report.problems:
        print(f"warning: {problem}", file=sys.stderr)
    columns = ["Env", "Agent", "Seeds", "Score", "Published", "Note"]
    print_table([columns, *([str(row[column]) for column in columns] for row in report.scores)])
    print_line(f"Wrote {', '.join(map(str, report.files))}")


def run_zoo_command(arguments: Namespace) -> None:
    from sb3_paper_algos.rl_zoo import run_zoo

    run_zoo(arguments.script, arguments.zoo_arguments)
