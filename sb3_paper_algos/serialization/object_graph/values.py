"""Node kinds for functions, random generators and the standard library's native types."""

import array
import ast
import collections
import copy
import datetime
import decimal
import enum
import fractions
import functools
import gc
import io
import itertools
import logging
import operator
import pathlib
import random
import re
import threading
import types
import uuid
import weakref
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_paper_algos.serialization.object_graph.instances import read_attributes
from sb3_paper_algos.serialization.object_graph.nodes import KINDS, Action, Binding, Description, Kind
from sb3_paper_algos.serialization.object_graph.symbols import find_loaded, get_code_name
from sb3_paper_algos.serialization.object_graph.user_code import get_name

_LOCK_TYPES: dict[str, Any] = {"lock": threading.Lock, "rlock": type(threading.RLock())}
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState)
_INERT_OWNERS = {list, dict, set, collections.deque, str, *_GENERATOR_TYPES, *_LOCK_TYPES.values()}
_SEQUENCE_ITERATORS = set(map(type, [iter([]), iter(()), iter(""), iter("é"), iter(range(0)), iter(np.zeros(0))]))
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_DATE_FIELDS, _TIME_FIELDS = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")


def _format_argument(value: Any) -> tuple[str]:
    return (str(value),)


def _create_seed_sequence(entropy: Any, spawn_key: tuple, pool_size: int, spawned: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned)


def _get_seed_arguments(sequence: Any) -> tuple:
    entropy = sequence.entropy if np.isscalar(sequence.entropy) else tuple(map(int, sequence.entropy))
    return entropy, tuple(sequence.spawn_key), sequence.pool_size, sequence.n_children_spawned


# Stored name -> type, the function that returns its arguments, and the function that builds it from them.
_VALUE_TYPES: dict[str, tuple[Any, Callable[[Any], tuple], Callable[..., Any]]] = {
    "complex": (complex, operator.attrgetter("real", "imag"), complex),
    "range": (range, operator.attrgetter("start", "stop", "step"), range),
    "slice": (slice, operator.attrgetter("start", "stop", "step"), slice),
    "ellipsis": (types.EllipsisType, lambda _: (), lambda: ...),
    "decimal": (decimal.Decimal, _format_argument, decimal.Decimal),
    "fraction": (fractions.Fraction, fractions.Fraction.as_integer_ratio, fractions.Fraction),
    "uuid": (uuid.UUID, _format_argument, uuid.UUID),
    "path": (type(pathlib.Path()), _format_argument, pathlib.Path),
    "pure_path": (type(pathlib.PurePath()), _format_argument, pathlib.PurePath),
    "pattern": (re.Pattern, operator.attrgetter("pattern", "flags"), re.compile),
    "date": (datetime.date, operator.attrgetter(*_DATE_FIELDS), datetime.date),
    "time": (datetime.time, operator.attrgetter(*_TIME_FIELDS), datetime.time),
    "datetime": (
        datetime.datetime,
        operator.attrgetter("fold", *_DATE_FIELDS, *_TIME_FIELDS),
        lambda fold, *fields: datetime.datetime(*fields, fold=fold),
    ),
    "timedelta": (datetime.timedelta, operator.attrgetter("days", "seconds", "microseconds"), datetime.timedelta),
    "timezone": (datetime.timezone, lambda zone: zone.__getinitargs__(), datetime.timezone),
    "zone": (zoneinfo.ZoneInfo, _format_argument, zoneinfo.ZoneInfo),
    "typed_array": (array.array, lambda values: (values.typecode, values.tobytes()), array.array),
    "count": (itertools.count, lambda count: ast.literal_eval(f"{repr(count)[5:-1]},)"), itertools.count),
    "weak_reference": (weakref.ref, lambda reference: (reference(),), lambda target: _create_weak_reference(target)),
    "weak_proxy": (weakref.ProxyType, lambda proxy: (proxy.__repr__.__self__,), weakref.proxy),
    "mapping_proxy": (types.MappingProxyType, lambda proxy: tuple(gc.get_referents(proxy)), types.MappingProxyType),
    "dict_keys": (type({}.keys()), lambda view: tuple(gc.get_referents(view)), dict.keys),
    "dict_values": (type({}.values()), lambda view: tuple(gc.get_referents(view)), dict.values),
    "dict_items": (type({}.items()), lambda view: tuple(gc.get_referents(view)), dict.items),
    "logger": (logging.Logger, lambda logger: (logger.name,), logging.getLogger),
    "seed_sequence": (np.random.SeedSequence, _get_seed_arguments, _create_seed_sequence),
    "numpy_generator": (np.random.Generator, lambda generator: (generator.bit_generator,), np.random.Generator),
    "torch_device": (th.device, _format_argument, th.device),
    "torch_size": (th.Size, lambda size: (tuple(size),), th.Size),
    "torch_dtype": (th.dtype, _format_argument, lambda name: get_torch_dtype(name)),
}
_VALUE_NAMES = {entry[0]: name for name, entry in _VALUE_TYPES.items()}


