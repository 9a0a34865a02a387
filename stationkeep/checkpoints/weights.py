"""Loads a model's weights alone, from a run's directory or a single file."""

import functools
import os
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.checkpoints import checkpoint_of_nodes
from stationkeep._compat.layers import keras_of
from stationkeep._compat.optimizers import BUILT_FOR, BUILT_IN_AVERAGES
from stationkeep.checkpoints.extras import RESTORED
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.choosing import choose, newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import Lineage, best_last
from stationkeep.checkpoints.objects import provenance
from stationkeep.checkpoints.objects.graph import SLOT_OWNER, LiveGraph, Value
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.optimization.ema_config import LIVE
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE

BEST = "best"
_AVERAGE_SLOT = "average"
_TIMES_LOADED = "_stationkeep_times_loaded"


def times_loaded(model: Any) -> int:
    """Returns how often weights were loaded into `model`, which tells a trainer that its averages are stale."""
    return sum(vars(part).get(_TIMES_LOADED, 0) for part in tf.nest.flatten(model))


def load_weights(
    model: Any, model_dir: paths.PathLike, which: str | int = "latest", averaged: bool | str = False
) -> int:
    """Loads weights from a run's directory into `model`. It takes no lock, so the run may be live.

    ```python
    sk.load_weights(model, "runs/mlp", which="best")
    ```

    Args:
        model: A built model, with the layers of the one that was trained.
        model_dir: The run's directory, one that `ExportBest` or `EMACheckpointing` writes, or the path of a
            checkpoint in either, such as "runs/mlp/best/ckpt-500".
        which: "latest", "best" (what `ExportBest` kept), or the step of a checkpoint.
        averaged: True, or an average's name, loads that average in place of the live weights.
            "best" always loads the weights that were scored. Where a callback has ended `fit` by restoring its best
            weights, True loads those, and so does "best" if there is no export.

    Returns:
        The step of the weights.
    """
    require_built(model)
    directory = run = CheckpointDirectory(model_dir)
    candidates: Callable[[CheckpointDirectory], list[Entry]]
    if not DEFAULT_STORAGE.exists(run.path):
        if not DEFAULT_STORAGE.exists(f"{run.path}.index"):
            raise FileNotFoundError(f"There is no directory or checkpoint {run.path}.")
        if which != "latest":
            raise ValueError(f"{run.path} is one checkpoint, so leave out `which`. Received: {which!r}")
        directory = CheckpointDirectory(os.path.dirname(run.path))
        candidates = functools.partial(_named, os.path.basename(run.path))
        absent = f"{run.path} is not one of a run's checkpoints."
    elif restored := _restored(run, which, averaged):
        load_prefix(model, restored)
        provenance.note_loaded(model, run.path)
        return newest_first(run)[0].step
    elif which == "best":
        directory = CheckpointDirectory(os.path.join(run.path, BEST))
        averaged = False
        candidates = _best_first
        absent = f"{run.path} has no best weights. Add `actions.ExportBest` to the trainer."
    elif which == "latest":
        candidates = _available
        absent = f"{run.path} holds no checkpoint."
    elif isinstance(which, str):
        raise ValueError(f'`which` must be "latest", "best" or a step. Received: {which!r}')
    else:
        step = _checks.integer("which", which, minimum=0)
        candidates = functools.partial(_of_step, step)
        steps = sorted(entry.step for entry in _available(run))
        absent = f"{run.path} has no checkpoint of step {step}. It has steps {steps}."

    def load(entry: Entry) -> int:
        load_prefix(model, directory.prefix(entry), averaged)
        return entry.step

    def passed_over(prefix: str, fault: str) -> None:
        warnings.warn(f"Passing over the damaged checkpoint {prefix}: {fault}.", stacklevel=4)

    loaded = choose(directory, candidates, load, passed_over)
    if loaded is None:
        raise FileNotFoundError(absent)
    provenance.note_loaded(model, run.path if DEFAULT_STORAGE.exists(run.path) else directory.path)
    return loaded


def _restored(run: CheckpointDirectory, which: str | int, averaged: bool | str) -> str | None:
    """Returns the prefix of the weights that a callback has left in the model, if these are the ones asked for."""
    if which == "best":
        is_wanted = not _best_first(CheckpointDirectory(os.path.join(run.path, BEST)))
    else:
        is_wanted = which == "latest" and averaged is True
    entries = newest_first(run)
    if not (is_wanted and entries):
        return None
    prefix = run.extras_prefix(entries[0], RESTORED)
    return prefix if DEFAULT_STORAGE.exists(f"{prefix}.index") else None


def _named(name: str, directory: CheckpointDirectory) -> list[Entry]:
    return [entry for entry in directory.entries if entry.name == name]


def _of_step(step: int, directory: CheckpointDirectory) -> list[Entry]:
    return [entry for entry in _available(directory) if entry.step == step]


def _available(directory: CheckpointDirectory) -> list[Entry]:
    is_exported = any("run" in entry.info for entry in directory.entries)
    return _best_first(directory) if is_exported else newest_first(directory)


def _best_first(directory: CheckpointDirectory) -> list[Entry]:
    """Returns a run's exports, the best first.

    The run's own ledger decides which exports count, since the run may have been killed in a rollback.
    """
    runs = [entry.info["run"] for entry in directory.entries if "run" in entry.info]
    rollbacks = CheckpointDirectory(_joined(directory.path, runs[-1])).ledger.rollbacks if runs else []
    return best_last(Lineage(rollbacks).surviving(directory.entries))[::-1]


