"""Runners as people write them. The reference is `Controller`, which runs them untouched."""

import itertools
import signal
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import runners, toy
from tests.faults.children import InStep, send
from tests.runners import Classifier, controller
from tests.trainers.controller import jobs

pytestmark = pytest.mark.filterwarnings("error::UserWarning:stationkeep|tests")
Options = sk.StandardTrainerOptions


def devices(count):
    return toy.mirrored([f"/cpu:{i}" for i in range(count)]) if count else tf.distribute.get_strategy()


def make(keras=tf_keras, cls=Classifier, count=0, data=toy.train_data, optimizer=None, seed=0, options=None):
    strategy = devices(count)
    with strategy.scope():
        own = data()
        own = runners.spread(strategy, own) if count and isinstance(own, tf.data.Dataset) else own
        own = strategy.distribute_datasets_from_function(own) if callable(own) else own
        optimizer = optimizer() if optimizer else keras.optimizers.Adam(0.01)
        return cls(keras, toy.model(keras, seed=seed), optimizer, own, options)


def trained(runner, steps, directory=None, **arguments):
    """The outputs of its loops."""
    outputs = []
    note = lambda output: outputs.append({name: float(value) for name, value in output.items()})  # noqa: E731
    controller(runner, directory, interval=5, train_actions=[note], **arguments).train(steps)
    return outputs


def assert_same_model(first, second):
    np.testing.assert_equal(first.model.get_weights(), second.model.get_weights())
    assert np.isfinite(first.model.get_weights()[0]).all()


def assert_as_unguarded(steps=15, **settings):
    theirs, ours = make(**settings), make(**settings)
    assert trained(ours, steps) == trained(theirs, steps, cls=sk.Controller)
    assert_same_model(ours, theirs)
    assert ours.calls == theirs.calls


def assert_skips_and_resumes(
    directory, cls=Classifier, bad=7, per_step=1, wrap=lambda data: data(), **settings
):
    """The step that has batch `bad` leaves no trace, and a restart changes nothing."""
    kept = lambda index, _: index // per_step != bad // per_step  # noqa: E731
    clean = make(
        cls=cls,
        data=lambda: wrap(lambda: toy.train_data().enumerate().filter(kept).map(lambda _, b: b)),
        **settings,
    )
    trained(clean, 14)
    for steps, seed in ((10, 0), (15, 5)):
        ours = make(
            cls=cls,
            data=lambda: wrap(lambda: toy.train_data(lambda index: index == bad)),
            seed=seed,
            **settings,
        )
        trained(ours, steps, directory)
    assert_same_model(ours, clean)
    assert int(ours.global_step.numpy()) == 15
    assert [event["count"] for event in toy.events(directory, "skip")] == [1]


def short_last_batch():
    return (
        toy.untuned(tf.data.Dataset.from_tensor_slices(toy.arrays(38))).shuffle(38, seed=1).batch(8).repeat()
    )


DATA = {
    "a dataset": toy.train_data,
    "a short last batch": short_last_batch,
    "a function": lambda: lambda context: toy.train_data().rebatch(3),
}


@pytest.mark.parametrize(
    ("count", "kind"), [(0, "a dataset"), (1, "a short last batch"), *((3, kind) for kind in DATA)]
)
def test_it_gives_what_the_runner_gives_untouched(keras, count, kind):
    assert_as_unguarded(keras=keras, count=count, data=DATA[kind])


@pytest.mark.parametrize("count", [0, 2])
def test_a_distributed_position_is_exact_at_the_end_of_a_pass(count, tmp_path):
    trained(unbroken := make(count=count, data=short_last_batch), 15)
    for steps in (5, 15):
        trained(broken := make(count=count, data=short_last_batch), steps, tmp_path)
    assert_same_model(broken, unbroken)


@pytest.mark.parametrize(
    "options", [Options(False, False), Options(True, False), Options(True, True, True)], ids=str
)
def test_its_options(options, tmp_path):
    class Noting(Classifier):
        def train_step(self, iterator):
            modes.add(tf.executing_eagerly())
            depths.add(
                0 if tf.executing_eagerly() else "while" in tf.compat.v1.get_default_graph().name + outer()
            )
            tf.summary.scalar("inside", 1.0)
            super().train_step(iterator)

    def outer():
        return getattr(tf.compat.v1.get_default_graph().outer_graph, "name", "")

    modes, depths = set(), set()
    assert_skips_and_resumes(tmp_path / "run", Noting, options=options)
    assert modes == {not options.use_tf_function} and any(depths) == options.use_tf_while_loop
    for cls in (sk.Controller, sk.GuardedController):
        trained(
            make(cls=Noting, options=options),
            15,
            cls=cls,
            summary_dir=tmp_path / cls.__name__,
            summary_interval=10,
        )
    found = [
        [row for row in jobs.summaries(tmp_path / name) if row[1] != "steps_per_second"]
        for name in ("Controller", "GuardedController")
    ]
    assert found[0] == found[1] and [row[2] for row in found[0] if row[1] == "inside"] == [0, 10]