def _create_weak_reference(target: Any) -> weakref.ref:
    return weakref.ref(set() if target is None else target)  # the set is freed immediately


def get_torch_dtype(name: str) -> th.dtype:
    return {str(member): member for member in vars(th).values() if type(member) is th.dtype}[name]


def describe_value(value: Any) -> Description | None:
    cls = type(value)
    if name := _VALUE_NAMES.get(cls):
        return Description(name, _VALUE_TYPES[name][1](value))
    if issubclass(cls, enum.Enum):
        return Description("enum", (get_name(cls), value.value if isinstance(value, enum.Flag) else value.name))
    if cls in _SEQUENCE_ITERATORS:
        _, (sequence,), *position = value.__reduce__()
        return Description("iterator", (sequence, position[0] if position else None))
    for name, lock_type in _LOCK_TYPES.items():
        if cls is lock_type:
            return Description("uncapturable" if value.locked() else name)
    if cls in (io.StringIO, io.BytesIO) and not value.closed:
        return Description("stream", (cls is io.StringIO,), (value.getvalue(), value.tell()))
    return _describe_generator(value) or _describe_callable(value)


def _describe_generator(generator: Any) -> Description | None:
    cls = type(generator)
    if cls is random.SystemRandom:
        return Description("resource")
    if issubclass(cls, random.Random):
        state = (random.Random.getstate(generator),)
        return Description("random", (get_name(cls),), state, read_attributes(generator), prefers_live=True)
    if cls in _BIT_GENERATORS.values():
        return Description("bit_generator", (cls.__name__,), (generator.state, generator.seed_seq), prefers_live=True)
    if cls is np.random.RandomState:
        state = generator.get_state(legacy=False)
        return Description("random_state", (state["bit_generator"],), (state,), prefers_live=True)
    if cls is th.Generator:
        return Description("torch_generator", (str(generator.device),), (generator.get_state(),), prefers_live=True)
    return None


