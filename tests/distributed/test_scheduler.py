from unittest.mock import Mock

import pytest

from sb3_paper_algos.distributed.retry import RetryPolicy
from sb3_paper_algos.distributed.scheduler import JobEvent, JobScheduler


def make_executor(events, max_restarts=0):
    return Mock(max_restarts=max_restarts, poll_event=Mock(side_effect=[JobEvent(*event, None) for event in events]))


def test_retry_policy_counts_each_key_separately():
    policy = RetryPolicy(1)
    assert [policy.record_failure(key) for key in "abab"] == [True, True, False, False]


def test_scheduler_restarts_lost_job_up_to_limit():
    executor, messages = make_executor([("job", "lost")] * 3, max_restarts=2), []
    scheduler = JobScheduler(executor, messages.append)
    scheduler.submit("job", print, 7)
    assert [scheduler.poll_event() for _ in range(3)] == [None, None, JobEvent("job", "lost", None)]
    assert [call.args for call in executor.submit.call_args_list] == [("job", print, (7,))] * 3
    assert len(messages) == 2 and not scheduler.running_jobs


@pytest.mark.parametrize("kind", ["result", "rejected", "error"])
def test_scheduler_does_not_restart_ended_job(kind):
    scheduler = JobScheduler(make_executor([("job", "request"), ("job", kind)], max_restarts=2), print)
    scheduler.submit("job", print)
    assert scheduler.poll_event().kind == "request" and "job" in scheduler.running_jobs
    assert scheduler.poll_event().kind == kind and not scheduler.running_jobs


def test_scheduler_limits_only_consecutive_losses():
    kinds = ["lost", "lost", "result", "lost", "lost", "lost"]
    scheduler = JobScheduler(make_executor(enumerate(kinds)), print, max_consecutive_losses=2)
    for job in range(len(kinds)):
        scheduler.submit(job, print)
    assert [scheduler.poll_event().kind for _ in kinds] == [*kinds[:-1], "error"]


def test_scheduler_shuts_executor_down_on_interrupt():
    executor = make_executor([])
    with pytest.raises(KeyboardInterrupt), JobScheduler(executor, print):
        raise KeyboardInterrupt
    executor.shutdown.assert_called_once()
