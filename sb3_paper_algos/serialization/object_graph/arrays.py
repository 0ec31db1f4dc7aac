"""Node kinds for arrays and tensors. Those whose bytes overlap share one memory segment, so views stay views."""

import ast
import ctypes
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from numpy.lib.array_utils import byte_bounds
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.lib.stride_tricks import as_strided

from sb3_paper_algos.serialization.object_graph.instances import read_attributes
from sb3_paper_algos.serialization.object_graph.nodes import KINDS, Action, Binding, Description, Kind
from sb3_paper_algos.serialization.object_graph.user_code import get_name
from sb3_paper_algos.serialization.object_graph.values import get_torch_dtype

_INTEGER_DTYPES = {1: th.uint8, 2: th.int16, 4: th.int32, 8: th.int64, 16: th.complex128}  # by item size


@functools.lru_cache(maxsize=256)
def _format_dtype(dtype: np.dtype) -> str:
    with warnings.catch_warnings(action="ignore"):  # about dtype metadata
        return repr(dtype_to_descr(dtype))


@functools.lru_cache(maxsize=256)
def _parse_dtype(text: str) -> np.dtype:
    dtype = descr_to_dtype(ast.literal_eval(text))
    if dtype.hasobject:  # its bytes would be pointers
        raise ValueError(f"the dtype {text} holds objects")
    return dtype


def get_address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def describe_array(value: Any, device_copies: dict[int, th.Tensor]) -> Description | None:
    """:param device_copies: CPU copies of accelerator storages, by address, so that their views overlap too."""
    cls = type(value)
    if issubclass(cls, np.dtype) and (value.kind == "O" or not value.hasobject):
        return Description("dtype", (None if value.hasobject else _format_dtype(value),))
    if issubclass(cls, th.Tensor):
        is_dense = value.layout is th.strided and not (value.is_quantized or value.is_meta or value.is_nested)
        return _describe_tensor(value, device_copies) if is_dense else None
    if not issubclass(cls, np.ndarray | np.generic):
        return None
    if value.dtype.hasobject:
        return _describe_object_array(value) if cls is np.ndarray and value.dtype.kind == "O" else None
    if issubclass(cls, np.void):  # a row of a structured array is a view
        return Description("row", (np.asarray(value),))
    if issubclass(cls, np.generic):
        return Description("scalar", (_format_dtype(value.dtype), value.tobytes()))
    if cls is np.memmap:
        if value.mode == "r" and not isinstance(value.base, np.ndarray):
            return Description("resource")
        cls = np.ndarray
    arguments = get_name(cls), _format_dtype(value.dtype), value.shape, value.strides, value.flags.writeable
    if cls is np.ndarray and value.size and (owner := _find_bytearray(value)) is not None:
        offset = get_address(value) - get_address(np.frombuffer(owner, np.uint8))
        return Description("bytearray_view", (owner, offset, *arguments[1:]))
    attributes = {} if cls is np.ndarray else read_attributes(value)
    return Description("array", arguments, (), attributes, np.asarray(value))


def _find_bytearray(base: Any) -> bytearray | None:
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    return base if type(base) is bytearray else None


def _create_bytearray_view(
    owner: bytearray, offset: int, dtype: str, shape: tuple, strides: tuple, writable: bool
) -> np.ndarray:
    if type(owner) is not bytearray or not owner:  # NumPy does not check the bounds of an empty buffer
        raise ValueError(f"a view of shape {shape} needs a nonempty bytearray")
    # `frombuffer` holds the export, which stops `owner` from being resized under the view.
    view = np.ndarray(shape, _parse_dtype(dtype), np.frombuffer(owner, np.uint8), offset, strides)
    view.flags.writeable = writable
    return view


def _describe_tensor(tensor: th.Tensor, device_copies: dict[int, th.Tensor]) -> Description:
    data = tensor.detach().resolve_conj().resolve_neg()
    if data.device.type != "cpu":
        storage = data.untyped_storage()
        if storage.data_ptr() not in device_copies:
            device_copies[storage.data_ptr()] = th.empty(0, dtype=th.uint8, device=data.device).set_(storage).cpu()
        copied = device_copies[storage.data_ptr()].untyped_storage()
        data = th.empty(0, dtype=data.dtype).set_(copied, data.storage_offset(), data.shape, data.stride())
    # NumPy lacks some of torch's dtypes. `from_dlpack`, unlike `numpy`, leaves the storage resizable.
    memory = np.from_dlpack(data.view(_INTEGER_DTYPES[data.element_size()]))
    arguments = get_name(type(tensor)), str(data.dtype), tuple(data.shape), data.stride(), str(tensor.device)
    items = tensor.requires_grad, tensor.grad if tensor.is_leaf else None
    return Description("tensor", arguments, items, read_attributes(tensor), memory)


