"""Describes a `tf.data` pipeline by its stages, their functions and its sources. How fast it runs does not count."""

import collections
import re
import uuid
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import graphs, variable_use
from stationkeep.checkpoints.description import Setting, Settings, updated
from stationkeep.session.experiment.digests import arrays, files, noise
from stationkeep.session.experiment.digests.code import users_functions_in
from stationkeep.session.experiment.digests.graphs import Graph
from stationkeep.session.experiment.digests.values import Values

_METHODS = {"TensorSlice": "from_tensor_slices", "Tensor": "from_tensors", "TFRecord": "TFRecordDataset"}
_SELECTING = ("Take", "Skip", "Shard")
_SPLIT = "_stationkeep_split"


class Pipeline:
    """Gathers the settings of one dataset.

    Args:
        is_cut_by_steps: Whether the call takes a set number of batches, so that the dataset's length does not count.
    """

    def __init__(self, name: str, dataset: tf.data.Dataset, *, is_cut_by_steps: bool) -> None:
        self.environment: dict[str, str] = {}
        self.values: list[Values] = []
        self.variables: dict[str, tf.Variable] = {}
        stages = [
            stage
            for stage in compat.stages_with_file_lists(dataset)
            if compat.shapes_batches(stage) and not (is_cut_by_steps and _only_sets_the_length(stage))
        ][::-1]
        kinds = [compat.stage_kind(stage) for stage in stages]
        ops = [
            node.op
            for stage in stages
            for each in compat.functions_of(stage)
            for node in graphs.nodes_of(each)
        ]
        self._reads_files = any(compat.reads_files(stage, ops) for stage in stages)
        is_shuffled = "Shuffle" in kinds or self._reads_files
        self._any_order = is_shuffled and not any(kind in _SELECTING for kind in kinds)
        methods = [_METHODS.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower() for kind in kinds]
        stages_key = f"stages/{name}"
        self.environment[stages_key] = ", ".join(methods)
        # A library's reader or loader may consist of other stages in another version of that library.
        self.settings = {
            name: Setting("a dataset"),
            f"{name}/stages": Setting(", ".join(methods), depends_on=("versions/",)),
        }
        counts: collections.Counter[str] = collections.Counter()
        for stage, method in zip(stages, methods, strict=True):
            counts[method] += 1
            label = f"{method} {counts[method]}" if counts[method] > 1 else method
            own = self._of_stage(f"{name}/{label}", stage)
            self.settings |= updated(own, depends_on=(stages_key,) if methods.count(method) > 1 else ())

    def _of_stage(self, name: str, stage: Any) -> Settings:
        found = Values(name, compat.stage_arguments(stage)).settings
        tensors = compat.source_values(stage)
        columns = {
            f"{name}/data[{index}]" if len(tensors) > 1 else f"{name}/data": tensor
            for index, tensor in enumerate(tensors)
        }
        found |= self._of_source(columns, is_sliced=compat.stage_kind(stage) != "Tensor")
        if (seed := compat.stage_seed(stage)) is not None and noise.is_typed_seed(seed):
            found[f"{name}/seed"] = Setting(str(seed))
        if split := _split_by(stage):
            found[f"{name}/split"] = split
        functions = zip(compat.functions_of(stage), compat.python_functions_of(stage), strict=True)
        for function, source in functions:
            found |= self._of_function(name, function, source)
        return found

    def _of_source(self, columns: dict[str, Any], *, is_sliced: bool) -> Settings:
        found: Settings = {}
        for name, tensor in list(columns.items()):
            is_text = (
                isinstance(tensor, tf.Tensor)
                and tensor.dtype == tf.string
                and tensor.shape.num_elements() == 1
            )
            path = tf.reshape(tensor, []).numpy().decode(errors="surrogateescape") if is_text else ""
            if (own := files.of_path(name, path, reads_urls=self._reads_files)) is not None:
                found |= own
                del columns[name]
        any_order = self._any_order and is_sliced
        return found | arrays.of_columns(columns, any_order=any_order, reads_files=self._reads_files)

    def _of_function(self, name: str, function: Any, source: Any) -> Settings:
        graph = Graph(function, reads_files=self._reads_files)
        self.environment |= graph.versions()
        found = graph.settings(f"{name}/function", depends_on=())
        # Integer variables are left out, because they are seeds.
        floats = (each for each in variable_use.variables_of(function) if each.dtype.is_floating)
        self.variables |= {f"{name}/variable {index}": each for index, each in enumerate(floats, 1)}
        # The graph shows nothing of the Python code that it calls.
        callbacks = users_functions_in(graph.python_callbacks())
        for index, each in enumerate(callbacks, 1):
            found |= self._of_python(f"{name}/python {index}", each)
        if not callbacks:
            for each in users_functions_in([source]):
                found |= updated(self._of_python(f"{name}/function/code", each), within=f"{name}/function")
        return found

    def _of_python(self, name: str, function: Any) -> Settings:
        values = Values(name, function, in_data=True, of_dataset=settings_of)
        self.values.append(values)
        return values.settings


def settings_of(name: str, dataset: tf.data.Dataset) -> Settings:
    return Pipeline(name, dataset, is_cut_by_steps=True).settings


def _only_sets_the_length(stage: Any) -> bool:
    kind = compat.stage_kind(stage)
    return kind == "Repeat" or (kind == "Take" and compat.is_endless(compat.input_of(stage)))


def _split_by(stage: Any) -> Setting | None:
    """Describes which rows a `take` or `skip` gets from a shuffle that keeps one order, as a split does."""
    source = stage
    while compat.stage_kind(stage) in ("Take", "Skip") and (source := compat.input_of(source)) is not None:
        if compat.stage_kind(source) == "Repeat":
            return None
        if compat.keeps_its_order(source):
            if (seed := compat.stage_seed(source)) is not None:
                return Setting(f"by the seed {seed}")
            return Setting("by an unseeded shuffle", (vars(source).setdefault(_SPLIT, uuid.uuid4().hex),))
    return None
