import compileall
import multiprocessing.forkserver
import os
from pathlib import Path

import pytest
import torch as th
from hypothesis import HealthCheck, settings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # in xdist workers and subprocesses, idle threads would busy-wait
th.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # With PYTHONDONTWRITEBYTECODE set, every subprocess would otherwise compile the package again.
    if not hasattr(config, "workerinput"):  # once, not in each xdist worker
        compileall.compile_dir(Path(__file__).parents[1] / "sb3_paper_algos", quiet=1)


@pytest.fixture(scope="session", autouse=True)
def start_forkserver():
    """A process has one forkserver. Started by a model's workers, it would not preload what the commands import."""
    modules = ("cli.runs", "cli.experiments", "algorithms.dqn.dqn", "algorithms.asynchronous.a3c")
    multiprocessing.set_forkserver_preload([*(f"sb3_paper_algos.{name}" for name in modules), "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()


@pytest.fixture
def cli(capsys):
    """A function that runs the command in this process and returns its exit code, stdout and stderr."""
    from sb3_paper_algos.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            exit_code = system_exit.code
        th.set_num_threads(1)
        return exit_code, *capsys.readouterr()

    return run_command


@pytest.fixture(autouse=True)
def forbid_ray_without_isolation(monkeypatch):
    for name in ("_start_private_cluster", "_join_cluster"):
        monkeypatch.setattr(
            f"sb3_paper_algos.distributed.ray_cluster.{name}", lambda *_: pytest.fail("use tests/isolation.py")
        )
