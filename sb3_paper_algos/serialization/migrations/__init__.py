"""Converts data stored in an earlier format version to the current format.

No other code handles earlier formats, apart from the table of former class and function names in ``moved_names``.
A new version adds one step to each table below. A step never changes afterward, and uses no live class's declarations.
"""

from collections.abc import Callable, Mapping
from typing import Any

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.json_codec import FORMAT_VERSION, check_format
from sb3_paper_algos.serialization.migrations import format_1
from sb3_paper_algos.serialization.migrations.format_1_configs import migrate_record, pin_changed_defaults

__all__ = ["migrate_archive", "migrate_checkpoint", "migrate_run_record", "pin_changed_defaults"]

# For each version, the step to the next.
_ARCHIVE_STEPS = {1: format_1.migrate_archive}
_CHECKPOINT_STEPS = {1: format_1.migrate_checkpoint}
_RECORD_STEPS = {1: migrate_record}


def migrate_archive(content: str, data: dict[str, Any], parameters: dict[str, Any], version: Any) -> dict[str, Any]:
    """Migrate the encoded ``data`` of a model, a replay buffer or a VAE. ``parameters`` are converted in place."""
    return _apply_steps(_ARCHIVE_STEPS, version, data, content, parameters)


def migrate_checkpoint(state: dict[str, Any], version: Any) -> dict[str, Any]:
    """Migrate the decoded content of a manifest: a run's state, or the replay buffer of a Gorila worker."""
    return _apply_steps(_CHECKPOINT_STEPS, version, state)


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of a ``run.json``."""
    return _apply_steps(_RECORD_STEPS, record.get("format"), record) | {"format": FORMAT_VERSION}


def _apply_steps(steps: Mapping[int, Callable], version: Any, stored: dict[str, Any], *context: Any) -> dict[str, Any]:
    check_format(version)
    for step_version in range(version, FORMAT_VERSION):
        try:
            stored = steps[step_version](stored, *context)
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(f"damaged: not the structure of format {step_version} ({error!r})") from error
    return stored
