"""What has wrapped `Model.fit` sees `sk.fit`. tests/trackers has the real MLflow."""

import importlib.util
import sys

import numpy as np
import pytest

import stationkeep as sk
from stationkeep._compat import fit_hooks
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, dense


def linear(keras, cls=None):
    (model := (cls or keras.Sequential)([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile(
        "sgd", "mse"
    )
    return model


class Hook:
    """Holds the function that it replaces in an attribute, and does not say that it wraps it."""

    def __init__(self, original, edit):
        self.original, self.edit, self.calls = original, edit, []

    def as_method(self):
        def fit(model, *args, **kwargs):
            self.calls.append((type(model), len(args), sorted(kwargs)))
            args, kwargs = self.edit(args, kwargs)
            self.calls.append(self.original(model, *args, **kwargs))
            return self.calls[-1]

        return fit


@pytest.fixture
def hook(keras, monkeypatch):
    def install(edit=lambda *given: given, cls=keras.Model):
        made = Hook(cls.fit, edit)
        monkeypatch.setitem(vars(fit_hooks), "_keras_fit", fresh)  # As in a process that has not trained yet.
        monkeypatch.setattr(cls, "fit", made.as_method())
        return made

    fresh = fit_hooks._keras_fit.__wrapped__
    return install


def adding(callback):
    return lambda args, kwargs: (args, kwargs | {"callbacks": [*kwargs.get("callbacks", ()), callback()]})


def test_an_override_and_each_hook_run_in_order_around_the_guarded_loop(keras, hook):
    class Doubling(keras.Sequential):
        def fit(self, x, **kwargs):
            return super().fit(2 * x, **kwargs)

    calls, theirs = [], linear(keras)
    theirs.fit(2 * X, Y, epochs=2, shuffle=False, verbose=0)
    inner = hook(adding(lambda: scripts.recorder(keras, calls, batches=False)))
    outer = hook(lambda args, kwargs: (args, kwargs | {"epochs": 2}))
    ours = linear(keras, Doubling)
    history = sk.fit(ours, X, Y, shuffle=False, verbose=0, max_to_keep=2)
    assert outer.calls == [(Doubling, 1, ["shuffle", "verbose", "y"]), history]
    assert inner.calls == [(Doubling, 1, ["epochs", "shuffle", "verbose", "y"]), history]
    assert history.result.step == 4 and [name for name, *_ in calls].count("on_epoch_end") == 2
    scripts.assert_same_weights(ours, theirs)
    assert not hasattr(ours.fit(X, y=Y, verbose=0), "result")


def test_a_hook_on_a_subclass_or_on_the_model_is_seen_once(keras, hook):
    on_class, model = hook(cls=keras.Sequential), linear(keras)
    on_model = Hook(lambda _, *args, own=model.fit, **kwargs: own(*args, **kwargs), lambda *given: given)
    model.fit = on_model.as_method().__get__(model)
    history = sk.fit(model, X, Y, verbose=0)
    assert history.result.step == 2 and on_class.calls[1:] == on_model.calls[1:] == [history]


def test_a_hook_may_train_another_model_and_gets_the_runs_error(keras, hook):
    def edit(args, kwargs):
        others.append(made.original(linear(keras), X, Y, verbose=0))
        return args, kwargs

    others, made, model = [], hook(edit), linear(keras)
    with pytest.raises(ValueError, match="`epochs`"):
        sk.fit(model, X, Y, epochs=-1)
    assert others[0].epoch == [0] and not hasattr(others[0], "result")
    assert not hasattr(made.original(model, X, Y, verbose=0), "result")


def test_a_hook_that_never_trains_gets_a_warning(keras, hook):
    hook().original = lambda *_, original=keras.Model.fit, **__: "skipped"
    with pytest.warns(UserWarning, match="a hook on `Model.fit` never calls Keras's"):
        assert sk.fit(linear(keras), X, Y) == "skipped"


TRACKER = """
import itertools, {0}

sessions = itertools.count()

class StopButton({0}.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.session = next(sessions)

    def on_epoch_end(self, epoch, logs=None):
        if self.session < 0:
            self.model.stop_training = True

def peeking(batches):
    first = next(batches)
    return (batch for part in ([first], batches) for batch in part)
"""


@pytest.fixture
def tracker(keras, tmp_path, monkeypatch):
    """An installed library, whose callback can stop a run and has another setting at each start."""
    (path := tmp_path / "site-packages/tracker.py").parent.mkdir()
    path.write_text(TRACKER.format(keras.__name__))
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("tracker", path))
    monkeypatch.setitem(sys.modules, "tracker", module)
    spec.loader.exec_module(module)
    return module


def test_a_librarys_hook_is_no_edit_and_hides_none(keras, hook, tracker, tmp_path):
    def train(epochs, x=X, **options):
        options |= {"steps_per_epoch": 3, "verbose": 0, "model_dir": tmp_path / "run"}
        return sk.fit(linear(keras), scripts.generator(x), epochs=epochs, **options)

    train(1)
    hook(lambda args, kwargs: adding(tracker.StopButton)((tracker.peeking(*args),), kwargs))
    assert [train(epochs).result.step for epochs in (2, 3)] == [6, 9]
    with pytest.raises(ValueError, match="another experiment.*\n  - x/"):
        train(4, X + np.float32(1))
    with pytest.raises(ValueError, match="callbacks/StopButton"):
        train(4, callbacks=[tracker.StopButton()])
    hook(adding(lambda: keras.callbacks.EarlyStopping("loss")))
    with pytest.raises(ValueError, match="callbacks/EarlyStopping"):
        train(4)
