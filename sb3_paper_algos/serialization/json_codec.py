"""Python values to JSON and back, without pickle for built-in, NumPy, torch and allow-listed types."""

import base64
import enum
import io
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_paper_algos.errors import InputError, TrustError
from sb3_paper_algos.serialization import allow_list, moved_names
from sb3_paper_algos.serialization.size_limits import MAX_SPACE_ELEMENTS, check_array_size
from sb3_paper_algos.stateful import Stateful

FORMAT_VERSION = 2
PYTHON_VERSION = sysconfig.get_python_version()
KIND_KEY = ":kind:"
PICKLE_KEY = ":serialized:"  # SB3's own key
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_DEFAULT_FACTORIES: dict[str, type] = {"int": int, "float": float, "list": list, "dict": dict, "set": set}
_SPACES: dict[str, tuple[type, tuple[str, ...]]] = {
    "Box": (spaces.Box, ("low", "high", "shape", "dtype")),
    "Discrete": (spaces.Discrete, ("n", "start", "dtype")),
    "MultiDiscrete": (spaces.MultiDiscrete, ("nvec", "dtype", "start")),
    "MultiBinary": (spaces.MultiBinary, ("n",)),
}
_SPACE_NAMES = {cls: name for name, (cls, _) in _SPACES.items()}
_CONTAINER_NAMES = {cls: name for name, cls in (_SEQUENCES | _MAPPINGS).items()}
_FACTORY_NAMES: dict[Any, str] = {cls: name for name, cls in _DEFAULT_FACTORIES.items()}
# Allow-listed classes whose attributes fully describe an instance.
_RECORDS = (ActionNoise, ConstantSchedule, FloatSchedule, LinearSchedule)


def check_format(version: Any) -> None:
    """Raise ``InputError`` unless ``version`` is the current format or one that ``migrations`` converts."""
    if type(version) is not int or version < 1:
        raise InputError(f"invalid format version {version!r}; expected an integer from 1 to {FORMAT_VERSION}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"written in format {version} by a newer sb3-paper-algos; this one reads up to format {FORMAT_VERSION}"
        )


def needs_pickle(value: Any) -> bool:
    """Whether encoding ``value`` would pickle a part of it."""
    return contains_pickle(Encoder(lambda _: None, lambda _: b"").encode(value))


def contains_pickle(tree: Any) -> bool:
    """Whether decoding the encoded ``tree`` needs trust."""
    if isinstance(tree, dict):
        return PICKLE_KEY in tree or any(map(contains_pickle, tree.values()))
    return isinstance(tree, list) and any(map(contains_pickle, tree))


