import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
from gymnasium.envs.classic_control import CartPoleEnv
from optuna.trial import TrialState

from sb3_paper_algos import InputError, WorkerError, make, tune
from sb3_paper_algos.distributed.process_executor import ProcessExecutor
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.run_config import load_run_config
from sb3_paper_algos.tuning import storage as storage_module
from sb3_paper_algos.tuning.results import select_best_candidate
from sb3_paper_algos.tuning.search import FINISHED_STATES, StudyRunner
from sb3_paper_algos.tuning.space import SearchSpace
from sb3_paper_algos.tuning.storage import StudyStorage
from tests.browser import open_page
from tests.experiments.interruptions import KILL_CALLBACK, run_until_killed
from tests.processes import start_command

COMMAND = ["tune", "--algo", "mfec", "--env", "CartPole-v1", "--seed", 1, "--eval-episodes", 2, "--recheck-seeds", 0]
STUDY_NAME = "mfec-CartPole-v1"


def read_trials(location, states=None):
    try:
        return optuna.load_study(study_name=STUDY_NAME, storage=StudyStorage(str(location)).backend).get_trials(
            states=states
        )
    except KeyError:
        return []


def assert_exact_budget(trials, budget, failed_count=0):
    assert sum(trial.state in FINISHED_STATES for trial in trials) == budget == len(trials) - failed_count
    sampled = [trial for trial in trials if "seeds" in trial.user_attrs]
    assert len({trial.user_attrs["seeds"][0] for trial in sampled}) == len(sampled)
    assert sum(trial.user_attrs["is_preset"] for trial in trials if trial.state in FINISHED_STATES) == 1
    gammas = [trial.params["gamma"] for trial in sampled if not trial.user_attrs["is_preset"]]
    assert len(set(gammas)) == len(gammas)


def make_command(directory):
    (directory / "space.yml").write_text("gamma: {low: 0.9, high: 1}\nk: [3, 11]")
    return [*COMMAND, "--space", directory / "space.yml", "-f", directory]


@pytest.fixture
def command(tmp_path):
    return make_command(tmp_path)


@pytest.fixture(scope="module")
def tuning_result(tmp_path_factory):
    """A study that starts from a preset with a far too low learning rate."""
    tmp_path = tmp_path_factory.mktemp("study")
    (tmp_path / "poor.yml").write_text(
        "CartPole-v1: {n_timesteps: 2500, learning_rate: lin_1e-7, learning_starts: 200, n_steps: 5, train_freq: 1,"
        " exploration_steps: 1000, target_update_interval: 100, policy_kwargs: {optimizer_class: Adam}}"
    )
    space = {
        "learning_rate": {"low": 1e-6, "high": 1e-2, "log": True},
        "gamma": [0.9, 0.99],
        "policy_kwargs": {"net_arch": [[32], [32, 32]]},
    }
    return tune(
        *("dqn2015", "CartPole-v1", 9), conf=tmp_path / "poor.yml", space=space, params={"gamma": 0.98}, seed=0,
        eval_episodes=3, recheck_trials=2, recheck_seeds=3, log_folder=tmp_path,
    )  # fmt: skip


def test_first_trial_is_starting_preset(tuning_result):
    assert tuning_result.study.trials[0].user_attrs["is_preset"]


def test_fixed_params_are_not_sampled(tuning_result):
    assert all(
        trial.params.keys() == {"learning_rate", "policy_kwargs.net_arch"} for trial in tuning_result.study.trials[1:]
    )


def test_trials_report_at_same_steps(tuning_result):
    assert all(set(trial.intermediate_values) <= {500, 1000, 1500, 2000} for trial in tuning_result.study.trials[1:])


def test_tune_improves_preset(tuning_result):
    assert max(map(np.mean, tuning_result.recheck.values())) > 3 * np.mean(tuning_result.recheck[None])
    assert "scores highest" in tuning_result.verdict


def test_exported_preset_keeps_untuned_settings(tuning_result):
    model = make("dqn2015", "CartPole-v1", conf=tuning_result.preset)
    assert model.gamma == 0.98 and type(model.policy.optimizer).__name__ == "Adam" and model.lr_schedule(0) == 0


def test_best_trial_is_reproducible(tuning_result, tmp_path, cli):
    best_trial = next(
        trial for trial in tuning_result.study.trials[1:] if trial.user_attrs["overrides"] == tuning_result.overrides
    )
    seed = best_trial.user_attrs["seeds"][0]
    cli(
        "train",
        "--algo",
        "dqn2015",
        "--env",
        "CartPole-v1",
        "-conf",
        tuning_result.preset,
        "--seed",
        seed,
        "-f",
        tmp_path,
    )
    assert json.loads((tmp_path / "dqn2015/CartPole-v1_1/score.json").read_text())["mean_return"] == best_trial.value


