import csv
import errno
import json
import os
import re
import signal
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_paper_algos import Checkpointer, DivergenceError, InputError
from sb3_paper_algos.experiments.models import load_model
from sb3_paper_algos.experiments.run_directory import Run
from sb3_paper_algos.presets import registry
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from sb3_paper_algos.serialization.object_graph import Origins, Root, capture_graph
from tests.experiments.interruptions import pause_command
from tests.processes import start_command
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

ATARI_PARAMS = "screen_size:36 max_frames:300 sticky_actions:0.25 "
ATARI_PARAMS += "learning_starts:40 batch_size:8 held_out_states:8 target_update_interval:50"
MFEC_PARAMS = "entries_per_action:60 exact_search_entries:30"
TIME_LIMIT_PARAM = "env_kwargs.max_episode_steps:45"
CASES = {
    **dict.fromkeys(("async_q", "async_sarsa", "async_nstep_q"), "--env CartPole-v1 -n 12000 -params n_workers:1"),
    "gorila": "--env CartPole-v1 -n 6000 -params n_workers:1 n_shards:2 learning_starts:50",
    "dsr": "--env PaperMaze-Medium-v0 -n 2400 -params n_envs:2 learning_starts:100 reward_interval_steps:300",
    "a3c": "--env InvertedPendulum-v5 --preset lstm -n 2400 -params n_workers:1",
    "dqn2013": f"--env Acrobot-v1 -n 2400 -params n_envs:2 learning_starts:50 frame_stack:2 {TIME_LIMIT_PARAM}",
    "dqn2015": f"--env ALE/Breakout-v5 -n 1200 -params n_envs:2 buffer_size:300 n_steps:3 {ATARI_PARAMS}",
    "double_dqn": "--env CartPole-v1 -n 4800 -params n_envs:3 buffer_size:999 learning_starts:50 normalize:True",
    "ddpg2016": "--env Ant-v5 -n 1200 -params n_envs:2 policy_kwargs.net_arch:[32,32] env_kwargs.max_episode_steps:45",
    "mfec": f"--env ALE/MsPacman-v5 -n 2400 -params n_envs:2 max_frames:700 {MFEC_PARAMS}",
}
TRAIN_COMMAND = ["train", "--algo", "dqn2015", "--env", "CartPole-v1", "--seed", "0", "--eval-freq", "-1"]
TRAIN_COMMAND += ["-params", "learning_rate:0.001", "learning_starts:50"]


def read_run_outputs(path):
    """Return the final weights, and the logs without their wall times."""
    episodes = [
        [row[:2] for row in csv.reader(log.read_text().splitlines()[1:])] for log in sorted(path.glob("*.monitor.csv"))
    ]
    rows = csv.DictReader((path / "progress.csv").read_text().splitlines())
    progress = [
        {key: value for key, value in row.items() if key not in ("time/fps", "time/time_elapsed")} for row in rows
    ]
    evaluations = [dict(np.load(file))["results"].tolist() for file in path.glob("evaluations.npz")]
    return get_weights(load_model(Run.open(path))[0]), episodes, evaluations, progress


def assert_runs_equal(first, second, logs=slice(1, None)):
    first, second = read_run_outputs(first), read_run_outputs(second)
    assert is_bitwise_equal(first[0], second[0]) and first[logs] == second[logs] and len(first[1][0]) > 2


def get_latest_checkpoint_number(directory):
    return max((int(path.stem.partition("-")[2]) for path in directory.glob("**/checkpoint-*.json")), default=0)


def test_cases_cover_every_algorithm():
    assert CASES.keys() == registry.ALGORITHMS.keys()


