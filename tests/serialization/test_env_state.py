import array
import collections
import dataclasses
import datetime
import fractions
import io
import itertools
import logging
import math
import queue
import socket
import threading
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pygame
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_paper_algos import DQN2015, Checkpointer, InputError, NatureAtari
from sb3_paper_algos.envs.atari import Atari2013
from sb3_paper_algos.envs.atari_frames import FramePreprocessor
from sb3_paper_algos.envs.maze import Maze
from sb3_paper_algos.serialization.env_state import capture_env, prepare_env, restore_env
from tests.serialization.state_checks import ScriptedEnv, assert_resumes_exactly, round_trip, run_steps, start_env

Point = collections.namedtuple("Point", "x y")
LEVELS = [{"reward": [1.0]}, {"reward": [2.0]}, {"reward": [3.0]}]
START = np.zeros(2)
GENERATOR = np.random.default_rng(0)


class ArrayViewEnv(ScriptedEnv):
    def __init__(self):
        self.state = np.zeros(3)
        self.position = self.state[:1]

    def advance(self, action):
        self.position += action - 0.4
        return self.state[0]


class ClockEnv(ScriptedEnv):
    def __init__(self):
        self.clock = 0

    def advance(self, action):
        self.clock += 1 + action
        return self.clock


class NamedTupleEnv(ScriptedEnv):
    def __init__(self):
        self.point = Point(0, 0)

    def advance(self, action):
        self.point = Point(self.point.x + action, 0)
        return self.point.x


class LockEnv(ClockEnv):
    def __init__(self):
        self.clock, self.lock, self.inbox = 0, threading.RLock(), queue.Queue()

    def advance(self, action):
        with self.lock:
            self.inbox.put(super().advance(action))
            return self.inbox.get() if self.inbox.qsize() > 3 else 0


class StateMethodsEnv(ScriptedEnv):
    """Only its own methods can capture the running generator."""

    def __init__(self):
        self.set_state((0, 0))

    def get_state(self):
        return self.count, getattr(self, "step_count", 0)

    def set_state(self, state):
        self.count, self.step_count = state
        self.numbers = (number for number in itertools.count(self.count + 1))

    def advance(self, action):
        self.count = next(self.numbers)
        return self.count + self.np_random.random()


class LibraryTypesEnv(ScriptedEnv):
    def __init__(self):
        self.ids, self.prices, self.log = itertools.count(5, 2), [1.0], logging.getLogger("env")
        self.cursor, self.text, self.bytes = iter(self.prices), io.StringIO(), bytearray(1)
        self.date, self.ratio = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), fractions.Fraction(1)
        self.typed, self.owner, self.path = array.array("d"), weakref.proxy(self), Path("a")
        self.masked, self.records = np.ma.array([1.0, 2.0, 3.0]), np.rec.array([(1, 2.0)], names="id,mass")
        self.weight, self.half = th.nn.Parameter(th.ones(1)), th.ones(2, dtype=th.bfloat16)
        self.optimizer, self.draw = th.optim.Adam([self.weight]), np.random.default_rng(0).random

    def advance(self, action):
        self.prices += [self.draw(), self.owner.step_count]
        self.date += datetime.timedelta(hours=7)
        self.ratio, self.path, self.bytes[0] = self.ratio + fractions.Fraction(1, 3), self.path / "b", self.date.hour
        self.typed.append(self.text.write("ab") + self.text.tell())
        self.masked[action], self.records.mass, self.half = np.ma.masked, self.records.mass * 1.1, self.half * 1.1
        self.weight.square().sum().backward()
        self.optimizer.step()
        numbers = [next(self.ids), next(self.cursor), self.date.timestamp() % 999, self.ratio, len(self.path.parts)]
        numbers += [*self.bytes, *self.typed, self.masked.sum(), *self.records.mass, self.half[0], self.weight.item()]
        return sum(map(float, numbers))


def halve_number(number):
    return number / 2


class StateMachineEnv(ScriptedEnv):
    """Its attributes refer to functions that a newly constructed env does not refer to."""

    def __init__(self):
        self.phase, self.transform = self.phase_0, np.sin

    def phase_0(self):
        self.phase, self.transform = getattr(self, f"phase_{1}"), halve_number
        return 0.0

    def phase_1(self):
        offset, inner = self.step_count, self.transform
        self.transform = lambda number, scale=1.5: math.cos(inner(number)) * scale + offset
        return 1.0

    def advance(self, action):
        return self.transform(self.phase() + action)


