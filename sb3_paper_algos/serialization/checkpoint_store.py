"""A directory of incremental checkpoints.

Arrays are split into blocks, each stored in a file named by the hash of its content. A checkpoint is a manifest that
lists blocks. It is written last, so a kill at any moment leaves the earlier checkpoints intact.
"""

import base64
import json
import math
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.serialization import size_limits
from sb3_paper_algos.serialization.atomic_files import (
    atomic_write,
    remove_temporary_files,
    sync_directory,
    write_text_atomically,
)
from sb3_paper_algos.serialization.json_codec import FORMAT_VERSION, Decoder, Encoder, check_format
from sb3_paper_algos.serialization.migrations import migrate_checkpoint

BLOCK_BYTES = 1 << 22
INLINE_BYTES = 1 << 14  # smaller arrays go into the manifest
_BLOCK_NAME = re.compile(r"[0-9a-f]{32}")
_BLOCK_LIST = re.compile(rb'"blocks": \[([^\]]*)')
_MANIFEST_HEADER = re.compile(rb'\{"format": \d+, "hash": "[0-9a-f]{32}",\n"state": ')


class _CorruptCheckpointError(Exception):
    pass


@cache
def _get_empty_block_name() -> str:
    return xxh3_128_hexdigest(bytes(BLOCK_BYTES))


