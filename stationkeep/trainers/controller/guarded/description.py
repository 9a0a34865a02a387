"""Describes the data of a controller's runners."""

from typing import Any

import tensorflow as tf

from stationkeep._compat import runners
from stationkeep.session.experiment import data
from stationkeep.session.experiment.part import Part
from stationkeep.step.discovery import TracedStep
from stationkeep.trainers.controller.guarded.input import RunnerStream, by_name


def _of_evaluator(controller: Any) -> dict[str, Any]:
    return by_name("eval_dataset", getattr(controller.evaluator, "eval_dataset", None))


def of_python_data(controller: Any) -> Part:
    """Describes their generators and the like. Call it before the first batch is read."""
    part = Part()
    training = by_name(RunnerStream.name, getattr(controller.trainer, "train_dataset", None))
    for name, each in (training | _of_evaluator(controller)).items():
        part |= data.of_python_data(name, each)
    return part


def of_datasets(controller: Any, traced: TracedStep) -> Part:
    stream = traced.setup.train_stream
    assert isinstance(stream, RunnerStream)
    part = data.of_streams(stream.parts, is_cut_by_steps=True)
    for name, each in _of_evaluator(controller).items():
        is_per_replica = False
        if isinstance(each, tf.distribute.DistributedDataset):
            on_hosts, each = runners.worker_datasets(each)
            is_per_replica = each is on_hosts[0]
        if isinstance(each, tf.data.Dataset):
            part |= data.of_dataset(name, each, False, is_per_replica=is_per_replica)
    return part
