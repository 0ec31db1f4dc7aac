"""Node kinds for containers and for instances of Python classes. No method of a subclass runs."""

import collections
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import gymnasium as gym

from sb3_paper_algos.serialization.object_graph.nodes import KINDS, Action, Binding, Description, Kind, Uncapturable
from sb3_paper_algos.serialization.object_graph.user_code import get_name
from sb3_paper_algos.stateful import EXTRA_ATTRIBUTES_KEY, Stateful, get_extra_attributes

_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
MAPPING_BASES = (dict, collections.OrderedDict, collections.defaultdict)
_COLLECTION_BASES = (list, set, collections.deque, bytearray)
_IMMUTABLE_BASES = (tuple, frozenset, int, float, str, bytes)
_SUPPORTED_BASES = (object, types.SimpleNamespace, *MAPPING_BASES, *_COLLECTION_BASES, *_IMMUTABLE_BASES)


def _cache_by_class[T](function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=1024)(function)


@_cache_by_class
def get_native_base(cls: type) -> Any:
    """Return the first class in the MRO that is implemented in C."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE_FLAG or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@_cache_by_class
def _get_slots(cls: type) -> dict[str, Any]:
    members = [item for base in cls.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _get_dict(instance: Any) -> dict[str, Any] | None:
    return object.__getattribute__(instance, "__dict__") if type(instance).__dictoffset__ else None


def read_attributes(instance: Any, exclude: Collection[str] = ()) -> dict[str, Any]:
    attributes = dict(_get_dict(instance) or {})
    for name, slot in _get_slots(type(instance)).items():
        with suppress(AttributeError):  # the slot is empty
            attributes[name] = slot.__get__(instance)
    return {name: value for name, value in attributes.items() if name not in exclude} if exclude else attributes


def prepare_attributes(target: Any, attributes: Mapping[str, Any], deleted: Collection[str]) -> Action:
    slots, namespace = _get_slots(type(target)), _get_dict(target)
    if namespace is None and (unknown := attributes.keys() - slots.keys()):
        raise ValueError(f"{type(target).__name__} has no slot {min(unknown)!r}")

    def write_attributes() -> None:
        for name in deleted:
            if name in slots:
                slots[name].__delete__(target)
            elif namespace is not None:
                namespace.pop(name, None)
        for name, value in attributes.items():
            if name in slots:
                slots[name].__set__(target, value)
            elif namespace is not None:
                namespace[name] = value

    return write_attributes


def is_supported_class(cls: type) -> bool:
    return get_native_base(cls) in _SUPPORTED_BASES


def describe_instance(instance: Any) -> Description:
    cls = type(instance)
    base, name = get_native_base(cls), get_name(cls)
    attributes = read_attributes(instance) if cls.__dictoffset__ or cls is not base else {}
    if base in _IMMUTABLE_BASES:
        content = tuple(base.__iter__(instance)) if base in (tuple, frozenset) else base.__getnewargs__(instance)[0]
        return Description("immutable", (name, content), attributes=attributes)
    if base in MAPPING_BASES:
        is_namespace = _get_dict(instance) is instance  # the `self.__dict__ = self` idiom
        factory = instance.default_factory if base is collections.defaultdict else None
        items = (factory, *itertools.chain.from_iterable(base.items(instance)))
        return Description("mapping", (name, is_namespace), items, {} if is_namespace else attributes)
    if base in _COLLECTION_BASES:
        arguments = (name, instance.maxlen if base is collections.deque else None)
        return Description("collection", arguments, tuple(base.__iter__(instance)), attributes)
    # A dict or a set may hash it as soon as it exists, so it is complete at creation.
    kind = "instance" if cls.__hash__ in (None, object.__hash__) or hasattr(cls, "__del__") else "hashable"
    prefers_live = hasattr(cls, "__del__") or isinstance(instance, gym.Space)
    return Description(kind, (name,), attributes=attributes, prefers_live=prefers_live)


def _create_instance(restorer: Any, index: int, name: tuple[str, str], *content: Any) -> Any:
    cls = restorer.get_class(index, name)
    if not is_supported_class(cls):
        raise ValueError(f"{cls.__name__} has a native base class")
    return get_native_base(cls).__new__(cls, *content)


def _create_mapping(restorer: Any, index: int, name: tuple[str, str], is_namespace: bool) -> Any:
    mapping = _create_instance(restorer, index, name)
    if is_namespace:
        object.__setattr__(mapping, "__dict__", mapping)
    return mapping


def _create_collection(restorer: Any, index: int, name: tuple[str, str], maxlen: int | None) -> Any:
    collection = _create_instance(restorer, index, name)
    if maxlen is not None:
        collections.deque.__init__(collection, (), maxlen)
    if isinstance(collection, bytearray):  # its views are created before its items are written
        bytearray.resize(collection, len(restorer.records[index].items))
    return collection


def _prepare_mapping(_restorer: Any, target: Any, items: tuple) -> Action:
    base, content = get_native_base(type(target)), dict(zip(items[1::2], items[2::2], strict=True))

    def write_mapping() -> None:
        base.clear(target)
        for key, value in content.items():
            base.__setitem__(target, key, value)
        if base is collections.defaultdict:
            vars(base)["default_factory"].__set__(target, items[0])

    return write_mapping


def _prepare_collection(_restorer: Any, target: Any, items: tuple) -> Action:
    base = get_native_base(type(target))
    base(items)  # raises for an unhashable element or an invalid byte

    def write_collection() -> None:
        if base is bytearray:  # one with an exported buffer cannot be resized, so it is not cleared
            base.__setitem__(target, slice(None), items)
        # A set's iteration order depends on its history, so an unchanged one is left alone.
        elif base is not set or items != tuple(set.__iter__(target)):
            base.clear(target)
            (base.update if base is set else base.extend)(target, items)

    return write_collection


def _accepts_arguments(method: Callable, count: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * count)
    except TypeError, ValueError:
        return False
    return True


@_cache_by_class
def has_state_methods(cls: type) -> bool:
    """Whether ``cls`` has ``get_state()`` and ``set_state(state)``. MuJoCo's ``set_state`` takes two arrays."""
    getter, setter = (getattr(cls, name, None) for name in ("get_state", "set_state"))
    return callable(getter) and callable(setter) and _accepts_arguments(getter, 1) and _accepts_arguments(setter, 2)


