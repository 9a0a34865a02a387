"""The same call again, after an error: it goes on or raises, and never hangs."""

import numpy as np
import pytest

import stationkeep as sk
from stationkeep import actions
from stationkeep.step.train_loop import TrainLoop
from tests import toy
from tests.trainers.controller import jobs

KERAS3 = toy.KERAS["keras3"]


def quick(directory, **arguments):
    return toy.trainer(KERAS3, directory, **{"eval_data": None, "checkpoint_interval": None, **arguments})


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_second_fit_on_bad_data_raises_too(tmp_path, is_kept):
    trainer = quick(tmp_path if is_kept else None, train_data=toy.train_data(lambda i: i < 200))
    for count in (50, 51):
        with pytest.raises(RuntimeError, match=f"{count} steps in a row were skipped"):
            trainer.fit(150)


def test_and_goes_on_if_the_next_batch_is_good(tmp_path):
    trainer = quick(tmp_path, train_data=toy.train_data(lambda i: i < 50))
    with pytest.raises(RuntimeError, match="in a row"):
        trainer.fit(60)
    assert trainer.fit(60).outcome == "completed"
    assert int(trainer.optimizer.iterations) == 10


def test_a_second_try_can_return_to_the_start_of_the_first(tmp_path):
    quick(tmp_path / "unbroken").fit(30)

    def ruin(run):
        run.model.weights[-2].assign(run.model.weights[-2] * 1e6)
        raise KeyError("a bug")

    trainer = quick(tmp_path / "run", actions=[toy.Once(10, ruin)])
    with pytest.raises(KeyError):
        trainer.fit(30)
    trainer.add_action(actions.Recovery(loss_upper_bound=100))
    trainer.fit(30)
    toy.assert_same_state(tmp_path / "run", tmp_path / "unbroken", ignore=["Recovery", "Recovery/0"])


def test_a_new_trainer_does_not_save_a_diverged_model_as_the_start(tmp_path):
    first = quick(tmp_path, actions=[toy.Once(5, toy.poison)])
    with pytest.raises(RuntimeError, match="not finite"):
        first.fit(30)
    before = jobs.contents(tmp_path / "_stationkeep/shelf")
    with pytest.raises(ValueError, match="cannot start.*hidden/kernel"):
        quick(tmp_path, model=first.model).fit(30)
    assert jobs.contents(tmp_path / "_stationkeep/shelf") == before


def test_an_action_that_always_goes_back_ends_in_an_error(tmp_path):
    class Back(sk.Action):
        def __call__(self, output):
            if self.run.step > 5:
                self.run.request_rollback("never content")

    with pytest.raises(RuntimeError, match=r"no progress.* past step 10 \(never content\)"):
        jobs.Job(tmp_path, actions=lambda job: [Back()]).trained(40)


def test_a_loop_that_takes_no_step_ends_in_an_error(tmp_path):
    call, trainer = TrainLoop.__call__, quick(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="no progress"):
        patch.setattr(TrainLoop, "__call__", lambda self, steps, is_new: call(self, 0, is_new=is_new))
        trainer.fit(10)
    assert np.isfinite(trainer.fit(10).history[-1]["training_loss"])