@pytest.mark.parametrize("algo", CASES)
def test_run_killed_twice_equals_uninterrupted_run(algo, tmp_path, cli):
    steps = int(CASES[algo].partition(" -n ")[2].split()[0])
    command = ["train", "--algo", algo, *CASES[algo].split(), "--seed", 5, "--num-threads", 1, "--eval-episodes", 1]
    command += ["--eval-freq", steps // 4, "--checkpoint-freq", steps // 12]
    assert cli(*command, "-f", tmp_path / "uninterrupted")[0] == 0
    (uninterrupted,) = tmp_path.glob("uninterrupted/*/*")
    interrupted = tmp_path / "interrupted" / algo / uninterrupted.name
    # Both kills fall between two checkpoints, so the logs have rows that the resume must discard.
    for arguments, fraction in (([*command, "-f", tmp_path / "interrupted"], 0.22), (["resume", interrupted], 0.47)):
        with pause_command(fraction * steps, *arguments) as process:
            process.kill()
        assert get_latest_checkpoint_number(interrupted) >= int(fraction * 8)
        assert process.exitcode == -signal.SIGKILL
    assert "Resuming" in cli("resume", interrupted)[1]
    assert_runs_equal(uninterrupted, interrupted)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_stops_run_with_resumable_checkpoint(signal_number, tmp_path, cli):
    run, log = tmp_path / "dqn2015" / "CartPole-v1_1", tmp_path / "output"
    with pause_command(301, *TRAIN_COMMAND, "-n", 900, "-f", tmp_path, log=log) as process:
        os.kill(process.pid, signal_number)
    assert process.exitcode == 128 + signal_number and f"sb3-paper resume {run}" in log.read_text()
    assert get_latest_checkpoint_number(run) == 1 and not (run / "CartPole-v1.zip").exists()
    assert cli("resume", run)[0] == cli(*TRAIN_COMMAND, "-n", 900, "-f", tmp_path)[0] == 0
    assert_runs_equal(run, run.with_name("CartPole-v1_2"))


def test_resume_rejects_run_in_use(tmp_path, cli):
    with pause_command(1, *TRAIN_COMMAND, "-n", 20, "-f", tmp_path) as process:
        assert "in use by another process" in cli("resume", tmp_path / "dqn2015" / "CartPole-v1_1")[2]
    assert process.exitcode == 0


def test_resume_of_finished_run_requires_larger_total(tmp_path, cli):
    run = tmp_path / "dqn2015" / "CartPole-v1_1"
    cli(*TRAIN_COMMAND, "-n", 40, "-f", tmp_path)
    assert "is finished" in cli("resume", run)[1] and "cannot be below" in cli("resume", run, "-n", 10)[2]


def test_extended_run_equals_uninterrupted_run(tmp_path, cli):
    run = tmp_path / "dqn2015" / "CartPole-v1_1"
    cli(*TRAIN_COMMAND, "-n", 400, "-f", tmp_path), cli(*TRAIN_COMMAND, "-n", 1000, "-f", tmp_path)
    assert cli("resume", run, "-n", 1000)[0] == 0
    assert_runs_equal(run, run.with_name("CartPole-v1_2"), logs=slice(1, 3))


def test_concurrent_runs_get_different_directories(tmp_path):
    processes = [start_command(*TRAIN_COMMAND, "-n", 60, "-f", tmp_path) for _ in range(4)]
    assert [process.join() or process.exitcode for process in processes] == [0] * 4
    assert len(list(tmp_path.glob("dqn2015/CartPole-v1_[1-4]/CartPole-v1.zip"))) == 4


def test_damaged_checkpoint_falls_back_to_previous(tmp_path, cli):
    run = tmp_path / "dqn2015" / "CartPole-v1_1"
    (
        cli(*TRAIN_COMMAND, "-n", 400, "-f", tmp_path, "--checkpoint-freq", 100),
        cli(*TRAIN_COMMAND, "-n", 600, "-f", tmp_path),
    )
    latest_manifest = run / "checkpoints" / f"checkpoint-{get_latest_checkpoint_number(run)}.json"
    latest_manifest.write_bytes(latest_manifest.read_bytes().replace(b'"step": 400', b'"step": 401'))
    with pytest.warns(UserWarning, match="damaged.*Falling back"):
        assert "from step 300" in cli("resume", run, "-n", 600)[1]
    assert_runs_equal(run, run.with_name("CartPole-v1_2"))


def test_resume_without_readable_checkpoint_leaves_run_unchanged(tmp_path, cli):
    run = tmp_path / "dqn2015" / "CartPole-v1_1"
    cli(*TRAIN_COMMAND, "-n", 200, "-f", tmp_path, "--checkpoint-freq", 100)
    for block in (run / "checkpoints" / "blocks").iterdir():
        block.write_bytes(b"\xff" + block.read_bytes())
    expected = {path: path.read_bytes() for path in run.glob("*.*")}
    code, _, err = cli("resume", run, "-n", 800)
    assert code == 2 and "no checkpoint can be read" in err
    assert expected == {path: path.read_bytes() for path in run.glob("*.*")}


def test_run_resumes_after_full_disk_error(tmp_path, cli, monkeypatch):
    run, fsync = tmp_path / "dqn2015" / "CartPole-v1_1", os.fsync

    def fail_in_third_checkpoint(descriptor):
        if len(list(run.glob("checkpoints/*.json"))) == 2 and list(run.glob("checkpoints/blocks/*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_in_third_checkpoint)
        code, _, err = cli(*TRAIN_COMMAND, "-n", 500, "-f", tmp_path, "--checkpoint-freq", 100)
    assert code == 1 and "No space left" in err and f"sb3-paper resume {run}" in err
    assert "from step 200" in cli("resume", run)[1] and json.loads((run / "run.json").read_text())["finished"]


class InjectedError(Exception):
    pass


def make_failing_callback(step):
    def callback(locals_, _):
        if locals_["self"].num_timesteps >= step:
            raise InjectedError
        return True

    return ConvertCallback(callback)


SCRIPTS = {
    "HER": lambda: make_small_model(
        "dqn2015",
        BitFlippingEnv(4, max_steps=4),
        "MultiInputPolicy",
        replay_buffer_class=HerReplayBuffer,
        buffer_size=99,
    ),
    "SB3's Atari wrappers": lambda: make_small_model(
        "dqn2015",
        VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, wrapper_kwargs={"screen_size": 36}), 4),
        "CnnPolicy",
    ),
    "SB3's noise": lambda: make_small_model(
        "ddpg2016",
        VecNormalize(make_vec_env("Pendulum-v1", 2)),
        action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)),
    ),
    "Humanoid, renorm": lambda: make_small_model("ddpg2016", "Humanoid-v5", batch_norm="renorm"),
    "a user's env": lambda: make_small_model(
        "dqn2015", exploration_fraction=0.9, learning_rate=lambda remaining: 1e-3 * remaining
    ),
    "the VAE": lambda: make_small_model(
        "mfec",
        RandomEnv(gym.spaces.Box(0, 255, (1, 84, 84), np.uint8)),
        embedding="vae",
        vae_steps=120,
        vae_updates=2,
        vae_batch_size=2,
    ),
    "SB3's DQN": lambda: DQN("MlpPolicy", "CartPole-v1", learning_starts=10, buffer_size=500, seed=0),
    "SB3's A2C": lambda: A2C("MlpPolicy", "CartPole-v1", seed=0),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_rerun_resumes_exactly(script, tmp_path, recwarn):
    uninterrupted = SCRIPTS[script]().learn(200)
    with pytest.raises(InjectedError), Checkpointer(tmp_path, every_steps=50) as checkpointer:
        SCRIPTS[script]().learn(200, [checkpointer, make_failing_callback(130)])
    resumed = SCRIPTS[script]().learn(200, Checkpointer(tmp_path))
    assert 100 <= resumed._num_timesteps_at_start < 130 and is_bitwise_equal(
        get_weights(uninterrupted), get_weights(resumed)
    )
    assert not [warning for warning in recwarn if re.search("cannot (be captured|hold)", str(warning.message))]


