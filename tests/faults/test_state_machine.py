"""Any order of training, evaluating, saving, damage, restarts and rollbacks follows the one unbroken course."""

import functools
import pathlib
import shutil

import pytest
import tensorflow as tf
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from stationkeep import actions
from tests import toy

LOOP, LOOPS, KEPT = 2, 30, 3


class Orders(actions.Action):
    """Carries out one order at the next boundary, and counts the loops that stand."""

    def __init__(self):
        self.state, self.order = {"loops": 0}, None

    def __call__(self, output):
        self.state["loops"] += 1
        order, self.order = self.order, None
        if order:
            order(self.run)


@pytest.mark.filterwarnings("ignore:Passing over the damaged")
def test_every_course_is_the_unbroken_one(keras, tmp_path):
    directory = tmp_path / "run"

    def process(path, seed, **arguments):
        trainer = toy.trainer(
            keras, path, seed=seed, steps_per_loop=LOOP, actions=[orders := Orders()], **arguments
        )
        return trainer, orders

    reference, _ = process(tmp_path / "reference", 0, checkpoint_interval=LOOP, max_to_keep=None)
    history = reference.fit(LOOP * LOOPS, eval_interval=LOOP).history
    scores = {row["step"]: row["validation_loss"] for row in history}
    # Tracing is slow, so a restart is a change between two trainers, each with stale state in memory.
    processes = [process(directory, seed, checkpoint_interval=6, max_to_keep=KEPT) for seed in (1, 2)]

    @functools.cache
    def expected(step):
        return toy.saved_state(tmp_path / "reference", step)

    class Course(RuleBasedStateMachine):
        @initialize()
        def start(self):
            shutil.rmtree(directory, ignore_errors=True)
            shutil.copytree(tmp_path / "reference", directory)
            for path in directory.glob("ckpt-*"):
                if not path.name.startswith(f"ckpt-{LOOP}."):
                    path.unlink()
            for name in ("checkpoint", "events.jsonl", "_stationkeep/ledger.json"):
                (directory / name).unlink()
            self.step, self.damaged = LOOP, set()
            self.fit(1)

        def sound(self):
            steps = (int(path.name[5:-6]) for path in directory.glob("ckpt-*.index"))
            return sorted(step for step in steps if step not in self.damaged)

        def fit(self, loops, order=None):
            trainer, orders = processes[0]
            orders.order, self.step = order, min(self.step + LOOP * loops, LOOP * LOOPS)
            result = trainer.fit(self.step)
            self.damaged = set()
            assert (result.step, result.metrics["validation_loss"]) == (self.step, scores[self.step])
            assert [row["training_loss"] for row in result.history] == [
                row["training_loss"] for row in history[1 : self.step // LOOP]
            ][-len(result.history) :]
            toy.assert_same_state(directory, expected(self.step))

        @rule(loops=st.integers(0, 4))
        def train(self, loops):
            self.fit(loops)

        @rule()
        def save(self):
            self.fit(2, lambda run: run.request_checkpoint())

        @rule(steps=st.integers(0, 12))
        def roll_back(self, steps):
            self.fit(2, lambda run: run.request_rollback("by order", min_steps_back=steps))

        @rule()
        def evaluate(self):
            trainer = processes[0][0]
            assert trainer.evaluate()["validation_loss"] == scores[int(trainer.global_step)]

        @rule()
        def restart(self):
            processes.reverse()
            self.fit(0)

        @precondition(lambda self: len(self.sound()) > 1)
        @rule(suffix=st.sampled_from(["index", "data-00000-of-00001"]), size=st.integers(0, 300))
        def damage(self, suffix, size):
            path = pathlib.Path(f"{directory}/ckpt-{self.sound()[-1]}.{suffix}")
            self.damaged.add(self.sound()[-1])
            path.write_bytes(path.read_bytes()[:size])

        @invariant()
        def retention_holds_and_tensorflow_finds_the_newest(self):
            assert 1 <= len(self.sound()) <= KEPT
            assert tf.train.get_checkpoint_state(str(directory)).model_checkpoint_path.endswith(
                f"-{self.step}"
            )

    quick = settings(max_examples=5, stateful_step_count=10, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(Course, settings=quick)