class TwoDraws(Classifier):
    def train_step(self, iterator):
        first, second = next(iterator), iterator.get_next()
        self.descend([tf.concat(parts, 0) for parts in zip(first, second, strict=True)])
        self.global_step.assign_add(1)


class DrawsInALoop(Classifier):
    def train_step(self, iterator):
        x, y = tf.zeros([8, toy.FEATURES]), tf.zeros([8], tf.int32)
        for _ in tf.range(2):
            batch = next(iterator)
            x, y = x + tf.ensure_shape(batch[0], x.shape), tf.ensure_shape(batch[1], y.shape)
        self.descend((x, y))
        self.global_step.assign_add(1)


class Nested(Classifier):
    def train_step(self, iterator):
        super().train_step(iter([(next(iterator["x"])[0], next(iterator["y"])[1])]))


class TwoUpdates(Classifier):
    @tf.function
    def train_step(self, iterator):
        self.descend(toy.arrays(4))
        self.descend(next(iterator))
        self.global_step.assign_add(1)


class Minimizes(Classifier):
    def descend(self, batch):
        with tf.GradientTape() as tape:
            loss = self.loss_of(batch, True)
        self.optimizer.minimize(loss, self.model.trainable_variables, tape=tape)


class Wraps(Classifier):
    """Both overrides pass through the loop of `StandardTrainer`, and its step needs the start of a loop."""

    def train_loop_begin(self):
        self.increment = 1

    def train_step(self, iterator):
        self.descend(next(iterator))
        self.global_step.assign_add(self.increment)

    def create_train_loop_fn(self):
        loop = super().create_train_loop_fn()
        return lambda *arguments: loop(*arguments)

    def train(self, num_steps):
        return {**super().train(num_steps), "more": 1}


SHAPES = {
    TwoDraws: {"per_step": 2},
    DrawsInALoop: {"per_step": 2},
    Nested: {"wrap": lambda data: {"x": data(), "y": data()}},
    TwoUpdates: {},
    Minimizes: {"optimizer": tf_keras.optimizers.legacy.Adam},
    Wraps: {},
}


@pytest.mark.parametrize("cls", SHAPES)
def test_other_shapes_of_step(cls, tmp_path):
    assert_skips_and_resumes(tmp_path, cls, **SHAPES[cls])


def test_an_override_of_train_keeps_its_output():
    assert trained(make(cls=Wraps), 5)[0]["more"] == 1


@pytest.mark.parametrize("count", [0, 2])
def test_an_update_in_a_function_of_its_own_is_guarded(keras, count, tmp_path):
    class Compiles(Classifier):
        def train_step(self, iterator):
            self.strategy.run(
                lambda batch: tf.function(self.descend, jit_compile=not count)(batch), (next(iterator),)
            )
            self.global_step.assign_add(1)

    if count:
        Compiles.train_step = lambda self, iterator: tf.function(
            lambda: Classifier.train_step(self, iterator)
        )()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*`tf.function`")
        assert_skips_and_resumes(tmp_path, Compiles, keras=keras, count=count)


def test_jit_compile_is_left_out_of_a_step_that_xla_cannot_take_whole(tmp_path):
    class Prints(Classifier):
        def train_step(self, iterator):
            tf.function(self.descend, jit_compile=True)(next(iterator))
            tf.print(end="")
            self.global_step.assign_add(1)

    with pytest.warns(UserWarning, match="`jit_compile` is left out, because the step also uses PrintV2"):
        assert_skips_and_resumes(tmp_path, Prints)


def test_the_optimizers_iterations_as_the_step(keras):
    class Counting(Classifier):
        def train_step(self, iterator):
            self.descend(next(iterator))

    runner = make(keras, Counting, data=lambda: toy.train_data(lambda index: index == 7))
    runner.global_step = runner.optimizer.iterations
    assert [output.get("skipped_steps") for output in trained(runner, 15)] == [None, 1, None]
    assert int(runner.global_step.numpy()) == 15 and np.isfinite(runner.model.get_weights()[0]).all()


class ClipsEachReplica(tf_keras.optimizers.legacy.SGD):
    def apply_gradients(self, pairs, name=None, experimental_aggregate_gradients=True):
        pairs = [(tf.clip_by_norm(g, 0.01) if experimental_aggregate_gradients else g, v) for g, v in pairs]
        return super().apply_gradients(pairs, name, experimental_aggregate_gradients)


