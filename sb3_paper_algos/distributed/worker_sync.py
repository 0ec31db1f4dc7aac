"""Sends a user's changes to a model, made before or during ``learn``, to its copies in the worker processes."""

import io
import numbers
import pickle
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType, NoneType
from typing import Any

import cloudpickle
import torch as th
from torch import nn

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.kernels.torch_internals import (
    GLOBAL_HOOK_MODULES,
    TENSOR_HOOK_TABLES,
    get_write_count,
    list_global_hook_tables,
)
from sb3_paper_algos.settings import get_init_parameters
from sb3_paper_algos.tracing.traceable import is_user_callable

# Attributes and parameter group keys whose values differ between the parent and its workers.
_PROCESS_LOCAL_NAMES = frozenset(
    {"env", "policy", "seed", "device", "verbose", "tensorboard_log", "ray_address", "held_out_states"}
    | {"n_workers", "n_actors", "n_learners", "replay", "params", "step", "lr"}
)
_TENSOR_ATTRIBUTES = ("requires_grad", *TENSOR_HOOK_TABLES)
_INSTALLED_CODE_PATHS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def list_shared_tensors(model: Any) -> list[th.Tensor]:
    """The parameters of the online and target networks, followed by the optimizer's statistics."""
    return [*model.policy.parameters(), *model.policy.optimizer.list_statistics()]


def _list_targets(model: Any) -> list[Any]:
    """The objects that a change can apply to. They have the same order in the parent and in a worker."""
    policy, optimizer = model.policy, model.policy.optimizer
    return [model, *policy.modules(), *policy.parameters(), optimizer, *optimizer.param_groups, *GLOBAL_HOOK_MODULES]


def _list_method_patches(model: Any) -> list[tuple[type, str, FunctionType]]:
    """The user's functions that are methods of the targets' classes, but were defined outside the class body."""
    classes = dict.fromkeys(base for cls in dict.fromkeys(map(type, _list_targets(model))) for base in cls.__mro__)
    return [
        (cls, name, member)
        for cls in classes
        for name, member in vars(cls).items()
        if type(member) is FunctionType
        and not member.__code__.co_qualname.startswith(f"{cls.__qualname__}.")
        and not member.__code__.co_filename.startswith(_INSTALLED_CODE_PATHS)  # a library's decorator
        and is_user_callable(member)
    ]


def _read_values(target: Any, model: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(target, th.Tensor):
        yield from ((name, getattr(target, name)) for name in _TENSOR_ATTRIBUTES)
    elif isinstance(target, dict):
        yield from (item for item in target.items() if item[0] not in _PROCESS_LOCAL_NAMES)
    elif isinstance(target, ModuleType):
        yield from list_global_hook_tables(target)
    elif target is model:
        names = get_init_parameters(type(model)).keys() | model.get_user_attributes() | {"lr_schedule"}
        # Sorting puts `lr_schedule` after `learning_rate`, whose assignment replaces it.
        yield from ((name, vars(model)[name]) for name in sorted((names - _PROCESS_LOCAL_NAMES) & vars(model).keys()))
    else:
        # A tuple on an optimizer is a cache. Its hyperparameters are in the parameter groups.
        value_types: tuple[type, ...] = (numbers.Number, str, NoneType)
        value_types += () if isinstance(target, th.optim.Optimizer) else (tuple,)
        for name, value in vars(target).items():
            is_method = callable(value) and callable(getattr(type(target), name, None))
            if is_method or "_hooks" in name or isinstance(value, value_types):
                yield name, value


def _is_same(previous: Any, value: Any) -> bool:
    if isinstance(previous, dict) and isinstance(value, dict):
        return previous.keys() == value.keys() and all(previous[key] is value[key] for key in value)
    return previous is value


class _Pickler(cloudpickle.Pickler):
    """:param references: Objects that the worker replaces with its own, such as the model of a bound method."""

    def __init__(self, stream: io.BytesIO, references: list[Any], optimizer: th.optim.Optimizer) -> None:
        super().__init__(stream)
        self._indices, self._optimizer = {id(target): index for index, target in enumerate(references)}, optimizer

    def persistent_id(self, value: Any) -> int | None:
        return self._indices.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if value is self._optimizer.state:  # its tensors are in shared memory, or on the shards
            scalars = {key: {k: v for k, v in state.items() if not th.is_tensor(v)} for key, state in value.items()}
            return defaultdict, (dict, scalars)
        if type(value) is nn.Parameter:
            return nn.Parameter, (value.detach(), value.requires_grad)
        if type(value) is th.Tensor and not value.is_cpu:
            return value.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _serialize_value(value: Any, references: list[Any], model: Any) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, references, model.policy.optimizer).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"a layer, hook, method or attribute cannot be sent to the workers ({error}); use n_workers=1"
        ) from error
    return stream.getvalue()


