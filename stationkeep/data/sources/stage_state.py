"""Finds the state that a pipeline's functions keep or change, which decides how a replay can be exact."""

import dataclasses
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import graphs, stages, variable_use

_PYTHON_OPS = ("PyFunc", "EagerPyFunc")
_STATELESS_TWINS = {
    "RandomUniform": "tf.random.stateless_uniform",
    "RandomUniformInt": "tf.random.stateless_uniform",
    "RandomStandardNormal": "tf.random.stateless_normal",
    "TruncatedNormal": "tf.random.stateless_truncated_normal",
    "ParameterizedTruncatedNormal": "tf.random.stateless_parameterized_truncated_normal",
    "Multinomial": "tf.random.stateless_categorical",
    "RandomGamma": "tf.random.stateless_gamma",
    "RandomPoissonV2": "tf.random.stateless_poisson",
    "RandomShuffle": "tf.random.experimental.stateless_shuffle",
    "SampleDistortedBoundingBoxV2": "tf.image.stateless_sample_distorted_bounding_box",
}
# A variable of more integers than this is not a seed or a counter, and might hold rows of the data.
_LARGEST_SEED = 8


@dataclasses.dataclass
class StageState:
    """The state that the functions of one stage use.

    Attributes:
        random_ops: The types of its stateful random ops. Seeded ones start over with each iterator.
        seeds: The seed and counter variables that the stage changes.
        repeats: Whether a replay through the stage draws the same numbers.
    """

    runs_python: bool
    has_generator: bool
    random_ops: list[str]
    seeds: list[tf.Variable]
    holds_datasets: bool
    repeats: bool

    @classmethod
    def of(cls, stage: Any) -> "StageState":
        functions = compat.functions_of(stage)
        nodes = [node for function in functions for node in graphs.nodes_of(function)]
        random = [node for node in nodes if node.op in _STATELESS_TWINS]
        handles = (handle for function in functions for handle in variable_use.written_handles(function))
        written = [each for each in map(variable_use.variable_of, handles) if each is not None]
        seeds = [
            v for v in written if v.dtype.is_integer and 0 < (v.shape.num_elements() or 0) <= _LARGEST_SEED
        ]
        is_racing = compat.stage_name(stage).startswith("Parallel") and not compat.is_op_determinism_enabled()
        is_seeded = all(node.attr["seed"].i or node.attr["seed2"].i for node in random)
        return cls(
            runs_python=any(node.op in _PYTHON_OPS for node in nodes),
            has_generator=any(node.op == "GeneratorDataset" for node in nodes),
            random_ops=sorted({node.op for node in random}),
            seeds=seeds,
            holds_datasets=stages.holds_datasets(stage),
            repeats=is_seeded and not (is_racing and bool(random or seeds)),
        )

    @property
    def is_pure(self) -> bool:
        """Returns whether an element can bypass the stage without changing the stage's other outputs."""
        return not (self.runs_python or self.random_ops or self.seeds or self.holds_datasets)

    def randomness(self) -> str:
        """Returns the part of a warning that names the stage's source of randomness and what to use instead."""
        twins = ", ".join(sorted({f"`{_STATELESS_TWINS[op]}`" for op in self.random_ops}))
        what = (
            f"the stateful op {', '.join(self.random_ops)}"
            if twins
            else "a seed generator, as a random layer does"
        )
        return (
            f"draws from {what}. Use {twins or '`tf.random.stateless_*`'}, with seeds from `Dataset.random`."
        )
