"""Each test forges a state by capturing an env with an injected payload. Restoring it must not run the payload."""

import collections
import functools
import os
import pickle
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_paper_algos.errors import InputError, TrustError
from sb3_paper_algos.serialization.env_state import capture_env, prepare_env, restore_env
from sb3_paper_algos.serialization.object_graph import Root, capture_graph, prepare_graph
from tests.serialization.state_checks import ScriptedEnv, assert_resumes_exactly, round_trip, run_steps, start_env


@pytest.fixture(autouse=True)
def marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "marker"


def write_marker(*_):
    Path("marker").touch()
    return 0


class CallingEnv(ScriptedEnv):
    def __init__(self):
        self.hook, self.table = len, collections.defaultdict(int)

    def advance(self, action):
        return (self.hook("marker") or 0) + self.table[self.step_count]

    def unused_method(self, _):
        Path("marker").touch()


class CallableMarker:
    __call__ = write_marker


class HashedMarker:
    __hash__ = write_marker


class FinalizedMarker:
    def __del__(self):
        if self.is_armed:
            write_marker()


class RestoredMarker:
    __setstate__ = __setattr__ = __init__ = write_marker


class NativeMarker(Exception):
    def __reduce__(self):
        return write_marker, ()


def make_finalized_marker():
    instance = FinalizedMarker()
    instance.is_armed = False
    return instance


GLOBAL_MARKER, UNRELATED_GLOBAL = CallableMarker(), []
PAYLOADS = {
    "builtin": lambda env: {"hook": os.mkdir},
    "function": lambda env: {"hook": write_marker},
    "lambda": lambda env: {"hook": lambda path: Path(path).touch()},
    "partial": lambda env: {"hook": functools.partial(open, mode="w")},
    "library_method": lambda env: {"hook": Path("marker").write_text},
    "native_method": lambda env: {"hook": np.zeros(1).tofile},
    "own_method": lambda env: {"hook": env.unused_method},
    "class": lambda env: {"hook": RestoredMarker},
    "module": lambda env: {"hook": os},
    "callable_instance": lambda env: {"hook": CallableMarker()},
    "global_instance": lambda env: {"hook": GLOBAL_MARKER},
    "shadowed_step": lambda env: {"step": write_marker},
    "default_factory": lambda env: {"table": collections.defaultdict(write_marker)},
    "hashed_key": lambda env: {"table": {HashedMarker(): 0}},
    "finalizer": lambda env: {"extra": make_finalized_marker()},
    "library_instance": lambda env: {"extra": tempfile._RandomNameSequence()},
    "native_pickle": lambda env: {"extra": NativeMarker()},
}


@pytest.mark.parametrize("payload_name", PAYLOADS)
def test_injected_code_is_rejected(payload_name, marker):
    forged, target = start_env(CallingEnv), start_env(CallingEnv)
    vars(forged.envs[0]).update(PAYLOADS[payload_name](forged.envs[0]))
    state = round_trip(capture_env(forged))
    marker.unlink(missing_ok=True)
    with pytest.raises(TrustError):
        restore_env(target, state)
    run_steps(target, 2)
    assert not marker.exists()


def test_instance_rebuild_calls_no_methods(marker):
    forged, target = start_env(CallingEnv), start_env(CallingEnv)
    forged.envs[0].extra = object.__new__(RestoredMarker)
    vars(forged.envs[0].extra)["count"] = 3
    restore_env(target, round_trip(capture_env(forged)))
    assert target.envs[0].extra.count == 3 and not marker.exists()


def test_unreferenced_global_is_not_overwritten():
    forged, target = start_env(CallingEnv), start_env(CallingEnv)
    forged.envs[0].extra = UNRELATED_GLOBAL
    UNRELATED_GLOBAL.append("injected")
    state = round_trip(capture_env(forged))
    UNRELATED_GLOBAL.clear()
    restore_env(target, state)
    assert target.envs[0].extra == ["injected"] and not UNRELATED_GLOBAL


def test_pickle_with_global_reference_is_rejected(marker):
    env = start_env(CallingEnv)
    state = capture_env(env)
    state["graph"]["pickle"] = pickle.dumps(NativeMarker())
    with pytest.raises(InputError, match="write_marker"):
        prepare_env(env, state, trust=True)
    assert not marker.exists()


def test_named_module_is_not_imported(marker, monkeypatch):
    (marker.parent / "injected_module.py").write_text("open('marker', 'w').close()\nclass Payload: ...")
    monkeypatch.syspath_prepend(marker.parent)
    forged = CallingEnv()
    forged.extra = type("Payload", (), {"__module__": "injected_module"})()
    state = capture_graph({"env": Root(forged)})
    state["pickle"] = state["pickle"].replace(b"Payload", b"Unknown")
    with pytest.raises(InputError, match=r"injected_module\.Unknown"):
        prepare_graph({"env": Root(CallingEnv())}, state)
    assert not marker.exists()


def test_assigned_function_resumes_with_trust():
    def assign_hook(env, offset=5):
        env.set_attr("hook", lambda text: len(text) + offset)

    assert_resumes_exactly(CallingEnv, before_capture=assign_hook, trust=True)


def test_out_of_bounds_array_is_rejected():
    forged = CallingEnv()
    forged.extra = np.zeros(1000)
    state = capture_graph({"env": Root(forged)})
    state["buffers"] = [buffer[:8] for buffer in state["buffers"]]
    with pytest.raises(InputError, match="invalid"):
        prepare_graph({"env": Root(CallingEnv())}, state)


def test_changed_mujoco_indices_need_trust():
    forged, target = (start_env(lambda: gym.make("InvertedPendulum-v5")) for _ in range(2))
    forged.envs[0].unwrapped.model.geom_bodyid[0] = 10**6
    with pytest.raises(TrustError, match="MuJoCo"):
        prepare_env(target, capture_env(forged))
