import json
import shlex
import sys

import gymnasium as gym
import torch as th
import yaml

from sb3_paper_algos import tune

ENV_MODULE_SOURCE = """
import gymnasium as gym
import numpy as np

class NoiseEnv(gym.Env):
    observation_space, action_space = gym.spaces.Dict(a=gym.spaces.Box(0, 1, (1,))), gym.spaces.Discrete(2)

    def __init__(self, scale):
        self.scale = scale

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return {"a": np.zeros(1, np.float32)}, {}

    def step(self, action):
        return {"a": np.zeros(1, np.float32)}, self.np_random.normal(0, self.scale), True, False, {}

class Unlisted(gym.Wrapper):
    pass

gym.register("ExportNoise-v0", NoiseEnv)
"""


def test_printed_command_reproduces_trial(tmp_path, monkeypatch, cli):
    (tmp_path / "export_envs.py").write_text(ENV_MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("export_envs")
    params = {"learning_starts": 20, "env_kwargs": {"scale": 100}, "env_wrapper": "export_envs.Unlisted"}
    lines, torch_state = [], th.get_rng_state()
    settings = {"n_timesteps": 10, "recheck_trials": 0, "recheck_seeds": 2, "seed": 0, "num_threads": 1}
    result = tune(
        "dqn2015", "ExportNoise-v0", 1, params=params, trust=True, log_folder="my logs", say=lines.append, **settings
    )
    trial = result.study.trials[0]
    assert len({trial.value, *result.recheck[None]}) == 3  # the rewards depend only on the evaluation seed
    assert th.equal(torch_state, th.get_rng_state())
    assert yaml.safe_load(result.preset.read_text())["ExportNoise-v0"]["policy"] == "MultiInputPolicy"

    del sys.modules["export_envs"], gym.registry["ExportNoise-v0"]
    _, *arguments = shlex.split(lines[-1].splitlines()[1].removeprefix("Train it with: "))
    assert cli(*arguments, "--seed", trial.user_attrs["seeds"][0])[0] == 0
    assert json.loads((tmp_path / "logs/dqn2015/ExportNoise-v0_1/score.json").read_text())["mean_return"] == trial.value
