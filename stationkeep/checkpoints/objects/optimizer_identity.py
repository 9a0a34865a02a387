"""Refuses a checkpoint that another kind of optimizer wrote, since slots of the same shape would restore silently."""

import re
from typing import Any

from stationkeep._compat.checkpoints import TrackableObjectGraph
from stationkeep.checkpoints.objects.graph import OPTIMIZER_CLASS, SLOT_OWNER, reached_from
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.optimization.adapters import adapt


def require_same_optimizers(match: Match) -> None:
    live = match.live
    # An optimizer that only a compiled model holds is not the run's.
    models = {child.node_id for child in live.proto.nodes[0].children if child.local_name == "model"}
    for node in sorted(live.optimizers.keys() & match.pairs.keys() & reached_from(live.proto, 0, models)):
        name = _recorded_class(live.proto, node)
        if name and (saved := _other_optimizer(match, node, name)):
            raise ValueError(
                f"{match.bundle.prefix} was trained with {saved}, and the optimizer is now {name}, which cannot go "
                "on from its state. Nothing was restored or deleted. Use that optimizer, or start a run in a new "
                f"directory from these weights, with `init_checkpoint={match.bundle.prefix!r}`."
            )


def _other_optimizer(match: Match, node: int, name: str) -> str | None:
    keras = adapt(match.live.optimizers[node]).keras
    saved_node = match.pairs[node]
    saved = _recorded_class(match.proto, saved_node) or _guessed_class(match.proto, saved_node, keras)
    # A class of the user's own may just have been renamed.
    if saved and saved != name and any(hasattr(keras.optimizers, each) for each in (saved, name)):
        return saved
    slots = _slot_kinds(match.live.proto, node)
    saved_slots = _slot_kinds(match.proto, saved_node)
    if saved != name and len(slots) == len(saved_slots) and slots != saved_slots:
        return saved or f"an optimizer with the slots {', '.join(saved_slots)}"
    return None


def _recorded_class(graph: TrackableObjectGraph, node: int) -> str | None:
    for child in graph.nodes[node].children:
        if child.local_name.startswith(OPTIMIZER_CLASS):
            return child.local_name.removeprefix(OPTIMIZER_CLASS)
    return None


def _guessed_class(graph: TrackableObjectGraph, node: int, keras: Any) -> str | None:
    """Guesses an optimizer's class from the name that Keras 3 gives its step counter, as in "rm_sprop_1/iteration".

    Checkpoints that other programs wrote record no class.
    """
    classes = {name.lower(): name for name in dir(keras.optimizers) if name[0].isupper()}
    for child in graph.nodes[node].children:
        attributes = graph.nodes[child.node_id].attributes
        if child.local_name == "_iterations" and attributes:
            owner = attributes[0].full_name.rpartition("/")[0].rpartition("/")[2]
            return classes.get(re.sub(r"_\d+$|_", "", owner).lower())
    return None


def _slot_kinds(graph: TrackableObjectGraph, node: int) -> list[str]:
    """Returns the names of an optimizer's kinds of slot, in the order in which they restore."""
    not_slots = ("_variables", "_trainable_variables", SLOT_OWNER, OPTIMIZER_CLASS)
    lists = [
        child.local_name.strip("_")
        for child in graph.nodes[node].children
        if not child.local_name.startswith(not_slots)
        if any(
            c.local_name.isdigit() and graph.nodes[c.node_id].attributes
            for c in graph.nodes[child.node_id].children
        )
    ]
    return lists + sorted({slot.slot_name for slot in graph.nodes[node].slot_variables})
