"""Each fixture runs one scenario of ray_scenarios.py, since starting Ray is slow. Each test reports one check."""

import json
import re
import shutil

import pytest

from tests.isolation import run_isolated


def run_scenario(name, tmp_path_factory, command_prefix=()):
    """Returns the traceback of each check, or None for a check that passed."""
    directory = tmp_path_factory.mktemp(name)
    run_isolated(name, directory, command_prefix)
    return json.loads((directory / "results.json").read_text())


@pytest.fixture(scope="module")
def private_ray_run(tmp_path_factory):
    """The results, and the system calls with an IP address."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    log = tmp_path_factory.mktemp("strace") / "calls"
    options = ["--seccomp-bpf", "-f", "-qq", "-e", "trace=connect,sendto,sendmmsg", "-e", "signal=none", "-s", "0"]
    results = run_scenario("run_private_ray", tmp_path_factory, ["strace", *options, "-o", str(log)])
    return results, [line for line in log.read_text().splitlines() if "AF_INET" in line]


@pytest.fixture(scope="module")
def gorila_results(tmp_path_factory):
    return run_scenario("run_gorila_on_cluster", tmp_path_factory)


@pytest.fixture(scope="module")
def job_results(tmp_path_factory):
    return run_scenario("run_jobs_on_cluster", tmp_path_factory)


def test_private_ray_connects_only_to_loopback(private_ray_run):
    _, calls = private_ray_run
    addresses = {re.search(r'"([\d.:a-f]+)"', call.partition("AF_INET")[2])[1] for call in calls}
    assert calls and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_private_ray_makes_no_dns_query(private_ray_run):
    _, calls = private_ray_run
    assert not [call for call in calls if "htons(53)" in call]


@pytest.mark.parametrize(
    "check", ["listens_only_on_loopback", "counts_every_gradient", "shuts_down_after_learn", "restores_replay_buffers"]
)
def test_private_ray(check, private_ray_run):
    results, _ = private_ray_run
    assert results[check] is None, results[check]


@pytest.mark.parametrize(
    "check",
    [
        "is_independent_of_shard_count",
        "rejects_small_cluster",
        "reports_worker_exception",
        "keeps_train_freq_with_separate_learner",
        "survives_node_failure",
    ],
)
def test_gorila_on_cluster(check, gorila_results):
    assert gorila_results[check] is None, gorila_results[check]


@pytest.mark.parametrize(
    "check",
    [
        "suite_resumes_after_node_failure",
        "unshared_directory_is_rejected",
        "oversized_job_is_rejected",
        "study_matches_local",
    ],
)
def test_jobs_on_cluster(check, job_results):
    assert job_results[check] is None, job_results[check]