def _deserialize_value(message: bytes, references: list[Any]) -> Any:
    unpickler: Any = pickle.Unpickler(io.BytesIO(message))
    unpickler.persistent_load = references.__getitem__
    return unpickler.load()


def _copy_function(function: FunctionType) -> FunctionType:
    """A copy is pickled by value. After ``functools.wraps``, a reference would resolve to the unpatched method."""
    code, defaults = function.__code__, function.__defaults__
    return FunctionType(code, function.__globals__, None, defaults, function.__closure__, function.__kwdefaults__)


def serialize_policy(model: Any) -> bytes:
    """The input of :func:`install_policy`: the policy and the patched methods, which a new process would not import."""
    patches = [(cls, name, _copy_function(function)) for cls, name, function in _list_method_patches(model)]
    return _serialize_value((model.policy, patches), [model], model)


def install_policy(model: Any, message: bytes) -> None:
    """In a worker, replace the policy that was built from the settings with the parent's."""
    policy, patches = _deserialize_value(message, [model])
    for cls, name, function in patches:
        setattr(cls, name, function)
    model.policy = policy.to(model.device)


class ChangeTracker:
    """Detects the changes to the parent's ``model`` since its workers started."""

    def __init__(self, model: Any) -> None:
        self._model, self._targets, self._tensors = model, _list_targets(model), list_shared_tensors(model)
        self._structure = self._read_structure()
        self._values: dict[tuple[int, str], Any] = {}
        self.record_weight_checksums()

    def _read_structure(self) -> tuple[list, ...]:
        addresses = [tensor.data_ptr() for tensor in list_shared_tensors(self._model)]
        return list(map(id, _list_targets(self._model))), addresses, _list_method_patches(self._model)

    def has_new_structure(self) -> bool:
        """Whether a layer, a tensor's memory, the optimizer or a class's method was replaced."""
        return self._read_structure() != self._structure

    def serialize_changes(self, is_complete: bool = False) -> bytes | None:
        """The input of :func:`apply_changes`: the values that changed since the last call, or None if none did.

        :param is_complete: Include all values, for a new worker. A pickled policy lacks tensor and optimizer hooks.
        """
        changes = {
            (index, name): value
            for index, target in enumerate(self._targets)
            for name, value in _read_values(target, self._model)
            if is_complete or (index, name) not in self._values or not _is_same(self._values[index, name], value)
        }
        self._values |= {key: value.copy() if isinstance(value, dict) else value for key, value in changes.items()}
        return _serialize_value(changes, self._targets, self._model) if changes else None

    def record_weight_checksums(self) -> None:
        """Call it after copying the master weights into the parent's model."""
        self._checksums = self._compute_checksums()

    def get_written_indices(self) -> list[int]:
        """The indices in :func:`list_shared_tensors` of the parameters written since ``record_weight_checksums``."""
        pairs = zip(self._checksums, self._compute_checksums(), strict=True)
        return [index for index, (recorded, current) in enumerate(pairs) if recorded != current]

    def _compute_checksums(self) -> list[tuple[int, str]]:
        # A write through `.data` is not counted. Sums are compared as text, so that NaN equals NaN.
        parameters = [tensor for tensor in self._tensors if isinstance(tensor, nn.Parameter)]
        return [(get_write_count(tensor), float(tensor.detach().sum()).hex()) for tensor in parameters]


def apply_changes(model: Any, message: bytes) -> bool:
    """In a worker, apply the changes that ``ChangeTracker`` serialized. Returns whether any affects the policy."""
    targets = _list_targets(model)
    changes = _deserialize_value(message, targets)
    for (index, name), value in changes.items():
        target = targets[index]
        if isinstance(target, dict):
            target[name] = value
        elif isinstance(target, ModuleType) and isinstance(value, dict):  # in place: other modules import these tables
            vars(target)[name].clear()
            vars(target)[name].update(value)
        elif value is not None or getattr(target, name, None) is not None:
            setattr(target, name, value)
    return any(index for index, _ in changes)
