"""Runs the command in forkserver child processes, which start quickly and can be killed."""

import multiprocessing
import os
import time

from sb3_paper_algos.cli.main import main

_context = multiprocessing.get_context("forkserver")


def _run_command(arguments, log):
    with open(log or os.devnull, "a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    main(arguments)


def start_command(*arguments, log=None):
    process = _context.Process(target=_run_command, args=([str(argument) for argument in arguments], log))
    process.start()
    return process


def wait_until(condition, process, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert process.is_alive() or condition(), f"the command exited with code {process.exitcode}"
        assert time.monotonic() < deadline
        time.sleep(0.001)