def test_trial_table_has_row_per_trial(tuning_result):
    assert len(list(csv.DictReader(tuning_result.preset.with_name("trials.csv").read_text().splitlines()))) == 9


def test_html_report_has_every_section(tuning_result):
    text = open_page(tuning_result.preset.with_name("tuning.html"), width=400)
    assert all(expected in text for expected in ("History", "Importances", "Re-check", tuning_result.verdict))


def test_cluster_study_keeps_thread_count(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_paper_algos.tuning.tune.ray_cluster", MagicMock())
    monkeypatch.setattr("sb3_paper_algos.tuning.tune.RayExecutor", lambda _: ProcessExecutor(1))
    (tmp_path / "tuning" / STUDY_NAME).mkdir(parents=True)
    th.set_num_threads(3)
    try:
        tune(
            "mfec", "CartPole-v1", 1, n_timesteps=20, n_jobs=1, ray_address="mock", recheck_seeds=0, log_folder=tmp_path
        )
        assert th.get_num_threads() == 3
    finally:
        th.set_num_threads(1)


def test_parallel_study_continues_to_exact_budget(tmp_path, cli, command):
    journal = tmp_path / "study.log"
    assert cli(*command, "-n", 300, "--n-trials", 20, "--n-jobs", 8, "--storage", journal)[0] == 0
    assert_exact_budget(read_trials(journal), 20)
    assert cli(*command, "-n", 300, "--n-trials", 24, "--storage", journal)[0] == 0
    assert_exact_budget(read_trials(journal), 24)
    assert TrialState.PRUNED in {trial.state for trial in read_trials(journal)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--env", "Acrobot-v1"], "another env (CartPole-v1, not Acrobot-v1)"), (["-n", 99], "n_timesteps: 300, not 99")],
)
def test_study_rejects_other_identity(flags, message, tmp_path, cli, command, monkeypatch):
    monkeypatch.setattr(StudyRunner, "run_trials", lambda *_: sys.exit(0))  # stop once the study is created
    command += ["-n", 300, "--n-trials", 30, "--storage", tmp_path / "study.log", "--study-name", STUDY_NAME]
    assert cli(*command)[0] == 0
    assert message in cli(*command, *flags)[2]


def test_killed_processes_do_not_count_toward_budget(tmp_path, cli, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    journal = tmp_path / "study.log"
    command += ["-n", 300, "--n-trials", 4, "--storage", journal, "--pruner", "none", "--trust"]
    command += ["-params", f"callback:{KILL_CALLBACK}"]
    Path("kill-worker").touch()
    run_until_killed(*command)
    assert [trial.state.name for trial in read_trials(journal)] == ["COMPLETE", "FAIL", "COMPLETE", "RUNNING"]
    with journal.open("a") as stream:
        stream.write('{"op_code": 5, "cut sho')
    assert cli(*command)[0] == 0
    assert_exact_budget(read_trials(journal), 4, failed_count=2)


@pytest.fixture(scope="module")
def postgres_url():
    """Start a PostgreSQL server on loopback, and yield its URL."""
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("no PostgreSQL server is installed")
    with tempfile.TemporaryDirectory() as directory, socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port, user = port_socket.getsockname()[1], "postgres" if os.geteuid() == 0 else None  # the server rejects root
        port_socket.close()
        Path(directory, "password").write_text("hunter2")
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            subprocess.run(
                [Path(initdb).with_name(program), "-D", "data", *arguments], cwd=directory, user=user, check=True
            )

        run_program("initdb", "-U", "tuner", "--pwfile=password", "-A", "password", "--no-sync")
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}")
        yield f"postgresql+psycopg://tuner:hunter2@127.0.0.1:{port}/postgres"
        run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(scope="module")
def shared_study(postgres_url, tmp_path_factory):
    """The command, the directory and the trials of a PostgreSQL study that two processes ran concurrently."""
    tmp_path = tmp_path_factory.mktemp("shared")
    command = [*make_command(tmp_path), "-n", 300, "--storage", postgres_url]
    processes = [start_command(*command, "--n-trials", 24, log=tmp_path / f"output{n}") for n in range(2)]
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    return command, tmp_path, read_trials(postgres_url)


def test_postgresql_study_has_exact_budget(shared_study):
    *_, trials = shared_study
    assert_exact_budget(trials, 24)
    assert len({tuple(trial.user_attrs["owner"]) for trial in trials}) == 2


def test_postgresql_password_is_not_written(shared_study):
    _, directory, _ = shared_study
    assert not [path for path in directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_remote_trial_without_heartbeat_is_failed(postgres_url, shared_study, cli, monkeypatch):
    command, *_ = shared_study
    storage = StudyStorage(postgres_url)
    abandoned = optuna.load_study(study_name=STUDY_NAME, storage=storage.backend).ask()
    storage.record_heartbeat(abandoned)
    abandoned.set_user_attr("owner", ["elsewhere", 1, 0])
    monkeypatch.setattr(storage_module, "HEARTBEAT_TIMEOUT_SECONDS", 1)
    assert cli(*command, "--n-trials", 25)[0] == 0
    assert_exact_budget(read_trials(postgres_url), 25, failed_count=1)


def test_connection_error_omits_password(postgres_url, cli, command):
    code, out, err = cli(*command, "--storage", postgres_url.replace("hunter2", "wrong-secret"), "--n-trials", 30)
    assert code == 2 and "cannot open the database" in err and "wrong-secret" not in out + err


@pytest.fixture
def tune_with_fault(tmp_path, monkeypatch):
    class FaultyEnv(CartPoleEnv):
        def __init__(self, fault=None):
            super().__init__()
            self.fault = fault

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, {None: lambda: reward, "nan": lambda: np.nan, "bug": lambda: int("x")}[self.fault](), *rest

    monkeypatch.setitem(
        gym.registry, "Faulty-v0", gym.envs.registration.EnvSpec("Faulty-v0", FaultyEnv, max_episode_steps=20)
    )

    def run_study(fault):
        space = {"env_kwargs.fault": [fault]}
        return tune(
            "mfec",
            "Faulty-v0",
            2,
            space=space,
            n_timesteps=50,
            recheck_seeds=2,
            seeds_per_trial=2,
            objective="auc",
            study_name=fault,
            log_folder=tmp_path,
        )

    return run_study


def test_diverged_trial_has_value_minus_infinity(tune_with_fault):
    tuning_result = tune_with_fault("nan")
    assert (
        tuning_result.study.trials[1].value == -np.inf
        and "No trial scored higher" in tuning_result.verdict
        and tuning_result.preset.exists()
    )
    assert len(tuning_result.study.trials[0].user_attrs["scores"]) == 2


def test_trial_exception_raises_worker_error(tune_with_fault):
    with pytest.raises(WorkerError, match=r"(?s)Traceback.*invalid literal"):
        tune_with_fault("bug")


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"space": {"gama": [0.5]}}, "did you mean 'gamma'"),
        ({"space": {"policy_kwargs": {"net_arc": [[1]]}}}, "did you mean 'net_arch'"),
        ({"space": {"gamma": {"low": 0.9, "high": 0.9}}}, "gamma: the range from 0.9 to 0.9 is empty"),
        ({"space": {"gamma": {"low": 0, "high": 1, "log": True}}}, "requires low > 0"),
        ({"space": {"gamma": {"low": 0.5, "high": 2}}}, "at most 1"),
        ({"space": {"gamma": {"low": 0.5, "hihg": 2}}}, "did you mean 'high'"),
        ({"space": {"gamma": []}}, "non-empty list"),
        ({"space": {"gamma": [0.5]}, "params": {"gamma": 0.9}}, "no setting remains to tune"),
        (
            {"storage": "postgresql+psycopg://me:secret@/none?host=/nonexistent"},
            r"cannot open the database .*me:\*\*\*@",
        ),
        ({"prunner": "none"}, "did you mean 'pruner'"),
    ],
)
def test_invalid_input_is_rejected_before_first_trial(tmp_path, kwargs, message):
    with pytest.raises(InputError, match=message):
        tune("dqn2015", "CartPole-v1", 2, log_folder=tmp_path, **kwargs)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("algo", registry.ALGORITHMS | registry.BASELINES)
def test_shipped_space_is_valid(algo):
    env = "Pendulum-v1" if algo in ("ddpg2016", "ddpg", "td3", "tqc", "crossq") else "CartPole-v1"
    space = SearchSpace(load_run_config(algo, env), None, [])
    assert len(space.distributions) >= 3 and space.get_initial_params()


def test_tie_selects_starting_preset():
    assert select_best_candidate({None: [5, 6, 7], 3: [5, 6, 7]}).winner is None


def test_selection_reports_insignificant_difference():
    assert "not significant" in select_best_candidate({None: [5, 6, 7], 3: [9, 2, 8]}).text


def test_selection_reports_interval_of_best_candidate():
    selection = select_best_candidate({None: [5, 6, 7], 3: [9, 2, 8], 4: [19, 20, 21]})
    assert (
        selection.winner == 4
        and "20.0 (95% interval 17.5 to 22.5)" in selection.text
        and "not significant" not in selection.text
    )


def test_ineffective_setting_is_only_in_study_identity():
    run_config = load_run_config("dqn2015", "CartPole-v1").with_overrides({"target_network": False})
    space = SearchSpace(run_config, None, ["target_network"])
    assert space.description.keys() - space.distributions.keys() == {"target_update_interval"}