class CheckpointStore:
    """Keeps the newest checkpoint and the last valid one before it.

    The directory may hold other files, of any name. A file is deleted only if its content shows that a store wrote it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._block_directory = directory / "blocks"
        self._previous: tuple[Path, set[str]] | None = None  # a manifest known to be valid, and its blocks
        self._used_blocks: set[str] = set()

    def list_manifests(self) -> list[Path]:
        """Return the manifest paths, newest first."""
        manifests = [
            path
            for path in self.directory.glob("checkpoint-*.json")
            if _parse_serial_number(path) is not None and path.is_file()
        ]
        return sorted(manifests, key=_parse_serial_number, reverse=True)  # type: ignore[arg-type]

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        newest = self.list_manifests()[:1]
        manifest = self.directory / f"checkpoint-{1 + sum(map(_parse_serial_number, newest))}.json"  # type: ignore[arg-type]
        self._block_directory.mkdir(parents=True, exist_ok=True)
        self._used_blocks = set()
        body = json.dumps(Encoder(self._put_array).encode(state))
        sync_directory(self._block_directory)
        header = json.dumps({"format": FORMAT_VERSION, "hash": xxh3_128_hexdigest(body.encode())})
        write_text_atomically(manifest, f'{header[:-1]},\n"state": {body}}}')
        sync_directory(self.directory)
        previous, previous_blocks = self._previous or (manifest, set())
        self._delete_files_except((manifest, previous), self._used_blocks | previous_blocks)
        self._previous = manifest, self._used_blocks

    def delete_checkpoints(self) -> None:
        """Delete every checkpoint, those of Gorila's replays too, and the directories that are then empty."""
        for directory in self.directory.glob("replay-*/"):
            CheckpointStore(directory).delete_checkpoints()
        self._delete_files_except((), ())
        self._previous = None
        for directory in (self._block_directory, self.directory):
            with suppress(OSError):
                directory.rmdir()

    def _delete_files_except(self, manifests: Collection[Path], block_names: Collection[str]) -> None:
        listed_names: set[str] = set()
        for path in self.list_manifests():
            if path not in manifests and _has_manifest_header(path):
                block_lists = b" ".join(_BLOCK_LIST.findall(path.read_bytes())).decode(errors="replace")
                listed_names.update(_BLOCK_NAME.findall(block_lists))
                path.unlink()
        for path in self._block_directory.glob("*"):
            # A kill leaves blocks that no manifest lists.
            if path.name not in block_names and (path.name in listed_names or _is_intact_block(path)):
                path.unlink(missing_ok=True)
        for directory in (self.directory, self._block_directory):
            remove_temporary_files(directory)

    def _put_array(self, array: np.ndarray) -> dict[str, Any]:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        entry: dict[str, Any] = {"dtype": array.dtype.str, "shape": array.shape}
        if len(content) < INLINE_BYTES:
            return entry | {"bytes": base64.b64encode(content.data).decode()}
        entry["blocks"] = []
        for start in range(0, len(content), BLOCK_BYTES):
            block = content[start : start + BLOCK_BYTES].data
            name = xxh3_128_hexdigest(block)
            # Only a block that this process has written or checked counts as present.
            if name not in self._used_blocks and not (
                self._previous and name in self._previous[1] and (self._block_directory / name).exists()
            ):
                with atomic_write(self._block_directory / name, clean_up=False) as stream:
                    stream.write(block)
            self._used_blocks.add(name)
            entry["blocks"].append(name)
        return entry

    def read_latest(self, trust: bool = False) -> dict[str, Any] | None:
        """Return the newest intact checkpoint, warning about newer damaged ones; None if there is no manifest."""
        error_messages = []
        for manifest in self.list_manifests():
            try:
                with prefix_errors(manifest):
                    state = self._read_manifest(manifest, trust)
            except _CorruptCheckpointError as error:
                error_messages.append(f"{manifest} is damaged ({error})")
                continue
            if error_messages:
                warnings.warn(f"{'; '.join(error_messages)}. Falling back to {manifest.name}.", stacklevel=2)
            self._previous = manifest, self._used_blocks
            return state
        if error_messages:
            raise InputError(f"no checkpoint can be read: {'; '.join(error_messages)}")
        return None

    def _read_manifest(self, manifest: Path, trust: bool) -> dict[str, Any]:
        self._used_blocks = set()
        size_limits.check_size("the manifest", manifest.stat().st_size, size_limits.MAX_MANIFEST_BYTES)
        text = manifest.read_bytes()
        try:
            document = json.loads(text)
            version, stored_hash, tree = document["format"], document["hash"], document["state"]
        except ValueError, KeyError, TypeError:
            raise _CorruptCheckpointError("truncated or not a checkpoint manifest") from None
        check_format(version)
        if xxh3_128_hexdigest(text.partition(b'\n"state": ')[2][:-1]) != stored_hash:
            raise _CorruptCheckpointError(f"the content does not match the hash {stored_hash}")
        return migrate_checkpoint(Decoder(self._get_array, trust).decode(tree), version)

    def _get_array(self, entry: dict[str, Any]) -> np.ndarray:
        if np.dtype(entry["dtype"]).hasobject:
            raise _CorruptCheckpointError(f"an array has the unsupported object dtype {entry['dtype']!r}")
        size_limits.check_array_size(entry["shape"], entry["dtype"])
        byte_count = math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
        inline, block_names = base64.b64decode(entry.get("bytes", "")), entry.get("blocks", [])
        if (len(inline), len(block_names)) not in ((byte_count, 0), (0, -(-byte_count // BLOCK_BYTES))):
            raise _CorruptCheckpointError(f"the data of an array does not match its shape {entry['shape']}")
        array = np.zeros(entry["shape"], entry["dtype"])
        content = array.reshape(-1).view(np.uint8)
        content[: len(inline)] = np.frombuffer(inline, np.uint8)
        for block_index, name in enumerate(block_names):
            if name == _get_empty_block_name():
                continue  # the pages of `np.zeros` are not allocated until they are written
            block = content[block_index * BLOCK_BYTES : (block_index + 1) * BLOCK_BYTES].data
            try:
                with open(self._block_directory / Path(name).name, "rb") as stream:
                    stream.readinto(block)
            except OSError as error:
                raise _CorruptCheckpointError(f"block {name}: {error.strerror}") from None
            if xxh3_128_hexdigest(block) != name:
                raise _CorruptCheckpointError(f"block {name} does not match its hash")
            self._used_blocks.add(name)
        return array


def _parse_serial_number(manifest: Path) -> int | None:
    digits = manifest.stem.removeprefix("checkpoint-")
    return int(digits) if digits.isdecimal() else None


def _has_manifest_header(path: Path) -> bool:
    with path.open("rb") as stream:
        return _MANIFEST_HEADER.match(stream.read(256)) is not None


def _is_intact_block(path: Path) -> bool:
    if not _BLOCK_NAME.fullmatch(path.name) or not path.is_file() or path.stat().st_size > BLOCK_BYTES:
        return False
    return xxh3_128_hexdigest(path.read_bytes()) == path.name
