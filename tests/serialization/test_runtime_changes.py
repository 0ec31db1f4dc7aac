"""State that an env creates or deletes during training: attributes, buffers, cache entries and imports."""

import functools
import importlib
import sys

import gymnasium as gym
import numpy as np
import pytest

from sb3_paper_algos import DQN2015, Checkpointer
from sb3_paper_algos.errors import TrustError
from sb3_paper_algos.serialization.env_state import capture_env, restore_env
from tests.serialization.state_checks import ScriptedEnv, assert_resumes_exactly, round_trip, run_steps, start_env


class DeletingEnv(ScriptedEnv):
    def __init__(self):
        self.bonus = 5

    def advance(self, action):
        return vars(self).pop("bonus", 1)


@pytest.mark.filterwarnings("ignore:.*made no update")
def test_deleted_attribute_stays_deleted(tmp_path):
    def train_model(step_count):
        model = DQN2015("MlpPolicy", DeletingEnv(), learning_starts=100, buffer_size=100, seed=0)
        return model.learn(step_count, Checkpointer(tmp_path)).replay_buffer.next_observations[:step_count]

    train_model(4)
    assert train_model(8).ravel().tolist() == [5] + [1] * 7


class BufferEnv(ScriptedEnv):
    def __init__(self, is_reallocated):
        self.is_reallocated = is_reallocated
        self.allocate_buffer()

    def allocate_buffer(self):
        self.buffer = bytearray(4)
        self.view = np.frombuffer(self.buffer, np.uint8)[1:]

    def advance(self, action):
        if self.is_reallocated and self.step_count == 1:
            self.allocate_buffer()
        self.view[0] += 1 + action
        return self.buffer[1]


@pytest.mark.parametrize("is_reallocated", [False, True])
def test_bytearray_view_keeps_sharing_memory(is_reallocated):
    assert_resumes_exactly(lambda: BufferEnv(is_reallocated))


class CachingEnv(ScriptedEnv):
    def __init__(self, maxsize=None, typed=False):
        self.get_level = functools.lru_cache(maxsize, typed)(lambda *_, **__: self.np_random.random())

    def advance(self, action):
        return self.get_level(action) + self.get_level(0.5, "a") + self.get_level(2, index=self.step_count % 3)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 0, 5])
def test_lru_cache_entries_are_restored(maxsize, typed):
    assert_resumes_exactly(lambda: CachingEnv(maxsize, typed))


def test_restored_lru_cache_can_be_captured_again():
    first, second = assert_resumes_exactly(CachingEnv), start_env(CachingEnv)
    restore_env(second, round_trip(capture_env(first)))
    assert run_steps(second, 5) == run_steps(first, 5)


class TaskEnv(ScriptedEnv):
    def advance(self, action):
        if self.step_count == 1:
            self.task = importlib.import_module("lazy_task").Task()
        self.task.count += 1
        return self.task.count


def unload_task_module():
    if module := sys.modules.pop("lazy_task", None):
        module.Task.__qualname__ = "Unloaded"  # the class outlives its module


@pytest.fixture
def task_state(tmp_path, monkeypatch):
    """The state of a ``TaskEnv`` after three steps. The module of its task is not imported."""
    (tmp_path / "lazy_task.py").write_text("class Task:\n    count = 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    env = start_env(TaskEnv)
    run_steps(env, 3)
    state = round_trip(capture_env(env))
    unload_task_module()
    yield state
    unload_task_module()


def test_registered_entry_point_is_imported_without_trust(task_state, monkeypatch):
    monkeypatch.setitem(gym.registry, "Task-v0", gym.envs.registration.EnvSpec("Task-v0", "lazy_task:Task"))
    restore_env(env := start_env(TaskEnv), task_state)
    assert env.envs[0].task.count == 3


def test_other_module_is_imported_with_trust(task_state):
    restore_env(env := start_env(TaskEnv), task_state, trust=True)
    assert env.envs[0].task.count == 3


def test_unimported_module_error_suggests_import_or_trust(task_state):
    with pytest.raises(TrustError, match=r"import lazy_task.*--trust"):
        restore_env(start_env(TaskEnv), task_state)
    assert "lazy_task" not in sys.modules


def test_gymnasium_env_built_during_training_resumes_exactly():
    class SwitchingEnv(ScriptedEnv):
        def advance(self, action):
            if self.step_count == 1:
                self.task = gym.make("Pendulum-v1", g=5.0)
                self.task.reset(seed=1)
            return self.task.step(np.float32([action]))[1] + self.task.unwrapped.spec.kwargs["g"]

    assert_resumes_exactly(SwitchingEnv)


total_step_count, difficulty = 0, 1


def test_uncaptured_scalar_changes_are_reported():
    class CountingEnv(ScriptedEnv):
        visit_count = 0

        def advance(self, action):
            global total_step_count
            total_step_count += 1
            type(self).visit_count += 1
            return 0

    run_steps(env := start_env(CountingEnv), 1)
    assert capture_env(env)["missed"] == ["the global total_step_count", "the class attribute CountingEnv.visit_count"]


def test_externally_changed_global_is_not_reported(monkeypatch):
    class ReadingEnv(ScriptedEnv):
        def advance(self, action):
            return difficulty

    assert_resumes_exactly(ReadingEnv, before_capture=lambda _: monkeypatch.setitem(globals(), "difficulty", 2))
