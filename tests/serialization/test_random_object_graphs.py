"""Envs whose state is a random graph of ordinary Python objects, and whose steps also change the graph's edges."""

import collections
import dataclasses
import enum
import functools
import random
import threading
import types
import zlib

import gymnasium as gym
import numpy as np
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.serialization.state_checks import ScriptedEnv, assert_resumes_exactly

ATTRIBUTE_NAMES = ["clock", "screen", "model", "data", "env", "envs", "window", "ale", "_camera", "surf", "venv"]
Pair = collections.namedtuple("Pair", "count child")
Phase = enum.Enum("Phase", "DAY NIGHT DUSK")


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int
    child: object


@dataclasses.dataclass(frozen=True)
class Cell:
    row: int


class Helper:
    def __init__(self, child):
        self.count, self.child = 0, child

    def increment(self, amount=1):
        self.count += amount
        return self.count


def make_counter(child):
    count = 0

    def increment():
        nonlocal count
        count += 1
        return count + (child is None)

    return increment


def make_view(child):
    """Return a view of ``child`` if it is a tensor or a float array, and otherwise of a new array."""
    if isinstance(child, th.Tensor):
        return child.detach().numpy()[::-1]
    is_numeric = isinstance(child, np.ndarray) and child.dtype.kind == "f"
    return (child if is_numeric else np.arange(6.0).reshape(2, 3)).T[-2:]


def make_module(_child):
    module = th.nn.Sequential(th.nn.Linear(2, 2), th.nn.BatchNorm1d(2))
    th.nn.init.constant_(module[0].weight, 0.5), th.nn.init.constant_(module[0].bias, 0.25)
    return module


BUILDERS = {
    "alias": lambda child: child,
    "list": lambda child: [0, child],
    "tuple": lambda child: (child, [0]),
    "named_tuple": lambda child: Pair([0], child),
    "dict": lambda child: {"count": 0, (1, 2): child},
    "ordered_dict": lambda child: collections.OrderedDict(count=0, child=child),
    "default_dict": lambda child: collections.defaultdict(int, count=0, child=child),
    "default_dict_of_lambda": lambda child: collections.defaultdict(lambda: [7], count=0, child=child),
    "counter": lambda _: collections.Counter(count=1),
    "deque": lambda child: collections.deque([0, child], maxlen=3),
    "set": lambda _: {Cell(0), frozenset([Cell(1)])},
    "enum": lambda _: [0, Phase.DAY],
    "slots": lambda child: Slotted(0, child),
    "namespace": lambda child: types.SimpleNamespace(count=0, child=child),
    "helper": Helper,
    "array": lambda _: np.arange(600.0).reshape(20, 30),
    "view": make_view,
    "structured": lambda _: np.zeros(3, [("id", "i2"), ("position", "f8", 2)]),
    "row": lambda child: child[1] if isinstance(child, np.ndarray) and child.dtype.names else np.zeros(2),
    "object_array": lambda child: np.fromiter([0, child], object),
    "tensor": lambda child: child[1:] if isinstance(child, th.Tensor) and len(child) > 1 else th.arange(4.0),
    "module": make_module,
    "python_generator": lambda _: random.Random(1),
    "numpy_generator": lambda _: np.random.Generator(np.random.Philox(2)),
    "legacy_generator": lambda _: np.random.RandomState(3),
    "torch_generator": lambda _: th.Generator().manual_seed(4),
    "space": lambda _: gym.spaces.Tuple([gym.spaces.Discrete(1000), gym.spaces.Box(0, 1)], seed=5),
    "closure": make_counter,
    "bound_method": lambda child: (child if isinstance(child, Helper) else Helper(child)).increment,
    "partial": lambda child: functools.partial(Helper(child).increment, amount=3),
    "lock": lambda _: threading.Lock(),
}


