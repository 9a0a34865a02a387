"""A caller can take the steps by itself, and still gets the session's actions, saves, rollbacks and resumes."""

import pytest

from stationkeep import actions
from stationkeep.session.state import StepPlan
from tests import toy

KERAS = toy.KERAS["keras3"]


def one_step_at_a_time(trainer, target):
    """Yields the step after each, as a loop in a user's own code would."""
    session = trainer._session
    loop = session.parts.engine.loop
    with session.training(StepPlan(target, lambda step: step + 5)):
        while session.outcome is None:
            if due := session.begin_loop():
                for step in range(due.step, due.step + due.steps):
                    result = loop.train(step, 1, is_new_loop=due.is_new_loop and step == due.step)
                    yield result.step
                session.end_loop(result)
            session.boundary()


def trainer_in(directory, *added):
    return toy.trainer(KERAS, directory, eval_data=None, actions=[actions.Recovery(), *added])


def test_it_ends_as_fit_does_through_a_resume_and_a_rollback(tmp_path):
    trainer_in(tmp_path / "fit", toy.Once(15, toy.poison)).fit(25)
    trainer = trainer_in(tmp_path / "own", toy.Once(15, toy.poison))
    assert list(one_step_at_a_time(trainer, 10)) == [*range(1, 11)]
    assert list(one_step_at_a_time(trainer, 25)) == [*range(11, 21), *range(11, 26)]
    toy.assert_same_state(tmp_path / "fit", tmp_path / "own")


def test_leaving_it_without_an_outcome_is_an_error(tmp_path):
    session = trainer_in(tmp_path)._session
    with (
        pytest.raises(RuntimeError, match="left before"),
        session.training(StepPlan(9, lambda step: step + 5)),
    ):
        session.advance()
        session.boundary()
    assert toy.events(tmp_path, "end")[-1]["outcome"] == "failed"


def test_an_error_before_a_loop_saves_the_state_from_before_that_hook(tmp_path):
    class Spoils(actions.Action):
        changes_training = False

        def __call__(self, output): ...

        def before_loop(self, run):
            if run.step == 15:
                toy.poison(run)
                raise KeyError("a fault")

    with pytest.raises(KeyError, match="a fault"):
        trainer_in(tmp_path / "failed", Spoils()).fit(20)
    trainer_in(tmp_path / "sound").fit(15)
    toy.assert_same_state(tmp_path / "failed", tmp_path / "sound")
