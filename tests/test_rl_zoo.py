"""Tests with the installed RL Zoo, which runs in a child process because importing it patches Gymnasium."""

import importlib.util
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import gymnasium as gym
import pytest
import yaml

from sb3_paper_algos import InputError, make
from sb3_paper_algos.presets.run_config import run_config_from_block
from sb3_paper_algos.presets.yaml_loader import read_yaml

ZOO_SPEC = importlib.util.find_spec("rl_zoo3")
pytestmark = pytest.mark.skipif(ZOO_SPEC is None, reason="the zoo extra is not installed")


def run_commands(directory, *commands):
    """Run ``sb3-paper`` commands and RL Zoo's plot scripts sequentially in one child process; return its stdout."""
    script = """
        import importlib, json, sys
        from sb3_paper_algos.cli.main import main
        for words in json.loads(sys.argv[1]):
            if words[0] == "plots":
                sys.argv = words[1:]
                getattr(importlib.import_module(f"rl_zoo3.plots.{words[1]}"), words[1])()
            else:
                main(words)
    """
    encoded_commands = json.dumps([command.split() for command in commands])
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), encoded_commands], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def zoo_session(tmp_path_factory):
    """The directory and stdout of RL Zoo commands that train, continue, run and tune three algorithms."""
    tmp_path = tmp_path_factory.mktemp("zoo")
    commands = []
    for algo, env in (("double_dqn", "CartPole-v1"), ("mfec", "CartPole-v1"), ("ddpg2016", "Pendulum-v1")):
        train = (
            f"zoo train --algo {algo} --env {env} -f logs -n 300 --seed 1 --num-threads 1 --eval-episodes 1 --verbose 0"
        )
        train += " -params learning_starts:200" * (algo != "mfec")
        study = f"--storage study.log --study-name {algo}"
        commands += [train + " --save-replay-buffer" * (algo != "mfec"), f"{train} -i logs/{algo}/{env}_1/{env}.zip"]
        commands += [f"zoo enjoy --algo {algo} --env {env} -f logs --no-render -n 250"]
        commands += [
            f"{train} -optimize --n-trials 2 --n-evaluations 1 --no-optim-plots {study}",
            f"{train} {study} --trial-id 1",
        ]
    commands.append("zoo train --algo dqn2015 --env ALE/Pong-v5 -conf bn_elu -f atari -n 20 -params learning_starts:9")
    return tmp_path, run_commands(tmp_path, *commands)


def test_zoo_tunes_each_algorithm(zoo_session):
    assert zoo_session[1].count("Number of finished trials:  2") == 3


def test_zoo_trial_params_are_merged_into_preset(zoo_session):
    directory, _ = zoo_session
    tuned_config = yaml.load(
        (directory / "logs/double_dqn/CartPole-v1_4/CartPole-v1/config.yml").read_text(), yaml.UnsafeLoader
    )
    assert tuned_config["learning_rate"] != "lin_0.002" and tuned_config["policy_kwargs"] == {
        "optimizer_class": "sb3_paper_algos.Adam"
    }


def test_evaluate_opens_zoo_run(zoo_session, cli):
    assert cli("evaluate", zoo_session[0] / "logs/double_dqn/CartPole-v1_2", "--episodes", 1)[0] == 0


def test_report_lists_zoo_runs(zoo_session, cli):
    assert "mfec (rl_zoo3)" in cli("report", zoo_session[0] / "logs")[1]


def test_zoo_scripts_read_package_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    out = run_commands(
        tmp_path,
        *["train --algo dqn2015 --env CartPole-v1 -n 1500 --eval-freq 500 --eval-episodes 2 -params normalize:True"]
        * 2,  # plot_from_file requires two runs
        "train --algo mfec --env ALE/Qbert-v5 -n 100 --eval-freq -1 -params max_frames:200",
        "zoo enjoy --algo dqn2015 --env CartPole-v1 -f logs --no-render -n 600",
        "zoo enjoy --algo mfec --env ALE/Qbert-v5 -f logs --no-render -n 60",
        "plots plot_train -a dqn2015 -e CartPole-v1 -f logs -w 2",
        "plots all_plots -a dqn2015 -e CartPole-v1 -f logs --no-display -o results",
        "plots plot_from_file -i results.pkl --skip-timesteps",
    )
    assert "Loading running average" in out and "Atari Episode Score" in out and "DQN2015" in out


def iterate_zoo_blocks():
    for name, algos in (("dqn", ("dqn2015", "dqn")), ("ddpg", ("ddpg2016", "ddpg"))) if ZOO_SPEC else ():
        path = Path(ZOO_SPEC.origin).with_name("hyperparams") / f"{name}.yml"
        for block in read_yaml(path):
            yield pytest.param(algos, path, block, id=f"{name}-{block}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("algos", "path", "block"), list(iterate_zoo_blocks()))
def test_zoo_config_block_is_usable(algos, path, block):
    for algo in algos:
        run_config = run_config_from_block(algo, "CartPole-v1", read_yaml(path)[block], None, None, trust=False)
        assert run_config.config["n_timesteps"] > 0
    env = {"atari": "ALE/Pong-v5", "default": "FrozenLake-v1" if algos[1] == "dqn" else "Hopper-v5"}.get(block, block)
    try:
        model = make(algos[0], env, conf=path, seed=0, learning_starts=0, batch_size=4)
    except InputError as error:
        assert env not in gym.registry or "cannot make" in str(error)
    else:
        assert model.learn(8)._n_updates > 0