def describe_by_methods(instance: Any, exclude: Collection[str] = ()) -> Description | None:
    """Describe the object by its ``get_state``, else by its declared fields; None if it has neither."""
    if has_state_methods(type(instance)):
        # Gymnasium creates these, so the author of `get_state` may omit them.
        names = ("_np_random", "_np_random_seed") if isinstance(instance, gym.Env) else ()
        attributes = {name: value for name, value in read_attributes(instance).items() if name in names}
        try:
            return Description("state_methods", items=(instance.get_state(),), attributes=attributes)
        except NotImplementedError:
            pass
        except Exception as error:  # as it may before the first reset
            return Description("state_methods", items=(Uncapturable(repr(error)),))
    if isinstance(instance, Stateful):
        extra = {name: value for name, value in get_extra_attributes(instance).items() if name not in exclude}
        return Description("declared", items=(instance.capture_state() | {EXTRA_ATTRIBUTES_KEY: {}},), attributes=extra)
    return None


def _prepare_declared(_restorer: Any, target: Stateful, items: tuple) -> Action:
    target.validate_state(*items)
    return partial(target.restore_state, *items)


def _prepare_cell(_restorer: Any, cell: types.CellType, items: tuple) -> Action:
    def write_cell() -> None:
        cell.cell_contents = items[0] if items else None
        if not items:
            del cell.cell_contents

    return write_cell


KINDS.update(
    instance=Kind(Binding.MUTABLE, _create_instance),
    hashable=Kind(Binding.VALUE, _create_instance),
    immutable=Kind(Binding.VALUE, _create_instance),
    mapping=Kind(Binding.MUTABLE, _create_mapping, _prepare_mapping),
    collection=Kind(Binding.MUTABLE, _create_collection, _prepare_collection),
    cell=Kind(Binding.MUTABLE, lambda *_: types.CellType(), _prepare_cell),
    declared=Kind(Binding.ATTACHED, None, _prepare_declared, is_late=True),
    state_methods=Kind(Binding.ATTACHED, None, lambda _, target, items: partial(target.set_state, *items), True),
)