def _joined(directory: str, path: str) -> str:
    """Joins two paths, and resolves a leading `..` without `normpath`, which would break a URL."""
    first, _, rest = path.partition("/")
    if first == os.pardir:
        return _joined(os.path.dirname(directory), rest)
    return os.path.join(directory, path) if paths.is_local(path) else path


def load_prefix(model: Any, prefix: str, averaged: bool | str = False) -> None:
    """Loads one checkpoint's weights. The model changes only once all of them have been read."""
    bundle = bundles.Bundle(prefix)
    match = Match(LiveGraph(tf.train.Checkpoint(model=model)), bundle)
    if len(match.pairs) == 1:  # There is no `model` at its root, as after tf_keras's `save_weights`.
        match = Match(LiveGraph(tf.train.Checkpoint(model)), bundle)
    match.check(complete=True, weights_only=True)
    averages = _averages(match, averaged) if averaged and averaged != LIVE else {}
    assign_weights(match, lambda message: warnings.warn(message, stacklevel=2), averages)
    for part in tf.nest.flatten(model):
        vars(part)[_TIMES_LOADED] = times_loaded(part) + 1


def assign_weights(match: Match, warn: Callable[[str], None], averages: dict[int, Value]) -> None:
    """Restores everything but optimizers and metrics. `averages` maps a saved weight's node to its replacement."""
    bundle = match.bundle
    ignored = match.live.optimizer_nodes | match.live.metric_nodes
    pairs = [
        (value, saved)
        for value in match.live.values.values()
        if value.node not in ignored and (saved := match.partner(value))
    ]
    sources = [
        (value.variable, averages.get(saved.node, saved).keys[0])
        for value, saved in pairs
        if value.variable is not None
    ]
    # Lookup tables and the like restore themselves. A restore of the whole model would reach its optimizer.
    others = {saved.node: match.live.objects[value.node] for value, saved in pairs if value.variable is None}
    tensors = bundle.read([key for _, key in sources])
    with match.live.constants.restored(bundle, match.pairs, warn):
        if others:
            bundle.restore(checkpoint_of_nodes(match.proto, others))
        for (variable, _), tensor in zip(sources, tensors, strict=True):
            variable.assign(tf.cast(tensor, variable.dtype))


def _averages(match: Match, averaged: bool | str) -> dict[int, Value]:
    """Returns the saved averages that `averaged` asks for, by the node of their variable."""
    found: dict[int, Value] = {}
    names: list[str] = []
    for node in range(len(match.proto.nodes)):
        slots = {
            slot.removeprefix(f"{_AVERAGE_SLOT}_"): values
            for slot, values in match.slots(node).items()
            if slot.partition("_")[0] == _AVERAGE_SLOT
        }
        names += slots
        found |= slots.get(averaged if isinstance(averaged, str) else next(iter(slots), ""), {})
    if not names and (built_in := _built_in_averages(match)):
        names = [_AVERAGE_SLOT]
        found = built_in if averaged in (True, _AVERAGE_SLOT) else {}
    if not names:
        raise ValueError(
            f"{match.bundle.prefix} holds no averages. They are saved when the optimizer is an "
            "`ExponentialMovingAverage` on which `shadow_copy` was called, or has `use_ema=True`."
        )
    if not found:
        raise ValueError(f"{match.bundle.prefix} has no average named {averaged!r}. It has {names}.")
    return found


def _built_in_averages(match: Match) -> dict[int, Value]:
    """Returns the averages of `use_ema=True`, which Keras lists in the order of the optimizer's variables."""

    def children(node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in match.proto.nodes[node].children}

    found: dict[int, Value] = {}
    for edges in map(children, range(len(match.proto.nodes))):
        if BUILT_IN_AVERAGES in edges:
            owners = {name.removeprefix(SLOT_OWNER): node for name, node in edges.items()}
            if BUILT_FOR in edges:
                owners |= children(edges[BUILT_FOR])
            averages = children(edges[BUILT_IN_AVERAGES])
            found |= {owners[index]: match.saved[node] for index, node in averages.items() if index in owners}
    return found


def warm_start(model: Any, source: paths.PathLike) -> None:
    """Loads `init_checkpoint`: a run's directory, a checkpoint prefix, or a Keras weights or model file."""
    path = paths.normalize(source).removesuffix(".index")
    try:
        if path.endswith((".h5", ".keras")) and DEFAULT_STORAGE.exists(path):
            _load_keras_file(model, path)
        elif DEFAULT_STORAGE.exists(f"{path}.index"):
            load_prefix(model, path)
        elif DEFAULT_STORAGE.exists(path):
            load_weights(model, path)
        else:
            raise FileNotFoundError(
                f"`init_checkpoint` is not a run's directory, a checkpoint prefix, a .weights.h5 or a .keras "
                f"file: nothing is at {path}."
            )
    except bundles.Damaged as error:
        raise ValueError(f"`init_checkpoint` {path} is damaged: {error}.") from error


def _load_keras_file(model: Any, path: str) -> None:
    before = model.get_weights()
    with DEFAULT_STORAGE.local_copy(path) as local:
        try:
            model.load_weights(local)
        except (ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
            model.set_weights(before)  # Keras may have assigned some weights before it failed.
            raise ValueError(f"`init_checkpoint` {path} cannot be loaded into the model: {error}") from error


def require_built(model: Any) -> None:
    if keras_of(model, "Layer") and not (model.built or _has_weights(model)):
        raise ValueError(
            "The model has no weights yet. Build it first, for example by calling it on a batch."
        )


def _has_weights(model: Any) -> bool:
    return bool(LiveGraph(tf.train.Checkpoint(model=model)).values)
