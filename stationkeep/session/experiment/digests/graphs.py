"""Describes a traced function by what it computes. Names, dead code, prints and summaries do not count."""

import functools
import hashlib
import inspect
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import graphs as compat
from stationkeep._compat.preprocessing import is_lookup_code
from stationkeep.checkpoints.description import CONSTANTS_IN, OPERATIONS, VERSIONS, Setting, Settings
from stationkeep.session.experiment.digests import arrays, files
from stationkeep.session.experiment.digests.code import digest, library_of, looks_like_a_path
from stationkeep.session.experiment.digests.values import number_text

# Hashes are themselves added and multiplied, so that the order of terms, which a `set` may decide, does not count.
_PRIME = 2**127 - 1
_SUMS, _PRODUCTS = {"Add", "AddV2", "AddN"}, {"Mul"}
_ALGEBRA = _SUMS | _PRODUCTS
_PASS_ON = {
    "Identity",
    "EnsureShape",
    "CheckNumerics",
    "CheckNumericsV2",
    "PrefetchDataset",
    "OptionsDataset",
}
# In a backward pass these ops only undo broadcasting, and depend on the order of the terms.
_PASS_ON_BACKWARD = {"Sum", "Reshape"}
_WRITES = re.compile(r"Assign\w*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign)\w*")
# Inputs that differ from one process to the next, by the operations that have them.
_ARBITRARY = {
    r"Stateless(?!If|While|Case)": {"seed", "seed2", "key", "counter"},
    r"Collective": {"group_key", "instance_key", "base_key", "ordering_token"},
}
_IGNORED_ATTRIBUTES = re.compile(
    r"_.*|seed2?|token|(shared|debug|frame)_name|container|config(_proto)?|executor_type|metadata|deterministic"
    r"|parallel_iterations|(group|instance)_key|value|output_shapes|T(in|out|arguments)?"
)
_LONGEST_SHOWN, _MOST_SHOWN = 4, 200


def _hashed(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=15).digest(), "little")


