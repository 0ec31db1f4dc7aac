"""Prediction, evaluation, saving, loading and startup. Rates are in calls per second."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from timing import compare_rates, measure_call_rate, measure_step_rate, select_fastest

from sb3_paper_algos import A3C, DDPG2016, DQN2015, Checkpointer, RenderedPixels, make, make_env
from sb3_paper_algos.networks.torsos import DDPGPixelTorso

MODEL_PAIRS = {  # this package's class, SB3's class, env id
    "DQN, CartPole": (DQN2015, sb3.DQN, "CartPole-v1"),
    "DDPG, HalfCheetah": (DDPG2016, sb3.DDPG, "HalfCheetah-v5"),
    "A3C, CartPole": (partial(A3C, n_workers=1), sb3.A2C, "CartPole-v1"),
    "DQN, Pong": (DQN2015, sb3.DQN, "PongNoFrameskip-v4"),
}


def create_models(pair, options, **settings):
    *classes, env_id = MODEL_PAIRS[pair]
    if "Pong" in pair:
        settings = {"buffer_size": 5000} | settings
        return [cls("CnnPolicy", make_env("dqn2015", env_id), device=options.device, **settings) for cls in classes]
    return [cls("MlpPolicy", env_id, device=options.device, **settings) for cls in classes]


def compare_calls(name, options, function, baseline_function=None, interface="class"):
    def create_measurement(timed_function):
        timed_function()
        return partial(measure_call_rate, timed_function, options.seconds / 2)

    compare_rates(
        name,
        {interface: create_measurement(function)},
        {"SB3": create_measurement(baseline_function)} if baseline_function else {},
    )


def time_predict(pair, batch_size, name, options):
    package_model, sb3_model = create_models(pair, options)
    obs = package_model.env.reset()
    obs = obs[0] if batch_size == 1 else obs.repeat(batch_size, axis=0)
    compare_calls(
        name, options, *(partial(model.predict, obs, deterministic=True) for model in (package_model, sb3_model))
    )


def time_evaluation(name, options):
    """HalfCheetah's episodes are equally long under any policy."""
    env = Monitor(gym.make("HalfCheetah-v5"))
    compare_calls(
        name,
        options,
        *(partial(evaluate_policy, model, env, 1) for model in create_models("DDPG, HalfCheetah", options)),
    )


def time_files(pair, name, options):
    """SB3's equivalent of resuming is to save and load the model and the replay buffer, a subset of a checkpoint."""
    package_model, sb3_model = (model.learn(5000) for model in create_models(pair, options, learning_starts=4990))
    paths = [Path(options.directory, label) for label in ("package", "sb3")]
    model_paths = list(zip((package_model, sb3_model), paths, strict=True))
    compare_calls(f"Save, {pair}", options, *(partial(model.save, path) for model, path in model_paths))
    compare_calls(
        f"Load, {pair}", options, *(partial(model.load, path, device=options.device) for model, path in model_paths)
    )

    def resume_package_model():
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            package_model.learn(1, Checkpointer(directory), reset_num_timesteps=False)
            MODEL_PAIRS[pair][0](package_model.policy_class, package_model.env, **settings).learn(
                package_model.num_timesteps + 1, Checkpointer(directory)
            )

    def resume_sb3_model():
        sb3_model.learn(1, reset_num_timesteps=False).save(paths[1])
        sb3_model.save_replay_buffer(paths[1])
        loaded = sb3_model.load(paths[1], sb3_model.env, options.device)
        loaded.load_replay_buffer(paths[1])
        loaded.learn(1, reset_num_timesteps=False)

    settings = {"buffer_size": package_model.buffer_size, "learning_starts": 4990, "device": options.device}
    compare_calls(f"Checkpoint and resume, {pair}", options, resume_package_model, resume_sb3_model)