def test_script_rerun_restores_callback_logs(tmp_path):
    def run_script(directory, *callbacks):
        directory.mkdir(exist_ok=True)
        evaluation = EvalCallback(
            make_vec_env("CartPole-v1", seed=1), eval_freq=45, n_eval_episodes=2, log_path=directory, verbose=0
        )
        make_small_model("dqn2015", Monitor(gym.make("CartPole-v1"), str(directory))).learn(
            300, [evaluation, Checkpointer(directory, 100), *callbacks]
        )
        return evaluation.evaluations_results, [
            line.split(",")[:2] for line in (directory / "monitor.csv").read_text().splitlines()[1:]
        ]

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(InjectedError):
        run_script(tmp_path / "interrupted", make_failing_callback(190))
    assert signal.getsignal(signal.SIGTERM) == handler
    assert run_script(tmp_path / "interrupted") == run_script(tmp_path / "uninterrupted")


def test_uncapturable_env_resumes_with_new_episode(tmp_path):
    def make_model():
        env = RandomEnv()
        env.engine = (step for step in range(9))
        return make_small_model("dqn2015", env, n_steps=3)

    with pytest.warns(UserWarning, match=r"cannot hold RandomEnv\.engine"):
        stopped = make_model().learn(52, Checkpointer(tmp_path))
    with pytest.warns(UserWarning, match=r"cannot be captured \(RandomEnv.engine\).*new episode"):
        resumed = make_model().learn(56, Checkpointer(tmp_path))
    assert resumed._n_updates == stopped._n_updates + 1 and resumed.env.get_attr("steps") == [4]
    assert resumed.replay_buffer.size() == 56 and resumed.replay_buffer.ends[51] and not resumed.replay_buffer.dones[51]


