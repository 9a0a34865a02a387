"""`SkipSpikes`, `ZClip` and a user's own rule, against NumPy."""

import types

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions, optimization
from tests import toy


def judge(rule, losses, norms):
    """Puts updates through a rule as a trainer would. Returns which were skipped, and their norms after it."""
    rule.build(types.SimpleNamespace(optimizer=None))

    @tf.function(autograph=False)
    def step(loss, norm):
        update = optimization.Update("", loss, [norm * [0.6], norm * [[0.8]]], [None, None])
        rule.before_update(update)
        tf.cond(update.skipped, lambda: None, lambda: rule.after_update(None))
        return update.skipped, update.gradient_norm

    pairs = tf.constant(np.transpose([losses, norms]), tf.float32)
    skipped, after = zip(*(step(*pair) for pair in pairs), strict=True)
    return np.array(skipped), np.array(after)


def numpy_skips(losses, norms, threshold=6.0, window=128, max_in_a_row=10):
    recent, in_a_row, skipped = [], 0, []
    for values in np.transpose([losses, norms]):
        skips = False
        if len(recent) >= window // 2:
            limit = np.mean(recent, 0) + threshold * np.std(recent, 0)
            if (values > limit).any():
                skips = in_a_row < max_in_a_row
                values, recent = (np.minimum(values, limit), recent) if skips else (values, [])
        recent = [*recent, values][-window:]
        in_a_row = in_a_row + 1 if skips else 0
        skipped.append(skips)
    return np.array(skipped)


def numpy_zclip(norms, threshold=2.5, decay=0.97, warmup_steps=25):
    after = list(norms[:warmup_steps])
    mean, variance = np.mean(after), np.var(after)
    for norm in norms[warmup_steps:]:
        z = (norm - mean) / np.sqrt(variance)
        after.append(mean + threshold**2 * np.sqrt(variance) / z if z > threshold else norm)
        mean = decay * mean + (1 - decay) * after[-1]
        variance = decay * variance + (1 - decay) * (after[-1] - mean) ** 2
    return np.array(after)


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(1, 0.05, (2, size))


def test_spikes_in_either_value_are_skipped_once_half_the_window_is_known():
    losses, norms = noise(300)
    losses[[63, 200]], norms[[201, 210]], losses[220] = [2, 1e30], [1e6, 2], 0
    skipped, after = judge(actions.SkipSpikes(), losses, norms)
    assert np.flatnonzero(skipped).tolist() == [200, 201, 210]
    np.testing.assert_array_equal(skipped, numpy_skips(losses, norms))
    np.testing.assert_allclose(after, norms, rtol=1e-6)


def test_skips_match_numpy_on_heavy_tails():
    losses, norms = np.random.default_rng(1).lognormal(0, 1, (2, 400))
    settings = {"threshold": 2.0, "window": 20, "max_in_a_row": 1}
    skipped, _ = judge(actions.SkipSpikes(**settings), losses, norms)
    assert skipped.sum() > 20
    np.testing.assert_array_equal(skipped, numpy_skips(losses, norms, **settings))


def test_a_shift_in_every_other_batch_is_not_skipped_for_ever():
    losses, norms = noise(400)
    losses[100::2] += 10
    skipped, _ = judge(actions.SkipSpikes(), losses, norms)
    assert skipped[100] and not skipped[200:].any()


def test_zclip_matches_numpy():
    norms = np.random.default_rng(2).lognormal(0, 0.3, 300)
    norms[[24, 25, 200]] = 3, 10, 1e6
    rule, output = actions.ZClip(), {}
    skipped, after = judge(rule, np.ones(300), norms)
    expected = numpy_zclip(norms)
    np.testing.assert_allclose(after, expected, rtol=1e-5)
    rule(output)
    assert output == {"clipped_updates": np.sum(expected < norms)} and not skipped.any()
    assert after[24] == pytest.approx(3) and after[25] < 3


@pytest.mark.parametrize("start", [[0.0] * 30, [1e30]], ids=["zero", "overflowing"])
def test_extreme_norms_while_warming_up_do_not_spoil_the_statistics(start):
    norms = np.concatenate([start, noise(40)[0], [100]])
    _, after = judge(actions.ZClip(), np.ones_like(norms), norms)
    np.testing.assert_allclose(after[len(start) :], numpy_zclip(norms[len(start) :]), rtol=1e-5)


def test_a_rounding_error_after_equal_values_is_no_outlier():
    values = np.array([1.0] * 70 + [1.000001])
    assert not judge(actions.SkipSpikes(), values, values)[0].any()
    np.testing.assert_allclose(judge(actions.ZClip(), values, values)[1], values, rtol=2e-7)


