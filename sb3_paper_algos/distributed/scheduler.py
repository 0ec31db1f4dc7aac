"""The scheduler of suites and studies, and the interface of the executors that run its jobs."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, Self

from sb3_paper_algos.distributed.retry import RetryPolicy
from sb3_paper_algos.errors import DivergenceError, InputError

RequestFunction = Callable[[Any], Any]
EventKind = Literal["request", "result", "rejected", "error", "lost"]
SHUTDOWN_TIMEOUT_SECONDS = 120  # time for an interrupted job to write its checkpoint


class JobEvent(NamedTuple):
    """``value`` is a request that awaits ``send_response``, the job's result, the message of an expected error
    ("rejected"), the traceback of an unexpected one ("error"), or the cause of a worker failure ("lost").
    """

    job: Any
    kind: EventKind
    value: Any


class Executor(Protocol):
    """Runs each job once, in another process. Every event but a request ends its job."""

    max_restarts: int  # of one job after worker failures

    def submit(self, job: Any, function: Callable[..., Any], arguments: tuple) -> None: ...
    def send_response(self, job: Any, response: Any) -> None: ...
    def poll_event(self, timeout: float | None) -> JobEvent | None: ...
    def shutdown(self, timeout: float) -> None:
        """Interrupt the running jobs, and kill those that have not ended after ``timeout`` seconds."""


class JobScheduler:
    """Restarts jobs after worker failures, and shuts ``executor`` down at the end of a ``with`` block.

    :param max_consecutive_losses: Maximum number of consecutive jobs that end as "lost". The next ends as "error".
    """

    def __init__(
        self, executor: Executor, log: Callable[[str], Any], max_consecutive_losses: int = sys.maxsize
    ) -> None:
        self._executor, self._log, self.send_response = executor, log, executor.send_response
        self._restarts = RetryPolicy[Any](executor.max_restarts)
        self._losses = RetryPolicy[None](max_consecutive_losses)
        self.running_jobs: dict[Any, tuple[Callable[..., Any], tuple]] = {}

    def submit(self, job: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """Run ``function(send_request, *arguments)``, which must resume from its checkpoint if it is called again.

        ``send_request(value)`` emits a "request" event, and returns the value that is passed to ``send_response``.
        """
        self.running_jobs[job] = function, arguments
        self._executor.submit(job, function, arguments)

    def poll_event(self, timeout: float | None = None) -> JobEvent | None:
        """Return the next event, or None if there is none to handle yet. ``timeout`` is in seconds."""
        event = self._executor.poll_event(timeout)
        if event is None or event.kind == "request":
            return event
        if event.kind == "lost" and self._restarts.record_failure(event.job):
            self._log(f"Lost job {event.job}: {event.value}. Restarting it from its checkpoint.")
            self._executor.submit(event.job, *self.running_jobs[event.job])
            return None
        del self.running_jobs[event.job]
        if event.kind != "lost":
            self._losses.reset(None)
        elif not self._losses.record_failure(None):
            return event._replace(kind="error")
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._executor.shutdown(SHUTDOWN_TIMEOUT_SECONDS)


def execute_job(function: Callable[..., Any], send_request: RequestFunction, arguments: tuple) -> tuple[EventKind, Any]:
    """Run a job in its worker, and return the kind and the value of its last event."""
    try:
        return "result", function(send_request, *arguments)
    except (InputError, DivergenceError, OSError) as error:
        return "rejected", str(error)
    except Exception:
        return "error", traceback.format_exc()