class SumsItself(Classifier):
    def descend(self, batch):
        with tf.GradientTape() as tape:
            loss = self.loss_of(batch, True)
        weights = self.model.trainable_variables
        summed = tf.distribute.get_replica_context().all_reduce("SUM", tape.gradient(loss, weights))
        self.optimizer.apply_gradients(
            zip(summed, weights, strict=True), experimental_aggregate_gradients=False
        )


@pytest.mark.parametrize("cls", [Classifier, SumsItself])
def test_where_the_gradients_are_summed_stays_as_it_was(cls, tmp_path):
    settings = {"cls": cls, "count": 3, "optimizer": lambda: ClipsEachReplica(0.1)}
    assert_as_unguarded(**settings)
    assert_skips_and_resumes(tmp_path, **settings)
    trained(watched := make(**settings), 5, actions=[actions.SkipSpikes()])
    trained(plain := make(**settings), 5)
    assert_same_model(watched, plain)


def test_what_the_checkpoint_lacks_is_saved_beside_it(tmp_path):
    trained(unbroken := make(), 15)
    for steps, seed in ((5, 0), (15, 3)):
        broken = make(seed=seed)
        trained(broken, steps, tmp_path, saved={"hidden": broken.model.layers[0]})
    assert_same_model(broken, unbroken)


def test_a_runner_in_its_own_checkpoint_under_a_strategy_that_is_not_passed(tmp_path):
    trained(unbroken := make(count=2), 15)
    for steps, seed in ((5, 0), (15, 3)):
        broken = make(count=2, seed=seed)
        trained(broken, steps, tmp_path, saved={"runner": broken}, strategy=None)
    assert_same_model(broken, unbroken)


def test_another_dataset_between_two_loops():
    class Progressive(Classifier):
        def train_loop_begin(self):
            if self.global_step.numpy() == 5:
                self.train_dataset = short_last_batch()
            super().train_loop_begin()

    assert_as_unguarded(cls=Progressive)


def test_a_generator_is_guarded_and_goes_on_where_it_was(tmp_path):
    def batches():
        x, y = toy.arrays(8)
        return ((x * (np.nan if index == 2 else 1 + index / 10), y) for index in itertools.count())

    settings = {"data": batches, "options": Options(False, False)}
    assert trained(unbroken := make(**settings), 10)[0]["skipped_steps"] == 1
    for steps, seed in ((5, 0), (10, 3)):
        trained(broken := make(seed=seed, **settings), steps, tmp_path)
    assert_same_model(broken, unbroken)


@pytest.mark.parametrize(("count", "steps"), [(0, 7), (2, 7)])
def test_the_end_of_the_data_saves_the_true_step(count, steps, tmp_path):
    with pytest.warns(UserWarning, match=f"ran out at step {steps}"):
        trained(make(count=count, data=lambda: toy.train_data().take(7)), 50, tmp_path)
    assert toy.events(tmp_path, "end")[-1]["outcome"] == "data_exhausted"
    assert tf.train.latest_checkpoint(tmp_path).endswith(f"ckpt-{steps}")


def test_a_signal_ends_a_long_loop_and_evaluations_keep_their_steps(tmp_path):
    def run(steps, *added):
        evaluated = []
        runner = make()
        eval_actions = [lambda _: evaluated.append(int(runner.global_step.numpy()))]
        controller(
            runner, tmp_path, interval=10**6, actions=added, eval_actions=eval_actions
        ).train_and_evaluate(steps, eval_interval=15)
        return evaluated, runner.calls

    earlier = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert run(99, InStep(20, lambda: send(signal.SIGTERM))) == ([15], ["begin", "end", "begin"])
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert run(50)[0] == [30, 45, 50]


def test_a_rollback_leaves_batches_out(tmp_path):
    kept = lambda index, _: (index < 5) | (index >= 10)  # noqa: E731
    trained(clean := make(data=lambda: toy.train_data().enumerate().filter(kept).map(lambda _, b: b)), 15)
    back = toy.Once(10, lambda run: run.request_rollback("test", replay=False))
    trained(asked := make(), 15, tmp_path / "asked", actions=[back])
    assert_same_model(asked, clean)
    restoring = controller(by_hand := make(), tmp_path / "by hand", interval=5)
    restoring.actions.append(toy.Once(10, lambda _: restoring.checkpoint_manager.restore_or_initialize()))
    restoring.train(15)
    assert_same_model(by_hand, clean)


