"""A run leaves Keras's classes alone, and TensorFlow's as it found them."""

import re
import threading
from pathlib import Path

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

import stationkeep as sk
from stationkeep._compat import private_names
from stationkeep._compat.patches import wrapped_for_all
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, compiled, dense

TENSORFLOWS = (tf.GradientTape, BaseResourceVariable, ConcreteFunction)


def members(classes):
    return [
        {name: id(each) for name, each in vars(cls).items() if callable(each) or isinstance(each, property)}
        for cls in classes
    ]


def own_fit(keras, call):
    class Own(keras.Sequential):
        def fit(self, *args, **kwargs):
            return call(self, super().fit, *args, **kwargs)

    (model := Own([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile("sgd", "mse")
    return model


def test_no_class_of_keras_changes_even_while_a_bad_step_is_diagnosed(keras):
    class Watching(keras.layers.Layer):
        def call(self, x):
            seen.append(members(keras.Model.__mro__) == before)
            return x

    class Own(keras.Sequential):
        def fit(self, *args, **kwargs):
            seen.append(members(keras.Model.__mro__) == before)
            return super().fit(*args, **kwargs)

    before, seen, x = members(keras.Model.__mro__), [], X.copy()
    x[3] = np.nan
    (model := Own([keras.Input((toy.FEATURES,)), Watching(), dense(keras, 1, 1)])).compile("sgd", "mse")
    assert sk.fit(model, x, Y, 8, verbose=0).result.history[0]["skipped_steps"] == 1
    assert len(seen) > 3 and all(seen) and type(model) is Own and type(model.layers[0]) is Watching


def test_two_calls_that_overlap_leave_everything_as_it_was(keras):
    class Waiting(keras.callbacks.Callback):
        def __init__(self, at):
            super().__init__()
            self.at = at

        def on_epoch_end(self, epoch, logs=None):
            if epoch == self.at:
                meeting.wait(60)

    options = {"x": X, "y": Y, "epochs": 3, "shuffle": False, "verbose": 0}
    meeting, models, alone = threading.Barrier(2), [compiled(keras), compiled(keras)], compiled(keras)
    alone.fit(**options)
    before = members([*keras.Model.__mro__, *TENSORFLOWS])
    threads = [
        threading.Thread(target=sk.fit, args=[model], kwargs={**options, "callbacks": [Waiting(at)]})
        for model, at in zip(models, (0, 2), strict=True)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert members([*keras.Model.__mro__, *TENSORFLOWS]) == before
    for model in models:
        scripts.assert_same_weights(model, alone)


def test_wrappers_may_end_in_any_order():
    class Counter:
        def value(self):
            return 0

    original = Counter.value
    first, second = (wrapped_for_all(Counter, "value", lambda own, self, n=n: own(self) + n) for n in (1, 10))
    values = []
    for step in (first.__enter__, second.__enter__, lambda: first.__exit__(*[None] * 3)):
        step()
        values.append(Counter().value())
    second.__exit__(None, None, None)
    assert values == [1, 11, 10] and Counter.value is original


def test_an_override_that_fails_gets_its_class_back(keras):
    model = own_fit(keras, lambda *_, **__: 1 / 0)
    cls, attributes = type(model), set(vars(model))
    with pytest.raises(ZeroDivisionError):
        sk.fit(model, X, Y)
    assert type(model) is cls and set(vars(model)) == attributes


def test_an_override_that_goes_round_super_is_protected(keras):
    model = own_fit(keras, lambda self, _, *args, **kwargs: keras.Model.fit(self, *args, **kwargs))
    assert sk.fit(model, X, Y, verbose=0).result.step == 2


def test_an_override_that_unwraps_fit_is_refused_before_it_trains(keras):
    inner = keras.Model.fit.__wrapped__
    model = own_fit(keras, lambda self, _, *args, **kwargs: inner(self, *args, **kwargs))
    with pytest.raises(TypeError, match=r"Have it call `super\(\).fit"):
        sk.fit(model, X, Y)
    assert model.optimizer.iterations.numpy() == 0


def test_a_private_name_that_is_gone_is_an_error_at_the_first_call(monkeypatch, tmp_path):
    from keras.src.backend.common import masking

    model = compiled(keras3)
    monkeypatch.setattr(masking, "set_keras_mask", lambda x, mask: None)
    private_names.require_private_names.cache_clear()
    with pytest.raises(RuntimeError, match="private name `_keras_mask`.*keras 3"):
        sk.fit(model, X, Y, model_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_every_private_name_that_is_probed_is_checked():
    source = "".join(path.read_text() for path in Path(sk.__file__).parent.glob("_compat/*.py"))
    probed = set(re.findall(r'(?:(?:get|has)attr\([^"\n]*|\.get\()"(_[a-z]\w+)"', source))
    checked = {name for rows in private_names.PROBED.values() for *_, names in rows for name in names.split()}
    assert len(probed) > 20 and probed - checked <= {"_eval_options"}  # Orbit's, which only a watchdog needs.