def test_the_norm_of_a_sparse_gradient_sums_its_repeated_rows():
    gradient = tf.IndexedSlices(tf.constant([[1.0], [4.0], [2.0]]), tf.constant([5, 0, 5]))
    update = optimization.Update("", tf.constant(0.0), [gradient], [None])
    assert float(update.gradient_norm) == 5
    update.scale_gradients(0.5)
    assert float(update.gradient_norm) == 2.5


class Scripted(sk.Trainer):
    """Each optimizer has one weight, and the data is its gradient and its loss."""

    def train_step(self, batch):
        for index, (name, optimizer) in enumerate(self.optimizer.items()):
            value = tf.reduce_mean(batch[:, index])
            self.apply_gradients(optimizer, [(value[None], self.model[name].kernel)], value)


def run_script(keras, values, rules, strategy=None):
    """Returns the sum of each optimizer's applied gradients, and the outputs."""
    with (strategy or tf.distribute.get_strategy()).scope():
        model = {name: keras.layers.Layer() for name in "ab"}
        for layer in model.values():
            layer.kernel = layer.add_weight(name="kernel", shape=[1], initializer="zeros")
        optimizer = {name: keras.optimizers.SGD(1.0) for name in model}
    data = tf.data.Dataset.from_tensor_slices(np.repeat(np.float32(values).T, 2, axis=0)).batch(2)
    outputs = []
    settings = {"strategy": strategy, "steps_per_loop": 20, "progress": False}
    trainer = Scripted(
        model, optimizer=optimizer, train_data=data, actions=[*rules, outputs.append], **settings
    )
    assert trainer.fit(len(values[0])).outcome == "completed"
    return [-layer.kernel.numpy().item() for layer in model.values()], outputs


def test_each_optimizer_has_its_own_statistics_and_count(keras):
    a, b = noise(60) * [[1], [100]]
    a[[22, 45]], b[30] = [50, 1.25], 5000
    rules = [actions.SkipSpikes(window=32), actions.ZClip(warmup_steps=10)]
    sums, outputs = run_script(keras, [a, b], rules, toy.mirrored(["CPU:0", "CPU:1"]))
    # The first optimizer's rules had seen its update at step 31, before the second's undid it.
    seen = [np.delete(a, 22), np.delete(b, [22, 30])]
    clipped = [numpy_zclip(values, warmup_steps=10) for values in seen]
    np.testing.assert_allclose(sums, [np.delete(clipped[0], 29).sum(), clipped[1].sum()], rtol=1e-5)
    for name, expected in {"skipped_steps": 2, "skipped_spikes": 2, "skipped_spikes/b": 1}.items():
        assert [output[name] for output in outputs] == [0, expected, 0]
    assert sum(output["clipped_updates/a"] for output in outputs) == np.sum(clipped[0] < seen[0]) > 0


def test_a_lasting_shift_stays_under_the_limit_of_skips_even_if_optimizers_take_turns():
    values = noise(140)
    values[0, 40:] *= 1e6
    values[1, 40:] *= 1e12
    sums, outputs = run_script(toy.keras3, values, [actions.SkipSpikes(window=64, max_in_a_row=49)])
    assert [output["skipped_spikes"] for output in outputs] == [0, 0, 20, 20, 9, 0, 0]
    np.testing.assert_allclose(sums, np.delete(values, range(40, 89), axis=1).sum(1), rtol=1e-5)


def test_a_step_that_a_users_rule_skips_leaves_what_a_nan_would(tmp_path):
    class SkipLarge(actions.Action):
        def __call__(self, output): ...

        def before_update(self, update):
            update.skip_if(update.loss > 100.0)

    for name, by in {"large": 1e6, "nan": np.nan}.items():
        weights = tf.data.Dataset.counter().map(lambda i, by=by: tf.fill([8], tf.where(i == 3, by, 1.0)))
        data = tf.data.Dataset.zip(toy.train_data(), weights).map(lambda batch, weight: (*batch, weight))
        toy.trainer(
            toy.tf_keras, tmp_path / name, train_data=data, eval_data=None, actions=[SkipLarge()]
        ).fit(5)
        assert [event["count"] for event in toy.events(tmp_path / name, "skip")] == [1]
    toy.assert_same_state(tmp_path / "large", tmp_path / "nan")


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (actions.SkipSpikes, "max_in_a_row", 50),
        (actions.SkipSpikes, "window", 1),
        (actions.SkipSpikes, "threshold", 0),
        (actions.ZClip, "decay", 1),
        (actions.ZClip, "warmup_steps", 0),
        (actions.ZClip, "threshold", float("nan")),
    ],
)
def test_bad_arguments_are_named(rule, name, value):
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {value}"):
        rule(**{name: value})
