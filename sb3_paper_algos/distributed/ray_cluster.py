"""Connecting to Ray, either a private instance on this machine or a cluster, and checking a cluster's resources."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from sb3_paper_algos.distributed.ray_internals import reset_auth_token_cache, restrict_to_loopback
from sb3_paper_algos.errors import InputError

PRIVATE_ADDRESS = "local"  # the address with which `ray.init` starts a new instance
PROBE_TIMEOUT_SECONDS = 120  # of the shared-directory probe on each node


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise InputError('Ray is not installed; in the clone of sb3-paper-algos, run: pip install ".[ray]"') from None
    return ray


@contextmanager
def connect_ray(address: str | None, cpus: int | None = None) -> Iterator[Any]:
    """Yield the module ``ray``, connected for the duration of the block.

    :param address: A cluster to join. With None or "local", an existing connection of this process is used. Without
        one, a private instance is started, which listens only on loopback and opens no outbound connection.
    :param cpus: The CPU count of a private instance; by default, the machine's.
    :raises InputError: If Ray is not installed, or the cluster cannot be joined.
    """
    ray = import_ray()
    if ray.is_initialized():
        if address not in (None, PRIVATE_ADDRESS, "auto", current := ray.get_runtime_context().gcs_address):
            raise InputError(f"cannot join {address}: this process is already connected to Ray at {current}")
        yield ray
        return
    if address and "://" in address:
        raise InputError(f"cannot join {address}: run this on a node of the cluster, with its HOST:PORT or 'auto'")
    with ExitStack() as scope:
        handler = signal.getsignal(signal.SIGTERM) if threading.current_thread() is threading.main_thread() else None
        try:
            if address in (None, PRIVATE_ADDRESS):
                _start_private_cluster(ray, cpus, scope)
            else:
                _join_cluster(ray, address, scope)
        finally:
            if handler is not None:  # Ray installs a handler that would exit without a checkpoint
                signal.signal(signal.SIGTERM, handler)
        yield ray


def _join_cluster(ray: Any, address: str | None, scope: ExitStack) -> None:
    scope.callback(ray.shutdown)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Also reverts the variables that the block itself sets."""
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


def _start_private_cluster(ray: Any, cpus: int | None, scope: ExitStack) -> None:
    # Even with usage reports disabled, Ray queries the cloud providers' metadata addresses unless this file exists. So
    # its processes get a HOME that contains the file, and symlinks to the entries of the real HOME.
    home = Path(scope.enter_context(tempfile.TemporaryDirectory()))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for entry in Path.home().glob("*"):
        with suppress(FileExistsError):
            (home / entry.name).symlink_to(entry)
    variables = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # denies access to the machine's other users
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # restricts Ray's child processes to loopback, on Linux too
    }
    reset_auth_token_cache()
    scope.callback(reset_auth_token_cache)
    scope.callback(ray.shutdown)
    with _override_environment(variables), restrict_to_loopback():
        ray.init(PRIVATE_ADDRESS, num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)


def get_node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in import_ray().nodes() if node["Alive"]]


def count_schedulable_tasks(request: dict[str, float]) -> int:
    """The number of tasks with this resource request that the idle cluster could run concurrently."""
    requested = {name: amount for name, amount in request.items() if amount}
    return sum(
        min(int(node.get(name, 0) / amount) for name, amount in requested.items()) for node in get_node_resources()
    )


def check_cluster_capacity(count: int, request: dict[str, float], description: str) -> None:
    """Raise ``InputError`` unless the cluster can run ``count`` tasks with this resource request concurrently."""
    if (capacity := count_schedulable_tasks(request)) < count:
        amounts = [f"{request[name]:g} {name}" for name in ("CPU", "GPU") if request.get(name)]
        amounts += [f"{request['memory'] / 1e9:.1f} GB of memory"] if request.get("memory") else []
        raise InputError(
            f"the Ray cluster is too small: {description} needs {count} x ({', '.join(amounts)}), and its nodes can "
            f"schedule {capacity}"
        )


def to_ray_options(request: dict[str, float]) -> dict[str, Any]:
    """Convert a resource request to the keywords of Ray's ``options``."""
    return {"num_cpus": request.get("CPU", 0), "num_gpus": request.get("GPU", 0), "memory": request.get("memory")}


def get_node_affinity_options(node_id: str) -> dict[str, Any]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _write_probe(probe_file: Path) -> None:
    with probe_file.open("r+") as stream:  # fails unless the file exists and is writable
        stream.write("probe")


def check_shared_directory(directory: Path) -> None:
    """Raise ``InputError`` unless every node can read and write ``directory`` under the same path."""
    ray = import_ray()
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".shared-", dir=directory.resolve()) as probe_directory:
        probe_file = Path(probe_directory, "probe")
        probe_file.touch()
        nodes, probe = [node for node in ray.nodes() if node["Alive"]], ray.remote(_write_probe)
        tasks = [probe.options(**get_node_affinity_options(node["NodeID"])).remote(probe_file) for node in nodes]
        for node, task in zip(nodes, tasks, strict=True):
            try:
                ray.get(task, timeout=PROBE_TIMEOUT_SECONDS)
            except ray.exceptions.RayError as error:
                raise InputError(
                    f"every node must have this package, and share {directory.resolve()} under that path, but node "
                    f"{node['NodeManagerAddress']} failed the check: {str(error).strip().splitlines()[-1]}"
                ) from None