class Graph:
    """Hashes the operations that some tensors, and the writes to variables, depend on.

    Args:
        function: A concrete function.
        results: The tensors that count. By default the function's outputs.
        variable_names: Names that tell variables of the same shape apart, by the id of the variable's handle.
        restored_scopes: The names of the layers whose constants a checkpoint restores.
        reads_files: None if strings are never paths, False if they may be local paths, True if also URLs.
    """

    def __init__(
        self,
        function: Any,
        results: Iterable[tf.Tensor] | None = None,
        *,
        variable_names: Mapping[int, str] | None = None,
        restored_scopes: Collection[str] = (),
        reads_files: bool | None = None,
    ) -> None:
        self._graph, self._reads_files = function.graph, reads_files
        definition = function.graph.as_graph_def()
        self._library = {each.signature.name: each for each in definition.library.function}
        self._variable_names = variable_names or {}
        self._restored = re.compile(
            "|".join(rf"(^|/){re.escape(scope)}(_\d+)?/" for scope in restored_scopes) or "(?!)"
        )
        self._has_restored = bool(restored_scopes)
        self._captured = {inner.op.name: outer for outer, inner in self._graph.captures}
        self._arguments = {each.op.name: index for index, each in enumerate(self._graph.inputs)}
        self._lookups = [node for node in compat.nodes_in(definition) if node.op == "LookupTableFindV2"]
        self._writers: dict[str, bool] = {}
        self._numbers: list[float] = []
        self._paths: list[str] = []
        self._tokens: list[str] = []
        self._counts = 0
        # The constants as text, by the name of the user's function that they are written in.
        self._constants: dict[str, list[str]] = {}
        self._libraries: set[str] = set()
        # The operation of the outermost graph that is being hashed.
        self._place = ""
        names = [tensor.name for tensor in (self._graph.outputs if results is None else results)]
        outputs, writes = self._evaluate(definition.node, {}, names, is_outermost=True)
        self._digest = digest(outputs if results is None else sorted(outputs), writes)

    def settings(self, name: str, depends_on: tuple[str, ...]) -> Settings:
        """Returns a setting for the whole graph, and a detail with the constants of each of the user's functions."""
        conditions = (VERSIONS, *depends_on)
        whole = Setting(
            f"{self._counts}{OPERATIONS}", (self._digest,), tuple(self._numbers), 5e-7, depends_on=conditions
        )
        found = {name: whole}
        for function, texts in self._constants.items():
            listed = "; ".join(texts[:_MOST_SHOWN])
            found[f"{name}/{CONSTANTS_IN}`{function}`"] = Setting(listed, within=name, depends_on=conditions)
        for index, path in enumerate(dict.fromkeys(self._paths), 1):
            found |= files.of_path(f"{name}/path {index}", path, reads_urls=bool(self._reads_files)) or {}
        return found

    def python_callbacks(self) -> list[Any]:
        """Returns the Python callables behind `py_function`s and generators, whose code the graph does not show."""
        return [each for token in self._tokens if (each := compat.python_callback(token)) is not None]

    def versions(self) -> dict[str, str]:
        """Returns the versions of the libraries whose code has added to the graph."""
        known = {name: getattr(sys.modules.get(name), "__version__", None) for name in self._libraries}
        return {f"{VERSIONS}{name}": version for name, version in known.items() if isinstance(version, str)}

    def _evaluate(
        self, nodes: Iterable[Any], given: dict[str, int], outputs: list[str], *, is_outermost: bool = False
    ) -> tuple[list[int], list[int]]:
        """Returns the hashes of the `outputs` of a graph or function, and those of its writes."""
        by_name = {node.name: node for node in nodes}
        known = dict(given)
        writers = [name for name, node in by_name.items() if self._writes(node)]

        def value_of(tensor: str) -> int:
            node, _, port = tensor.partition(":")
            is_first = port in ("", "0") or by_name[node].op in _ALGEBRA or _passes_on(by_name[node])
            return known[node] if is_first else _hashed(known[node], port)

        waiting = [name.partition(":")[0] for name in reversed([*outputs, *writers])]
        while waiting:  # A backward pass is thousands of operations deep, which is too deep for recursion.
            if (name := waiting[-1]) in known:
                waiting.pop()
                continue
            inputs = _inputs_of(by_name[name])
            producers = (each.partition(":")[0] for each in inputs)
            if missing := [node for node in producers if node not in known]:
                waiting += reversed(missing)
                continue
            if is_outermost:
                self._place = name
            known[name] = self._hash(by_name[name], list(map(value_of, inputs)), is_outermost)
        return list(map(value_of, outputs)), sorted(known[name] for name in writers)

    def _writes(self, node: Any) -> bool:
        if node.op not in self._writers:
            self._writers[node.op] = bool(_WRITES.fullmatch(node.op))
        for name in compat.functions_called_by(node):
            if name not in self._writers:
                self._writers[name] = any(map(self._writes, self._library[name].node_def))
        return any(self._writers[name] for name in (node.op, *compat.functions_called_by(node)))

    def _hash(self, node: Any, inputs: list[int], is_outermost: bool) -> int:
        if _passes_on(node):
            return inputs[0]
        self._counts += 1
        if node.op in _SUMS:
            return sum(inputs) % _PRIME
        if node.op in _PRODUCTS:
            return math.prod(inputs) % _PRIME
        is_restored = bool(self._restored.search(node.name))
        if self._has_restored and is_outermost and node.op in ("Const", "Placeholder"):
            is_restored |= any(is_lookup_code(file) for file, _ in compat.frames_of(self._graph, node.name))
        if node.op == "Const" and node.attr["dtype"].type not in (tf.variant, tf.resource):
            return 1 if is_restored else self._constant(tf.make_ndarray(node.attr["value"].tensor))
        if is_outermost and node.name in self._captured:
            return 1 if is_restored else self._capture(node.name)
        if node.op == "Placeholder":
            return _hashed(self._arguments.get(node.name))
        if called := compat.functions_called_by(node):
            return _hashed(inputs[:1], [self._called(self._library[name], inputs) for name in called])
        if "token" in node.attr:
            self._tokens.append(node.attr["token"].s.decode())
        attributes = [
            (key, value.SerializeToString(deterministic=True))
            for key, value in sorted(node.attr.items())
            if not (is_restored or _IGNORED_ATTRIBUTES.fullmatch(key))
        ]
        return _hashed(node.op, attributes, inputs)

    def _called(self, function: Any, inputs: list[int]) -> tuple[list[int], list[int]]:
        """Returns the hashes of the outputs and the writes of a function that an operation calls.

        Inputs are matched to arguments from the end: a condition comes before a branch's arguments, and a dataset's
        element comes before the tensors that the function captures.
        """
        names = [argument.name for argument in function.signature.input_arg]
        padded = [*map(_hashed, range(len(names))), *inputs]
        given = dict(zip(names, padded[len(padded) - len(names) :], strict=True))
        outputs = [function.ret[output.name] for output in function.signature.output_arg]
        return self._evaluate(function.node_def, given, outputs)

    def _capture(self, node: str) -> int:
        tensor = self._captured[node]
        if tensor.dtype != tf.resource:
            return self._constant(tensor.numpy()) if arrays.is_array(tensor) else _hashed(tensor.dtype.name)
        if name := self._variable_names.get(id(tensor)):
            return _hashed(name)
        # TensorFlow prints an error for each type that is tried in vain, so those of its own lookups come first.
        lookups = sorted(self._lookups, key=lambda lookup: lookup.input[0] != node)
        return _hashed(list(map(arrays.digest_of, compat.table_contents(tensor, lookups))))

    def _constant(self, value: Any) -> int:
        value = np.asarray(value, object if isinstance(value, bytes) else None)
        if value.dtype == object:
            return self._strings(value)
        if value.size > _LONGEST_SHOWN:
            content = hashlib.sha256(value.tobytes()).hexdigest()
            sums, tolerance = arrays.summary_of(value)
            self._numbers += [each * 5e-7 / tolerance for each in sums]
            self._show(f"array #{content[:8]}")
            return _hashed(value.shape, content)
        is_float = tf.as_dtype(value.dtype).is_floating
        items = value.ravel().astype(float).tolist() if is_float else value.ravel().tolist()
        if is_float:  # On this scale, a difference is a relative one.
            self._numbers += [round(math.asinh(item * 1e40), 9) for item in items if math.isfinite(item)]
        text = ", ".join(number_text(item) if is_float else str(item) for item in items)
        self._show(f"[{text}]" if value.shape else text)
        return _hashed(value.dtype.name, value.shape, text)

    def _strings(self, value: np.ndarray) -> int:
        text = os.fsdecode(value.item()) if value.size == 1 and self._reads_files is not None else ""
        if looks_like_a_path(text) and (self._reads_files or os.path.exists(text)):
            self._paths.append(text)
            return _hashed("a path")
        column = arrays.of_columns({"": value}, any_order=False, reads_files=self._reads_files)
        return _hashed(column[""].digests)

    def _show(self, text: str) -> None:
        function = None
        for filename, name in compat.frames_of(self._graph, self._place):
            if library := library_of(filename):
                self._libraries.add(library)
            else:
                function = name or "<lambda>"
        if function:
            self._constants.setdefault(function, []).append(text)


def _passes_on(node: Any) -> bool:
    return node.op in _PASS_ON or (node.op in _PASS_ON_BACKWARD and "gradient_tape/" in node.name)


def _inputs_of(node: Any) -> list[str]:
    """Returns the inputs that decide a node's result, except an unseeded layer's seeds and a collective's keys."""
    inputs = [name for name in node.input if not name.startswith("^")]
    if _passes_on(node):
        return inputs[:1]
    if node.op.startswith("Parallel") and "Dataset" in node.op:  # The last is `num_parallel_calls`.
        return inputs[:-1]
    ignored = _arbitrary_inputs(node.op)
    return [name for index, name in enumerate(inputs) if index not in ignored] if ignored else inputs


@functools.cache
def _arbitrary_inputs(op: str) -> set[int]:
    """Returns the indices of an op's inputs that differ between processes.

    The function in `tf.raw_ops` gives the indices, since it takes the op's inputs first and in order.
    """
    arbitrary = next((names for pattern, names in _ARBITRARY.items() if re.match(pattern, op)), None)
    if not arbitrary or not hasattr(tf.raw_ops, op):
        return set()
    names = inspect.signature(getattr(tf.raw_ops, op)).parameters
    return {index for index, name in enumerate(names) if name in arbitrary}
