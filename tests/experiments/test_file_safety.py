"""Rejected and failed commands leave files unchanged, and only files of the package are deleted."""

import errno
import itertools
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.logger import CSVOutputFormat
from stable_baselines3.common.monitor import ResultsWriter

from sb3_paper_algos import DQN2015, Checkpointer, InputError
from sb3_paper_algos.experiments import reproduction
from sb3_paper_algos.experiments.resource_estimation import ResourceEstimate, estimate_resources
from sb3_paper_algos.experiments.suites import load_suite
from sb3_paper_algos.experiments.training import RunOptions
from sb3_paper_algos.presets.run_config import load_run_config
from sb3_paper_algos.serialization.atomic_files import atomic_write, make_temporary_path
from sb3_paper_algos.serialization.checkpoint_store import INLINE_BYTES, CheckpointStore
from tests.fixtures.live_state import observe_rollouts
from tests.small_models import make_small_model

ENV_ID = "FileSafety-v0"
RUN_PATH = Path("logs/dqn2015", f"{ENV_ID}_1")
TRAIN_COMMAND = f"train --algo dqn2015 --env {ENV_ID} --seed 0 -n 60 --eval-freq 28 --eval-episodes 1 -params".split()
TRAIN_COMMAND += ["learning_starts:20", "train_freq:4", "batch_size:4", "buffer_size:200", "policy_kwargs.net_arch:[4]"]
USER_FILES = [
    *("download.partial", ".notes.partial", ".lock", "checkpoint-best.json"),
    *("blocks/resnet.py", f"blocks/{'0' * 32}", "blocks/download.partial", "blocks/package/module.py"),
]


@pytest.fixture(autouse=True)
def use_temporary_directory_and_env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(gym.registry, ENV_ID, EnvSpec(ENV_ID, CartPoleEnv, max_episode_steps=20))


def read_tree(directory="."):
    """Map each file to its content and modification time, and each directory to None."""
    paths = Path(directory).rglob("*")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None for path in paths}


def write_user_files(directory, names=USER_FILES):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
    return paths


def read_record():
    return json.loads((RUN_PATH / "run.json").read_text())


def raise_at_step(step, error):
    def check_step(checkpointer):
        if checkpointer.model.num_timesteps >= step:
            raise error

    return observe_rollouts(check_step)


# Deleting


def test_checkpointer_keeps_unrelated_files():
    paths = write_user_files("output")
    make_small_model("dqn2015").learn(40, Checkpointer("output", every_steps=8))
    assert {path.read_text() for path in paths} == {"user data"}
    assert len(CheckpointStore(Path("output")).list_manifests()) == 2


def test_store_keeps_user_file_named_like_manifest():
    (path,) = write_user_files(".", ["checkpoint-500.json"])
    store = CheckpointStore(Path())
    for step in range(3):
        store.write_checkpoint({"step": step})
    assert path.read_text() == "user data" and len(store.list_manifests()) == 3


def test_store_deletes_stale_files():
    arrays = [np.full(INLINE_BYTES, value, np.uint8) for value in range(1, 5)]
    store = CheckpointStore(Path())
    store.write_checkpoint({"array": arrays[0]})
    store.list_manifests()[0].unlink()  # as if killed before the manifest was written
    store = CheckpointStore(Path())
    unlisted = set(Path("blocks").iterdir())
    store.write_checkpoint({"array": arrays[1]})
    (damaged,) = set(Path("blocks").iterdir()) - unlisted
    damaged.write_bytes(b"damaged")
    stale = [*unlisted, damaged, make_temporary_path(Path()), make_temporary_path(Path("blocks"))]
    stale[-1].touch(), stale[-2].touch()
    store.write_checkpoint({"array": arrays[2]}), store.write_checkpoint({"array": arrays[3]})
    assert not any(path.exists() for path in stale) and len(list(Path("blocks").iterdir())) == 2


def test_format_1_resume_deletes_only_package_files(cli):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/stopped/format-1/mfec.tar.xz")
    own_paths = [Path("run/checkpoints/checkpoint-1.json"), Path(f"run/.{'a' * 32}.partial")]
    own_paths[1].touch()
    user_paths = write_user_files("run") + write_user_files("run/checkpoints")
    assert cli("resume", "run", "-n", 200)[0] == 0
    assert not any(path.exists() for path in own_paths) and {path.read_text() for path in user_paths} == {"user data"}


