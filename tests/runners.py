"""A plain `StandardTrainer` around the toy model, as Orbit's users write one."""

import tensorflow as tf

import stationkeep as sk
from tests import toy


def spread(strategy, data):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return strategy.experimental_distribute_dataset(data.with_options(options))


def classifier(orbit=sk):
    class Classifier(orbit.StandardTrainer, orbit.StandardEvaluator):
        """Construct it in the strategy's scope. It scores the averages, if the optimizer has any."""

        def __init__(self, keras, model, optimizer, data, options=None):
            self.strategy, self.model, self.optimizer = tf.distribute.get_strategy(), model, optimizer
            self.global_step, self.calls = orbit.utils.create_global_step(), []
            self.loss, self.eval_loss = keras.metrics.Mean(name="loss"), keras.metrics.Mean(name="eval_loss")
            orbit.StandardTrainer.__init__(self, data, options)
            orbit.StandardEvaluator.__init__(self, spread(self.strategy, toy.eval_data().take(2)))

        @tf.autograph.experimental.do_not_convert  # AutoGraph would spend most of a test's time on Keras.
        def loss_of(self, batch, training):
            logits = tf.cast(self.model(batch[0], training=training), tf.float32)
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))

        @tf.autograph.experimental.do_not_convert
        def descend(self, batch):
            with tf.GradientTape() as tape:
                loss = self.loss_of(batch, True)
                share = loss / self.strategy.num_replicas_in_sync
            weights = self.model.trainable_variables
            self.optimizer.apply_gradients(list(zip(tape.gradient(share, weights), weights, strict=True)))
            self.loss.update_state(loss)

        def train_loop_begin(self):
            self.calls.append("begin")
            self.loss.reset_state()

        def train_step(self, iterator):
            self.strategy.run(self.descend, (next(iterator),))
            self.global_step.assign_add(1)

        def train_loop_end(self):
            self.calls.append("end")
            output = {"training_loss": self.loss.result()}
            self.loss.reset_state()
            return output

        def swap(self):
            getattr(self.optimizer, "swap_weights", list)()

        def eval_begin(self):
            self.eval_loss.reset_state()
            self.swap()

        def eval_step(self, iterator):
            self.strategy.run(
                lambda batch: self.eval_loss.update_state(self.loss_of(batch, False)), (next(iterator),)
            )

        def eval_end(self):
            self.swap()
            return {"validation_loss": self.eval_loss.result()}

    return Classifier


Classifier = classifier()


def controller(runner, directory=None, *, cls=sk.GuardedController, interval=10, saved=None, **arguments):
    """Loops of `interval` steps, with a checkpoint after each."""
    manager, step = None, runner.global_step
    if directory is not None:
        saved = saved or {"model": runner.model, "optimizer": runner.optimizer}
        checkpoint = tf.train.Checkpoint(global_step=step, **saved)
        manager = tf.train.CheckpointManager(
            checkpoint, str(directory), 5, step_counter=step, checkpoint_interval=interval
        )
    settings = {
        "trainer": runner,
        "evaluator": runner,
        "steps_per_loop": interval,
        "strategy": runner.strategy,
    }
    return cls(global_step=step, checkpoint_manager=manager, **settings | arguments)
