"""Runners that supply the inner loop, so that a subclass writes only one step of it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.trainers.controller import loop_fns
from stationkeep.trainers.runner import AbstractEvaluator, AbstractTrainer, Output


@dataclasses.dataclass(frozen=True)
class StandardTrainerOptions:
    """Options for how a `StandardTrainer` runs its loop. Each option needs the one before it.

    Attributes:
        use_tf_function: Compile `train_step`. Turn this and the next off to debug eagerly.
        use_tf_while_loop: Compile the loop around the step as well.
        use_tpu_summary_optimization: Record summaries only at a loop's first step, and run the others in
            a second program without summary ops.
    """

    use_tf_function: bool = True
    use_tf_while_loop: bool = True
    use_tpu_summary_optimization: bool = False


@dataclasses.dataclass(frozen=True)
class StandardEvaluatorOptions:
    """Options for how a `StandardEvaluator` runs its loop.

    Attributes:
        use_tf_function: Compile `eval_step`.
        use_tf_while_loop: Compile the loop, with `eval_reduce` in it. This needs `use_tf_function`, a known
            number of steps, and a state made of tensors.
        recreate_iterator_for_each_eval: Start each evaluation at the first batch. If False, each one goes
            on from where the last stopped.
    """

    use_tf_function: bool = True
    use_tf_while_loop: bool = False
    recreate_iterator_for_each_eval: bool = True


class StandardTrainer(AbstractTrainer):
    """A trainer whose loop is `train_loop_begin`, `train_step` many times, then `train_loop_end`.

    `train_dataset` is a dataset, distributed or not, or a nest of them.

    ```pycon
    >>> class Summer(StandardTrainer):
    ...     total = tf.Variable(0, dtype=tf.int64)
    ...     def train_step(self, iterator):
    ...         self.total.assign_add(next(iterator))
    ...     def train_loop_end(self):
    ...         return {"total": int(self.total)}
    >>> Summer(tf.data.Dataset.range(100)).train(tf.constant(5))
    {'total': 10}
    ```
    """

    # Neither constructor calls `super().__init__`: a runner that is both kinds calls each of them itself.
    def __init__(self, train_dataset: Any, options: StandardTrainerOptions | None = None) -> None:
        self._train_options = options or StandardTrainerOptions()
        _check_needs(self._train_options, "use_tpu_summary_optimization", "use_tf_while_loop")
        _check_needs(self._train_options, "use_tf_while_loop", "use_tf_function")
        self._train_dataset = train_dataset
        # A checkpoint of the runner holds the input's position under this name, as Orbit's do.
        self._train_iter: Any = None
        self._train_loop_fn: Callable[..., Any] | None = None

    @property
    def train_dataset(self) -> Any:
        """Returns the training input. After another is assigned, the next loop starts at its first batch."""
        return self._train_dataset

    @train_dataset.setter
    def train_dataset(self, train_dataset: Any) -> None:
        self._train_dataset = train_dataset
        self._train_iter = None

    def create_train_loop_fn(self) -> Callable[..., Any]:
        """Builds `loop(iterator, num_steps)`, once. Override it to change how steps are dispatched."""
        options = self._train_options
        if not options.use_tf_while_loop:
            return _python_loop(self.train_step, options.use_tf_function)
        compiler = loop_fns.LoopFnWithSummaries if options.use_tpu_summary_optimization else tf.function
        return compiler(loop_fns.create_tf_while_loop_fn(self.train_step))

    def train(self, num_steps: tf.Tensor) -> Output | None:
        """Runs one inner loop, and returns the result of `train_loop_end`."""
        num_steps = _step_count(num_steps, self._train_options.use_tf_while_loop)
        self.train_loop_begin()
        self._train_loop_fn = self._train_loop_fn or self.create_train_loop_fn()
        if self._train_iter is None:
            self._train_iter = _iterators("train_dataset", self.train_dataset)
        self._train_loop_fn(self._train_iter, num_steps)
        return self.train_loop_end()

    def train_loop_begin(self) -> None:
        """Runs eagerly before each loop. Override it to reset metrics."""

    @abc.abstractmethod
    def train_step(self, iterator: Any) -> Any:
        """Takes one step. `iterator` is nested as `train_dataset` is.

        This runs in cross-replica context, so it calls `strategy.run` itself. By default it is compiled.
        """

    def train_loop_end(self) -> Output | None:
        """Runs eagerly after each loop, and returns the loop's output."""


