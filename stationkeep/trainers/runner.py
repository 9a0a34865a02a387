"""The two interfaces that a `Controller` drives: an inner loop that trains, and one that evaluates."""

import abc
from typing import Any

import tensorflow as tf

# What a loop reports, by name: numbers, tensors, arrays, or further dicts of them.
Output = dict[str, Any]


class AbstractTrainer(tf.Module, metaclass=abc.ABCMeta):
    """Anything that can train for some steps. `StandardTrainer` is the usual way to write one."""

    @abc.abstractmethod
    def train(self, num_steps: tf.Tensor) -> Output | None:
        """Takes `num_steps` steps, and advances the global step by as many.

        The controller calls this once per inner loop, with a scalar int32 tensor. What it returns goes to
        the train actions, the log and the summaries.
        """


class AbstractEvaluator(tf.Module, metaclass=abc.ABCMeta):
    """Anything that can score a model. `StandardEvaluator` is the usual way to write one."""

    @abc.abstractmethod
    def evaluate(self, num_steps: tf.Tensor) -> Output | None:
        """Scores `num_steps` batches, or all of them if it is -1.

        `num_steps` is a scalar int32 tensor. What this returns goes to the eval actions, the log and the
        summaries.
        """
