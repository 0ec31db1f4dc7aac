"""The asynchronous methods with several worker processes."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_paper_algos import A3C, AsyncQ, AsyncSarsa, DivergenceError, InputError, WorkerError, make
from sb3_paper_algos.cli.main import main
from sb3_paper_algos.distributed.worker_group import WorkerSupervisor
from tests.processes import wait_until
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model


def list_worker_processes():
    """The children of this process's fork server."""
    descendants = psutil.Process().children(recursive=True)
    return [child for child in descendants if "forkserver" in " ".join(child.cmdline()) and child.ppid() != os.getpid()]


@pytest.mark.parametrize("algo", ["async_nstep_q", "a3c"])
def test_workers_share_parameter_memory(algo, tmp_path):
    """Each worker writes a marker into a weight and its optimizer statistic, and waits to read the other's."""

    def exchange_markers(optimizer, *_):
        bias = optimizer.param_groups[0]["params"][1]
        rank = int(multiprocessing.current_process().name[-1])
        tensors = bias.detach(), optimizer.state[bias]["mean"]  # uncentered RMSProp does not write the mean
        for tensor in tensors:
            tensor[rank] = 7
        if all(tensor[1 - rank] == 7 for tensor in tensors):
            (tmp_path / str(rank)).touch()

    model = make_small_model(algo, n_workers=2, learning_rate=0.0)
    model.policy.optimizer.register_step_post_hook(exchange_markers)
    model.learn(10**6, lambda *_: len(list(tmp_path.iterdir())) < 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    assert model.policy.optimizer.param_groups[0]["params"][1][:2].tolist() == [7, 7]
    assert all(state["square"].any() for state in model.policy.optimizer.state.values())


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run of 2,200 steps with three workers and SB3's periodic callbacks."""
    directory = tmp_path_factory.mktemp("run")
    model = make_small_model("async_sarsa", "CartPole-v1", n_workers=3, target_update_interval=100)
    initial_target = model.q_net_target.q_net[0].weight.clone()
    env = make_vec_env("CartPole-v1")
    evaluation = EvalCallback(env, eval_freq=700, n_eval_episodes=1, log_path=directory, verbose=0)
    model.learn(2200, [evaluation, CheckpointCallback(1000, directory)])
    processes = list_worker_processes()
    return SimpleNamespace(**locals())


def test_workers_stop_at_total_timesteps(finished_run):
    assert 2200 <= finished_run.model.num_timesteps <= 2200 + 3 * finished_run.model.n_steps


def test_workers_exit_after_learn(finished_run):
    assert not finished_run.processes


def test_workers_update_shared_target_network(finished_run):
    assert not th.equal(finished_run.initial_target, finished_run.model.q_net_target.q_net[0].weight)


def test_callback_is_called_once_per_step(finished_run):
    assert finished_run.evaluation.n_calls == finished_run.model.num_timesteps
    assert finished_run.evaluation.evaluations_timesteps == [700, 1400, 2100]


def test_callback_can_save_parent_model(finished_run):
    assert AsyncSarsa.load(finished_run.directory / "rl_model_2000_steps").num_timesteps == 2000


def test_callback_stops_training_at_exact_step():
    model, dones = make_small_model("async_sarsa", n_workers=2), []
    model.learn(10**6, lambda locals_, _: dones.append(locals_["dones"][0]) or len(dones) < 500)
    assert model.num_timesteps == 500
    assert sum(dones) == model._episode_num > 5


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: make("a3c", "ALE/Pong-v5", "lstm", n_workers=2),
        lambda: AsyncQ("CnnPolicy", VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4), n_workers=2),
        lambda: A3C("MlpPolicy", lambda: gym.make("Pendulum-v1"), n_workers=16),
    ],
    ids=["package wrappers", "SB3 wrappers", "factory with 16 workers"],
)
def test_workers_train_on_env(create_model):
    model = create_model()
    before = get_weights(model)
    assert model.learn(200).num_timesteps >= 200
    assert not is_bitwise_equal(before, get_weights(model))


def test_unpicklable_env_is_rejected():
    env = RandomEnv()
    env.lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be copied to the workers .*pass a function"):
        AsyncQ("MlpPolicy", env, n_workers=2).learn(10)


def test_multiple_envs_are_rejected():
    with pytest.raises(InputError, match="use n_workers"):
        AsyncQ("MlpPolicy", make_vec_env("CartPole-v1", 2))


def test_vec_normalize_is_rejected():
    with pytest.raises(InputError, match="VecNormalize"):
        AsyncQ("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")))


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: 1 / 0, WorkerError, r"(?s)worker \d failed.*Traceback.*in step.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), WorkerError, r"worker \d was lost, with exit code -9"),
        (lambda: np.nan, DivergenceError, "NaN or infinite reward"),
    ],
    ids=["exception", "killed", "NaN"],
)
def test_worker_failure_aborts_all_workers(fail, error, message):
    class FailingEnv(RandomEnv):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, fail() if len(self.actions) == 50 else reward, *rest

    with pytest.raises(error, match=message):
        AsyncQ("MlpPolicy", FailingEnv(), n_workers=2).learn(10**6)
    assert not list_worker_processes()


def train_until_blocked(directory):
    """Block the parent after step 16,000 of 40,000, so that the run cannot finish before it is killed."""
    collect_rollouts = WorkerSupervisor.collect_rollouts

    def collect_or_block(supervisor, callback, log_interval):
        if callback.model.num_timesteps >= 16_000:
            (directory / "blocked").touch()
            threading.Event().wait()
        return collect_rollouts(supervisor, callback, log_interval)

    WorkerSupervisor.collect_rollouts = collect_or_block
    options = ["-n", "40000", "--checkpoint-freq", "5000", "--eval-freq", "10000", "-f", str(directory)]
    main(["train", "--algo", "a3c", "--env", "CartPole-v1", *options])


def list_shared_memory_files():
    return {name for name in os.listdir("/dev/shm") if name.startswith("pym")}


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    directory, initial_files = tmp_path_factory.mktemp("logs"), list_shared_memory_files()
    process = multiprocessing.get_context("forkserver").Process(target=train_until_blocked, args=(directory,))
    process.start()
    try:
        wait_until((directory / "blocked").exists, process)
        descendants = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.join()
    return SimpleNamespace(path=directory / "a3c" / "CartPole-v1_1", descendants=descendants, files=initial_files)


def test_killed_parent_leaves_no_process(killed_run):
    assert len(killed_run.descendants) >= 2
    wait_until(lambda: not any(map(is_running, killed_run.descendants)), multiprocessing.current_process())


def test_killed_parent_leaves_no_shared_memory(killed_run):
    wait_until(lambda: list_shared_memory_files() <= killed_run.files, multiprocessing.current_process())


def test_killed_run_resumes_with_complete_logs(killed_run, cli):
    assert "Resuming" in cli("resume", killed_run.path)[1]
    assert np.load(killed_run.path / "evaluations.npz")["timesteps"].tolist() == [10_000, 20_000, 30_000, 40_000]
    # Only the episodes that were unfinished at the checkpoint and at the end are missing.
    assert 40_000 - 4 * 500 <= load_results(str(killed_run.path)).l.sum() <= 40_100
