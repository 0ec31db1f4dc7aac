"""The state of a whole VecEnv: its layers, each env's wrappers, and the simulators under them."""

import operator
import random
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.env_layers import (
    TRACKER_ATTRIBUTE,
    collect_shared_state,
    list_layer_names,
    list_layers,
    make_root,
)
from sb3_paper_algos.serialization.object_graph import Origins, Root, capture_graph, prepare_graph
from sb3_paper_algos.serialization.object_graph.variables import ScalarVariables
from sb3_paper_algos.stateful import check_field_names


class _EnvTracker:
    """The layers of one process, with their objects as of the start of training."""

    def __init__(self, env: VecEnv | gym.Env, **other_roots: Any) -> None:
        other_roots["shared"] = collect_shared_state(list_layers(env))
        self._env, self._other_roots = env, {name: Root(root) for name, root in other_roots.items()}
        self._origins = Origins(self._get_roots())
        self._variables = ScalarVariables(self._origins)

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the env gets its own tracker

    def _get_roots(self, use_state_methods: bool = True) -> dict[str, Root]:
        layers = enumerate(list_layers(self._env))
        return {str(index): make_root(layer, use_state_methods) for index, layer in layers} | self._other_roots

    def capture_layers(self) -> dict[str, Any]:
        graph = capture_graph(self._get_roots(), origins=self._origins, is_atomic=True)
        graph["missed"] += self._variables.list_changed()
        return {"layers": list_layer_names(self._env), "graph": graph}

    def prepare_layers(self, state: dict[str, Any], trust: bool) -> Callable[[], None]:
        names = list_layer_names(self._env)
        if names != state["layers"]:
            stored_names, current_names = (
                ", ".join(dict.fromkeys(map(str, layers))) for layers in (state["layers"], names)
            )
            raise InputError(
                f"the checkpoint was made with other envs or wrappers: {len(state['layers'])} layers ({stored_names}), "
                f"not {len(names)} ({current_names})"
            )
        roots = self._get_roots(use_state_methods="patches" not in state["graph"])
        return prepare_graph(roots, state["graph"], trust=trust, origins=self._origins)


class _WorkerHandler:
    """Runs in a ``SubprocVecEnv`` worker, as an attribute of its env that ``env_method`` calls.

    It also captures the global random generators and the monitor logs of that process.
    """

    _tracker: _EnvTracker
    _restore: Callable[[], None]

    def __call__(self, command: str, *arguments: Any) -> tuple[Any, Exception | None]:
        try:
            if command == "track":
                # The worker passes no reference to the env, which is a local variable of the calling frame.
                candidates = [value for value in sys._getframe(1).f_locals.values() if isinstance(value, gym.Env)]
                arguments = (next(env for env in candidates if vars(env).get(TRACKER_ATTRIBUTE) is self),)
            return getattr(self, f"{command}_env")(*arguments), None
        except InputError as error:  # raising it would terminate the worker
            return None, error
        except Exception as error:
            return None, RuntimeError(f"{type(error).__name__} in a SubprocVecEnv worker: {error}")

    def track_env(self, env: gym.Env) -> None:
        python, numpy = (operator.attrgetter("__self__")(method) for method in (random.random, np.random.rand))
        generators = SimpleNamespace(python=python, numpy=numpy, torch=th.default_generator)
        self._env, self._tracker = env, _EnvTracker(env, global_generators=generators)
        writers = [layer.results_writer for layer in list_layers(env) if isinstance(layer, Monitor)]
        self._logs: list[Any] = [writer.file_handler for writer in writers if writer is not None]

    def map_env(self, function: Callable[[gym.Env], Any]) -> Any:
        return function(self._env)

    def capture_env(self) -> dict[str, Any]:
        return self._tracker.capture_layers() | {"logs": list(map(read_log_file, self._logs))}

    def prepare_env(self, state: dict[str, Any], trust: bool) -> None:
        check_field_names(state, ["layers", "graph", "logs"])
        self._restore, self._log_contents = self._tracker.prepare_layers(state, trust), list(map(bytes, state["logs"]))

    def restore_env(self) -> None:
        self._restore()
        for log, content in zip(self._logs, self._log_contents, strict=False):
            rewrite_log_file(log, content)
        del self._restore, self._log_contents


def read_log_file(stream: TextIO) -> bytes:
    """Return the content of a log file that is open for writing."""
    stream.flush()
    return Path(stream.name).read_bytes()


def rewrite_log_file(stream: TextIO, content: bytes) -> None:
    """Replace the content of a log file that is open for writing. Later writes append to ``content``."""
    stream.seek(0)
    stream.truncate()
    stream.buffer.write(content)
    stream.flush()


def _count_workers(env: VecEnv) -> int:
    return env.num_envs if isinstance(env.unwrapped, SubprocVecEnv) else 0


def _call_workers(env: VecEnv, command: str, *arguments: Any, index: int | None = None) -> list[Any]:
    if not _count_workers(env):
        return []
    replies = env.unwrapped.env_method(TRACKER_ATTRIBUTE, command, *arguments, indices=index)
    for _, error in replies:
        if error is not None:
            raise error
    return [result for result, _ in replies]


def _get_tracker(env: VecEnv) -> _EnvTracker:
    if vars(env).get(TRACKER_ATTRIBUTE) is None:
        tracker = _EnvTracker(env)
        if _count_workers(env):
            env.unwrapped.set_attr(TRACKER_ATTRIBUTE, _WorkerHandler())
            _call_workers(env, "track")
        vars(env)[TRACKER_ATTRIBUTE] = tracker
    return vars(env)[TRACKER_ATTRIBUTE]


def track_env(env: VecEnv) -> None:
    """Record the env's objects. Call it at the start of training in every run; later calls do nothing."""
    _get_tracker(env)


def map_worker_envs(env: VecEnv, function: Callable[[gym.Env], Any]) -> list[Any]:
    """Apply an importable ``function`` to each ``SubprocVecEnv`` worker's env. Returns [] for any other VecEnv."""
    track_env(env)
    return _call_workers(env, "map", function)


def capture_env(env: VecEnv) -> dict[str, Any]:
    """Return the state of ``env``. Its ``missed`` lists the uncapturable attributes; with none, a resume is exact.

    A layer with a missed attribute is omitted entirely. After restoring the others, the caller starts new episodes.
    """
    state, workers = _get_tracker(env).capture_layers(), _call_workers(env, "capture")
    missed = [name for process in (state, *workers) for name in process["graph"]["missed"]]
    return state | {"workers": workers, "missed": list(dict.fromkeys(missed))}


def prepare_env(env: VecEnv, state: dict[str, Any], trust: bool = False) -> Callable[[], None]:
    """Validate a result of ``capture_env``, modifying nothing. Returns the function that restores it."""
    check_field_names(state, ["layers", "graph", "workers", "missed"])
    restore_layers, workers = _get_tracker(env).prepare_layers(state, trust), state["workers"]
    if len(workers) != _count_workers(env) and (workers or not state["missed"]):
        raise InputError(f"the checkpoint has {len(workers)} SubprocVecEnv workers; expected {_count_workers(env)}")
    for index, worker in enumerate(workers):
        _call_workers(env, "prepare", worker, trust, index=index)

    def restore_processes() -> None:
        restore_layers()
        if workers:
            _call_workers(env, "restore")

    return restore_processes


def restore_env(env: VecEnv, state: dict[str, Any], trust: bool = False) -> None:
    prepare_env(env, state, trust)()