@pytest.mark.parametrize("user_files", [[], ["notes.txt", "blocks/resnet.py"]])
def test_finished_suite_job_deletes_only_checkpoints(user_files, cli):
    cli(*TRAIN_COMMAND)
    CheckpointStore(RUN_PATH / "checkpoints/replay-0").write_checkpoint({"array": np.ones(INLINE_BYTES)})
    expected = write_user_files(RUN_PATH / "checkpoints", user_files)
    job = load_suite("classic", 1, ["CartPole"], {}, trust=False)[0]
    reproduction.run_job(None, job, gym.spec(ENV_ID), RUN_PATH, Path("logs"), RunOptions(), 1, "")
    assert {path for path in RUN_PATH.glob("checkpoints/**/*") if path.is_file()} == set(expected)
    assert (RUN_PATH / "checkpoints").exists() == bool(user_files)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_save_removes_temporary_files_of_killed_saves_to_same_path(monkeypatch):
    model = make_small_model("dqn2015")

    def kill_during_save(path):
        if (process_id := os.fork()) == 0:
            try:
                monkeypatch.setattr(th, "save", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                model.save(path)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL

    kill_during_save("other")
    other_paths = set(Path().iterdir())
    kill_during_save("model"), kill_during_save("model")
    assert len(other_paths) == 1 and len(list(Path().iterdir())) == 2
    model.save("model")
    assert set(Path().iterdir()) == {*other_paths, Path("model.zip")}


def test_save_keeps_temporary_file_of_concurrent_writer():
    with atomic_write(Path("model.zip")) as stream:
        make_small_model("dqn2015").save("model")
        DQN2015.load("model")
        stream.write(b"the later content")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"the later content"]


# Rejected and failed commands


@pytest.mark.parametrize("change", ["wrapper", "setting", "total", "cluster"])
def test_rejected_resume_leaves_run_unchanged(change, cli):
    cli(*TRAIN_COMMAND)
    arguments = {"total": ["-n", 40], "cluster": ["-n", 100, "--ray", "local"]}.get(change, ["-n", 100])
    if change == "wrapper":
        gym.registry[ENV_ID] = EnvSpec(ENV_ID, CartPoleEnv)
    elif change == "setting":
        record = read_record()
        record["config"]["gamma"] = 0.5
        (RUN_PATH / "run.json").write_text(json.dumps(record))
    expected = read_tree()
    assert cli("resume", RUN_PATH, *arguments)[0] == 2 and read_tree() == expected


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_extension_failure_before_first_checkpoint_leaves_run_unchanged(has_hard_links, cli, monkeypatch):
    def reject_link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    cli(*TRAIN_COMMAND)
    expected = read_tree()
    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    with raise_at_step(120, OSError(errno.EIO, "the simulator disconnected")):
        code, _, errors = cli("resume", RUN_PATH, "-n", 200)
    assert code == 1 and f"sb3-paper resume {RUN_PATH} -n 200" in errors and read_tree() == expected


def test_extension_failure_after_checkpoint_is_resumable(cli):
    cli(*TRAIN_COMMAND[:1], "--checkpoint-freq", 40, *TRAIN_COMMAND[1:])
    model_bytes = (RUN_PATH / f"{ENV_ID}.zip").read_bytes()
    with raise_at_step(100, OSError(errno.EIO, "the simulator disconnected")):
        assert cli("resume", RUN_PATH, "-n", 200)[0] == 1
    assert (RUN_PATH / f"{ENV_ID}.zip").read_bytes() == model_bytes and not read_record()["finished"]
    assert "from step 80" in cli("resume", RUN_PATH)[1] and read_record()["steps"] == 200


def fail_at_step(monkeypatch, method_name, step):
    method = getattr(DQN2015, method_name)

    def call_or_fail(model, *args, **kwargs):
        if model.num_timesteps >= step:
            raise OSError(errno.EIO, "injected failure")
        return method(model, *args, **kwargs)

    monkeypatch.setattr(DQN2015, method_name, call_or_fail)


