"""Pairs live variables with saved ones as a restore would, to find what it would get wrong in silence."""

import re
from collections.abc import Collection, Iterable, Sequence

from stationkeep._compat import checkpoints as compat
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.objects.graph import (
    OPTIMIZER_CLASS,
    SLOT_OWNER,
    LiveGraph,
    Value,
    reached_from,
    values_of,
)
from stationkeep.optimization.batch_statistics import AveragedStatistics

# Where Keras keeps a compiled model's optimizer and metrics, which are not part of its weights.
_COMPILED_EDGES = ("optimizer", "keras_api")
_NAMES_SHOWN = 8


class Match:
    """The pairing of the checkpoint in `bundle` with the objects of `live`."""

    def __init__(
        self, live: LiveGraph, bundle: bundles.Bundle, proto: compat.TrackableObjectGraph | None = None
    ) -> None:
        self.live = live
        self.bundle = bundle
        if compat.GRAPH_KEY not in bundle.shapes:
            raise ValueError(
                f"{bundle.prefix} is not an object-based checkpoint, as tf.train.Checkpoint writes."
            )
        self.proto = proto or compat.TrackableObjectGraph.FromString(
            bundle.read([compat.GRAPH_KEY])[0].numpy()
        )
        self.saved = values_of(self.proto)
        self.pairs = {0: 0}  # From a live node to a saved one.
        self._reordered: dict[int, Value] = {}
        self._pair_children()
        self._pair_slots()

    def _pair_children(self) -> None:
        """Pairs the model's nodes first, since an optimizer's list of variables would pair them by position."""
        optimizers = self.live.optimizers
        self._pair_from([0], avoiding=optimizers, off_limits=set())
        self._reordered_in_model = set(self._reordered)
        paired = [node for node in optimizers if node in self.pairs]
        in_model = reached_from(self.proto, 0, avoiding={self.pairs[node] for node in paired})
        self._pair_from(paired, avoiding=(), off_limits=in_model)

    def _pair_from(self, queue: list[int], avoiding: Collection[int], off_limits: set[int]) -> None:
        taken = set(self.pairs.values())
        for node in queue:
            if node in avoiding:
                continue
            saved_children = {c.local_name: c.node_id for c in self.proto.nodes[self.pairs[node]].children}
            for child in self.live.proto.nodes[node].children:
                partner = saved_children.get(child.local_name)
                if partner is None or self.pairs.get(child.node_id) == partner:
                    continue
                if child.node_id in self.pairs or partner in taken:
                    if child.node_id in self.live.values:
                        self._reordered[child.node_id] = self.live.values[child.node_id]
                elif partner not in off_limits and not child.local_name.startswith(SLOT_OWNER):
                    self.pairs[child.node_id] = partner
                    taken.add(partner)
                    queue.append(child.node_id)

    def _pair_slots(self) -> None:
        for node, partner in list(self.pairs.items()):
            saved = self.slots(partner)
            for slot in self.live.proto.nodes[node].slot_variables:
                found = saved.get(slot.slot_name, {}).get(self.pairs.get(slot.original_variable_node_id, -1))
                if found is not None:
                    self.pairs[slot.slot_variable_node_id] = found.node

    def slots(self, saved_node: int) -> dict[str, dict[int, Value]]:
        """Returns a saved optimizer's slots by their name, and then by the saved node of their variable."""
        slots: dict[str, dict[int, Value]] = {}
        for slot in self.proto.nodes[saved_node].slot_variables:
            value = self.saved[slot.slot_variable_node_id]
            slots.setdefault(slot.slot_name, {})[slot.original_variable_node_id] = value
        return slots

    def partner(self, value: Value) -> Value | None:
        return self.saved.get(self.pairs.get(value.node, -1))

    def check(self, *, complete: bool, weights_only: bool = False) -> list[Value]:
        """Raises unless a restore would give every live variable its own saved value.

        Args:
            complete: Whether every variable exists already, so a saved one without a partner is a mismatch too.
            weights_only: Whether to ignore the optimizers.

        Returns:
            Optimizer variables that may start afresh, because the checkpoint is older than they are.
        """
        ignored = self.live.metric_nodes | (self.live.optimizer_nodes if weights_only else set())
        values = [
            v for node, v in self.live.values.items() if node not in ignored and v.path != "save_counter"
        ]
        paired = [(value, partner) for value in values if (partner := self.partner(value))]
        # A `compile` since the save, say for `model.evaluate`, brings an optimizer that the run does not use.
        missing = [value for value in values if not (self.partner(value) or self._is_compiled_in(value))]
        optional = {id(slot) for each in self.live.averaged_statistics() for slot in each.slots}
        missing = [value for value in missing if id(value.variable) not in optional]
        unused = self._unused(weights_only)
        fresh = not (complete or unused) and all(value.node in self.live.optimizer_nodes for value in missing)
        reordered = [value for node, value in self._reordered.items() if node not in ignored]
        if weights_only:  # Another order in an optimizer's list says nothing of the model's.
            reordered = [value for value in reordered if value.node in self._reordered_in_model]
        differences = {value.node: self._difference(value, partner) for value, partner in paired}
        differing = [value for value, _ in paired if differences[value.node]]
        lacking = [] if fresh else missing
        surplus = unused if complete or missing else []
        # A variable more or fewer shifts the rest, which says nothing of their order.
        moved = [] if lacking or surplus else reordered or self._renamed_in_place(paired)
        problems: dict[str, Sequence[object]] = {
            "Another shape or type": [differences[value.node] for value in self._causes(differing)],
            "Not in the checkpoint": self._causes(lacking),
            "Only in the checkpoint": surplus,
            "In another order than when saved": moved,
        }
        found = "".join(f"\n  {title}: {_listed(items)}" for title, items in problems.items() if items)
        if found and weights_only:
            raise ValueError(f"{self.bundle.prefix} does not match the model.{found}")
        if found:
            raise ValueError(
                f"{self.bundle.prefix} does not match the model or its optimizer.{found}\nNothing was restored or "
                "deleted. Build both as they were, or start afresh in a new directory. If only the optimizer has "
                "changed, `init_checkpoint` can start that run from these weights."
            )
        return missing

    def statistics_left_out(self) -> list[AveragedStatistics]:
        """Returns the averages' BatchNorm statistics that the checkpoint lacks, as one of Model Garden's does."""
        paired = {id(value.variable) for value in self.live.values.values() if self.partner(value)}
        return [
            each for each in self.live.averaged_statistics() if not paired.issuperset(map(id, each.slots))
        ]

    def _causes(self, values: list[Value]) -> list[Value]:
        """Returns the model's variables among `values`, which the optimizer's only mirror, or else all `values`."""
        return [value for value in values if value.node not in self.live.optimizer_nodes] or values

    def _is_compiled_in(self, value: Value) -> bool:
        optimizer_path = value.path.rpartition(".OPTIMIZER_SLOT/")[2]
        return value.node in self.live.optimizer_nodes and optimizer_path.startswith("model/optimizer/")

    def _difference(self, value: Value, partner: Value) -> str | None:
        key, variable = partner.keys[0], value.variable
        if variable is None or key not in self.bundle.shapes:
            return None
        shape, dtype = tuple(self.bundle.shapes[key]), self.bundle.dtypes[key]
        if variable.shape.is_compatible_with(shape) and variable.dtype == dtype:
            return None
        return f"{value} is {variable.dtype.name} {variable.shape}, and was saved as {dtype.name} {shape}"

    def _unused(self, weights_only: bool) -> list[Value]:
        """Returns the saved values of the model and the optimizer that no live object would receive."""
        roots = {c.local_name: c.node_id for c in self.proto.nodes[0].children}
        names = ("model",) if weights_only else ("model", "optimizer", "trainer")
        queue = [roots[name] for name in names if name in roots] or [0]
        reached = set(queue)
        for node in queue:
            proto = self.proto.nodes[node]
            edges = [
                c
                for c in proto.children
                if not c.local_name.startswith((*_COMPILED_EDGES, OPTIMIZER_CLASS, SLOT_OWNER))
            ]
            found = {c.node_id for c in edges} | {slot.slot_variable_node_id for slot in proto.slot_variables}
            queue += found - reached
            reached |= found
        unused = sorted((reached & self.saved.keys()) - set(self.pairs.values()))
        return [self.saved[node] for node in unused if self.saved[node].path != "save_counter"]

    def _renamed_in_place(self, paired: list[tuple[Value, Value]]) -> list[Value]:
        """Returns the variables of layers that have moved: layers pair by position, and their names sit elsewhere."""
        positional = [
            (value, partner)
            for value, partner in paired
            if value.node not in self.live.optimizer_nodes and re.search(r"[-/]\d+(/|$)", value.path)
        ]
        moved = [(value, partner) for value, partner in positional if value.name != partner.name]
        names, saved_names = {value.name for value, _ in positional}, {p.name for _, p in positional}
        # Automatic names only ever shift along; a swap is when each of two takes the other's name.
        swaps = {(value.name, partner.name) for value, partner in moved}
        return [v for v, p in moved if names == saved_names or (p.name, v.name) in swaps]


def _listed(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    more = f"; and {len(texts) - _NAMES_SHOWN} more" if len(texts) > _NAMES_SHOWN else ""
    return "; ".join(texts[:_NAMES_SHOWN]) + more