def test_checkpoint_of_other_run_is_rejected(tmp_path):
    make_small_model("dqn2015").learn(20, Checkpointer(tmp_path))
    with pytest.raises(InputError, match=r"its gamma is 0.99, not 0.5"):
        make_small_model("dqn2015", gamma=0.5).learn(40, Checkpointer(tmp_path))


def test_divergence_keeps_last_finite_checkpoint(tmp_path):
    def inject_nan(locals_, _):
        if locals_["self"].num_timesteps == 50:
            locals_["self"].q_net.q_net[0].weight.data.fill_(np.nan)
        return True

    with pytest.raises(DivergenceError, match="step 52"):
        make_small_model("dqn2015").learn(100, [Checkpointer(tmp_path, 4), ConvertCallback(inject_nan)])
    resumed = make_small_model("dqn2015").learn(100, Checkpointer(tmp_path))
    assert resumed._num_timesteps_at_start == 48 and all(th.isfinite(p).all() for p in resumed.policy.parameters())


def test_memory_check_precedes_checkpoint_loading(tmp_path, cli, monkeypatch):
    cli(*TRAIN_COMMAND, "-n", 100, "-f", tmp_path)
    before_and_after_loading = iter([10**9, 0])
    monkeypatch.setattr("sb3_paper_algos.system_resources.get_available_memory", before_and_after_loading.__next__)
    assert cli("resume", tmp_path / "dqn2015" / "CartPole-v1_1", "-n", 200)[0] == 0


def test_checkpoint_cannot_grant_trust(tmp_path, cli, monkeypatch):
    (tmp_path / "planted_wrapper.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "mfec" / "CartPole-v1_1"
    cli("train", "--algo", "mfec", "--env", "CartPole-v1", "-n", 100, "-f", tmp_path)
    store, model = CheckpointStore(run / "checkpoints"), load_model(Run.open(run))[0]
    state = store.read_latest()
    run_metadata = model.run_metadata | {"block": {"env_wrapper": "planted_wrapper.Wrapper"}}
    injected = {"run_metadata": run_metadata, "is_run_metadata_trusted": True}
    state["model"]["fields"]["extra_attributes"] = injected
    roots = {"root": Root(SimpleNamespace(**injected))}
    state["model"] |= {"attributes": capture_graph(roots, origins=Origins(roots)), "externals": []}
    store.write_checkpoint(state)
    assert cli("resume", run, "-n", 200)[0] == 0 and not (tmp_path / "marker").exists()