@pytest.mark.parametrize("checkpoint_freq", [20, -1])
@pytest.mark.parametrize("method_name", ["_update_info_buffer", "train"])
def test_resume_failure_in_first_rollout_leaves_run_unchanged(method_name, checkpoint_freq, cli, monkeypatch):
    with monkeypatch.context() as patch:
        fail_at_step(patch, "train", 32)
        cli(*TRAIN_COMMAND, "--checkpoint-freq", checkpoint_freq)
    assert not read_record()["finished"]
    record = read_record()
    if checkpoint_freq < 0:  # the run restarts at step 0, and its first rollout must end with an update
        record["config"]["learning_starts"] = 0
        (RUN_PATH / "run.json").write_text(json.dumps(record))
    expected = read_tree()
    fail_at_step(monkeypatch, method_name, 1)
    code, _, errors = cli("resume", RUN_PATH, "-n", 100)
    assert code == 1 and "injected failure" in errors and read_tree() == expected


def test_resume_failure_after_first_rollout_keeps_new_total(cli):
    for step, command in ((32, TRAIN_COMMAND), (40, ["resume", RUN_PATH, "-n", 100])):
        with raise_at_step(step, OSError(errno.EIO, "the simulator disconnected")):
            assert cli(*command)[0] == 1
    assert read_record()["config"]["n_timesteps"] == 100


def test_train_failure_in_first_rollout_leaves_no_directory(cli, monkeypatch):
    fail_at_step(monkeypatch, "_update_info_buffer", 1)
    assert cli(*TRAIN_COMMAND)[0] == 1 and read_tree() == {}


def test_train_rejected_at_training_start_leaves_no_directory(cli):
    with raise_at_step(0, InputError("this callback needs another env")):
        assert cli(*TRAIN_COMMAND)[0] == 2
    assert read_tree() == {}


def test_total_can_be_lowered_to_current_step(cli):
    def interrupt(checkpointer):
        if checkpointer.model.num_timesteps == 76:
            signal.raise_signal(signal.SIGINT)

    cli(*TRAIN_COMMAND)
    with observe_rollouts(interrupt):
        assert cli("resume", RUN_PATH, "-n", "4M")[0] == 130
    assert "cannot be below the run's step 80" in cli("resume", RUN_PATH, "-n", 79)[2]
    assert cli("resume", RUN_PATH, "-n", 80)[0] == 0
    assert read_record()["finished"] and read_record()["steps"] == DQN2015.load(RUN_PATH / ENV_ID).num_timesteps == 80


def test_total_cannot_be_lowered_below_last_evaluation(cli):
    with raise_at_step(40, OSError(errno.EIO, "the simulator disconnected")):
        cli(*TRAIN_COMMAND)
    assert "cannot be below the run's step 28" in cli("resume", RUN_PATH, "-n", 24)[2]


def test_full_disk_error_prints_command_that_finishes_run(cli, monkeypatch):
    def fail_when_full(function):
        def write(*arguments):
            if next(write_counter) >= capacity:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return write

    for owner, name in ((os, "fsync"), (CSVOutputFormat, "write"), (ResultsWriter, "write_row")):
        monkeypatch.setattr(owner, name, fail_when_full(getattr(owner, name)))
    commands = []
    for write_count in itertools.count(step=3):
        shutil.rmtree("logs", ignore_errors=True)
        write_counter, capacity = itertools.count(), write_count
        code, _, errors = cli(*TRAIN_COMMAND)
        if code == 0:
            break
        assert code == 1 and "No space left" in errors and errors.count("with: sb3-paper ") == 1
        commands.append(shlex.split(errors.partition("with: sb3-paper ")[2]))
        capacity = np.inf
        assert cli(*commands[-1])[0] == 0 and read_record()["finished"]
    assert (
        commands[:2] == [TRAIN_COMMAND] * 2
        and commands[2:] == [["resume", str(RUN_PATH)]] * (len(commands) - 2)
        and commands[6:]
    )


def test_restarted_suite_job_resumes_existing_run():
    job = load_suite("classic", 1, ["CartPole"], {"n_timesteps": 20}, trust=False)[0]
    arguments = None, job, gym.spec(ENV_ID), None, Path("logs"), RunOptions(eval_freq=-1), 1, ""
    with raise_at_step(12, OSError(errno.EIO, "the simulator disconnected")), pytest.raises(OSError):
        reproduction.run_job(*arguments)
    reproduction.run_job(*arguments)
    assert [json.loads(path.read_text())["finished"] for path in Path("logs").glob("*/*/run.json")] == [True]


