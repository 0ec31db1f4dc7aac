"""The ``sb3-paper`` command."""

import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from sb3_paper_algos.cli.arguments import build_parser
from sb3_paper_algos.errors import DivergenceError, InputError, WorkerError
from sb3_paper_algos.serialization.rollback import DISK_FULL_ERRNOS

_MODULE_BY_COMMAND = dict.fromkeys(("train", "resume", "evaluate", "enjoy"), "runs") | {"presets": "presets"}
_MODULE_BY_COMMAND |= dict.fromkeys(("tune", "reproduce", "report", "zoo"), "experiments")


def _make_warning_formatter() -> Callable[..., str]:
    """Format each distinct warning once, without ANSI colors. Each new evaluation env would otherwise repeat it."""
    seen_lines: set[str] = set()

    def format_warning(message: Any, *_: Any, **__: Any) -> str:
        line = "warning: " + re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message)) + "\n"
        is_new = line not in seen_lines
        seen_lines.add(line)
        return line if is_new else ""

    return format_warning


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser().parse_args(argv)
    arguments.command_line = shlex.join(["sb3-paper", *argv])
    warnings.formatwarning = _make_warning_formatter()
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        module = import_module(f"sb3_paper_algos.cli.{_MODULE_BY_COMMAND[arguments.command]}")
        command = getattr(module, f"run_{arguments.command}_command")
        if getattr(arguments, "gym_packages", None) or getattr(arguments, "trust", False):
            sys.path.append(os.getcwd())  # as under `python -m`, user modules may be in the working directory
            import_module("sb3_paper_algos.envs.registration").import_packages(arguments.gym_packages)
        command(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, DivergenceError, OSError) as error:
        # The notes hold the resume command, which would fail again on invalid input or a divergence.
        notes = getattr(error, "__notes__", []) if isinstance(error, OSError) else []
        if arguments.command in ("tune", "reproduce") and getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            notes = [f"Resume with: {arguments.command_line}"]
        print(f"sb3-paper: error: {' '.join(str(error).split())}", *notes, sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except WorkerError as error:
        sys.exit("\n".join([f"sb3-paper: error: {error}", *getattr(error, "__notes__", [])]))
    except KeyboardInterrupt as interruption:
        print("\nInterrupted.", *getattr(interruption, "__notes__", []), file=sys.stderr)
        sys.exit(130)
