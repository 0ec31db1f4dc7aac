"""The argument parser. It imports neither torch nor SB3, so ``--help`` is fast."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from sb3_paper_algos import __version__
from sb3_paper_algos.number_parsing import parse_number


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def parse_integer(text: str) -> int:
    """Parse an integer, which may have an exponent or a suffix: ``1e6``, ``50k``."""
    try:
        number = parse_number(text)
        if number == int(number):
            return int(number)
    except ValueError, OverflowError:
        pass
    raise argparse.ArgumentTypeError(f"expected an integer, got {text!r}")


def parse_positive_integer(text: str) -> int:
    if parse_integer(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer >= 1, got {text!r}")
    return parse_integer(text)


def parse_frequency(text: str) -> int:
    return parse_integer(text) or -1  # as in RL Zoo, 0 also disables


def parse_optional_integer(text: str) -> int | None:
    """Return None for a negative value, which selects the default in RL Zoo."""
    return None if parse_integer(text) < 0 else parse_integer(text)


def parse_optional_count(text: str) -> int | None:
    return None if parse_integer(text) < 0 else parse_positive_integer(text)


_KEY_VALUE_OPTIONS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY:VALUE"}


def _add_command(commands: Any, name: str, summary: str) -> Parser:
    return commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")


def _add_gym_packages_flag(parser: Parser) -> None:
    text = "modules to import that register envs"
    parser.add_argument("--gym-packages", nargs="+", action="extend", default=[], metavar="MODULE", help=text)


def _add_runtime_flags(parser: Parser, env_kwargs: bool = True) -> None:
    add = parser.add_argument
    _add_gym_packages_flag(parser)
    if env_kwargs:
        add("--env-kwargs", **_KEY_VALUE_OPTIONS, help="keyword arguments of gym.make")
    add("--device", help="cpu, cuda or auto")
    add("--num-threads", type=parse_optional_count, metavar="N", help="number of torch threads")
    add("--trust", action="store_true", help="allow files to load code outside the allow-list")


def _add_config_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--algo", required=True, help="algorithm name; `sb3-paper presets` lists them")
    add("--env", required=True, metavar="ID", help="Gymnasium env id")
    add("--preset", help="preset name")
    add("-conf", "--conf-file", dest="conf", metavar="FILE", help="RL Zoo config file to use instead of a preset")
    add("--seed", type=parse_optional_integer, help="random seed (default: drawn at random and recorded)")


def _add_training_flags(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "-n",
        "--n-timesteps",
        type=parse_optional_count,
        metavar="STEPS",
        help="agent steps per run (default: from the preset)",
    )
    add("-f", "--log-folder", type=Path, default=Path("logs"), metavar="DIR", help="output directory (default: logs)")
    add("-params", "--hyperparams", dest="params", **_KEY_VALUE_OPTIONS, help="override settings of the preset")
    add(
        "--eval-episodes",
        type=parse_positive_integer,
        metavar="N",
        help="episodes per evaluation (default: from the protocol)",
    )


def _add_logging_flags(parser: Parser) -> None:
    parser.add_argument(
        "--eval-freq",
        type=parse_frequency,
        metavar="STEPS",
        help="agent steps between evaluations; a negative value disables them and the final score",
    )
    parser.add_argument(
        "--checkpoint-freq",
        type=parse_frequency,
        metavar="STEPS",
        help="agent steps between checkpoints (default: every 5 minutes); a negative value disables them",
    )
    parser.add_argument("-tb", "--tensorboard-log", metavar="DIR", help="directory for TensorBoard logs")


def _add_ray_flag(parser: Parser, workload: str) -> None:
    text = f"run {workload} on a Ray cluster: HOST:PORT, auto, or local for a private one"
    parser.add_argument("--ray", dest="ray_address", metavar="ADDRESS", help=text)


def _add_evaluation_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="run directory")
    add("--episodes", type=parse_positive_integer, metavar="N", help="number of episodes")
    add("--seed", type=parse_optional_integer, help="evaluation seed (default: the seed of the run's score)")
    add("--best", action="store_true", help="use best_model.zip instead of the final model")
    _add_runtime_flags(parser)


def _add_tune_command(commands: Any) -> None:
    tune = _add_command(commands, "tune", "search for hyperparameters, and re-check the best on new seeds")
    _add_config_flags(tune)
    _add_training_flags(tune)
    add = tune.add_argument
    add(
        "--n-trials",
        type=parse_positive_integer,
        required=True,
        metavar="N",
        help="total number of complete and pruned trials in the study",
    )
    add(
        "--n-jobs",
        type=parse_positive_integer,
        metavar="J",
        help="concurrent trials (default: 1, or the cluster's capacity)",
    )
    add("--space", metavar="FILE", help="search space to use instead of the shipped one")
    add("--storage", metavar="URL_OR_FILE", help="database URL or journal file (default: a journal under -f)")
    add("--study-name", metavar="NAME", help="default: ALGO-ENV, or ALGO-ENV-PRESET")
    add("--sampler", choices=["tpe", "random"], help="default: tpe")
    add("--pruner", choices=["median", "halving", "hyperband", "none"], help="default: median")
    add("--objective", choices=["final", "auc"], help="the final score (default), or the area under the curve")
    add("--seeds-per-trial", type=parse_positive_integer, metavar="N", help="training runs per trial (default: 1)")
    add(
        "--n-evaluations",
        type=parse_positive_integer,
        metavar="N",
        help="evaluations per run, for pruning and for auc (default: 5)",
    )
    add("--recheck-trials", type=parse_integer, metavar="N", help="number of best trials to re-check (default: 3)")
    add(
        "--recheck-seeds",
        type=parse_integer,
        metavar="N",
        help="new seeds per re-checked trial (default: 5); 0 skips the re-check",
    )
    _add_ray_flag(tune, "the trials")
    _add_runtime_flags(tune)


def _add_reproduce_and_report_commands(commands: Any) -> None:
    reproduce = _add_command(commands, "reproduce", "run a suite of experiments, or resume it")
    add = reproduce.add_argument
    add("suite", metavar="SUITE", help="name of a shipped suite, such as classic, or a file")
    add("--seeds", type=parse_positive_integer, metavar="N", help="number of seeds (default: from the suite)")
    add("--envs", nargs="+", action="extend", default=[], metavar="ID", help="keep only these of the suite's envs")
    add(
        "--n-jobs",
        type=parse_positive_integer,
        metavar="J",
        help="concurrent runs (default: one per core, limited by memory)",
    )
    add("--dry-run", action="store_true", help="print the plan and exit")
    _add_training_flags(reproduce)
    _add_logging_flags(reproduce)
    _add_ray_flag(reproduce, "the jobs")
    _add_runtime_flags(reproduce)

    report = _add_command(commands, "report", "write HTML, CSV and Markdown reports of the runs in a directory")
    report.add_argument("directory", type=Path, metavar="DIR", help="directory that contains the runs")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: DIR/report.html")


def build_parser() -> Parser:
    parser = Parser(prog="sb3-paper", description="The agents of the classic deep RL papers, on Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    train = _add_command(commands, "train", "train an agent and show its score")
    _add_config_flags(train)
    _add_training_flags(train)
    _add_logging_flags(train)
    _add_ray_flag(train, "Gorila's workers")
    _add_runtime_flags(train)

    resume = _add_command(commands, "resume", "resume a stopped run, or extend a finished one")
    resume.add_argument("run", type=Path, metavar="RUN", help="run directory")
    resume.add_argument(
        "-n", "--n-timesteps", type=parse_optional_count, metavar="STEPS", help="new total of agent steps"
    )
    _add_ray_flag(resume, "Gorila's workers")
    _add_runtime_flags(resume, env_kwargs=False)

    evaluate = _add_command(commands, "evaluate", "score a run's model under its preset's protocol")
    _add_evaluation_flags(evaluate)
    evaluate.add_argument("--epsilon", type=float, help="random action probability (default: from the protocol)")
    evaluate.add_argument("--json", action="store_true", help="print mean_return, std_return, returns and protocol")

    enjoy = _add_command(commands, "enjoy", "render episodes of a run's model")
    _add_evaluation_flags(enjoy)
    enjoy.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif instead of opening a window")

    presets = _add_command(commands, "presets", "list the presets, or show one with its units and sources")
    presets.add_argument("--algo", help="show a preset of this algorithm")
    presets.add_argument("--env", metavar="ID", help="show the values for this env")
    presets.add_argument("--preset", help="preset name")
    _add_gym_packages_flag(presets)
    _add_tune_command(commands)
    _add_reproduce_and_report_commands(commands)

    zoo = _add_command(commands, "zoo", "run RL Zoo's train or enjoy with this package's algorithms registered")
    zoo.add_argument("script", choices=["train", "enjoy"])
    zoo.add_argument("zoo_arguments", nargs=argparse.REMAINDER, metavar="...", help="arguments of the RL Zoo script")
    return parser