# Flags and estimates


def test_eval_episodes_without_evaluation_is_rejected(cli):
    code, _, errors = cli(*TRAIN_COMMAND, "--eval-freq", -1)
    assert code == 2 and "--eval-episodes 1 has no effect" in errors and read_tree() == {}


def test_config_callback_of_wrong_type_is_rejected(cli):
    code, _, errors = cli(*TRAIN_COMMAND, "callback:torch.nn.ReLU")
    assert code == 2 and "ReLU" in errors and read_tree() == {}


def test_monitor_with_filename_keeps_writing_to_it(cli):
    wrapper = "{stable_baselines3.common.monitor.Monitor: {filename: own}}"
    Path("config.yml").write_text(f"{ENV_ID}: {{n_timesteps: 60, env_wrapper: [{wrapper}]}}")
    assert cli("train", "--algo", "mfec", "--env", ENV_ID, "-conf", "config.yml", "--trust", "--eval-freq", -1)[0] == 0
    (run_log,) = Path("logs").glob("*/*/*.monitor.csv")
    assert len(Path("own.monitor.csv").read_text().splitlines()) == len(run_log.read_text().splitlines()) > 2


def test_record_stores_effective_seed(cli):
    Path("config.yml").write_text(f"{ENV_ID}: {{seed: 7, n_timesteps: 30}}")
    cli("train", "--algo", "mfec", "--env", ENV_ID, "-conf", "config.yml", "--seed", 3, "--eval-freq", -1)
    record = json.loads(Path("logs/mfec", RUN_PATH.name, "run.json").read_text())
    assert record["seed"] == record["config"]["seed"] == 3


def test_suite_rejects_evaluation_flags_that_conflict_with_started_runs():
    jobs = load_suite("classic", 1, ["CartPole"], {"n_timesteps": 20}, trust=False)[:1]
    reproduction.run_job(None, jobs[0], gym.spec(ENV_ID), None, Path("logs"), RunOptions(eval_episodes=1), 1, "")
    plan, expected = reproduction.make_plan(jobs, Path("logs"), 1), read_tree()
    with pytest.raises(InputError, match=r"--eval-episodes 5 cannot apply .* began with --eval-episodes 1"):
        reproduction.execute_plan(plan, Path("logs"), RunOptions(eval_episodes=5), "", print)
    assert read_tree() == expected


@pytest.fixture
def plan_with_failed_estimate(monkeypatch):
    jobs = load_suite("classic", 2, ["CartPole"], {}, trust=False)
    failing_jobs, valid_jobs = (
        [job for job in jobs if job.entry == entry] for entry in (jobs[0].entry, jobs[-1].entry)
    )

    def estimate_or_fail(run_config, _):
        if run_config.algo == failing_jobs[0].run_config.algo:
            raise MemoryError("out of memory")
        return ResourceEstimate(1, 0)

    monkeypatch.setattr(reproduction, "estimate_resources", estimate_or_fail)
    plan = reproduction.make_plan(failing_jobs + valid_jobs, Path("logs"), n_jobs=4)
    plan.memory_bytes = 10**12
    return plan, failing_jobs, valid_jobs


def test_failed_estimate_is_reported(plan_with_failed_estimate):
    plan, *_ = plan_with_failed_estimate
    assert "failed (MemoryError: out of memory)" in plan.format_summary() and plan.format_table()[1][-1] == "unknown"


def test_jobs_without_estimate_run_sequentially(plan_with_failed_estimate):
    plan, failing_jobs, valid_jobs = plan_with_failed_estimate
    assert plan.can_run_concurrently(valid_jobs) and plan.can_run_concurrently(failing_jobs[:1])
    assert not plan.can_run_concurrently([valid_jobs[0], failing_jobs[0]])


def test_estimate_restores_thread_count():
    th.set_num_threads(2)
    try:
        estimate_resources(load_run_config("mfec", ENV_ID), core_count=1)
        assert th.get_num_threads() == 2
    finally:
        th.set_num_threads(1)