class StandardEvaluator(AbstractEvaluator):
    """An evaluator whose loop is `eval_begin`, `eval_step` and `eval_reduce` many times, then `eval_end`.

    `eval_dataset` is a dataset, distributed or not, or a nest of them.

    ```pycon
    >>> class Largest(StandardEvaluator):
    ...     def eval_step(self, iterator):
    ...         return next(iterator)
    ...     def eval_reduce(self, state, step_outputs):
    ...         return max(state or 0, int(step_outputs))
    ...     def eval_end(self, state):
    ...         return {"largest": state}
    >>> Largest(tf.data.Dataset.range(5)).evaluate(tf.constant(-1))
    {'largest': 4}
    ```
    """

    def __init__(self, eval_dataset: Any, options: StandardEvaluatorOptions | None = None) -> None:
        self._eval_options = options or StandardEvaluatorOptions()
        _check_needs(self._eval_options, "use_tf_while_loop", "use_tf_function")
        self._eval_dataset = eval_dataset
        self._eval_iter: Any = None
        self._eval_loop: Callable[..., Any] | None = None

    @property
    def eval_dataset(self) -> Any:
        """Returns the evaluation input. After another is assigned, the next evaluation starts at its first batch."""
        return self._eval_dataset

    @eval_dataset.setter
    def eval_dataset(self, eval_dataset: Any) -> None:
        self._eval_dataset = eval_dataset
        self._eval_iter = None

    def create_eval_loop_fn(self, has_state: bool) -> Callable[..., Any]:
        """Builds the loop, once. `has_state` says whether `eval_begin` returned something.

        The loop is called as `loop(iterator, num_steps, state=, reduce_fn=)`, except that a compiled loop
        with no state gets only the first two.
        """
        if not self._eval_options.use_tf_while_loop:
            return _python_loop(self.eval_step, self._eval_options.use_tf_function)
        build = loop_fns.create_tf_while_loop_fn_with_state if has_state else loop_fns.create_tf_while_loop_fn
        return tf.function(build(self.eval_step))

    def evaluate(self, num_steps: tf.Tensor) -> Output | None:
        """Runs `num_steps` steps, or through all the data for -1, and returns the result of `eval_end`."""
        compiled = self._eval_options.use_tf_while_loop
        num_steps = _step_count(num_steps, compiled)
        state = self.eval_begin()
        self._eval_loop = self._eval_loop or self.create_eval_loop_fn(state is not None)
        folding = {} if compiled and state is None else {"state": state, "reduce_fn": self.eval_reduce}
        state = self._eval_loop(self._eval_iterator(), num_steps, **folding)
        return self.eval_end() if state is None else self.eval_end(state)

    def _eval_iterator(self) -> Any:
        if self._eval_options.recreate_iterator_for_each_eval:
            return _iterators("eval_dataset", self.eval_dataset)
        if self._eval_iter is None:
            self._eval_iter = _iterators("eval_dataset", self.eval_dataset)
        return self._eval_iter

    def eval_begin(self) -> Any:
        """Runs eagerly before each evaluation. What it returns is the first state for `eval_reduce`."""

    @abc.abstractmethod
    def eval_step(self, iterator: Any) -> Any:
        """Scores one batch, in cross-replica context. What it returns goes to `eval_reduce`."""

    def eval_reduce(self, state: Any = None, step_outputs: Output | None = None) -> Any:
        """Returns the state with one step's outputs folded in. It is eager unless the loop is compiled."""

    def eval_end(self, *args: Any) -> Output | None:
        """Returns the evaluation's output. It receives the last state, or no argument if that is None."""


def _check_needs(options: Any, option: str, needed: str) -> None:
    if getattr(options, option) and not getattr(options, needed):
        raise ValueError(f"`{option}=True` needs `{needed}=True`: set both, or neither. Received: {options}")


def _python_loop(step_fn: loop_fns.StepFn, compile_step: bool) -> Callable[..., Any]:
    return loop_fns.create_loop_fn(tf.function(step_fn) if compile_step else step_fn)


def _step_count(num_steps: Any, compiled_loop: bool) -> tf.Tensor:
    """Returns `num_steps` as a tensor, so that a compiled loop is traced once for all counts."""
    if not tf.is_tensor(num_steps):
        num_steps = tf.constant(_checks.integer("num_steps", num_steps, minimum=-1))
    known = tf.get_static_value(num_steps)
    if compiled_loop and known is not None and known < 0:
        raise ValueError(
            "A compiled loop cannot run until the data ends: give the number of steps, or set "
            f"`use_tf_while_loop=False`. Received: num_steps={known}"
        )
    return num_steps


def _iterators(name: str, datasets: Any) -> Any:
    def start(dataset: Any) -> Any:
        if dataset is None or (callable(dataset) and not hasattr(dataset, "__iter__")):
            raise TypeError(
                f"`{name}` must be a dataset or a nest of datasets; `utils.make_distributed_dataset` makes "
                f"one from a function. Received: {dataset!r}"
            )
        return iter(dataset)

    return tf.nest.map_structure(start, datasets)
