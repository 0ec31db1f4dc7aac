"""Writing configs as JSON and YAML without turning tuples into lists, which an env may treat differently."""

from collections.abc import Callable
from typing import Any

import yaml

_JSON_TAG = ":tuple:"
_ENV_ARGUMENT_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper")


class _Dumper(yaml.SafeDumper):
    """Writes a tuple as ``!!python/tuple``, as RL Zoo does in its run directories."""


_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:python/tuple", items))


def _convert_tuples(value: Any, convert: Callable[[list], Any], skipped_keys: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key in skipped_keys else _convert_tuples(item, convert, skipped_keys)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_convert_tuples(item, convert, skipped_keys) for item in value]
        return convert(items) if isinstance(value, tuple) else items
    return value


def encode_json_tuples(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of ``config`` in which each tuple is a tagged mapping."""
    return _convert_tuples(config, lambda items: {_JSON_TAG: items})


def decode_json_tuple(mapping: dict[str, Any]) -> Any:
    """The ``object_hook`` for ``json.loads`` that inverts ``encode_json_tuples``."""
    return tuple(mapping[_JSON_TAG]) if len(mapping) == 1 and isinstance(mapping.get(_JSON_TAG), list) else mapping


def dump_yaml(document: dict[str, Any], sort_keys: bool = True) -> str:
    """Serialize ``document``. Only tuples in env and wrapper arguments are tagged: RL Zoo's ``-conf`` rejects tags."""
    return yaml.dump(_convert_tuples(document, list, _ENV_ARGUMENT_KEYS), Dumper=_Dumper, sort_keys=sort_keys)
