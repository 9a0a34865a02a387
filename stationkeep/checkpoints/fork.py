"""Starts a new run from a step of another."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.checkpoints import description
from stationkeep.checkpoints.extras import BUFFERS, RESTORED, Extras, apart_from_rows
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry, Ledger
from stationkeep.checkpoints.files.lineage import Lineage, best_last
from stationkeep.storage import paths
from stationkeep.storage.privacy import privately
from stationkeep.storage.storage import DEFAULT_STORAGE


def copy_run(
    source: str,
    target: str,
    step: int | None,
    exports: list[str],
    finish: Callable[[Entry], None],
    keep_data: bool,
) -> int:
    """Copies what the run held at `step`, and returns that step. A failure leaves nothing behind.

    Args:
        exports: The directories of its exports, relative to its own.
    """
    storage, source_run = DEFAULT_STORAGE, CheckpointDirectory(source)
    if step is not None:
        step = _checks.integer("step", step, minimum=0)
    if os.path.join(target, "").startswith(os.path.join(source, "")):
        raise ValueError(f"{target} is inside the run's own directory, which a fork leaves untouched.")
    if paths.is_local_file(target) or storage.names_in(target):
        raise FileExistsError(f"{target} is not an empty directory. A fork needs one, or a new name.")
    CheckpointDirectory(target)  # It refuses a name that could not be restored from.
    while True:
        try:
            finish(chosen := _copy(source_run, target, step, exports, keep_data))
            return chosen.step
        except BaseException as error:
            for name in storage.names_in(target):
                storage.remove_tree(os.path.join(target, name))
            # A live run may have rotated its checkpoints meanwhile.
            if not (isinstance(error, bundles.Damaged | FileNotFoundError) and source_run.changed_on_disk()):
                raise
            source_run.refresh()


def _copy(
    source: CheckpointDirectory, target: str, step: int | None, exports: list[str], keep_data: bool
) -> Entry:
    kept = [entry for entry in source.entries if not entry.hidden]
    if not (matching := [entry for entry in kept if step in (None, entry.step)]):
        has = (
            f"It has those of steps {', '.join(str(entry.step) for entry in kept)}."
            if kept
            else "It has none."
        )
        raise ValueError(
            f"{source.path} has no checkpoint{'' if step is None else f' of step {step}'}. {has}"
        )
    chosen = matching[-1]
    bundle = bundles.Bundle(source.prefix(chosen))
    extras = Extras.read(source, chosen, bundle.fingerprint, with_input=True) or Extras()
    # The earlier ones too, since a rollback has to find what the parent's would.
    earlier = [entry for entry in source.entries if entry.step <= chosen.step]
    entries = _copy_entries(source, target, earlier, needed=chosen, keep_data=keep_data)
    ledger = Ledger(entries, last_preserved=source.ledger.last_preserved, rollbacks=source.ledger.rollbacks)
    if chosen is kept[-1]:  # Its parent would go on with what a later rollback has carried back.
        ledger.carried = source.ledger.carried
    else:
        ledger.rollbacks = ledger.rollbacks[: extras.values.get("rollbacks", 0)]
    _publish(ledger, target)
    if (described := description.saved_in(extras.values)).settings:
        description.write(target, described, source.storage)
    _copy_exports(source, exports, target, chosen.step, len(ledger.rollbacks))
    return chosen


def _copy_exports(run: CheckpointDirectory, names: list[str], target: str, step: int, rollbacks: int) -> None:
    for name in names:
        exports = CheckpointDirectory(os.path.join(run.path, name))
        standing = Lineage(run.ledger.rollbacks).surviving(exports.entries)
        if not (own := [entry for entry in standing if entry.info and entry.step <= step]):
            continue
        shown = best_last(own)[-1]  # A later one may have superseded it.
        entries = _copy_entries(exports, home := os.path.join(target, name), own, needed=shown)
        for entry in entries:
            entry.info = {**entry.info, "rollbacks": min(entry.info.get("rollbacks", 0), rollbacks)}
        _publish(Ledger(entries), home)


def _copy_entries(
    source: CheckpointDirectory, target: str, entries: list[Entry], needed: Entry, keep_data: bool = False
) -> list[Entry]:
    """`needed` is shown, and is the only one that may not be damaged. It goes first, its state before it."""
    copied = {}
    for entry in sorted(entries, key=lambda entry: entry is not needed):
        own = dataclasses.replace(
            entry, foreign=False, damaged=False, hidden=entry.hidden and entry is not needed
        )
        try:
            _copy_extras(source, entry, os.path.join(target, paths.EXTRAS), keep_data)
            _copy_bundle(source.prefix(entry), os.path.join(target, paths.HIDDEN if own.hidden else ""))
        except (bundles.Damaged, FileNotFoundError) as error:
            if entry is needed:
                raise bundles.Damaged(f"{source.prefix(entry)} cannot be forked: {error}") from error
        else:
            copied[entry.name] = own
    return [copied[entry.name] for entry in entries if entry.name in copied]


def _copy_extras(source: CheckpointDirectory, entry: Entry, folder: str, keep_data: bool) -> None:
    """Training rows are copied only if `keep_data`, whichever of the files the checkpoint has them in."""
    state, *inputs = (
        source.extras_prefix(entry, part) for part in ("state", "input", *[BUFFERS] * keep_data)
    )
    is_there = lambda prefix: source.storage.exists(f"{prefix}.index")  # noqa: E731
    for prefix in filter(is_there, (state, source.extras_prefix(entry, RESTORED))):
        _copy_bundle(prefix, folder)
    tensors = {
        key: value for prefix in filter(is_there, inputs) for key, value in bundles.Bundle(prefix).items()
    }
    positions: Any
    rows: Any
    positions, rows = apart_from_rows(tensors)
    if tensors:  # The mark is there since a bundle cannot be empty.
        bundles.write(os.path.join(folder, f"input.{entry.name}"), {**positions, "forked": tf.constant(True)})
    if rows and keep_data:
        with privately(folder):
            bundles.write(os.path.join(folder, f"{BUFFERS}.{entry.name}"), rows)


def _copy_bundle(prefix: str, folder: str) -> None:
    storage, (home, name) = DEFAULT_STORAGE, os.path.split(prefix)
    storage.make_directory(folder)
    files = bundles.files_in(home, storage).get(name, ())
    try:
        for file in files:
            storage.copy(os.path.join(home, file), os.path.join(folder, file))
        bundles.Bundle(os.path.join(folder, name)).verify()
    except (bundles.Damaged, FileNotFoundError):
        for file in files:
            storage.remove(os.path.join(folder, file))
        raise


def _publish(ledger: Ledger, directory: str) -> None:
    DEFAULT_STORAGE.make_directory(os.path.join(directory, paths.PRIVATE))
    ledger.write(directory)
    with CheckpointDirectory(directory).lock():  # It writes TensorFlow's own list.
        pass
