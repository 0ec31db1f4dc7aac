"""A partial state: plain values to merge into live objects. Migrations produce it from files that hold no graph."""

import random
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th
from ale_py import ALEInterface, ALEState

from sb3_paper_algos.serialization.object_graph.graph import Root
from sb3_paper_algos.serialization.object_graph.instances import has_state_methods
from sb3_paper_algos.serialization.object_graph.native import prepare_mujoco
from sb3_paper_algos.serialization.object_graph.nodes import Action, is_loaded_subclass
from sb3_paper_algos.serialization.object_graph.values import prepare_generator

PART = ":part:"  # the key of a patch for the live member, as opposed to a value that replaces it
DECLARED = ":declared:"  # the key of a ``Stateful`` object's fields


def prepare_patches(roots: Mapping[str, Root], patches: Mapping[str, Any]) -> list[Action]:
    actions: list[Action] = []
    for name, patch in patches.items():
        instance, exclude, use_state_methods = roots[name]
        is_own_state = use_state_methods and has_state_methods(type(instance))
        actions += _prepare_patch(instance, patch) if is_own_state else _prepare_members(instance, patch, exclude)
    return actions


def _prepare_patch(target: Any, patch: Any) -> Iterator[Action]:
    if isinstance(target, np.random.Generator | random.Random):
        yield prepare_generator(None, getattr(target, "bit_generator", target), (patch,))
    elif isinstance(target, th.Tensor):
        stored = patch.to(target.device)
        yield (
            partial(target.data.copy_, stored)
            if target.shape == stored.shape
            else partial(setattr, target, "data", stored)
        )
    elif isinstance(target, ALEInterface):
        yield partial(target.restoreState, ALEState(patch))
    elif is_loaded_subclass(type(target), "mujoco.MjData"):
        mujoco = sys.modules["mujoco"]
        parts = mujoco.mjtState.mjSTATE_INTEGRATION
        physics = np.asarray(patch["physics"], float).reshape(mujoco.mj_stateSize(target.model, parts))
        yield partial(mujoco.mj_setState, target.model, target, physics, parts)
        yield prepare_mujoco(None, target, ((None, None), *patch.items()))
    elif has_state_methods(type(target)):
        yield partial(target.set_state, patch)
    else:
        yield from _prepare_members(target, patch)


def _prepare_members(target: Any, patch: Mapping[Any, Any], exclude: Collection[str] = ()) -> Iterator[Action]:
    container = target if isinstance(target, dict | list | tuple) else vars(target)
    members = container if isinstance(container, dict) else dict(enumerate(container))
    for name, value in patch.items():
        live = members.get(name)
        if name in exclude:
            continue
        if name == DECLARED:
            target.validate_state(value)
            yield partial(target.restore_state, value)
        elif isinstance(value, dict) and PART in value:
            yield from () if live is None else _prepare_patch(live, value[PART])
        elif isinstance(value, np.random.Generator) and isinstance(live, np.random.Generator):
            yield from _prepare_patch(live, value.bit_generator.state)  # other objects may hold the same generator
        elif _is_shared_array(live, members) and np.shape(value) == live.shape:  # type: ignore[union-attr]
            yield partial(np.copyto, live, np.asarray(value, live.dtype))  # type: ignore[union-attr, arg-type]
        elif isinstance(container, dict) or (isinstance(container, list) and name in members):
            yield partial(container.__setitem__, name, value)


def _is_shared_array(value: Any, members: Mapping[Any, Any]) -> bool:
    """Whether it is a view of another member, or the reverse. A patch does not record views."""
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return False
    arrays = [member for member in members.values() if isinstance(member, np.ndarray) and member is not value]
    return any(np.may_share_memory(value, array) for array in arrays)