@pytest.mark.parametrize(
    "env_class", [ArrayViewEnv, ClockEnv, NamedTupleEnv, LockEnv, StateMethodsEnv, LibraryTypesEnv, StateMachineEnv]
)
def test_custom_env_resumes_exactly(env_class):
    assert_resumes_exactly(env_class)


def test_training_on_array_view_env_resumes_exactly(tmp_path):
    def train(steps, callback=None):
        model = DQN2015("MlpPolicy", ArrayViewEnv(), learning_starts=20, buffer_size=100, seed=0)
        return model.learn(steps, callback).replay_buffer.next_observations[:steps]

    train(32, Checkpointer(tmp_path))
    np.testing.assert_array_equal(train(64, Checkpointer(tmp_path)), train(64))


@pytest.mark.parametrize(
    "env_id", ["Blackjack-v1", "FrozenLake-v1", "CliffWalking-v1", "Taxi", "CartPole-v1", "Pendulum-v1"]
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_rendered_gymnasium_env_resumes_with_working_renderer(env_id):
    def make_env():
        return gym.wrappers.FlattenObservation(gym.make(env_id, render_mode="rgb_array"))

    resumed = assert_resumes_exactly(make_env, step_count=20, before_capture=lambda env: env.envs[0].render())
    assert resumed.envs[0].render().any()


def test_mixed_wrapper_stack_resumes_exactly():
    def make_env():
        env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=7), np.float32(0), np.float32(1))
        env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(env)))
        return gym.wrappers.FrameStackObservation(gym.wrappers.DelayObservation(env, 2), 2)

    assert_resumes_exactly(lambda: VecFrameStack(VecNormalize(DummyVecEnv([make_env] * 2)), 2))


