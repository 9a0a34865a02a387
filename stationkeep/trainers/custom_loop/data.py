"""The data of a loop. It is handed over with each pass, so a restored position waits for it."""

import gc
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import stages
from stationkeep.checkpoints.description import Description, differences
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import PutBack, Saveable
from stationkeep.data.host_stream import END, HostStream
from stationkeep.data.position import Position, kept_of
from stationkeep.data.replay import Replay
from stationkeep.data.sources.dataset_source import DatasetSource
from stationkeep.data.sources.shuffles import Shuffles
from stationkeep.session.experiment import data as described
from stationkeep.session.experiment import messages
from stationkeep.session.experiment.part import Part
from stationkeep.step.setup import Setup
from stationkeep.trainers.custom_loop.functions.scope import Names
from stationkeep.trainers.model_dir import ModelDir
from stationkeep.trainers.protection import Protection

# What a draw gives if a signal has cut a replay short.
INTERRUPTED: Any = object()
_NAME, _KEY = "data", "loop_data"
_DEEPEST_WRAPPING = 3
_MADE_BY_THE_LOOP = "Unless the script is edited, its data depends on the weights or on something untracked."


class LoopData(Saveable):
    """Draws the batches of one pass after another. Each pass may have other data.

    Args:
        generators: The tracked random generators.
        in_epochs: Whether the loop makes passes by itself. Otherwise it has one, which is cut by steps.

    Attributes:
        has_whole_passes: Whether every pass over the present data has been read to its end.
        pulse: Goes up before each draw and after it.
    """

    def __init__(
        self,
        setup: Setup,
        own: Protection,
        directory: ModelDir,
        names: Names,
        generators: list[Any],
        *,
        in_epochs: bool,
    ) -> None:
        self._setup, self._own, self._directory = setup, own, directory
        self._names, self._generators, self._in_epochs = names, generators, in_epochs
        self.stream = HostStream(_NAME, iter(()), setup.replicas)
        warn = directory.log.warn if directory.path else lambda _: None
        self._warn_of_resumes = warn
        owner = tf.nest.flatten(setup.model)[0]
        self.position = Position(self.stream, owner, Replay(setup.interrupted), warn, kept_of(own.keep_data))
        self._given: Any = None
        # `since` and `epoch` are the first and the last epoch that have read the present data.
        self._record: dict[str, Any] = {"since": None, "epoch": None, "seed": own.seed, "lasts": False}
        # The last epoch's data, until this one's first batch. Its save may yet be refused, and rolled back.
        self._previous: tuple[Any, HostStream, dict[str, Any]] | None = None
        self._restored: Extras | None = None
        self._shuffle_counts: dict[str, list[int]] = {}
        self._ahead: list[Any] = []
        self._parts: dict[int, tuple[Any, Part]] = {}
        self.has_whole_passes, self.has_failed = True, False
        self.pulse = 0

    def name_in_script(self) -> str | None:
        """Returns the name that the present data, or a dataset that it is built on, had before the loop."""
        source = self.stream.source
        inputs = stages.below(source.pipeline) if isinstance(source, DatasetSource) else ()
        return next(filter(None, map(self._names.name_of, [self._given, *inputs])), None)

    def describe(self, data: Any, stream: HostStream | None = None) -> Part:
        """Returns the settings of some data. Those of a generator are kept from before its first batch."""
        if id(data) in self._parts:
            return self._parts[id(data)][1]
        stream = stream or HostStream(_NAME, data, self._setup.replicas)
        part = described.of_streams([stream], is_cut_by_steps=not self._in_epochs)
        if not isinstance(stream.source, DatasetSource):
            is_a_bar = type(data).__module__.startswith("tqdm")
            part |= described.of_object(_NAME, data.iterable if is_a_bar else data)
        if self._names.name_of(data):
            self._parts[id(data)] = data, part
        return part

    def begin_pass(self, data: Any, epoch: int) -> None:
        """Begins the pass of an epoch, or returns to the restored place in it."""
        restored = self._restored
        self._drop_what_is_ahead()
        is_again = self._record["epoch"] == epoch and restored is not None
        is_same = data is self._given and (is_again or not self.stream.is_for_one_pass)
        if not is_same:
            self._switch_to(data, epoch)
        follows_a_pass = is_same
        if restored is not None:
            follows_a_pass = self._return_to(restored, epoch, is_same=is_same)
        self._restored, passes = None, self.position.passes
        if follows_a_pass:
            self._record["lasts"] = True
            passes.end_epoch()
            passes.next_pass()
        if self._in_epochs:
            passes.begin_epoch()
        self._record["epoch"] = epoch

    def end_pass(self) -> None:
        if not self._record["lasts"]:
            self._count_shuffles()

    def _count_shuffles(self) -> None:
        """Closes the present data, and notes the passes of the script's dataset behind it, which may come again."""
        self.close()
        if (
            self._given is not None
            and (name := self.name_in_script())
            and (shuffles := self._shuffles_of(name))
        ):
            self._shuffle_counts = self._shuffle_counts | {name: shuffles.counts()}

    def _shuffles_of(self, name: str) -> Shuffles | None:
        dataset = self._names.values.get(name)
        return Shuffles(dataset) if isinstance(dataset, tf.data.Dataset) else None

    def _switch_to(self, data: Any, epoch: int) -> None:
        self._count_shuffles()
        self._previous = self._given, self.stream, self._record
        self._given, self.stream = data, HostStream(_NAME, data, self._setup.replicas)
        source, seed = self.stream.source, self._record["seed"]
        seed = self._directory.team.from_chief(source.seed) if seed is None else seed
        source.seed, source.other_generators = (seed + epoch) % 2**63, self._generators
        part = self.describe(data, self.stream) if self._directory.path else Part()
        lasts = bool(self._names.name_of(data)) and not self.stream.is_for_one_pass
        now, earlier = Description(part.settings, part.environment), self._record.get("description")
        varies = not lasts and bool(earlier and differences(Description.from_json(earlier), now))
        self._record = {
            "since": epoch,
            "epoch": None,
            "seed": seed,
            "lasts": lasts,
            "varies": varies,
            "description": now.as_json(),
        }
        self.has_whole_passes = True
        self._read_the_stream()
        self.position.warn_if_inexact()
        if self._in_epochs and self.stream.length() == math.inf:
            self._warn_of_resumes(
                "`loop.batches` was given data that never ends. A count of its batches starts again in a resumed run, "
                "so end each epoch with `.take(n)`, or use `loop.steps`."
            )
        if not isinstance(source, DatasetSource) and _wraps_a_dataset(data, _DEEPEST_WRAPPING):
            self._warn_of_resumes(
                f"`loop.batches` was given a {type(data).__name__} around a dataset, whose shuffles a resumed run "
                "cannot repeat. Give it the dataset itself, as in `tqdm(loop.batches(dataset))`, and join "
                "datasets with `tf.data.Dataset.zip`."
            )

    def _read_the_stream(self) -> None:
        self.position.go_on_in(self.stream)
        if self._in_epochs:
            self.position.passes.leave_to_the_caller()

    def _return_to(self, restored: Extras, epoch: int, *, is_same: bool) -> bool:
        """Goes to the restored position if it is in this data. Returns whether that is the end of an earlier pass."""
        saved = restored.values[_KEY]
        before, now = (Description.from_json(each["description"]) for each in (saved, self._record))
        found = differences(before, now) if self._directory.team.is_chief else []
        lines = self._directory.team.from_chief(messages.lines_of(found))
        is_in_the_pass = saved["epoch"] == epoch
        if is_in_the_pass and lines and saved["varies"]:
            found = []
            self._warn_of_resumes(
                f"The loop makes other data for this epoch than it did before. {_MADE_BY_THE_LOOP}"
            )
        elif is_in_the_pass and lines and not restored.changed & {each.name for each in found}:
            self._directory.experiment.admit_late(lines, _MADE_BY_THE_LOOP)
        goes_on = is_in_the_pass or (saved["lasts"] and not lines)
        self._shuffle_counts = saved["shuffles"]
        for name, counts in self._shuffle_counts.items():
            if not (goes_on and name == self.name_in_script()) and (shuffles := self._shuffles_of(name)):
                shuffles.set_between_passes(counts)
        if not goes_on:
            if is_same:
                self._switch_to(self._given, epoch)
            return False
        restored.changed |= {each.name for each in found}
        left_out = self.position.carried()
        self.position.restore_from(restored)
        self.position.set_carried(left_out)
        self._record |= {"since": saved["since"], "lasts": saved["lasts"], "varies": saved["varies"]}
        return not is_in_the_pass

    @property
    def is_waiting(self) -> bool:
        """Whether a restored position waits for its pass."""
        return self._restored is not None

    @property
    def is_at_position(self) -> bool:
        """Whether the present data is that of the last restore, so that its batches can be read again at once."""
        return self._restored is None or self._restored.values[_KEY]["since"] == self._record["since"]

    @property
    def can_save_between_epochs(self) -> bool:
        """Whether a resume could tell, without the next epoch's data, where that begins."""
        source = self.stream.source
        shuffles = isinstance(source, DatasetSource) and source.random_stages()
        return bool(self._record["lasts"] or (self._record["since"] and not shuffles))

    def steps_left(self) -> float | None:
        """Returns the steps that the pass still has, if that is known."""
        if self.position.passes.repeats:
            return math.inf
        length = self.stream.length()
        return None if length is None else max(0, length - self.position.passes.batch)

    def peek(self) -> Any:
        """Returns what the next draw will. If that fails, the draw raises the error."""
        if not self._ahead:
            try:
                self._ahead = [self._read()]
            except Exception as error:
                self._ahead = [error]
        return self._ahead[0]

    def draw(self) -> Any:
        """Returns the next batch, `END` or `INTERRUPTED`."""
        self.has_failed = True
        batch = self._ahead.pop() if self._ahead else self._read()
        if isinstance(batch, Exception):
            raise batch
        self.has_failed = False
        if batch is not END and batch is not INTERRUPTED:
            self.position.advance(1)
            self._previous = None
        return batch

    def _read(self) -> Any:
        position = self.position
        self.pulse += 1
        try:
            while position.arrive():
                position.batches_before_gap()
                if (batch := self.stream.draw()) is not END or not position.passes.go_on():
                    return batch
            return INTERRUPTED
        except BaseException:
            position.lose_place()
            raise
        finally:
            self.pulse += 1

    def _drop_what_is_ahead(self) -> None:
        if self._ahead and self._ahead.pop() is not END:
            self.stream.readers[0].close()

    def close(self) -> None:
        self.stream.readers[0].close()

    def save_to(self, extras: Extras) -> None:
        if self._restored is None:
            self.position.save_to(extras)
            extras.values[_KEY] = self._record | {"shuffles": self._shuffle_counts}
            return
        extras.values |= {key: self._restored.values[key] for key in (_KEY, "input", "passes")}
        own = f"{self._directory.team.index}/"
        extras.positions |= {
            key: value for key, value in self._restored.positions.items() if key.startswith(own)
        }

    def restore_from(self, extras: Extras) -> None:
        self._drop_what_is_ahead()
        self._restored = extras
        if self._previous and self._previous[2]["since"] == extras.values[_KEY]["since"]:
            self.close()
            (self._given, self.stream, self._record), self._previous = self._previous, None
            self._read_the_stream()
        self._record["seed"] = extras.values[_KEY]["seed"]
        if self.is_at_position and self._given is not None:
            self.position.restore_from(extras)
        else:
            self.position.restore_count_from(extras)

    def snapshot(self) -> PutBack:
        return self.position.snapshot() if self.is_at_position else lambda: None


def _wraps_a_dataset(data: Any, depth: int) -> bool:
    if isinstance(data, tf.data.Iterator | tf.data.NumpyIterator):
        return True
    if isinstance(data, tf.data.Dataset):
        return any(map(stages.reshuffles, stages.below(data)))
    if not depth or not (isinstance(data, Iterator | tuple | dict) or hasattr(data, "__iter__")):
        return False
    inside = (
        each for each in gc.get_referents(data)[:32] if not (isinstance(each, dict) and "__name__" in each)
    )
    return any(_wraps_a_dataset(each, depth - 1) for each in inside)
