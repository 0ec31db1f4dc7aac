"""The zip file of a model or a replay buffer: SB3's layout plus a format version. Only users' objects are pickled."""

import io
import json
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_paper_algos import __version__
from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.serialization import size_limits
from sb3_paper_algos.serialization.atomic_files import atomic_write
from sb3_paper_algos.serialization.json_codec import FORMAT_VERSION, Decoder, Encoder, check_format, contains_pickle
from sb3_paper_algos.serialization.migrations import migrate_archive

PathOrStream = str | os.PathLike | IO[bytes] | io.BufferedIOBase
HEADER_NAME = "sb3_paper_algos.json"
_DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError),
    *(AttributeError, LookupError, RuntimeError, TypeError, ValueError),  # content of another structure
)


@dataclass
class Archive:
    """The decoded content of an archive.

    :param content: The stored name of an algorithm or of a replay buffer's class, or ``VAE``.
    :param data: Everything except the state dicts; docs/files.md lists its sections.
    :param parameters: State dicts by name.
    """

    content: str
    data: dict[str, Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    system_info: str = ""


def write_archive(target: PathOrStream, archive: Archive, suffix: str = ".zip") -> None:
    """Write atomically. A path without a suffix gets ``suffix``, as in SB3."""
    if isinstance(target, str | os.PathLike):
        path = Path(target)
        stream_context: Any = atomic_write(path if path.suffix else path.with_name(path.name + suffix))
    else:
        stream_context = nullcontext(target)
    with stream_context as stream, zipfile.ZipFile(stream, "w") as zipped:

        def put_array(array: np.ndarray) -> str:
            name = f"arrays/{len(zipped.filelist)}.npy"
            with zipped.open(name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
            return name

        header = {"format": FORMAT_VERSION, "content": archive.content, "version": __version__}
        zipped.writestr(HEADER_NAME, json.dumps(header))
        zipped.writestr("data", json.dumps(Encoder(put_array).encode(archive.data)))
        for name, state in archive.parameters.items():
            with zipped.open(f"{name}.pth", "w", force_zip64=True) as member:
                th.save(state, member)
        zipped.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        zipped.writestr("system_info.txt", get_system_info(print_info=False)[1])


def resolve_archive_path(source: PathOrStream, suffix: str = ".zip") -> Any:
    """Return ``source``, with ``suffix`` appended if only that path is an existing file."""
    if isinstance(source, str | os.PathLike) and not Path(source).is_file() and Path(f"{source}{suffix}").is_file():
        return f"{source}{suffix}"
    return source


def is_archive(source: PathOrStream) -> bool:
    """Whether this package wrote ``source``. A stream keeps its position."""
    position = None if isinstance(source, str | os.PathLike) else source.tell()
    try:
        with zipfile.ZipFile(source) as zipped:
            return HEADER_NAME in zipped.namelist()
    except zipfile.BadZipFile:
        return False
    finally:
        if position is not None:
            source.seek(position)  # type: ignore[union-attr]


def read_archive(
    source: PathOrStream,
    trust: bool = False,
    skipped_pickles: Collection[tuple[str, ...]] = (),
    only: Collection[str] | None = None,
) -> Archive:
    """Read and migrate an archive. Raises ``InputError`` if it is damaged, or needs ``trust``.

    :param skipped_pickles: Key paths in the data. A value there that needs unpickling is read as None.
    :param only: If given, the entries to read in each section of the data.
    """
    source = resolve_archive_path(source)
    with prefix_errors(getattr(source, "name", "the stream") if hasattr(source, "read") else source):
        try:
            with zipfile.ZipFile(source) as zipped:
                return _read_zip(zipped, trust, skipped_pickles, only)
        except InputError:
            raise
        except _DAMAGE_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"damaged, or not a saved model ({cause})") from error


def _read_zip(zipped: zipfile.ZipFile, trust: bool, skipped_pickles: Collection[tuple[str, ...]], only: Any) -> Archive:
    if HEADER_NAME not in zipped.namelist():
        raise InputError("not saved by sb3-paper-algos; load it with the SB3 class that wrote it")
    size_limits.check_zip_directory(zipped)
    header = json.loads(_read_text(zipped, HEADER_NAME))
    check_format(header["format"])
    system_info = _read_text(zipped, "system_info.txt")
    (python_version,) = re.findall(r"Python: (\d+\.\d+)", system_info)
    decoder = Decoder(_create_array_reader(zipped), trust, python_version)
    parameters = {
        name.removesuffix(".pth"): _read_state_dict(zipped, name) for name in zipped.namelist() if name.endswith(".pth")
    }
    sections = migrate_archive(header["content"], json.loads(_read_text(zipped, "data")), parameters, header["format"])
    for path in skipped_pickles:
        _remove_pickle(sections, *path)
    data = {name: _decode_section(decoder, tree, only) for name, tree in sections.items()}
    return Archive(header["content"], data, parameters, system_info)


def _remove_pickle(tree: Any, key: str, *deeper_keys: str) -> None:
    if isinstance(tree, dict) and deeper_keys:
        _remove_pickle(tree.get(key), *deeper_keys)
    elif isinstance(tree, dict) and contains_pickle(tree.get(key)):
        tree[key] = None


def _decode_section(decoder: Decoder, section: Any, only: Collection[str] | None) -> Any:
    if not isinstance(section, dict):
        return decoder.decode(section)
    decoded = {}
    for key in section if only is None else section.keys() & only:
        with prefix_errors(key):
            decoded[key] = decoder.decode(section[key])
    return decoded


def _read_text(zipped: zipfile.ZipFile, name: str) -> str:
    size_limits.check_size(f"the member {name!r}", zipped.getinfo(name).file_size, size_limits.MAX_JSON_BYTES)
    return _read_member(zipped, name).decode()


def _read_member(zipped: zipfile.ZipFile, name: str) -> bytes:
    with zipped.open(name) as member:  # without a size, `read` inflates up to 2 GB before it checks the directory's
        return member.read(zipped.getinfo(name).file_size)


def _create_array_reader(zipped: zipfile.ZipFile) -> Callable[[str], np.ndarray]:
    unread = set(zipped.namelist())

    def read_array(name: str) -> np.ndarray:
        unread.remove(name)  # repeated references to one member would multiply its size
        with zipped.open(name) as member:
            is_version_1 = np.lib.format.read_magic(member) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(member)
            size_limits.check_array_size(shape, dtype, zipped.getinfo(name).file_size)
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)

    return read_array


def _read_state_dict(zipped: zipfile.ZipFile, name: str) -> Any:
    stream = io.BytesIO(_read_member(zipped, name))
    with prefix_errors(name), zipfile.ZipFile(stream) as inner:  # torch's format is a zip too
        size_limits.check_zip_directory(inner, max_expansion_ratio=1)
    stream.seek(0)
    return th.load(stream, map_location="cpu", weights_only=True)
