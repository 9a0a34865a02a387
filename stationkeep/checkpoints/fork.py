"""Starts a new run from a step of another."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.checkpoints import description
from stationkeep.checkpoints.extras import BUFFERS, RESTORED, Extras, apart_from_rows
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import START, Entry, Ledger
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
        exports: The directories of the run's exports, relative to `source`.
    """
    storage = DEFAULT_STORAGE
    source_run = CheckpointDirectory(source)
    if step is not None:
        step = _checks.integer("step", step, minimum=0)
    if os.path.join(target, "").startswith(os.path.join(source, "")):
        raise ValueError(f"{target} is inside the run's own directory, which a fork leaves untouched.")
    if paths.is_local_file(target) or storage.names_in(target):
        raise FileExistsError(f"{target} is not an empty directory. A fork needs one, or a new name.")
    CheckpointDirectory(target)  # This raises for a path that TensorFlow could not restore from.
    while True:
        try:
            chosen = _copy(source_run, target, step, exports, keep_data)
            finish(chosen)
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
    matching = [entry for entry in kept if step in (None, entry.step)]
    if not matching:
        of_step = "" if step is None else f" of step {step}"
        steps = ", ".join(str(entry.step) for entry in kept)
        has = f"It has those of steps {steps}." if kept else "It has none."
        raise ValueError(f"{source.path} has no checkpoint{of_step}. {has}")
    chosen = matching[-1]
    bundle = bundles.Bundle(source.prefix(chosen))
    extras = Extras.read(source, chosen, bundle.fingerprint, with_input=True) or Extras()
    # Earlier checkpoints are copied too, so that a rollback finds the same ones as in the parent run.
    earlier = [entry for entry in source.entries if entry.step <= chosen.step]
    entries = _copy_entries(source, target, earlier, needed=chosen, keep_data=keep_data)
    ledger = Ledger(entries, last_preserved=source.ledger.last_preserved, rollbacks=source.ledger.rollbacks)
    if chosen is kept[-1]:  # The parent would resume with the state that a later rollback has kept.
        ledger.carried = source.ledger.carried
    else:
        ledger.rollbacks = ledger.rollbacks[: extras.values.get("rollbacks", 0)]
    _publish(ledger, target)
    described = description.saved_in(extras.values)
    if described.settings:
        description.write(target, described, source.storage)
    _copy_exports(source, exports, target, chosen.step, len(ledger.rollbacks))
    return chosen


def _copy_exports(run: CheckpointDirectory, names: list[str], target: str, step: int, rollbacks: int) -> None:
    for name in names:
        exports = CheckpointDirectory(os.path.join(run.path, name))
        standing = Lineage(run.ledger.rollbacks).surviving(exports.entries)
        own = [entry for entry in standing if entry.info and entry.step <= step]
        if not own:
            continue
        shown = best_last(own)[-1]  # In the parent, a later export may have superseded this one.
        home = os.path.join(target, name)
        entries = _copy_entries(exports, home, own, needed=shown)
        for entry in entries:
            entry.info = {**entry.info, "rollbacks": min(entry.info.get("rollbacks", 0), rollbacks)}
        _publish(Ledger(entries), home)


def _copy_entries(
    source: CheckpointDirectory, target: str, entries: list[Entry], needed: Entry, keep_data: bool = False
) -> list[Entry]:
    """Copies checkpoints to `target`, each after its extra state, and returns the entries of the intact ones.

    `needed` is copied first and made visible. Damage to it raises `Damaged`; other damaged ones are skipped.
    """
    copied = {}
    for entry in sorted(entries, key=lambda entry: entry is not needed):
        own = dataclasses.replace(
            entry, foreign=False, damaged=False, hidden=entry.hidden and entry is not needed
        )
        try:
            _copy_extras(source, entry, os.path.join(target, paths.EXTRAS), keep_data)
            is_shelved = own.hidden and (own.name == START or not paths.is_bucket(target))
            _copy_bundle(source.prefix(entry), os.path.join(target, paths.HIDDEN) if is_shelved else target)
        except (bundles.Damaged, FileNotFoundError) as error:
            if entry is needed:
                raise bundles.Damaged(f"{source.prefix(entry)} cannot be forked: {error}") from error
        else:
            copied[entry.name] = own
    return [copied[entry.name] for entry in entries if entry.name in copied]


def _copy_extras(source: CheckpointDirectory, entry: Entry, folder: str, keep_data: bool) -> None:
    """Copies the state that was saved beside a checkpoint. Training rows are copied only if `keep_data`."""

    def saved_prefixes(*parts: str) -> Iterator[str]:
        for part in parts:
            prefix = source.extras_prefix(entry, part)
            if source.storage.exists(f"{prefix}.index"):
                yield prefix

    for prefix in saved_prefixes("state", RESTORED):
        _copy_bundle(prefix, folder)
    # Either of these files may hold the rows.
    inputs = ("input", BUFFERS) if keep_data else ("input",)
    tensors = {
        key: value for prefix in saved_prefixes(*inputs) for key, value in bundles.Bundle(prefix).items()
    }
    positions: Any
    rows: Any
    positions, rows = apart_from_rows(tensors)
    if tensors:  # "forked" is added because a bundle cannot be empty.
        bundles.write(os.path.join(folder, f"input.{entry.name}"), {**positions, "forked": tf.constant(True)})
    if rows and keep_data:
        with privately(folder):
            bundles.write(os.path.join(folder, f"{BUFFERS}.{entry.name}"), rows)


def _copy_bundle(prefix: str, folder: str) -> None:
    storage = DEFAULT_STORAGE
    home, name = os.path.split(prefix)
    storage.make_directory(folder)
    files = bundles.files_in(home, storage).get(name, ())
    try:
        bundles.copy(prefix, os.path.join(folder, name), storage)
        bundles.Bundle(os.path.join(folder, name)).verify()
    except (bundles.Damaged, FileNotFoundError):
        for file in files:
            storage.remove(os.path.join(folder, file))
        raise


def _publish(ledger: Ledger, directory: str) -> None:
    DEFAULT_STORAGE.make_directory(os.path.join(directory, paths.PRIVATE))
    ledger.write(directory)
    # Taking the lock writes TensorFlow's `checkpoint` file.
    with CheckpointDirectory(directory).lock():
        pass
