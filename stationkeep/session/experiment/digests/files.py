"""Describes data files by their content and not by their location, so that a data folder can be moved."""

import collections
import hashlib
import itertools
import os
import re
from collections.abc import Iterator

import numpy as np

from stationkeep.checkpoints.description import Setting, Settings
from stationkeep.session.experiment.digests.code import digest, looks_like_a_path
from stationkeep.storage import paths
from stationkeep.storage.errors import Unreachable
from stationkeep.storage.file_systems import tensorflows_file_system_of
from stationkeep.storage.storage import Storage

# Data is read as `tf.data` reads it, with the same credentials, so data in a bucket needs no extra.
_STORAGE = Storage(tensorflows_file_system_of)
# How many files of a list are opened, and how many bytes of each are read at most. At a URL each read is a request.
_LOCAL_FILES, _REMOTE_FILES, _BYTES_OF_A_LIST, _BLOCK = 1024, 32, 64 << 20, 4096
_FILES_OF_A_FOLDER, _ENTRIES_WALKED, _RECORDS = 64, 5000, 4096
# Programs and their outputs often lie beside the data.
_NOT_DATA = re.compile(
    r"^[._]|\.(pyc?|ipynb|sh|md|log|out|err|keras|html)$|\.weights\.h5$|tfevents|^(log|history|metric|result)s?\b"
)


def are_files(names: list[str], *, reads_urls: bool) -> bool:
    return os.path.isfile(names[0]) or (reads_urls and _is_url(names[0]))


def _is_url(path: str) -> bool:
    return not paths.is_local(path) and not path.startswith("http")


def relative(names: list[str]) -> list[str]:
    """Returns the paths without the start that all of them share."""
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    return [name[start:] for name in names]


def content_of(names: list[str]) -> str:
    """Returns a digest of the files' content, from an evenly spread sample if they are many or large."""
    is_local = paths.is_local(names[0])
    names = sorted(set(names))
    sample = names[:: -(-len(names) // (_LOCAL_FILES if is_local else _REMOTE_FILES))]
    return digest([_file_digest(name, len(sample)) for name in sample])


def _file_digest(path: str, among: int) -> str | None:
    """Returns a digest of one file in a sample of `among` files, or None if the file cannot be read."""
    is_local = paths.is_local(path)
    try:
        size = _STORAGE.size(path)
        allowed = _BYTES_OF_A_LIST // among if is_local else 2 * _BLOCK
        count = 1 if size <= allowed else 16 if is_local else 2
        length = min(size, allowed // count)
        starts = np.linspace(0, size - length, count, dtype=np.int64).tolist()
        blocks = [_STORAGE.read(path, start, length) for start in starts]
    except Unreachable:
        raise
    except (OSError, ValueError):
        return None
    records = list(itertools.islice(_records_in(blocks[0], size), max(1, _RECORDS // among)))
    return digest(size, hashlib.sha256(b"".join(records or blocks)).hexdigest())


def _records_in(content: bytes, size: int) -> Iterator[bytes]:
    """Yields each record of a TFRecord file with its bytes sorted, since the order of features varies by process."""
    start = 0
    while start + 12 <= len(content):
        end = start + 12 + int.from_bytes(content[start : start + 8], "little")
        # Each length is followed by its checksum, and an `Example` starts with a newline.
        if end + 4 > min(size, len(content)) or content[start + 12 : start + 13] != b"\n":
            return
        yield np.sort(np.frombuffer(content[start + 12 : end], np.uint8), kind="stable").tobytes()
        start = end + 4


def of_path(name: str, path: str, *, reads_urls: bool) -> Settings | None:
    """Describes a file, a folder, or a pattern or prefix in a folder. Returns None if `path` is not a path."""
    if not re.search(r"\w", path) or "\0" in path:
        return None
    if os.path.isfile(path) and not re.search(r"\.(py|ipynb)$", path):
        return {name: Setting(f"the file {path}", (content_of([path]),))}
    if reads_urls and _is_url(path) and (content := _file_digest(path, 1)):
        return {name: Setting(f"the file {path}", (digest([content]),))}
    if not (looks_like_a_path(path) or os.path.isdir(path)):
        return None
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    contents = {
        os.path.relpath(file, folder): _file_digest(file, _FILES_OF_A_FOLDER)
        for file in _data_files_in(folder)
    }
    if not contents:
        return {} if looks_like_a_path(path) else None
    # A folder at the same path may gain or lose files. A folder that has moved must hold the same files.
    digests = digest(contents, os.path.relpath(path, folder)), digest(path)
    each = {f"{name}/{file}": Setting("a file", (str(content),)) for file, content in contents.items()}
    return {name: Setting(f"the folder {path}", digests), **each}


def _data_files_in(folder: str) -> list[str]:
    """Returns a sample of the files with the suffix that takes the most space."""
    sizes: dict[str, int] = {}
    for file in itertools.islice(_walk(folder), _ENTRIES_WALKED):
        if os.path.isfile(file) and not _NOT_DATA.search(os.path.basename(file)):
            sizes[file] = os.path.getsize(file)
    totals: collections.Counter[str] = collections.Counter()
    for file, size in sizes.items():
        totals[os.path.splitext(file)[1]] += size
    files = [
        file for suffix, _ in totals.most_common(1) for file in sizes if os.path.splitext(file)[1] == suffix
    ]
    return files[:: -(-len(files) // _FILES_OF_A_FOLDER) or 1]


def _walk(folder: str) -> Iterator[str]:
    for home, folders, files in os.walk(folder):
        is_a_run = paths.PRIVATE in folders
        folders[:] = [] if is_a_run else sorted(each for each in folders if not each.startswith((".", "_")))
        yield home
        if not (is_a_run and home != folder):
            yield from (os.path.join(home, file) for file in sorted(files))