class RandomizedPhysics(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.torso, self.height = env.unwrapped.data.body(1), env.unwrapped.data.qpos[1:2]

    def step(self, action):
        model, data = self.unwrapped.model, self.unwrapped.data
        bonus = self.height[0] + self.torso.xpos[2] + data.contact.dist.sum() + getattr(self, "velocity", [0])[0]
        self.velocity = data.qvel[2:]  # a view that a fresh env lacks
        model.body_mass[1:] *= 1.01
        model.opt.gravity[2] -= 0.1
        model.opt.timestep *= 1.001
        model.geom_contype[-1] ^= 1
        observation, reward, *rest = super().step(action)
        return observation + bonus, reward, *rest


def test_randomized_mujoco_physics_resumes_exactly():
    resumed = assert_resumes_exactly(lambda: RandomizedPhysics(gym.make("HalfCheetah-v5")), step_count=15)
    assert resumed.envs[0].unwrapped.data.ncon > 0


def test_file_position_resumes(tmp_path):
    class ReaderEnv(ScriptedEnv):
        def __init__(self):
            self.file = (tmp_path / "numbers").open()

        def advance(self, action):
            return self.file.readline()

        def close(self):
            self.file.close()

    (tmp_path / "numbers").write_text("\n".join(map(str, range(30))))
    assert_resumes_exactly(ReaderEnv).close()


class LevelEnv(ScriptedEnv):
    def __init__(self, first_level):
        self.level, self.position = LEVELS[first_level], START

    def advance(self, action):
        self.position = self.position + 1
        return self.level["reward"][0] + self.position[0]


def test_constants_that_attributes_referred_to_are_not_overwritten():
    stopped, resumed = start_env(lambda: LevelEnv(0)), start_env(lambda: LevelEnv(2))  # as unseeded resets choose
    run_steps(stopped, 3)
    restore_env(resumed, round_trip(capture_env(stopped)))
    assert run_steps(resumed, 3) == run_steps(stopped, 3)
    assert [level["reward"] for level in LEVELS] == [[1.0], [2.0], [3.0]] and not START.any()


@dataclasses.dataclass
class Curriculum:
    level: int = 0


class CurriculumEnv(ScriptedEnv):
    def __init__(self, curriculum):
        self.curriculum = curriculum

    def advance(self, action):
        return self.curriculum.level


@pytest.mark.filterwarnings("ignore:.*made no update")
def test_script_object_stays_shared(tmp_path):
    def train(steps):
        def raise_level(*_):
            curriculum.level += 1
            return True

        curriculum = Curriculum()
        model = DQN2015("MlpPolicy", CurriculumEnv(curriculum), learning_starts=100, buffer_size=100, seed=0)
        model.learn(steps, [ConvertCallback(raise_level), Checkpointer(tmp_path)])
        return model.replay_buffer.next_observations[:steps].ravel().tolist()

    train(8)
    assert train(16) == list(range(16))


def test_attribute_added_by_newer_class_is_kept():
    stopped = start_env(ClockEnv)
    newer = ClockEnv()
    newer.added_later = 1
    restore_env(start_env(lambda: newer), round_trip(capture_env(stopped)))
    assert newer.added_later == 1


class GlobalGeneratorEnv(ArrayViewEnv):
    def reset(self, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed)

    def advance(self, action):
        return super().advance(action) + np.random.rand()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_subprocess_envs_resume_exactly_with_their_logs(tmp_path):
    def make_env():
        factories = [lambda name=name: Monitor(GlobalGeneratorEnv(), str(tmp_path / name)) for name in "ab"]
        return VecNormalize(SubprocVecEnv(factories, start_method="fork"))

    assert_resumes_exactly(make_env).close()
    assert (
        len((tmp_path / "b.monitor.csv").read_text().splitlines()) == 2 + 2
    )  # the header, and two complete episodes of 7 steps


class SocketEnv(ArrayViewEnv):
    def __init__(self):
        super().__init__()
        self.connection = {"socket": socket.socket()}  # never connected

    def close(self):
        self.connection["socket"].close()


def test_restoration_skips_only_uncapturable_layers():
    class SharingWrapper(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.state = env.unwrapped.state

    stopped, resumed = (
        start_env(lambda: VecNormalize(DummyVecEnv([lambda: SharingWrapper(Monitor(SocketEnv()))]))) for _ in range(2)
    )
    run_steps(stopped, 10)
    state = round_trip(capture_env(stopped))
    restore_env(resumed, state)
    assert state["missed"] == ["SocketEnv.connection"]
    assert resumed.get_attr("step_count") == [0] and not resumed.envs[0].unwrapped.state.any()
    assert resumed.envs[0].state is resumed.envs[0].unwrapped.state
    assert resumed.obs_rms.mean == stopped.obs_rms.mean != 0 and resumed.get_attr("episode_lengths") == [[7]]
    stopped.close(), resumed.close()


def make_held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


@pytest.mark.parametrize(
    "make_value", [make_held_lock, lambda: (step for step in range(3)), lambda: itertools.cycle("ab")]
)
def test_uncapturable_attribute_is_named(make_value):
    env = start_env(ClockEnv)
    env.set_attr("source", [make_value()])
    assert capture_env(env)["missed"] == ["ClockEnv.source"]


def test_prepare_env_does_not_modify_env():
    stopped, resumed, fresh = (start_env(LibraryTypesEnv) for _ in range(3))
    run_steps(stopped, 5)
    prepare_env(resumed, round_trip(capture_env(stopped)))
    assert run_steps(resumed, 5) == run_steps(fresh, 5)


def test_other_wrappers_are_rejected():
    state = capture_env(start_env(lambda: Monitor(ClockEnv())))
    with pytest.raises(InputError, match=r"other envs or wrappers.*Monitor"):
        prepare_env(start_env(ClockEnv), state)


class CountingAtari(Atari2013):
    def step(self, action):
        self.counts = getattr(self, "counts", collections.Counter()) + collections.Counter([int(action)])
        observation, reward, *rest = super().step(action)
        return observation, reward + self.counts[0], *rest


def test_atari_wrapper_subclass_attributes_resume():
    assert_resumes_exactly(lambda: CountingAtari(gym.make("ALE/Breakout-v5"), sticky_actions=0.25), step_count=30)


def test_stored_state_is_independent_of_attribute_names():
    class RenamedMaze(Maze):
        saved_fields = {"position": "agent_cell"}  # noqa: RUF012

    RenamedMaze.__name__ = "maze"
    RenamedMaze.agent_cell = None
    stopped, resumed = start_env(Maze), start_env(RenamedMaze)
    stopped.set_attr("position", (3, 0))
    restore_env(resumed, round_trip(capture_env(stopped)))
    assert resumed.envs[0].agent_cell == (3, 0)


@pytest.mark.parametrize(
    "fields, message", [({"lap": "goal_reward"}, "lacks the field 'lap'"), (None, "unknown field")]
)
def test_missing_or_unknown_field_is_rejected(fields, message, monkeypatch):
    env = start_env(Maze)
    state = round_trip(capture_env(env))
    monkeypatch.setattr(Maze, "saved_fields", Maze.saved_fields | fields if fields else {"position": "position"})
    with pytest.raises(InputError, match=message):
        prepare_env(env, state)


def test_screens_of_another_shape_are_rejected():
    stored, live = (FramePreprocessor((16, 16), (4, 4), slice(None), count) for count in (1, 2))
    with pytest.raises(InputError, match="screens has the shape"):
        live.validate_state(stored.capture_state())


def test_atari_state_is_small():
    state = capture_env(start_env(lambda: NatureAtari(gym.make("ALE/Pong-v5"))))["graph"]
    assert len(state["pickle"]) + sum(map(len, state["buffers"])) < 500_000


class Tile:
    pass


WALL, WATER, NOTHING = Tile(), Tile(), object()
TILE_REWARDS = {WALL: 1.0, WATER: 2.0, NOTHING: 3.0}


def test_module_constants_keep_their_identity():
    class TileEnv(ScriptedEnv):
        tile = WALL

        def advance(self, action):
            reward, self.tile = TILE_REWARDS[self.tile], [WATER, NOTHING][action]
            self.level = LEVELS[action]
            return reward

    level = assert_resumes_exactly(TileEnv).envs[0].level
    assert any(level is constant for constant in LEVELS)


def test_shared_env_state_resumes(monkeypatch):
    class VisitEnv(ScriptedEnv):
        def advance(self, action):
            self.visits[action] += 1
            return self.visits[0] + GENERATOR.random()

    def make_env():
        monkeypatch.setitem(globals(), "GENERATOR", np.random.default_rng(0))
        VisitEnv.visits = [0, 0]
        return VisitEnv()

    assert_resumes_exactly(make_env)


class TradingEnv(ScriptedEnv):
    def __init__(self):
        days = pd.date_range("2020-01-01", periods=30, tz="UTC")
        self.prices = pd.DataFrame({"close": np.arange(30.0), "symbol": "A"}, days)
        self.holdings, self.today = pd.DataFrame({"count": [0, 0], "kind": ["a", None]}), days[0]
        self.row, self.box = self.prices.iloc[0], pygame.Rect(0, 0, 2, 2)

    def advance(self, action):
        previous, self.today = self.row["close"], self.today + pd.Timedelta(days=1)
        self.row = self.prices.loc[self.today]
        self.holdings.loc[action, "count"] += 1
        self.box.x += action
        return previous + self.row["close"] * self.holdings["count"][0] + self.box.right


def test_third_party_values_resume_without_trust():
    assert_resumes_exactly(TradingEnv)


def test_view_into_uncapturable_env_is_not_restored():
    def make_env():
        wrapper = gym.Wrapper(SocketEnv())
        wrapper.view = wrapper.unwrapped.state[:]
        return wrapper

    stopped, resumed = start_env(make_env), start_env(make_env)
    run_steps(stopped, 3)
    restore_env(resumed, round_trip(capture_env(stopped)))
    assert not resumed.envs[0].unwrapped.state.any()
    stopped.close(), resumed.close()


def test_failing_get_state_is_reported():
    env = start_env(StateMethodsEnv)
    del env.envs[0].count
    (name,) = capture_env(env)["missed"]
    assert name.startswith("StateMethodsEnv.get_state() (AttributeError")


def test_long_list_items_stay_shared():
    class LongListEnv(ScriptedEnv):
        def __init__(self):
            self.rows = [{"count": 0} for _ in range(1500)] * 2
            self.first = self.rows[0]

        def advance(self, action):
            self.first["count"] += 1
            self.rows[1]["count"] += 100
            return self.rows[0]["count"] + self.rows[1501]["count"]

    assert_resumes_exactly(LongListEnv)


def test_state_of_another_mujoco_version_is_restored(monkeypatch):
    stopped, resumed = (start_env(lambda: gym.make("InvertedPendulum-v5")) for _ in range(2))
    run_steps(stopped, 2)
    stopped.envs[0].unwrapped.model.bvh_depth[:] += 1  # an internal array that the versions compute differently
    state = round_trip(capture_env(stopped))
    monkeypatch.setattr("mujoco.__version__", "99.0.0")
    restore_env(resumed, state)
    assert run_steps(resumed, 3) == run_steps(stopped, 3)