class Encoder:
    """Converts a Python value to a JSON-compatible tree.

    :param put_array: Stores an array externally and returns a JSON value that refers to it.
    :param dump: Pickles a value that has no type tag.
    """

    def __init__(
        self, put_array: Callable[[np.ndarray], Any], dump: Callable[[Any], bytes] = cloudpickle.dumps
    ) -> None:
        self._put_array, self._dump = put_array, dump

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [self.encode(item) for item in value]
        if type(value) is dict and all(type(key) is str and key not in (KIND_KEY, PICKLE_KEY) for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject and value.dtype.names is None:
            return {KIND_KEY: "array", "value": self._put_array(value)}
        split = _split_builtin(value) or _split_numpy(value) or _split_torch(value) or _split_object(value)
        if split is None:
            return {":type:": str(type(value)), PICKLE_KEY: base64.b64encode(self._dump(value)).decode()}
        return {KIND_KEY: split[0], "value": self.encode(split[1])}


# Each `_split_*` returns a type tag and the simpler values that make up `value`, or None for any other type.
TaggedValue = tuple[str, Any] | None


def _split_builtin(value: Any) -> TaggedValue:
    cls = type(value)
    if cls in _CONTAINER_NAMES:
        return _CONTAINER_NAMES[cls], list(map(list, value.items())) if isinstance(value, dict) else list(value)
    if cls is defaultdict and isinstance(value.default_factory, type) and value.default_factory in _FACTORY_NAMES:
        return "defaultdict", [_FACTORY_NAMES[value.default_factory], dict(value)]
    if cls is deque:
        return "deque", [list(value), value.maxlen]
    if cls is bytes:
        return "bytes", np.frombuffer(value, np.uint8)
    if cls is complex:
        return "complex", [value.real, value.imag]
    if isinstance(value, Path):
        return "path", str(value)
    return None


def _split_numpy(value: Any) -> TaggedValue:
    if type(value) is np.ndarray and value.dtype.names is None:
        return "objects", [value.shape, value.ravel().tolist()]
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return "structured_array", [value.dtype, value.shape, value.tobytes()]
    if isinstance(value, np.generic):
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return "scalar", [value.dtype.name, value.item()]
        return "array_item", np.asarray(value)
    if isinstance(value, np.dtype):
        return "dtype", np.lib.format.dtype_to_descr(value)
    if isinstance(value, type) and value in np.sctypeDict.values():
        return "scalar_type", np.dtype(value).char
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return "generator", value.bit_generator.state
    return None


def _split_torch(value: Any) -> TaggedValue:
    if type(value) is th.device:
        return "device", str(value)
    if type(value) not in (th.Tensor, th.nn.Parameter) or value.layout is not th.strided:
        return None
    if type(value) is th.nn.Parameter:
        return "parameter", [value.detach(), value.requires_grad]
    if value.requires_grad:
        return "leaf_tensor", value.detach()
    if value.dtype is th.bfloat16:  # NumPy has no such type
        return "bfloat16_tensor", value.view(th.int16)
    return "tensor", value.numpy(force=True)


def _split_object(value: Any) -> TaggedValue:
    cls = type(value)
    if cls is TrainFreq:
        return "train_freq", [value.frequency, value.unit.value]
    if cls is getattr(sys.modules.get("rl_zoo3.utils"), "SimpleLinearSchedule", None):
        return "record", [LinearSchedule, vars(LinearSchedule(value.initial_value, 0.0, 1.0))]
    if cls is spaces.Dict:
        return "dict_space", list(value.spaces.items())
    if name := _SPACE_NAMES.get(cls):
        return "space", [name, {field: getattr(value, field) for field in _SPACES[name][1]}]
    if isinstance(value, type):
        return ("class", name) if (name := allow_list.get_public_name(value)) else None
    if isinstance(value, enum.Enum) and allow_list.get_public_name(cls):
        return "enum", [cls, value.name]
    if isinstance(value, _RECORDS) and allow_list.get_public_name(cls):
        return "record", [cls, value.capture_state() if isinstance(value, Stateful) else vars(value)]
    return None


class Decoder:
    """Converts the output of ``Encoder`` back to a Python value.

    :param get_array: The inverse of the encoder's ``put_array``.
    :param trust: Whether pickled values may be unpickled, which runs their code.
    :param python_version: The version that wrote them, such as ``3.14``.
    """

    def __init__(
        self, get_array: Callable[[Any], np.ndarray], trust: bool, python_version: str = PYTHON_VERSION
    ) -> None:
        self._get_array = get_array
        self._trust = trust
        self._python_version = python_version

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        if PICKLE_KEY in tree:
            return self._unpickle(base64.b64decode(tree[PICKLE_KEY]), tree.get(":type:", "object"))
        if KIND_KEY not in tree:
            return {key: self.decode(item) for key, item in tree.items()}
        if tree[KIND_KEY] == "array":
            return self._get_array(tree["value"])
        return _join_value(tree[KIND_KEY], self.decode(tree["value"]))

    def _unpickle(self, pickled: bytes, kind: str) -> Any:
        # cloudpickle names this type where it stores bytecode, which crashes any other version of the interpreter.
        if self._python_version != PYTHON_VERSION and b"CodeType" in pickled:
            raise InputError(
                f"the value contains bytecode that Python {self._python_version} compiled, which Python "
                f"{PYTHON_VERSION} cannot run. Pass a replacement to `load` in custom_objects"
            )
        if not self._trust:
            raise TrustError(f"the value is a pickled {kind}, and unpickling runs its code")
        return moved_names.Unpickler(io.BytesIO(pickled)).load()


def _join_value(kind: str, content: Any) -> Any:
    """The inverse of the ``_split_*`` functions."""
    match kind, content:
        case _, pairs if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(pairs))
        case _, items if kind in _SEQUENCES:
            return _SEQUENCES[kind](items)
        case "defaultdict", [factory, items]:
            return defaultdict(_DEFAULT_FACTORIES[factory], items)
        case "deque", [items, maxlen]:
            return deque(items, maxlen)
        case "bytes", array:
            return array.tobytes()
        case "complex", [real, imaginary]:
            return complex(real, imaginary)
        case "path", text:
            return Path(text)
        case "objects", [shape, items]:
            return np.fromiter(items, object).reshape(shape)
        case "structured_array", [dtype, shape, buffer]:
            return np.frombuffer(buffer, dtype).reshape(shape).copy()
        case "scalar", [dtype, number] if np.dtype(dtype).kind in "biufc":
            return np.dtype(dtype).type(number)
        case "array_item", array:
            return array[()]
        case "dtype", description:
            return np.lib.format.descr_to_dtype(description)
        case "scalar_type", code:
            return np.dtype(code).type
        case "generator", state:
            generator = np.random.Generator(np.random.PCG64())
            generator.bit_generator.state = state
            return generator
        case "device", name:
            return th.device(name)
        case "tensor", array:
            return th.from_numpy(array)
        case "parameter", [tensor, requires_grad]:
            return th.nn.Parameter(tensor, requires_grad)
        case "leaf_tensor", tensor:
            return tensor.requires_grad_()
        case "bfloat16_tensor", tensor:
            return tensor.view(th.bfloat16)
    return _join_object(kind, content)


def _join_object(kind: str, content: Any) -> Any:
    match kind, content:
        case "train_freq", [frequency, unit]:
            return TrainFreq(frequency, TrainFrequencyUnit(unit))
        case "dict_space", pairs:
            return spaces.Dict(pairs)
        case "space", [name, fields] if name in _SPACES:
            check_array_size(fields.get("shape", ()), np.uint8, MAX_SPACE_ELEMENTS)  # `Box` broadcasts scalar bounds
            return _SPACES[name][0](**fields)
        case "class", name:
            return allow_list.resolve_name(name)
        case "enum", [cls, name] if issubclass(cls, enum.Enum):
            return cls[name]
        case "record", [cls, attributes] if issubclass(cls, _RECORDS):
            record = object.__new__(cls)
            if isinstance(record, Stateful):
                record.validate_state(attributes)
                record.restore_state(attributes)
            else:
                vars(record).update(attributes)
            return record
    raise InputError(f"unknown or malformed serialized type tag {KIND_KEY}={kind!r}")