def _describe_callable(value: Any) -> Description | None:
    cls = type(value)
    if cls is types.CellType:
        return Description("cell", items=tuple(gc.get_referents(value)))
    if cls is functools.partial:
        return Description("partial", (value.func, value.args, tuple(value.keywords.items())))
    if cls in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        owner = value.__self__
        if type(getattr(value, "__func__", None)) is types.FunctionType and type(owner) not in _INERT_OWNERS:
            return Description("method", (value.__func__, owner))
        if not isinstance(owner, types.ModuleType | type | None):
            return Description("native_method", (owner, value.__name__))
    if cls is types.FunctionType:
        if "<" not in value.__code__.co_qualname or find_loaded(get_name(value)) is value:
            return Description("symbol", (get_name(value),))
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return Description("function", (get_code_name(value.__code__), value.__closure__, *defaults))
    is_named = callable(value) and hasattr(cls, "__get__") and find_loaded(get_name(value)) is value
    if is_named or issubclass(cls, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return Description("symbol", (get_name(value),))
    return None


def _create_function(restorer: Any, index: int, name: tuple, cells: Any, defaults: Any, keywords: tuple) -> Any:
    code, namespace = restorer.symbols.get_code(name, restorer.get_counterpart(index))
    return types.FunctionType(code, namespace, None, defaults, cells, dict(keywords) or None)


def _create_native_method(restorer: Any, index: int, owner: Any, name: str) -> Any:
    live = restorer.get_counterpart(index)
    is_live = type(getattr(live, "__self__", None)) is type(owner) and live.__name__ == name
    if not is_live and (type(owner) not in _INERT_OWNERS or name.startswith("__")):
        restorer.symbols.require_trust(f"the stored state refers to the method {type(owner).__name__}.{name}")
    return getattr(owner, name)


def _create_enum(restorer: Any, index: int, class_name: tuple[str, str], member: Any) -> enum.Enum:
    cls = restorer.get_class(index, class_name)
    return cls(member) if issubclass(cls, enum.Flag) else enum.EnumType.__getitem__(cls, member)


def _create_iterator(restorer: Any, _index: int, sequence: Any, position: int | None) -> Any:
    if type(sequence) not in (list, tuple, str, range, np.ndarray):
        raise ValueError(f"an iterator over a {type(sequence).__name__} is not supported")
    iterator: Any = iter(sequence)
    if position is not None:  # it is clipped to the sequence's length, so the sequence must be restored first
        restorer.late_actions.append(functools.partial(iterator.__setstate__, operator.index(position)))
    return iterator


def _prepare_stream(_restorer: Any, stream: Any, items: tuple) -> Action:
    content, position = items
    type(stream)(content).seek(position)
    return lambda: (stream.seek(0), stream.truncate(), stream.write(content), stream.seek(position))


def set_generator_state(generator: Any, state: Any, *seed_sequence: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, th.Generator):
        generator.set_state(state.clone())
    # NumPy does not check these indices into the generator's buffers.
    elif not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator's buffer index is out of range")
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif seed_sequence:  # `spawn` reads it
        generator.__setstate__((state, *seed_sequence))
    else:
        generator.state = state


def prepare_generator(_restorer: Any, generator: Any, items: tuple) -> Action:
    set_generator_state(random.Random() if isinstance(generator, random.Random) else copy.deepcopy(generator), *items)
    return functools.partial(set_generator_state, generator, *items)


def _create_generator_kind(create: Callable[..., Any]) -> Kind:
    return Kind(Binding.MUTABLE, create, prepare_generator, is_late=True)


KINDS.update({name: Kind.from_builder(entry[2]) for name, entry in _VALUE_TYPES.items()})
KINDS.update(
    enum=Kind(Binding.VALUE, _create_enum),
    iterator=Kind(Binding.VALUE, _create_iterator),
    lock=Kind(Binding.MUTABLE, lambda *_: threading.Lock()),
    rlock=Kind(Binding.MUTABLE, lambda *_: threading.RLock()),
    stream=Kind(Binding.MUTABLE, lambda _, __, is_text: io.StringIO() if is_text else io.BytesIO(), _prepare_stream),
    partial=Kind.from_builder(
        lambda function, values, keywords: functools.partial(function, *values, **dict(keywords))
    ),
    method=Kind.from_builder(types.MethodType),
    native_method=Kind(Binding.VALUE, _create_native_method),
    function=Kind(Binding.VALUE, _create_function),
    symbol=Kind(Binding.VALUE, lambda self, index, name: self.symbols.get_callable(name, self.get_counterpart(index))),
    random=_create_generator_kind(lambda restorer, index, name: random.Random.__new__(restorer.get_class(index, name))),
    bit_generator=_create_generator_kind(lambda _, __, name: _BIT_GENERATORS[name](0)),
    random_state=_create_generator_kind(lambda _, __, name: np.random.RandomState(_BIT_GENERATORS[name](0))),
    torch_generator=_create_generator_kind(lambda _, __, device: th.Generator(device)),
)
