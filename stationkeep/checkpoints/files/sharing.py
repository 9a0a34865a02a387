"""Tensors that do not change are written twice, and from then on linked into each checkpoint as one of its shards.

The two copies take turns, so that one damaged file cannot cost two checkpoints in a row. Nothing depends on the
folder that holds them: a checkpoint's link is a file like any other.
"""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Hashable

import tensorflow as tf

from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.digests import Digests, digest
from stationkeep.storage import errors, paths
from stationkeep.storage.storage import Storage

# Fewer bytes than this are quicker to write than to link.
_FEWEST_BYTES = 8 << 20
# A smaller tensor is not worth a digest.
_FEWEST_IN_A_TENSOR = 4 << 10
# Each save reads a part of its copy again, so that silent damage shows within this many uses.
_SAVES_PER_CHECK = 32
_DATA, _INDEX = ".data-00000-of-00001", ".index"
_Digests = dict[str, Hashable]


@dataclasses.dataclass
class _Copy:
    prefix: str
    # The digests of the copy's tensors, or None until this process has read or written the copy.
    digests: _Digests | None = None
    stamp: Hashable = None
    uses: int = 0

    def next_to_check(self) -> list[str]:
        self.uses += 1
        return sorted(self.digests or ())[self.uses % _SAVES_PER_CHECK :: _SAVES_PER_CHECK]


class SharedTensors:
    """Keeps the two copies of one directory's unchanged tensors, and links them into new checkpoints."""

    def __init__(self, directory: str, storage: Storage) -> None:
        self._folder = os.path.join(directory, paths.SHARED)
        self._storage = storage
        self._copies = [_Copy(os.path.join(self._folder, name)) for name in "ab"]
        self._can_link = None if paths.is_local(directory) else False  # None until a link is tried.
        # The last save's digests, and the keys that have been seen to change.
        self._last: _Digests | None = None
        self._changing: set[str] = set()
        self._digests = Digests()

    def write(
        self,
        prefix: str,
        tensors: bundles.Tensors,
        frozen: Collection[str],
        newest: list[str],
        *,
        is_alone: bool,
    ) -> bool:
        """Writes a two-shard bundle and empties `tensors`, or returns False without writing if nothing is shared.

        Args:
            frozen: The keys that are not expected to change, so that even the first save can share them.
            newest: The files of the newest checkpoint, whose copy this checkpoint must not use.
            is_alone: Whether no checkpoint on the other copy will be kept. All of this copy is then verified.
        """
        if self._can_link is False:
            return False
        unchanged = self._unchanged(tensors, frozen)
        if not unchanged:
            return False
        drafts = f"{prefix}.parts"
        self._storage.make_directory(drafts)
        self._can_link = self._can_link or self._has_links(os.path.join(drafts, "trial"))
        if not self._can_link:
            return False
        taken = {self._stamp(path) for path in newest} - {None}
        copy = min(self._copies, key=lambda each: self._stamp(each.prefix + _DATA) in taken)
        if not self._is_reusable(copy, unchanged, tensors, checks_all=is_alone):
            self._replace(
                copy, {key: tensors[key] for key in unchanged}, unchanged, os.path.join(drafts, "new")
            )
        for key in copy.digests or ():
            del tensors[key]
        own = os.path.join(drafts, "own")
        bundles.write_verified(own, tensors, self._storage)
        self._storage.retrying(prefix, lambda: self._merge([own, copy.prefix], drafts, prefix))
        return True

    def _has_links(self, trial: str) -> bool:
        self._storage.write(trial, b"")
        try:
            self._storage.link(trial, f"{trial}-link")
        except errors.NoLinks:
            self._storage.remove_tree(self._folder)  # The directory may have been copied from elsewhere.
            return False
        return True

    def _merge(self, parts: list[str], drafts: str, prefix: str) -> None:
        """Merges `parts` into one bundle. TensorFlow consumes its inputs, so it gets links, which allows a retry."""
        links = [os.path.join(drafts, str(shard)) for shard in range(len(parts))]
        storage = self._storage.without_retries()
        for part, link in zip(parts, links, strict=True):
            for suffix in (_DATA, _INDEX):
                storage.link(part + suffix, link + suffix)
        bundles.merge(links, prefix)
        storage.sync(prefix + _INDEX)

    def _unchanged(self, tensors: bundles.Tensors, frozen: Collection[str]) -> _Digests:
        """Returns the digests of the large tensors whose content is unchanged, or none if too little is."""
        large = {
            key: tensor
            for key, tensor in tensors.items()
            if isinstance(key, str) and key not in self._changing and _size(tensor) >= _FEWEST_IN_A_TENSOR
        }
        if sum(map(_size, large.values())) < _FEWEST_BYTES:
            return {}
        digests = self._digests.of(large)
        last = self._last
        self._last = digests
        if last is None:
            keys = digests.keys() & set(frozen)
        else:
            self._changing |= {key for key in digests.keys() & last.keys() if digests[key] != last[key]}
            keys = digests.keys() & last.keys() - self._changing
        if sum(_size(large[key]) for key in keys) < _FEWEST_BYTES:
            if last is not None:
                self._storage.remove_tree(self._folder)
            return {}
        self._digests.hold((key, large[key], digests[key]) for key in keys)
        return {key: digests[key] for key in keys}

    def _stamp(self, path: str) -> Hashable:
        with contextlib.suppress(FileNotFoundError):
            return self._storage.stamp(path)
        return None

    def _is_reusable(
        self, copy: _Copy, unchanged: _Digests, tensors: bundles.Tensors, *, checks_all: bool
    ) -> bool:
        """Returns whether `copy` is intact, holds only current values, and holds most of what could be shared."""
        if (stamp := self._stamp(copy.prefix + _DATA)) is None:
            return False
        try:
            bundle = bundles.Bundle(copy.prefix, self._storage)
            if copy.digests is None or stamp != copy.stamp:
                copy.digests = {key: digest(tensor) for key, tensor in bundle.items()}
                copy.stamp = stamp
            else:
                for key in copy.digests if checks_all else copy.next_to_check():
                    bundle.read([key])
        except bundles.Damaged:
            return False
        assert self._last is not None
        held = sum(_size(tensors[key]) for key in copy.digests if key in tensors)
        wanted = sum(_size(tensors[key]) for key in unchanged if key in tensors)
        return copy.digests.items() <= self._last.items() and held >= 0.9 * wanted

    def _replace(self, copy: _Copy, tensors: bundles.Tensors, digests: _Digests, draft: str) -> None:
        """Rewrites `copy` as new files, since checkpoints hold links to its old files."""
        copy.digests = None
        self._storage.make_directory(self._folder)
        bundles.write_verified(draft, tensors, self._storage)
        self._storage.remove(copy.prefix + _INDEX)
        for suffix in (_DATA, _INDEX):
            self._storage.move(draft + suffix, copy.prefix + suffix)
        copy.stamp = self._stamp(copy.prefix + _DATA)
        copy.digests = digests


def _size(tensor: tf.Tensor) -> int:
    if tensor.dtype.is_numeric or tensor.dtype.is_bool:
        return tensor.shape.num_elements() * tensor.dtype.size
    return 0
