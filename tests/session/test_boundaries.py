"""What happens at a boundary, in what order, and what actions can ask for."""

import threading

import pytest
import tensorflow as tf

from stationkeep import actions
from tests import toy


def quick(model_dir=None, **arguments):
    keras = toy.KERAS["keras3"]
    return toy.trainer(keras, model_dir, stateful=False, optimizer=keras.optimizers.SGD(0.1), **arguments)


class Noting(actions.Action):
    def __init__(self, notes, name, **attributes):
        self.note = lambda *what: notes.append((name, *what))
        vars(self).update(attributes)

    def build(self, run):
        self.note("build", self.run is run)

    def begin(self, run):
        self.note("begin", run.step)

    def __call__(self, output):
        self.note(self.run.phase, self.run.step)

    def end(self, outcome):
        self.note("end", outcome)


def test_guards_come_first_and_ends_last_in_reverse():
    notes = []
    added = [Noting(notes, "eval", on="eval"), Noting(notes, "both", on=("train", "eval"))]
    trainer = quick(actions=[*added, Noting(notes, "guard", guard=True)])
    trainer.fit(7)
    names = ["eval", "both", "guard"]
    assert notes == [
        *((name, "build", True) for name in names),
        *((name, "begin", 0) for name in names),
        *((name, "train", step) for step in (5, 7) for name in ("guard", "both")),
        *((name, "eval", 7) for name in ("eval", "both")),
        *((name, "end", "completed") for name in reversed(names)),
    ]
    notes.clear()
    trainer.add_action(lambda output: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(9)
    assert [note for note in notes if note[1] not in ("train", "begin")] == [
        (name, "end", "failed") for name in reversed(names)
    ]


def test_boundaries_fall_on_absolute_multiples_and_triggers(tmp_path):
    trainer, seen, now = quick(tmp_path, steps_per_loop=10, checkpoint_interval=16), {}, [0]
    triggers = {
        "always": None,
        "steps": actions.Every(steps=14),
        "at": actions.At(33, 3),
        "seconds": actions.Every(seconds=2.5, clock=lambda: now[0]),
        "predicate": lambda output: "tagged" in output,
    }
    trainer.add_action(lambda output: now.append(now.pop() + 1))
    trainer.add_action(lambda output: output.update(tagged=1), when=actions.At(20))
    for name, when in triggers.items():
        trainer.add_action(
            lambda _, name=name: seen.setdefault(name, []).append(int(trainer.global_step)), when=when
        )
    trainer.fit(7)
    history = trainer.fit(35, eval_interval=25).history
    assert seen == {
        "always": [3, 7, 10, 14, 16, 20, 25, 28, 30, 32, 33, 35],
        "steps": [14, 28],
        "at": [3, 33],
        "seconds": [16, 28, 33],
        "predicate": [20],
    }
    assert [row["step"] for row in history if "validation_loss" in row] == [7, 25, 35]
    assert [row["step"] for row in history if "tagged" in row] == [20]
    assert [event["step"] for event in toy.events(tmp_path, "save")] == [7, 16, 32, 35]


class StopAtThird(actions.Action):
    on = "eval"
    state = {"hits": 0, 3: (1, [float("inf")])}

    def build(self, run):
        self.state["updates"] = tf.Variable(0, dtype=tf.int64)

    def after_update(self, step):
        self.state["updates"].assign_add(step)

    def __call__(self, output):
        self.state["hits"] += 1
        if self.state["hits"] == 3:
            self.run.request_stop("third time")
            self.run.log_event("mine", value=float("nan"))


def test_a_stopped_run_stays_stopped_and_its_checkpoint_holds_that_evaluation(tmp_path):
    first = quick(tmp_path, actions=[StopAtThird()]).fit(50, eval_interval=10)
    assert (first.outcome, first.step) == ("stopped", 30)
    action, newcomer = StopAtThird(), StopAtThird()
    newcomer.changes_training = False  # Or it would make this another experiment.
    trainer = quick(tmp_path, actions=[action, newcomer])
    assert trainer.fit(50, eval_interval=10) == first
    assert action.state == {"hits": 3, 3: (1, [float("inf")]), "updates": action.state["updates"]}
    assert (int(action.state["updates"]), newcomer.state["hits"]) == (sum(range(1, 31)), 0)
    finished = trainer.fit(51, eval_interval=25)
    assert (finished.outcome, finished.step, action.state["hits"]) == ("completed", 51, 5)
    assert trainer.fit(51, eval_interval=25) == trainer.fit(40) == finished
    assert toy.events(tmp_path, "end")[0]["reason"] == "third time"
    assert toy.events(tmp_path, "mine")[0]["value"] == "NaN"


def test_a_rollback_skips_the_rest_of_the_boundary_and_spares_lasting_state(tmp_path):
    class Count(actions.Action):
        def __init__(self, rewinds):
            self.rewinds, self.state = rewinds, {"steps": [], "calls": tf.Variable(0)}

        def __call__(self, output):
            self.state["steps"].append(self.run.step)
            self.state["calls"].assign_add(1)

    guard = toy.Once(20, lambda run: run.request_rollback("on a whim", min_steps_back=9))
    guard.guard = True
    rewinding, lasting = Count(True), Count(False)
    saving = toy.Once(5, lambda run: run.request_checkpoint())
    quick(tmp_path, checkpoint_interval=15, actions=[rewinding, lasting, guard, saving]).fit(20)
    assert (rewinding.state["steps"], int(rewinding.state["calls"])) == ([5, 10, 15, 20], 4)
    assert (lasting.state["steps"], int(lasting.state["calls"])) == ([5, 10, 15, 10, 15, 20], 6)
    [event] = toy.events(tmp_path, "rollback")
    assert (event["step"], event["to_step"], event["reason"]) == (20, 5, "on a whim")


def test_fit_works_off_the_main_thread_and_with_no_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, results = quick(actions=[actions.Recovery(), toy.Once(12, toy.poison)]), []
    thread = threading.Thread(target=lambda: results.extend([trainer.fit(10), trainer.fit(20)]))
    thread.start()
    thread.join()
    assert [row["step"] for row in results[1].history] == [5, 10, 12, 15, 20]
    assert list(tmp_path.iterdir()) == []
