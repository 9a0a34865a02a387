"""What one part of a run, such as its data or its step, adds to the description of the experiment."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from stationkeep.checkpoints.description import Setting, Settings, updated
from stationkeep.session.experiment.digests.values import Values


@dataclasses.dataclass
class Part:
    """The settings of one part of a run, and the objects behind them. Parts are joined with `|`.

    Attributes:
        environment: The part's entries for `Description.environment`.
        values: The objects behind its settings, which a run may change.
        variables: The variables whose values are settings, by name. They are read again at each call.
        on_request: Settings that are worked out only to compare with a run that was stored with them.
    """

    settings: Settings = dataclasses.field(default_factory=dict)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    values: list[Values] = dataclasses.field(default_factory=list)
    variables: dict[str, tf.Variable] = dataclasses.field(default_factory=dict)
    on_request: dict[str, Callable[[], Setting]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, value: object, *, within: str | None = None) -> "Part":
        """Describes a Python value. A value `within` the step counts as having run, since the step was traced."""
        values = Values(name, value, has_run=within is not None)
        return cls(updated(values.settings, within=within), values=[values])

    def __or__(self, other: "Part") -> "Part":
        return Part().__ior__(self).__ior__(other)

    def __ior__(self, other: "Part") -> "Part":
        self.settings |= other.settings
        self.environment |= other.environment
        self.values += other.values
        self.variables |= other.variables
        self.on_request |= other.on_request
        return self
