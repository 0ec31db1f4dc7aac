"""Node kinds for the native data types of optional libraries that envs commonly hold: pandas and pygame."""

import sys
from typing import Any

import numpy as np

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.object_graph.native import describe_foreign
from sb3_paper_algos.serialization.object_graph.nodes import KINDS, Binding, Description, Kind, is_loaded_subclass

_PYGAME_TYPES = ("Rect", "FRect", "Vector2", "Vector3", "Color")


def describe_library_value(value: Any) -> Description | None:
    cls, pandas = type(value), sys.modules.get("pandas")
    for name in _PYGAME_TYPES:
        if cls is getattr(sys.modules.get("pygame"), name, None):
            return Description("pygame_value", (name, tuple(value)))
    if pandas is None:
        return None
    if cls is pandas.Timestamp:
        return Description("pandas_timestamp", (value.asm8, value.tz))
    if cls is pandas.Timedelta:
        return Description("pandas_timedelta", (value.asm8,))
    if not is_loaded_subclass(cls, "pandas.DataFrame", "pandas.Series", "pandas.Index"):
        return None
    if cls is pandas.RangeIndex:
        return Description("pandas_range", (value.start, value.stop, value.step, value.name))
    columns = (
        [_split_column(column) for _, column in value.items()] if cls is pandas.DataFrame else [_split_column(value)]
    )
    if None not in columns and cls in (pandas.Index, pandas.DatetimeIndex):
        return Description("pandas_index", (*columns, value.name, getattr(value, "freqstr", None)))
    if None not in columns and cls is pandas.Series:
        return Description("pandas_series", (*columns, value.name, value.index))
    if None not in columns and cls is pandas.DataFrame:
        return Description("pandas_frame", (tuple(columns), value.columns, value.index))
    return describe_foreign(value)  # its attributes include caches that cannot be captured


def _split_column(column: Any) -> tuple[Any, Any] | None:
    """The values, and the metadata that their dtype omits: a time zone, a string dtype or the object type."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return column.array.tz_convert(None).to_numpy(), dtype.tz
    if isinstance(dtype, pandas.StringDtype):
        return tuple(column.to_numpy(object, na_value=None)), dtype.name
    if not isinstance(dtype, np.dtype):
        return None
    return (tuple(column.to_numpy()), "object") if dtype.hasobject else (column.to_numpy(), None)


def _get_module(name: str) -> Any:
    if name not in sys.modules:
        raise InputError(f"the stored state holds objects of {name}, which this program has not imported")
    return sys.modules[name]


def _create_index(column: tuple[Any, Any], name: Any = None, frequency: str | None = None) -> Any:
    pandas, (values, detail) = _get_module("pandas"), column
    if isinstance(detail, str):
        index = pandas.Index(np.fromiter(values, object), dtype=detail, name=name)
    else:
        index = pandas.Index(np.array(values), name=name)
        index = index if detail is None else index.tz_localize("UTC").tz_convert(detail)
    return index if frequency is None else pandas.DatetimeIndex(index, freq=frequency)


def _create_series(column: tuple[Any, Any], name: Any = None, index: Any = None) -> Any:
    values = _create_index(column)
    return _get_module("pandas").Series(values, index, values.dtype, name)


def _create_frame(restorer: Any, node_index: int, columns: tuple, labels: Any, index: Any) -> Any:
    series = dict(enumerate(map(_create_series, columns)))
    frame = _get_module("pandas").DataFrame(series, range(len(index))).set_axis(index).set_axis(labels, axis=1)
    live = restorer.get_counterpart(node_index)
    return live if type(live) is type(frame) and live.equals(frame) else frame  # a data set stays shared


def _create_timestamp(time: np.datetime64, zone: Any) -> Any:
    timestamp = _get_module("pandas").Timestamp(time)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


def _create_pygame_value(name: str, numbers: tuple) -> Any:
    if name not in _PYGAME_TYPES:
        raise ValueError(f"unknown pygame type {name!r}")
    return getattr(_get_module("pygame"), name)(numbers)


KINDS.update(
    pygame_value=Kind.from_builder(_create_pygame_value),
    pandas_timestamp=Kind.from_builder(_create_timestamp),
    pandas_timedelta=Kind.from_builder(lambda duration: _get_module("pandas").Timedelta(duration)),
    pandas_range=Kind.from_builder(lambda *fields: _get_module("pandas").RangeIndex(*fields[:3], name=fields[3])),
    pandas_index=Kind.from_builder(_create_index),
    pandas_series=Kind.from_builder(_create_series),
    pandas_frame=Kind(Binding.VALUE, _create_frame),
)
