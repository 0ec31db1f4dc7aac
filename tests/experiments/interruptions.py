"""Interrupting a command at a fixed step, so that tests do not depend on timing."""

import itertools
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from stable_baselines3.common.callbacks import BaseCallback

from sb3_paper_algos import Checkpointer
from tests import processes

KILL_CALLBACK = f"{__name__}.KillCallback"
_run_indices = itertools.count()


def _run_command_with_pause(connection, step, arguments, log):
    def pause_once(checkpointer):
        if checkpointer.num_timesteps >= step and not connection.closed:
            with connection, suppress(EOFError):
                connection.send(None)
                connection.recv()
        return True

    Checkpointer._on_step = pause_once
    processes._run_command(arguments, log)


@contextmanager
def pause_command(step, *arguments, log=None):
    """Start the command, and yield its process while it is paused at ``step``. Afterwards, wait for its exit."""
    connection, child_connection = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(
        target=_run_command_with_pause, args=(child_connection, step, list(map(str, arguments)), log)
    )
    with child_connection:
        process.start()
    with connection:
        connection.recv()
        yield process
    process.join()


class KillCallback(BaseCallback):
    """Halfway through a worker's second run, consumes the file ``kill-worker`` or ``kill-command`` and does that."""

    def _on_training_start(self):
        self.run_index = next(_run_indices)

    def _on_step(self):
        if self.run_index == 1 and self.num_timesteps > self.locals["total_timesteps"] // 2:
            if Path("kill-worker").exists():
                Path("kill-worker").unlink()
                signal.raise_signal(signal.SIGKILL)
            if Path("kill-command").exists():
                Path("kill-command").unlink()
                Path("worker-pid").write_text(str(os.getpid()))
                os.kill(os.getppid(), signal.SIGKILL)
                threading.Event().wait(120)  # the worker must exit by itself
        return True


def run_until_killed(*arguments):
    """Run a command until ``KillCallback`` kills it, and assert that its worker exits too."""
    Path("kill-command").touch()
    process = processes.start_command(*arguments, "--trust")
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with suppress(psutil.NoSuchProcess):
        assert not psutil.wait_procs([psutil.Process(int(Path("worker-pid").read_text()))], 30)[1]
