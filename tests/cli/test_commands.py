import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import imageio.v3 as imageio
import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

from sb3_paper_algos import DQN2015
from sb3_paper_algos.cli.main import _make_warning_formatter, main
from tests.small_models import get_weights, is_bitwise_equal

TRAIN_COMMAND = ["train", "--algo", "dqn2015", "--env", "CartPole-v1", "-n", "1500", "--seed", "1"]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The log directory, stdout and stderr of one ``train`` command."""
    directory = tmp_path_factory.mktemp("logs")
    flags = ["--eval-freq", "500", "--env-kwargs", "max_episode_steps:9", "-params", "gamma:0.9"]
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        main([*TRAIN_COMMAND, *flags, "-f", str(directory), "-tb", str(directory / "tb")])
    return directory, out.getvalue(), err.getvalue()


@pytest.fixture
def run(training):
    return training[0] / "dqn2015" / "CartPole-v1_1"


def test_train_prints_progress_then_score(training):
    _, out, err = training
    assert "Score: " in out and "1500/1500" in err


def test_train_writes_tensorboard_log(training):
    assert list(training[0].glob("tb/**/events.*"))


def test_train_writes_rl_zoo_layout(run):
    expected = {"CartPole-v1.zip", "best_model.zip", "0.monitor.csv", "progress.csv"}
    assert expected <= {path.name for path in run.iterdir()}
    assert {path.name for path in (run / "CartPole-v1").iterdir()} == {"config.yml", "args.yml", "command.txt"}


def test_train_evaluates_at_eval_freq(run):
    evaluations = np.load(run / "evaluations.npz")
    assert evaluations["timesteps"].tolist() == [500, 1000, 1500] and evaluations["results"].shape == (3, 5)


def test_env_kwargs_apply_to_every_env(run):
    assert np.load(run / "evaluations.npz")["ep_lengths"].max() == load_results(str(run)).l.max() == 9


def test_record_describes_run(run):
    record = json.loads((run / "run.json").read_text())
    assert (record["seed"], record["settings"]["gamma"], record["settings"]["tau"]) == (1, 0.9, 1.0)
    assert record["finished"] is True
    assert "gamma: 0.9 (paper: 0.99)" in record["departures"] and "torch" in record["versions"]


def test_evaluate_reproduces_stored_score(run, cli):
    score = json.loads(cli("evaluate", run, "--json")[1])
    assert score == json.loads((run / "score.json").read_text()) and score["protocol"]["epsilon"] == 0


def test_evaluate_applies_episode_count(run, cli):
    assert len(json.loads(cli("evaluate", run, "--json", "--best", "--episodes", 3, "--seed", 4)[1])["returns"]) == 3


def test_enjoy_renders_to_window(run, cli):
    assert cli("enjoy", run)[0] == 0


def test_enjoy_writes_video(run, cli, tmp_path):
    assert cli("enjoy", run, "--video", tmp_path / "play.mp4")[0] == 0
    assert 8 <= len(imageio.imread(tmp_path / "play.mp4")) <= 9


@pytest.mark.parametrize(
    "env_flags",
    [
        ["--env", "CartPole-v1", "-params", "normalize:True"],
        ["--env", "ALE/Breakout-v5", "-params", "screen_size:36", "max_frames:200"],
    ],
)
def test_run_callbacks_do_not_change_final_weights(cli, tmp_path, env_flags):
    command = [
        "train",
        "--algo",
        "dqn2015",
        *env_flags,
        "learning_starts:100",
        "held_out_states:5",
        "-n",
        200,
        "--seed",
        0,
    ]
    for flags in (
        ["--eval-freq", 50, "--eval-episodes", 1, "--checkpoint-freq", 60],
        ["--eval-freq", -1, "--checkpoint-freq", -1],
    ):
        assert cli(*command, "-f", tmp_path, *flags)[0] == 0
    with_callbacks, without_callbacks = (
        get_weights(DQN2015.load(path)) for path in sorted(tmp_path.glob("*/*/*-v?.zip"))
    )
    assert is_bitwise_equal(with_callbacks, without_callbacks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --algo dqn2051 --env CartPole-v1", "unknown algorithm 'dqn2051'; did you mean 'dqn2015'"),
        ("train --algo dqn2015 --env Cartpole-v1", "unknown env 'Cartpole-v1'; did you mean 'CartPole-v1'"),
        ("train --algo dqn2015 --env CartPole-v1 --preset bn-elu", "preset 'bn-elu'; did you mean 'bn_elu'"),
        (
            "train --algo dqn2015 --env Pendulum-v1",
            "needs Discrete actions, but the env has Box(-2.0, 2.0, (1,), float32); try DDPG2016",
        ),
        ("train --algo ddpg2016 --env ALE/Pong-v5", "try DQN2015"),
        (
            "train --algo dqn2015 --env CartPole-v1 -params gama:0.5",
            "-params: unknown dqn2015 setting 'gama'; did you mean 'gamma'",
        ),
        ("train --algo dqn2015 --env CartPole-v1 -params policy:CnnPolicy", "needs uint8 images"),
        ("train --algo dqn2015 --env CartPole-v1 -params policy_kwargs.net_arc:[1]", "did you mean 'net_arch'"),
        ("train --algo dqn2015 --env CartPole-v1 --env-kwargs gravity:1", "gravity"),
        ("train --algo dqn2015 --env CartPole-v1 -conf missing.yml", "missing.yml: cannot be read"),
        ("train --algo dqn2015 --env CartPole-v1 -n 1.5", "expected an integer, got '1.5'"),
        ("train --algo dqn2015 --env CartPole-v1 --gym-packages no_such_module", "cannot import 'no_such_module'"),
        ("train --algo dqn2015 --env ALE/Pong-v5 -params buffer_size:1e9 -n 1e9", "GB is available"),
        ("train --algo mfec --env Blackjack-v1", "FlattenObservation"),
        ("evaluate nowhere", "nowhere is not a run directory"),
        ("resume nowhere", "nowhere is not a run directory"),
    ],
)
def test_invalid_arguments_exit_without_creating_files(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli(*arguments.split())
    assert code == 2 and message in err and len(err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_gym_packages_registers_env_in_new_process(tmp_path):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium as gym\ngym.register('me/Pole-v0', gym.spec('CartPole-v1').entry_point, max_episode_steps=20)"
    )

    def run_command(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "sb3_paper_algos", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    trained = run_command("train", "--algo", "mfec", "--env", "me/Pole-v0", "--gym-packages", "my_envs", "-n", "100")
    assert trained.returncode == 0 and "gets the block 'default'" in trained.stdout
    assert "pass --gym-packages my_envs" in run_command("evaluate", "logs/mfec/me-Pole-v0_1").stderr
    assert "Score" in run_command("evaluate", "logs/mfec/me-Pole-v0_1", "--gym-packages", "my_envs").stdout


def test_parser_does_not_import_torch():
    script = "import sys, sb3_paper_algos.cli.main as cli; cli.build_parser(); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_warning_is_shown_once_without_colors():
    format_warning, colored = _make_warning_formatter(), "\x1b[33mWARN: not within the space\x1b[0m"
    assert [format_warning(text) for text in (colored, colored, "another")] == [
        "warning: not within the space\n",
        "",
        "warning: another\n",
    ]
