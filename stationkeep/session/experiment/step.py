"""Describes the training step: its graph, the model and code behind that, and the optimizers."""

import collections
import dataclasses
import re
import sys
from typing import Any

import tensorflow as tf

from stationkeep._compat import optimizers, preprocessing
from stationkeep._compat.checkpoints import as_trackable
from stationkeep._compat.layers import keras_of, layers_in
from stationkeep._compat.variables import copies, plain
from stationkeep.checkpoints.description import VERSIONS, Setting, Settings
from stationkeep.checkpoints.objects.graph import variables_by_path
from stationkeep.optimization.adapters import Adapter
from stationkeep.session.experiment.digests import arrays
from stationkeep.session.experiment.digests.code import users_functions_in
from stationkeep.session.experiment.digests.graphs import Graph
from stationkeep.session.experiment.part import Part
from stationkeep.step.discovery import Trace, TracedStep

STEP, VALIDATION_STEP = "the training step", "the validation step"
_TRACES = {"train": STEP, "eval": VALIDATION_STEP, "metrics": "the metrics"}
# The same code gives another graph under another of any of these.
_GRAPH_DEPENDS_ON = ("replicas", "devices", "way in", "batches", "loss scale")


def of_step(traced: TracedStep) -> Part:
    """Describes the step by its graph, and by the config and code that name a cause or stand in for the graph."""
    setup, step = traced.setup, traced.step
    roots = {"model": setup.model, **step.attributes()}
    layers = layers_in(tf.nest.flatten(roots))
    by_path = {
        path: plain(v) for path, v in variables_by_path(tf.train.Checkpoint(**_trackable(roots))).items()
    }
    part = Part(environment=_environment(traced))
    for phase, trace in traced.dry_runs.traces.items():
        part |= _of_trace(_TRACES.get(phase, phase), trace, layers, by_path)
    part |= _of_layers(layers_in(tf.nest.flatten(setup.model)))
    modules = [each for each in tf.nest.flatten(setup.model) if not keras_of(each, "Layer")]
    for name, value in ({"model": modules or None} | step.settings()).items():
        part |= Part.of(name, value, within=STEP)
    for name, value in (step.untraced_settings() | {"accumulation_steps": setup.accumulation_steps}).items():
        part |= Part.of(name, value)
    for name, adapter in setup.adapters.items():
        part |= _of_optimizer(f"optimizer {name}".strip(), adapter)
    part.variables |= _held_weights(traced, layers, by_path)
    return part


def _trackable(roots: dict[str, Any]) -> dict[str, Any]:
    return {name: node for name, value in roots.items() if (node := as_trackable(value)) is not None}


def _environment(traced: TracedStep) -> dict[str, str]:
    setup = traced.setup
    streams = filter(None, (setup.train_stream, setup.eval_stream))
    scales = [adapter.is_built for adapter in setup.adapters.values() if adapter.loss_scale.is_used]
    accelerators = sorted({device.device_type for device in tf.config.list_logical_devices()})
    return {
        **{
            f"{VERSIONS}{name}": sys.modules[name].__version__
            for name in ("tensorflow", setup.keras.__name__)
        },
        "way in": type(traced.step).__name__,
        "replicas": str(setup.replicas.count),
        "devices": f"{type(setup.replicas.strategy).__name__} {accelerators} {setup.jit_compile}",
        # The shapes of a `Sequence`'s batches are guessed from its first, which may be drawn at random.
        "batches": str([tf.nest.map_structure(str, stream.element_spec) for stream in streams][:1]),
        # Keras reads the scale from a variable only once the optimizer is built.
        "loss scale": str(scales),
    }


def _of_trace(name: str, trace: Trace, layers: list[Any], by_path: dict[str, tf.Variable]) -> Part:
    graph = Graph(
        trace.function,
        trace.results,
        variable_names={
            id(copy.handle): path for path, v in by_path.items() for copy in copies(v) if _has_handle(copy)
        },
        restored_scopes=[layer.name for layer in layers if preprocessing.kind_of(layer)],
    )
    part = Part(graph.settings(name, _GRAPH_DEPENDS_ON), graph.versions())
    for index, callback in enumerate(users_functions_in(graph.python_callbacks()), 1):
        part |= Part.of(f"{name}/python {index}", callback)
    return part


def _has_handle(variable: Any) -> bool:
    return hasattr(type(variable), "handle")


