"""An executor that runs jobs in local worker processes.

``multiprocessing`` would import the user's script again in each worker, and its pools break when one worker is killed.
Here a killed worker affects only its own job, and all workers exit with the parent process.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from sb3_paper_algos.distributed.scheduler import JobEvent, RequestFunction, execute_job


def _send_message(stream: IO[bytes], message: Any) -> None:
    pickle.dump(cloudpickle.dumps(message), stream)  # pickled twice, so that an unpickling error fails only its job
    stream.flush()


def _receive_messages(stream: IO[bytes], on_message: Callable[[bytes], None]) -> None:
    with suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            on_message(pickle.load(stream))


class ProcessExecutor:
    """Starts workers on demand and reuses them. ``thread_count`` limits each worker's numerical libraries."""

    max_restarts = 0  # a local worker is killed by the user or for lack of memory, and a restart helps in neither case

    def __init__(self, thread_count: int) -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(thread_count))
        self._environment = os.environ | limits | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._idle_workers: list[Any] = []
        self._worker_by_job: dict[Any, Any] = {}
        self._message_queue: queue.SimpleQueue[tuple[Any, bytes | None]] = queue.SimpleQueue()

    def submit(self, job: Any, function: Callable[..., Any], arguments: tuple) -> None:
        self._worker_by_job[job] = self._idle_workers.pop() if self._idle_workers else self._start_worker()
        self.send_response(job, (function, arguments))

    def send_response(self, job: Any, response: Any) -> None:
        with suppress(BrokenPipeError):  # `poll_event` reports the worker's exit
            _send_message(self._worker_by_job[job].stdin, response)

    def _start_worker(self) -> Any:
        # A worker in its own session does not receive the terminal's SIGINT, so only `shutdown` stops it.
        worker: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import run_worker_loop; run_worker_loop()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
        )

        def forward_messages() -> None:
            with worker.stdout:
                _receive_messages(worker.stdout, lambda message: self._message_queue.put((worker, message)))
            self._message_queue.put((worker, None))

        threading.Thread(target=forward_messages, daemon=True).start()
        return worker

    def poll_event(self, timeout: float | None) -> JobEvent | None:
        try:
            worker, message = self._message_queue.get(timeout=timeout)
        except queue.Empty:
            return None
        job = next((job for job, process in self._worker_by_job.items() if process is worker), None)
        if message is None:
            self._idle_workers = [process for process in self._idle_workers if process is not worker]
            self._worker_by_job.pop(job, None)
            return None if job is None else JobEvent(job, "lost", f"the worker exited with code {worker.wait()}")
        event = JobEvent(job, *pickle.loads(message))
        if event.kind != "request":
            self._idle_workers.append(self._worker_by_job.pop(job))
        return event

    def shutdown(self, timeout: float) -> None:
        workers = [*self._worker_by_job.values(), *self._idle_workers]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(timeout)
            worker.kill()
            with suppress(BrokenPipeError):
                worker.stdin.close()


def run_worker_loop() -> None:
    """Worker main loop: read jobs from stdin and write their events to stdout."""
    event_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a job's printed output would corrupt `event_stream`
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def forward_messages() -> None:
        _receive_messages(os.fdopen(os.dup(0), "rb"), messages.put)
        os._exit(128 + signal.SIGTERM)  # stdin is closed, so the parent has exited

    def send_request(request: Any) -> Any:
        _send_message(event_stream, ("request", request))
        return pickle.loads(messages.get())

    threading.Thread(target=forward_messages, daemon=True).start()
    while True:
        _send_message(event_stream, execute_job(_execute_message, send_request, (messages.get(),)))


def _execute_message(send_request: RequestFunction, message: bytes) -> Any:
    function, arguments = pickle.loads(message)
    return function(send_request, *arguments)