def _describe_object_array(array: np.ndarray) -> Description:
    base = array.base
    if type(base) is np.ndarray and base.dtype.kind == "O" and base.flags.c_contiguous and array.size:
        offset = (get_address(array) - get_address(base)) // array.itemsize
        steps = tuple(stride // array.itemsize for stride in array.strides)
        return Description("object_view", (base, offset, array.shape, steps))
    return Description("object_array", (array.shape,), tuple(array.flat))


def assign_segments(memories: Mapping[int, np.ndarray]) -> tuple[list[np.ndarray], dict[int, tuple[int, int]]]:
    """Merge overlapping arrays. Returns the segments as uint8 views, and each key's segment index and byte offset."""
    bounds = {key: byte_bounds(memory) for key, memory in memories.items() if memory.nbytes}
    groups: list[list[Any]] = []  # start address, end address, keys
    for key in sorted(bounds, key=bounds.__getitem__):
        start, end = bounds[key]
        if not groups or start >= groups[-1][1]:
            groups.append([start, end, []])
        groups[-1][1] = max(groups[-1][1], end)
        groups[-1][2].append(key)
    segments: list[np.ndarray] = []
    locations: dict[int, tuple[int, int]] = {}
    for start, end, keys in sorted(groups, key=lambda group: min(group[2])):
        content: Any = (ctypes.c_ubyte * (end - start)).from_address(start)
        content.owners = [memories[key] for key in keys]  # keeps the bytes allocated
        locations |= {key: (len(segments), get_address(memories[key]) - start) for key in keys}
        segments.append(np.frombuffer(content, np.uint8))
    return segments, locations


def _create_array(
    restorer: Any, index: int, name: tuple, dtype: str, shape: tuple, strides: tuple, writable: bool
) -> Any:
    segment, offset = restorer.get_segment(index)
    cls = restorer.get_class(index, name)
    if not issubclass(cls, np.ndarray) or (not len(segment) and 0 not in shape and _parse_dtype(dtype).itemsize):
        raise ValueError(f"invalid array of class {cls.__name__} and shape {shape}")
    array = np.ndarray(shape, _parse_dtype(dtype), segment, offset, strides)  # checks the bounds
    if not writable:
        array.flags.writeable = False
    return array if cls is np.ndarray else array.view(cls)


def _create_tensor(
    restorer: Any, index: int, name: tuple, dtype: str, shape: tuple, strides: tuple, device: str
) -> Any:
    segment, offset = restorer.get_segment(index)
    if device == "cpu" or not th.accelerator.is_available():
        content = th.from_numpy(segment[offset:]) if len(segment) else th.empty(0, dtype=th.uint8)
    else:
        if id(segment) not in restorer.device_segments:
            restorer.device_segments[id(segment)] = th.from_numpy(segment).to(device)
        content = restorer.device_segments[id(segment)][offset:]
    element_type = get_torch_dtype(dtype)
    tensor = content[: len(content) - len(content) % element_type.itemsize].view(element_type)
    tensor = tensor.as_strided(shape, strides).data  # checks the bounds; `data` is no view to autograd
    cls = restorer.get_class(index, name)
    if cls is th.nn.Parameter:
        return th.nn.Parameter(tensor, requires_grad=False)
    return tensor if cls is th.Tensor else tensor.as_subclass(cls)


def _prepare_tensor(_restorer: Any, tensor: th.Tensor, items: tuple) -> Action:
    requires_grad, gradient = items
    probe = tensor.detach().requires_grad_(requires_grad)
    probe.grad = gradient

    def write_gradient() -> None:
        if tensor.is_leaf:
            tensor.requires_grad_(requires_grad).grad = gradient

    return write_gradient


def _prepare_object_array(_restorer: Any, array: np.ndarray, items: tuple) -> Action:
    return functools.partial(np.copyto, array, np.fromiter(items, object, len(items)).reshape(array.shape))


def _create_object_view(_restorer: Any, _index: int, base: np.ndarray, offset: int, shape: tuple, steps: tuple) -> Any:
    np.ndarray(shape, np.uint8, np.zeros(max(base.size, 1), np.uint8), offset, steps)  # checks the bounds
    return as_strided(base.reshape(-1)[offset:], shape, [step * base.itemsize for step in steps])


def _create_scalar(_restorer: Any, _index: int, dtype: str, content: bytes) -> Any:
    parsed = _parse_dtype(dtype)
    return np.frombuffer(content, parsed)[0] if parsed.itemsize else parsed.type()


KINDS.update(
    bytearray_view=Kind.from_builder(_create_bytearray_view),
    array=Kind(Binding.MUTABLE, _create_array),
    tensor=Kind(Binding.MUTABLE, _create_tensor, _prepare_tensor),
    object_array=Kind(Binding.MUTABLE, lambda _, __, shape: np.empty(shape, object), _prepare_object_array),
    object_view=Kind(Binding.VALUE, _create_object_view),
    row=Kind(Binding.VALUE, lambda _, __, array: np.ndarray.__getitem__(array, ())),
    scalar=Kind(Binding.VALUE, _create_scalar),
    dtype=Kind(Binding.VALUE, lambda _, __, text: np.dtype(object) if text is None else _parse_dtype(text)),
)