def mutate_graph(value, visited):
    """Modify each object reachable from ``value`` once. Return a string that encodes contents, types and aliasing."""
    if value is None or isinstance(value, int | float | Phase):
        return repr(value)
    if id(value) in visited:
        return f"@{visited[id(value)][0]}"
    visited[id(value)] = len(visited), value
    children = []
    match value:
        case gym.Env():
            children = [value.total_steps]
        case list() | collections.deque() | np.ndarray(dtype=np.dtypes.ObjectDType()):
            value[0] += 1
            if isinstance(value[-1], Phase):
                value[-1] = Phase(value[0] % 3 + 1)
            children = [*value, getattr(value, "maxlen", None)]
        case tuple():
            children = value
        case dict():
            value["count"] += 1
            value["count"] = value.pop("count")  # changes the order
            children = [*value.values(), getattr(value, "default_factory", None)]
        case set():
            value.add(Cell(len(value)))
            children = [len(value), Cell(0) in value, frozenset([Cell(1)]) in value]
        case Slotted() | Helper() | types.SimpleNamespace():
            value.count += 1
            children = [value.count, value.child]
        case np.ndarray() | np.void():
            numbers = value["position"] if value.dtype.names else value
            numbers += 0.1
            children = [float(numbers.sum())]
        case th.Tensor():
            children = [value.mul_(1.01).sum().item()]
        case th.nn.Module():
            value(th.eye(2)).square().sum().backward()
            value[0].weight.data += value[1].weight.grad + value[1].running_mean
            children = [value[0].weight.sum().item()]
        case random.Random():
            children = [value.gauss()]
        case np.random.Generator() | np.random.RandomState():
            children = [float(value.normal())]
        case th.Generator():
            children = [th.rand(1, generator=value).item()]
        case gym.Space():
            children = [float(np.sum(sample)) for sample in value.sample()]
        case threading.Lock():
            with value:
                children = [value.locked()]
        case _:
            children = [value()]
    return f"{type(value).__name__}({','.join([mutate_graph(child, visited) for child in children])})"


class GraphEnv(ScriptedEnv):
    def __init__(self, objects, edits):
        self.edits, self.total_steps = edits, 0
        vars(self).update(zip(ATTRIBUTE_NAMES, objects, strict=False))

    def advance(self, action):
        self.total_steps += 1
        for step, kind, source, target in self.edits:
            if step == self.total_steps and kind is None:
                vars(self).pop(target, None)
            elif step == self.total_steps:
                setattr(self, target, BUILDERS[kind](vars(self).get(source, self)))
        visited = {}
        descriptions = [mutate_graph(vars(self).get(name), visited) for name in ATTRIBUTE_NAMES]
        return zlib.crc32(repr(descriptions).encode()) + action


class GraphWrapper(gym.ObservationWrapper):
    def __init__(self, env, shared):
        super().__init__(env)
        self.clock = shared

    def observation(self, observation):
        return observation + zlib.crc32(mutate_graph(self.clock, {}).encode())


def build_envs(nodes, edits):
    """Build two wrapped envs that share objects with each other and with their wrappers."""
    objects = [[0, None]]
    for kind, source in nodes:
        objects.append(BUILDERS[kind](objects[source % len(objects)]))
    objects[0][1] = objects[-1]  # closes cycles
    envs = [GraphEnv(objects[::-1], edits), GraphEnv(objects[::2], edits[::2])]
    return DummyVecEnv([functools.partial(GraphWrapper, env, objects[-1]) for env in envs])


kinds, names = st.sampled_from(sorted(BUILDERS)), st.sampled_from(ATTRIBUTE_NAMES)


@given(
    st.lists(st.tuples(kinds, st.integers(-2, 9)), min_size=3, max_size=10),
    st.lists(st.tuples(st.integers(1, 8), st.none() | kinds, names, names), min_size=2, max_size=8),
)
def test_random_object_graph_resumes_bitwise(nodes, edits):
    assert_resumes_exactly(lambda: build_envs(nodes, edits), step_count=5)


def test_each_object_kind_resumes_bitwise():
    for kind in BUILDERS:
        edits = [(2, kind, "clock", "venv"), (3, "view", "venv", "surf"), (3, "row", "venv", "ale")]
        assert_resumes_exactly(lambda kind=kind, edits=edits: build_envs([(kind, 0), (kind, 1)], edits), step_count=4)
