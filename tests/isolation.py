"""Runs a function in a loopback-only network namespace. Tests start Ray only through this module."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The second address and the default route are also on the loopback interface. They simulate the external address that
# Ray selects by default.
NETWORK_SETUP_COMMAND = (
    "ip link set lo up && ip address add 192.0.2.1/32 dev lo && ip route add default dev lo src 192.0.2.1"
)


def run_isolated(scenario, directory, command_prefix=()):
    """Call the function ``scenario`` of ``ray_scenarios`` in an isolated process. Fail with its output if it raises."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare"):
        pytest.skip("Ray is started only in a network namespace, which needs Linux's unshare")
    unshare += ["--map-root-user"] * (os.geteuid() != 0) + ["sh", "-c", f'{NETWORK_SETUP_COMMAND} && "$@"', "sh"]
    if (probe := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"Ray is started only in a network namespace, and none can be created: {probe.stderr.strip()}")
    (directory / "home").mkdir()
    code = (
        f"import pathlib, tests.distributed.ray_scenarios; "
        f"tests.distributed.ray_scenarios.{scenario}(pathlib.Path({str(directory)!r}))"
    )
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    environment |= {
        "HOME": str(directory / "home"),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        [*unshare, *command_prefix, sys.executable, "-c", code],
        env=environment,
        capture_output=True,
        text=True,
        timeout=540,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-10_000:]