def time_pixels(name, options):
    settings = {"buffer_size": 5000, "learning_starts": 20, "batch_size": 16, "device": options.device}
    network = {"features_extractor_class": DDPGPixelTorso, "net_arch": [200, 200]}
    package_model = make("ddpg2016", "HalfCheetah-v5", "pixels", **settings).learn(30)
    sb3_model = sb3.DDPG(
        "CnnPolicy", RenderedPixels(gym.make("HalfCheetah-v5")), policy_kwargs=network, **settings
    ).learn(30)
    measure_sb3_rate = select_fastest(
        [partial(measure_step_rate, sb3_model, options.seconds, threads) for threads in (1, None)]
    )
    compare_rates(name, {"make": partial(measure_step_rate, package_model, options.seconds)}, {"SB3": measure_sb3_rate})


def time_vae(name, options):
    model = make("mfec", "MsPacmanNoFrameskip-v4", "vae", vae_steps=500, device=options.device).learn(500)
    compare_calls(
        name, options, partial(model._pretraining.train_step, np.random.default_rng(0), False), interface="make"
    )


def time_dsr(name, options):
    model = make("dsr", "PaperMaze-Medium-v0", seed=0, device=options.device)
    compare_rates(
        name, {"make": partial(measure_step_rate, model.learn(model.learning_starts + 100), options.seconds)}, {}
    )


def run_python(*arguments, **environment):
    subprocess.run([sys.executable, *arguments], env=os.environ | environment, check=True, capture_output=True)


def time_short_run(algo, class_name, baseline_name, env_id, settings, name, options):
    """Time a whole process. The first run after installation also compiles the Numba kernels."""
    call = f"('MlpPolicy', {env_id!r}, device={options.device!r}, **{settings}).learn(2000)"
    script = f"from sb3_paper_algos import {class_name}; {class_name}{call}"
    conf = Path(options.directory, "short.yml")
    conf.write_text(str({env_id: {"policy": "MlpPolicy", "n_timesteps": 2000, "device": options.device} | settings}))
    command = ["train", "--algo", algo, "--env", env_id, "-conf", conf, "-f", options.directory, "--eval-freq", "-1"]
    runs = {
        "class": partial(run_python, "-c", script),
        "command": partial(run_python, "-m", "sb3_paper_algos", *command),
        "class, first use": lambda: run_python("-c", script, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=options.directory)),
        "SB3": partial(run_python, "-c", f"from stable_baselines3 import {baseline_name}; {baseline_name}{call}"),
    }
    runs["class"]()
    rates = {key: partial(measure_call_rate, run, 0.01) for key, run in runs.items()}
    compare_rates(name, rates, {"SB3": rates.pop("SB3")})


def time_help(name, options):
    compare_calls(name, options, partial(run_python, "-m", "sb3_paper_algos", "--help"), interface="command")


DQN_RUN = ("dqn2015", "DQN2015", "DQN", "CartPole-v1", {"learning_starts": 100})
DDPG_RUN = ("ddpg2016", "DDPG2016", "DDPG", "Pendulum-v1", {"learning_starts": 100, "batch_size": 64})
CASES = {
    "DDPG from pixels, HalfCheetah": time_pixels,
    "DSR, the medium maze": time_dsr,
    "The VAE, an update of 100 frames": time_vae,
    **{f"predict, {pair}": partial(time_predict, pair, 1) for pair in MODEL_PAIRS},
    **{f"predict, {pair}, batch 256": partial(time_predict, pair, 256) for pair in ("DQN, CartPole", "DQN, Pong")},
    "Evaluation, DDPG, an episode of HalfCheetah": time_evaluation,
    **{f"Files, {pair}": partial(time_files, pair) for pair in ("DQN, CartPole", "DQN, Pong")},
    "Start-up and 2,000 steps, DQN": partial(time_short_run, *DQN_RUN),
    "Start-up and 2,000 steps, DDPG": partial(time_short_run, *DDPG_RUN),
    "Start-up, --help": time_help,
}
