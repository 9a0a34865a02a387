import json

import pytest
import tensorflow as tf

from stationkeep.optimization import DecayProfile, ExponentialMovingAverage, PowerDecay
from stationkeep.optimization.adapters import adapt
from tests.optimization.families import (
    KERAS3,
    LEGACY,
    TF_KERAS,
    X,
    assert_same,
    averages,
    each_family,
    each_nesting,
    mirrored,
    push,
    values,
)

NAMED = {"slow": 0.9, "power": PowerDecay(0.1), "flat": DecayProfile.uniform()}


def _pair(family, order="ema", **options):
    return family.model(), family.nest(order, family.optimizers.Adam(0.1), **options)


def _train(model, optimizer, steps=2):
    adapt(optimizer).ema.shadow_copy(model)
    for _ in range(steps):
        push(optimizer, model.trainable_weights)
    return adapt(optimizer).ema


@each_family
@each_nesting
def test_a_config_survives_json(family, order):
    _, optimizer = _pair(family, order, average_decay=NAMED, start_step=1, update_every=2, on_host=True)
    config = json.loads(json.dumps(family.keras.optimizers.serialize(optimizer), sort_keys=True))
    results = []
    for each in (optimizer, family.keras.optimizers.deserialize(config)):
        model = family.model()
        ema = _train(model, each, 4)
        assert type(each) is type(optimizer) and ema.average_names == tuple(NAMED)
        results.append([value for name in NAMED for value in averages(ema, model, name)])
    assert_same(*results)
    assert type(ema).from_config(ema.get_config()).get_config() == ema.get_config()


@each_family
@pytest.mark.parametrize(
    ("order", "restore_first"),
    [("ema", False), ("ema(scale)", True), ("scale(ema)", False), ("scale(ema)", True)],
)
def test_a_checkpoint_resumes_exactly(family, order, restore_first, tmp_path):
    model, optimizer = _pair(family, order, average_decay=NAMED)
    ema = _train(model, optimizer)
    path = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "c"))
    twin, restored = _pair(family, order, average_decay=NAMED)
    adapt(restored).build(twin.trainable_weights)
    if not restore_first:
        adapt(restored).ema.shadow_copy(twin)
    status = tf.train.Checkpoint(model=twin, optimizer=restored).read(path)
    _train(model, optimizer)
    _train(twin, restored)
    status.assert_consumed()
    for name in NAMED:
        assert_same(averages(adapt(restored).ema, twin, name), averages(ema, model, name))


@each_family
def test_averages_are_slots_that_follow_their_variable(family, tmp_path):
    def run(names, strategy):
        with strategy.scope():
            variables = {name: family.variable([float(ord(name))]) for name in names}
            ema = ExponentialMovingAverage(family.optimizers.SGD())
        ema.shadow_copy(type("Weights", (), {"trainable_weights": list(variables.values())}))
        return variables, ema, tf.train.Checkpoint(optimizer=ema, **variables)

    variables, ema, checkpoint = run("ab", mirrored())
    ema.get_slot(variables["a"], "average").assign([-1.0])
    path = checkpoint.write(str(tmp_path / "c"))
    keys = [key for key, _ in tf.train.list_variables(path)]
    assert "a/.OPTIMIZER_SLOT/optimizer/average/.ATTRIBUTES/VARIABLE_VALUE" in keys
    assert all(key.startswith("optimizer/ema_base_optimizer/") for key in keys if key.startswith("optimizer"))
    variables, ema, checkpoint = run("ba", tf.distribute.get_strategy())
    checkpoint.read(path).expect_partial()
    assert [ema.get_slot(variables[name], "average").numpy()[0] for name in "ab"] == [-1, ord("b")]


@pytest.mark.parametrize("family", [TF_KERAS, KERAS3])
@each_nesting
def test_a_keras_file_resumes_exactly(family, order, tmp_path):
    model, optimizer = _pair(family, order, average_decay=NAMED)
    model.compile(optimizer, "mse")
    _train(model, optimizer)
    model.save(str(tmp_path / "model.keras"))
    twin = family.keras.models.load_model(str(tmp_path / "model.keras"))
    ema, restored = _train(model, optimizer), _train(twin, twin.optimizer)
    for name in NAMED:
        assert_same(averages(restored, twin, name), averages(ema, model, name))


def test_a_file_with_other_averages_is_refused(tmp_path):
    path = str(tmp_path / "model.weights.h5")
    model, ema = _pair(KERAS3, average_decay=NAMED)
    twin, other = _pair(KERAS3)
    for each, optimizer in ((model, ema), (twin, other)):
        each.compile(optimizer, "mse")
        _train(each, optimizer)
    model.save_weights(path)
    with pytest.raises(ValueError, match="differ in name or shape"):
        twin.load_weights(path)


@pytest.mark.parametrize(
    ("family", "name"),
    [(LEGACY, "m.keras"), (LEGACY, "m.h5"), (LEGACY, "m"), (TF_KERAS, "m.h5"), (TF_KERAS, "m")],
)
def test_other_formats_keep_the_weights_and_the_wrapper(family, name, tmp_path):
    model, ema = _pair(family, average_decay=0.5)
    model.compile(ema, "mse")
    _train(model, ema)
    with ema.averaged_weights():
        model.save(str(tmp_path / name))
    twin = family.keras.models.load_model(str(tmp_path / name))
    assert_same(values(twin.weights), averages(ema, model))
    assert twin.optimizer.get_config()["average_decay"] == 0.5
    path = tf.train.Checkpoint(model=model).write(str(tmp_path / "c"))
    assert sum("/average/" in key for key, _ in tf.train.list_variables(path)) == 2


@pytest.mark.parametrize("family", [TF_KERAS, KERAS3])
def test_a_saved_model_loads_without_keras(family, tmp_path):
    model, ema = _pair(family)
    model.compile(ema, "mse")
    _train(model, ema)
    root = tf.train.Checkpoint(model=model, serve=tf.function(lambda: model(X), input_signature=[]))
    tf.saved_model.save(root, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same([loaded.serve().numpy()], [model(X).numpy()])
