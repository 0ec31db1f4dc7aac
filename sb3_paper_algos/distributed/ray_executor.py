"""An executor that runs each job as a Ray task."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sb3_paper_algos.distributed import ray_cluster
from sb3_paper_algos.distributed.scheduler import JobEvent, execute_job
from sb3_paper_algos.errors import InputError

CAPACITY_CHECK_INTERVAL_SECONDS = 5


class RequestBroker:
    """A Ray actor that passes requests from the tasks to the driver, and responses back."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._responses: dict[int, asyncio.Future] = {}

    async def send_request(self, task_id: int, request: Any) -> Any:
        response = self._responses[task_id] = asyncio.get_running_loop().create_future()
        await self._requests.put((task_id, request))
        return await response

    async def get_next_request(self) -> tuple[int, Any]:
        return await self._requests.get()

    async def send_response(self, task_id: int, response: Any) -> None:
        self._responses.pop(task_id).set_result(response)


def _run_task(broker: Any, task_id: int, directory: str, function: Callable[..., Any], arguments: tuple) -> tuple:
    with suppress(OSError):  # resolve a config's relative paths against the driver's working directory
        os.chdir(directory)
    ray = ray_cluster.import_ray()
    return execute_job(function, lambda request: ray.get(broker.send_request.remote(task_id, request)), arguments)


class RayExecutor:
    """:param get_resources: Returns the "CPU", "GPU" and "memory" (bytes) that a job requests."""

    max_restarts = 5

    def __init__(self, get_resources: Callable[[Any], dict[str, float]]) -> None:
        self._ray, self._get_resources = ray_cluster.import_ray(), get_resources
        node_options = ray_cluster.get_node_affinity_options(self._ray.get_runtime_context().get_node_id())
        self._broker = self._ray.remote(RequestBroker).options(**node_options, max_concurrency=2**20).remote()
        self._next_request = self._broker.get_next_request.remote()
        self._task_by_job: dict[Any, tuple[int, Any]] = {}  # the task's id and its object ref
        self._task_count, self._next_capacity_check_time = 0, 0.0

    def submit(self, job: Any, function: Callable[..., Any], arguments: tuple) -> None:
        # Ray's own retries are off, because the scheduler counts and logs restarts.
        task = self._ray.remote(_run_task).options(
            **ray_cluster.to_ray_options(self._get_resources(job)), max_retries=0
        )
        task_id = self._task_count = self._task_count + 1
        self._task_by_job[job] = task_id, task.remote(self._broker, task_id, os.getcwd(), function, arguments)

    def send_response(self, job: Any, response: Any) -> None:
        self._broker.send_response.remote(self._task_by_job[job][0], response)

    def poll_event(self, timeout: float | None) -> JobEvent | None:
        job_by_ref = {object_ref: job for job, (_, object_ref) in self._task_by_job.items()}
        ready, _ = self._ray.wait([self._next_request, *job_by_ref], timeout=timeout or CAPACITY_CHECK_INTERVAL_SECONDS)
        if not ready:
            return self._reject_unschedulable_job()
        if ready[0] == self._next_request:
            sender_id, request = self._ray.get(self._next_request)
            self._next_request = self._broker.get_next_request.remote()
            senders = [job for job, (task_id, _) in self._task_by_job.items() if task_id == sender_id]
            return JobEvent(senders[0], "request", request) if senders else None
        job, errors = job_by_ref[ready[0]], self._ray.exceptions
        del self._task_by_job[job]
        try:
            return JobEvent(job, *self._ray.get(ready[0]))
        except (errors.RayTaskError, errors.RaySystemError) as error:  # the node cannot import a module of the job
            return JobEvent(job, "error", str(error))
        except errors.RayError as error:
            return JobEvent(job, "lost", f"the worker or its node failed ({type(error).__name__})")

    def _reject_unschedulable_job(self) -> JobEvent | None:
        """Ray keeps a task pending indefinitely after the last node with enough resources has failed."""
        if time.monotonic() < self._next_capacity_check_time:
            return None
        self._next_capacity_check_time = time.monotonic() + CAPACITY_CHECK_INTERVAL_SECONDS
        for job in {str(self._get_resources(job)): job for job in self._task_by_job}.values():
            try:
                ray_cluster.check_cluster_capacity(1, self._get_resources(job), "this job")
            except InputError as error:
                self._ray.cancel(self._task_by_job.pop(job)[1], force=True)
                return JobEvent(job, "rejected", str(error))
        return None

    def shutdown(self, timeout: float) -> None:
        tasks = [object_ref for _, object_ref in self._task_by_job.values()]
        for task in tasks:
            self._ray.cancel(task)  # the task receives SIGINT, on which a run writes its checkpoint
        for task in self._ray.wait(tasks, num_returns=len(tasks), timeout=timeout)[1] if tasks else []:
            self._ray.cancel(task, force=True)
        self._ray.kill(self._broker)
