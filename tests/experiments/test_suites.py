import json
import re

import numpy as np
import pytest

from sb3_paper_algos import InputError
from sb3_paper_algos.experiments import reproduction
from sb3_paper_algos.experiments.resource_estimation import ResourceEstimate
from sb3_paper_algos.experiments.suites import load_suite
from sb3_paper_algos.experiments.training import RunOptions
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.yaml_loader import read_yaml
from tests.experiments.interruptions import KILL_CALLBACK, run_until_killed

SUITE = """
seeds: 2
envs: [CartPole-v1]
entries:
  - {algo: double_dqn, params: {n_timesteps: 5000}}
  - {algo: a2c, params: {n_timesteps: 2000}}
"""


@pytest.mark.parametrize(
    ("name", "experiment_count"),
    [
        ("dqn2013", 7),
        ("dqn2015", 49),
        ("double_dqn", 49),
        ("dqn2015_ablation", 20),
        ("mfec", 10),
        ("ddpg2016", 21),
        ("async", 25),
        ("dsr", 6),
        ("classic", 9),
        ("control", 11),
        ("fast", 2),
    ],
)
def test_shipped_suite_has_expected_job_count(name, experiment_count):
    assert len(load_suite(name, 2, [], {}, trust=False)) == 2 * experiment_count


@pytest.mark.parametrize("algo", registry.ALGORITHMS)
def test_algorithm_is_in_shipped_suite(algo):
    suites = [read_yaml(path)["entries"] for path in (registry.CONFIG_DIRECTORY / "suites").glob("*.yml")]
    assert algo in {entry["algo"] for entries in suites for entry in entries}


@pytest.mark.parametrize("algo", registry.ALGORITHMS)
def test_algorithm_has_search_space_file(algo):
    assert read_yaml(registry.CONFIG_DIRECTORY / "spaces" / f"{algo}.yml")


@pytest.mark.parametrize("algo", registry.ALGORITHMS)
def test_readme_links_algorithm_page(algo):
    (row,) = [
        line
        for line in (registry.CONFIG_DIRECTORY.parent / "README.md").open()
        if f"| `{algo}`" in line or f", `{algo}`" in line
    ]
    assert (
        registry.get_algorithm_class(algo).__name__
        in (registry.CONFIG_DIRECTORY.parent / re.search(r"docs/[\w/-]+\.md", row)[0]).read_text()
    )


def test_dry_run_prints_plan_without_writing_files(cli, tmp_path):
    command = ["reproduce", "dqn2013", "--envs", "Pong", "ALE/Qbert-v5", "--seeds", "2", "--n-jobs", "1", "--dry-run"]
    code, out, _ = cli(*command, "-f", tmp_path)
    assert code == 0 and "4 of 4 runs pending" in out and "7.7 GB of memory" in out and "of disk" in out
    assert not list(tmp_path.iterdir())


def test_misspelled_name_gets_suggestion(cli):
    assert "did you mean 'ALE/Pong-v5'" in cli("reproduce", "dqn2013", "--envs", "ALE/Pang-v5")[2]
    assert "did you mean 'classic'" in cli("reproduce", "clasic")[2]


def test_invalid_suite_error_names_entry(tmp_path):
    (tmp_path / "mine.yml").write_text(SUITE.replace("n_timesteps: 2000", "gama: 1"))
    with pytest.raises(InputError, match=r"mine.yml: entry 2: .*did you mean 'gamma'"):
        load_suite(str(tmp_path / "mine.yml"), None, [], {}, trust=False)


def read_results(directory):
    return sorted(
        (
            json.loads(path.read_text())["job"],
            path.with_name("score.json").read_text(),
            np.load(path.with_name("evaluations.npz"))["results"].tolist(),
        )
        for path in directory.glob("*/*/run.json")
    )


def test_killed_suite_resumes_to_same_results(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "suite.yml").write_text(SUITE.replace("2000", f"2000, callback: {KILL_CALLBACK}"))
    command = [
        "reproduce",
        "suite.yml",
        "--n-jobs",
        "1",
        "--checkpoint-freq",
        "400",
        "--eval-freq",
        "1000",
        "--eval-episodes",
        "2",
        "--trust",
    ]
    run_until_killed(*command, "-f", tmp_path / "interrupted")
    assert list(tmp_path.glob("interrupted/a2c/*_2/checkpoints/checkpoint-2.json"))
    assert "1 of 4 runs pending (1 to resume)" in cli(*command, "-f", tmp_path / "interrupted")[1]
    assert cli(*command, "-f", tmp_path / "uninterrupted")[0] == 0
    assert (
        read_results(tmp_path / "interrupted") == read_results(tmp_path / "uninterrupted")
        and len(read_results(tmp_path / "uninterrupted")) == 4
    )
    assert "All 4 runs are finished" in cli(*command, "-f", tmp_path / "uninterrupted")[1]


def test_evaluating_sb3_model_requires_trust(cli, tmp_path):
    cli("train", "--algo", "a2c", "--env", "CartPole-v1", "-n", 40, "--eval-episodes", 1, "-f", tmp_path)
    baseline = tmp_path / "a2c/CartPole-v1_1"
    assert "--trust" in cli("evaluate", baseline)[2] and cli("evaluate", baseline, "--trust")[0] == 0


def test_failed_run_is_reported_without_stopping_suite(cli, tmp_path):
    (tmp_path / "suite.yml").write_text("{seeds: 1, entries: [{algo: mfec, envs: [Pendulum-v1, CartPole-v1]}]}")
    code, out, _ = cli("reproduce", tmp_path / "suite.yml", "-n", 100, "--n-jobs", 1, "-f", tmp_path)
    assert code == 1 and "FAILED" in out and (tmp_path / "mfec/CartPole-v1_1/score.json").exists()
    assert "mfec on Pendulum-v1, seed 0 failed: " in cli("report", tmp_path)[2]


def test_memory_limit_serializes_jobs(tmp_path, monkeypatch):
    jobs = load_suite("classic", 1, ["CartPole"], {"n_timesteps": 20}, trust=False)[:4]
    running_counts, submit = [], reproduction.JobScheduler.submit

    def submit_counting(scheduler, *arguments):
        submit(scheduler, *arguments)
        running_counts.append(len(scheduler.running_jobs))

    monkeypatch.setattr(reproduction.JobScheduler, "submit", submit_counting)
    estimates = dict.fromkeys(range(5), ResourceEstimate(1, 10**9))
    plan = reproduction.ExecutionPlan(jobs, {}, estimates, n_jobs=4, memory_bytes=3 * 10**9)
    assert reproduction.execute_plan(plan, tmp_path, RunOptions(eval_freq=-1), "", print) == []
    assert running_counts == [1] * 4
