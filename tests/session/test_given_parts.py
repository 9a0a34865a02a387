"""A session works with any engine, checkpointer and storage that keep to their interfaces."""

import tensorflow as tf

from stationkeep import actions
from stationkeep.actions.registry import Registry
from stationkeep.checkpoints.protocols import Checkpointer, Saver, SaveResult
from stationkeep.checkpoints.registry import StateRegistry
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.engine import Engine
from stationkeep.session.parts import Parts
from stationkeep.session.session import Session
from stationkeep.session.state import StepPlan
from stationkeep.step.protocol import TrainResult
from stationkeep.storage.file_systems import file_system_of
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage
from stationkeep.trainers.controller.engine import RunnersLoop
from stationkeep.trainers.model_dir import ModelDir
from tests import toy


def test_the_order_at_a_boundary():
    calls = []

    class Counting(Engine):
        model = optimizer = None
        strategy, global_step = tf.distribute.get_strategy(), tf.Variable(0)
        loop = RunnersLoop(global_step)

        def train(self, step, steps, *, is_new_loop, pause):
            calls.append(f"train {steps}")
            return TrainResult({}, int(self.global_step.assign_add(steps)))

        def evaluate(self, steps, *, interruptible):
            calls.append("evaluate")
            return {}

    class Noting(Saver):
        def is_due(self, step):
            return step == 3

        def save(self):
            calls.append("save")
            return SaveResult("it")

    class Guard(actions.Action):
        guard = True

        def __call__(self, output):
            calls.append("guard")

    registry = Registry()
    registry.add(lambda _: calls.append("eval action"), on="eval")
    registry.add(lambda _: calls.append("train action"))
    registry.add(Guard())
    session = Session(Parts(Counting(), Checkpointer(Noting()), StateRegistry(), registry, RunLog()), list)
    assert session.train(StepPlan(4, lambda step: step + 5, eval_steps=1, eval_interval=3)) == "completed"
    boundary = ["guard", "train action", "evaluate", "eval action"]
    assert calls == ["train 3", *boundary, "save", "train 1", *boundary]


def test_a_run_reaches_its_directory_only_through_the_storage_that_it_was_given(tmp_path, monkeypatch):
    own, others = [], []
    storage = Storage(lambda path: own.append(path) or file_system_of(path))
    monkeypatch.setitem(vars(DEFAULT_STORAGE), "file_system_of", lambda path: others.append(path))
    monkeypatch.setitem(ModelDir.__init__.__kwdefaults__, "storage", storage)
    toy.trainer(toy.KERAS["keras3"], tmp_path, actions=[actions.Recovery(), toy.Once(15, toy.poison)]).fit(20)
    assert others == [] and {f"{tmp_path}/events.jsonl", f"{tmp_path}/ckpt-10.index"} <= set(own)