def _of_layers(layers: list[Any]) -> Part:
    """Describes each layer under its class and its number within that class, since generated names shift."""
    totals = collections.Counter(type(layer).__name__ for layer in layers)
    part = Part(environment={f"layers/{kind}/": str(total) for kind, total in totals.items()})
    counts: collections.Counter[str] = collections.Counter()
    for layer in layers:
        counts[kind := type(layer).__name__] += 1
        name, same_numbering = f"model/{kind} {counts[kind]}", f"layers/{kind}/"
        own = Part.of(name, layer, within=STEP)
        own.settings |= {f"{name}/trainable": Setting(str(layer.trainable)), **_given_constants(name, layer)}
        own.settings[f"{name}/precision"] = Setting(layer.dtype_policy.name, within=STEP)
        part |= dataclasses.replace(own, settings={})
        for key, each in own.settings.items():
            # How Keras writes a policy depends on its version. A constraint is applied outside the trace.
            if not key.startswith((f"{name}/dtype", f"{name}/mean", f"{name}/variance")):
                within = None if "constraint" in key.removeprefix(name) else each.within
                part.settings[key] = dataclasses.replace(
                    each, within=within, depends_on=(*each.depends_on, same_numbering)
                )
        part.settings[name] = Setting(kind, is_required=True, within=STEP, depends_on=(VERSIONS,))
    return part


def _given_constants(name: str, layer: Any) -> Settings:
    """Describes a vocabulary or statistics that the code states. Adapted ones are state, which a resume restores."""
    if not (kind := preprocessing.kind_of(layer)) or not kind.is_given(layer):
        return {}
    found: Settings = {}
    for key, tensor in kind.read(layer).items():
        if key == "tokens":  # Their order may come from a `set`, and the checkpoint's is the right one.
            column = arrays.of_columns({key: tf.reshape(tensor, [-1])}, any_order=True)[key]
            found[f"{name}/vocabulary"] = column
        else:
            found |= Part.of(f"{name}/given {key}", tf.reshape(tensor, [-1])).settings
    return found


def _of_optimizer(name: str, adapter: Adapter) -> Part:
    part = Part()
    for suffix, layer in adapter.layers().items():
        config = {
            key: v
            for key, v in layer.get_config().items()
            if "optimizer" not in key and key != "learning_rate"
        }
        part |= Part.of(f"{name}{suffix}", config) | Part.of(f"{name}{suffix}", layer)
        part.settings[f"{name}{suffix}"] = Setting(type(layer).__name__, is_required=True)
    excluded = optimizers.decay_exclusions(adapter.layers()[""])
    part.settings[f"{name}/exclude_from_weight_decay"] = Setting(excluded, depends_on=(VERSIONS,))
    for label, each in _rate_holders(name, adapter).items():
        if each.learning_rate.variable is None:
            part |= (schedule := Part.of(label, each.learning_rate.source))
            whole = schedule.settings.get(label, Setting("of your own"))
            part.settings[label] = dataclasses.replace(whole, text=f"the schedule {whole.text}")
    return part | of_hyperparameters(name, adapter)


def _rate_holders(name: str, adapter: Adapter) -> dict[str, Adapter]:
    parts = adapter.parts()
    return {f"{name}{f'/{index}' * (len(parts) > 1)}/learning_rate": part for index, part in enumerate(parts)}


def of_hyperparameters(name: str, adapter: Adapter) -> Part:
    """Lists the optimizer's settings that are variables, which a restore overwrites."""
    rates = {label: each.learning_rate.variable for label, each in _rate_holders(name, adapter).items()}
    others = {f"{name}/{key}": variable for key, variable in adapter.other_hyperparameters().items()}
    return Part(variables={label: v for label, v in (rates | others).items() if v is not None})


def variables_used(traced: TracedStep) -> list[tf.Variable]:
    """Returns the variables that the step or its optimizers compute with, as far as they exist yet."""
    adapters = traced.setup.adapters.values()
    return [*traced.dry_runs.used, *(variable for adapter in adapters for variable in adapter.variables())]


def _held_weights(traced: TracedStep, layers: list[Any], by_path: dict[str, tf.Variable]) -> dict[str, Any]:
    """Returns the variables that the step computes with and never changes, such as a frozen layer's weights."""
    setup = traced.setup
    changing = [
        *(variable for call in traced.calls for variable in call.variables),
        *traced.dry_runs.written,
        *traced.step.metric_variables().values(),
        *(weight for layer in layers if preprocessing.kind_of(layer) for weight in layer.weights),
        *(variable for adapter in setup.adapters.values() for variable in adapter.variables()),
    ]
    excluded = {id(copy) for variable in changing for copy in copies(plain(variable))}
    names = {id(copies(variable)[0]): _readable(path) for path, variable in by_path.items()}
    found: dict[str, tf.Variable] = {}
    for variable in traced.dry_runs.used:
        first = copies(plain(variable))[0]
        if id(first) not in excluded and variable.dtype.is_floating:
            excluded.add(id(first))
            found[f"weights that do not train/{names.get(id(first), len(found) + 1)}"] = plain(variable)
    return found


def _readable(path: str) -> str:
    """Returns a variable's path in a checkpoint, without the names of Keras's own attributes."""
    return re.sub(r"(?<=/)_+", "", re.sub(r"(_functional/)?_operations/", "layer ", path))
