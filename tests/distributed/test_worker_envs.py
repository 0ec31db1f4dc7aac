import gymnasium as gym
import numpy as np
import pytest

from sb3_paper_algos import A3C, Gorila, make
from sb3_paper_algos.distributed.worker_model import build_worker_model, serialize_worker_spec
from tests.serialization.state_checks import ScriptedEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*render_mode")
ENV_ID = "OwnGenerator-v0"


class OwnGeneratorEnv(ScriptedEnv):
    """``reset(seed)`` does not seed its generator."""

    def __init__(self):
        self.generator, self.offset = np.random.default_rng(), 0.0

    def advance(self, action):
        return self.offset + self.generator.random()


@pytest.fixture(autouse=True)
def register_env():
    gym.register(ENV_ID, OwnGeneratorEnv)
    yield
    gym.registry.pop(ENV_ID, None)


def collect_first_observations(model):
    """One observation from each of two workers. As in a new process, they start with the id unregistered."""
    worker_spec, observations = serialize_worker_spec(model), []
    for worker_index in range(2):
        del gym.registry[ENV_ID]
        env = build_worker_model(worker_spec, worker_index).env
        env.reset()
        observations.append(env.step([0])[0].item())
    return observations


def load_with_id(path):
    A3C("MlpPolicy", OwnGeneratorEnv(), n_workers=2).save(path)
    return A3C.load(path, ENV_ID)


def set_env_by_id(_path):
    model = A3C("MlpPolicy", OwnGeneratorEnv(), n_workers=2)
    model.set_env(ENV_ID)
    return model


MODEL_FACTORIES = {
    "constructor": lambda _: A3C("MlpPolicy", ENV_ID, n_workers=2),
    "gorila": lambda _: Gorila("MlpPolicy", ENV_ID, n_workers=1, buffer_size=100),
    "load": load_with_id,
    "set_env": set_env_by_id,
    "make": lambda _: make("a3c", ENV_ID, n_workers=2),
}


@pytest.mark.parametrize("source", MODEL_FACTORIES)
def test_workers_build_separate_envs_from_id(source, tmp_path):
    first, second = collect_first_observations(MODEL_FACTORIES[source](tmp_path / "model.zip"))
    assert first != second


def test_workers_get_attributes_assigned_after_construction():
    model = A3C("MlpPolicy", ENV_ID, n_workers=2)
    model.env.envs[0].unwrapped.offset = 100.0
    assert min(collect_first_observations(model)) >= 100