def test_every_action(keras, tmp_path):
    runner = make(
        keras, optimizer=lambda: sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.05))
    )
    added = [
        actions.Recovery(),
        actions.MagnitudePruning(0.5, begin_step=0, end_step=10, frequency=5),
        actions.ExportBest("validation_loss", "min", begin_step=20),
        actions.EvaluateAverages(),
        actions.EarlyStopping("validation_loss", "min", 9),
        actions.EMACheckpointing(),
        actions.PostHocSnapshots(5),
        actions.SkipSpikes(),
        actions.KerasCallback(keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))),
    ]
    guarded = controller(runner, tmp_path, interval=5, actions=added)
    guarded.actions.append(
        toy.Once(10, lambda _: guarded.train_actions.append(actions.ZClip(warmup_steps=2)))
    )
    output = guarded.train_and_evaluate(20, eval_interval=10)
    assert output["validation_loss"] == output["validation_loss/average"] != output["validation_loss/live"]
    assert guarded.train_actions[0].state["optimizers"][""]["known"].numpy() == 10
    with runner.optimizer.averaged_weights():
        averages = runner.model.get_weights()
    assert np.mean(averages[0] == 0) == np.mean(runner.model.get_weights()[0] == 0) == 0.5
    for source in ("best", "ema_checkpoints"):
        sk.load_weights(fresh := toy.model(keras), tmp_path / source)
        np.testing.assert_equal(fresh.get_weights(), averages)
    assert sk.load_posthoc_average(fresh, tmp_path, 0.08) == 20


class HidesItsLoss(Classifier):
    def descend(self, batch):
        weights = self.model.trainable_variables
        self.optimizer.apply_gradients(
            zip(tf.gradients(self.loss_of(batch, True), weights), weights, strict=True)
        )


class HidesItInAFunction(Classifier):
    @tf.function
    def gradients(self, batch):
        with tf.GradientTape() as tape:
            loss = self.loss_of(batch, True)
        return tape.gradient(loss, self.model.trainable_variables)

    def descend(self, batch):
        self.optimizer.apply_gradients(
            zip(self.gradients(batch), self.model.trainable_variables, strict=True)
        )


@pytest.mark.parametrize("cls", [HidesItsLoss, HidesItInAFunction])
def test_a_hidden_loss_is_named_with_the_way_to_supply_it(cls, tmp_path):
    with pytest.warns(UserWarning, match="checks the gradients, but not the loss"):
        assert_skips_and_resumes(tmp_path, cls)
        trained(make(cls=cls), 5, actions=[actions.ZClip()])
        with pytest.raises(ValueError, match=r"needs the loss.*To supply it, call `tape.gradient"):
            trained(runner := make(cls=cls), 5, actions=[actions.SkipSpikes()])
    assert int(runner.global_step.numpy()) == 0


class OwnTrain(Classifier):
    def train(self, num_steps):
        iterator = iter(self.train_dataset)
        for _ in range(num_steps):
            self.train_step(iterator)


class OwnLoop(Classifier):
    def create_train_loop_fn(self):
        return sk.utils.create_loop_fn(self.train_step)


class InABranch(Classifier):
    def train_step(self, iterator):
        batch = next(iterator)
        tf.cond(self.global_step % 2 == 0, lambda: self.descend(batch), lambda: None)
        self.global_step.assign_add(1)


class NeverAdvances(Classifier):
    def train_step(self, iterator):
        self.descend(next(iterator))


class SecondOptimizer(Classifier):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        hidden, self.other = tf_keras.optimizers.SGD(), tf.Variable(1.0)
        self.also = lambda: hidden.apply_gradients([(tf.constant(1.0), self.other)])

    def train_step(self, iterator):
        super().train_step(iterator)
        self.also()


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (OwnTrain, "without the loop of `StandardTrainer`"),
        (OwnLoop, "without the loop of `StandardTrainer`"),
        (InABranch, "inside a `tf.cond`"),
        (NeverAdvances, "does not advance `global_step`"),
        (SecondOptimizer, "not with a Keras optimizer that is an attribute"),
    ],
)
def test_a_runner_that_cannot_be_guarded_is_refused_before_its_first_step(cls, cause):
    runner = make(cls=cls)
    before = runner.model.get_weights()
    with pytest.raises(ValueError, match=rf"(?s){cause}.*`stationkeep.Controller` runs it"):
        trained(runner, 5)
    np.testing.assert_equal(runner.model.get_weights(), before)


def test_and_so_is_one_with_its_own_loop_or_no_optimizer(tmp_path):
    class Own(sk.AbstractTrainer):
        def train(self, num_steps): ...

    step = sk.utils.create_global_step()
    no_optimizer = jobs.runner(sk, jobs.Linear(), jobs.Momentum(), step, True)
    for runner, cause in ((Own(), "`Own` is not a `StandardTrainer`"), (no_optimizer, "no Keras optimizer")):
        with pytest.raises(ValueError, match=rf"{cause}.*`stationkeep.Controller` runs it"):
            sk.GuardedController(global_step=step, trainer=runner, steps_per_loop=1)
    with pytest.raises(ValueError, match="has no `evaluator`"):
        controller(make(), tmp_path, evaluator=None, actions=[actions.ExportBest("a", "min")])
