"""Runs a step again, as often as it takes to tell its cause from what followed."""

import contextlib
import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.checkpoints import reachable
from stationkeep._compat.layers import layers_in
from stationkeep._compat.tracing import functions_inlined
from stationkeep._compat.variables import copies, plain
from stationkeep._compat.watching import host_seeds_kept
from stationkeep.actions.incident import Diagnosis
from stationkeep.checkpoints.registry import undone
from stationkeep.diagnosis.batch import Batch
from stationkeep.diagnosis.probe import Finding, Probe, name_of
from stationkeep.distribute.replicas import Shards
from stationkeep.distribute.team import team_of
from stationkeep.optimization.update import all_finite
from stationkeep.optimization.variables import compiled
from stationkeep.step.variables import RunVariables

# Up to this many rows with non-finite labels are tried one by one, since the loss may mask some of them.
_ROWS_TRIED = 16


@dataclasses.dataclass
class Replay:
    """What all workers have seen in one eager run of a step."""

    finding: Finding | None
    losses: dict[int, float]
    loss: float
    norms: dict[str, float]

    @property
    def verdict(self) -> Any:
        return self.finding and (self.finding.cause, self.finding.where, self.finding.rows)


class Examiner:
    """Runs a step eagerly under a `Probe`. Every worker makes the same calls, and gets the same answers."""

    def __init__(self, variables: RunVariables) -> None:
        self._variables = variables
        self._setup, self._step, self._calls = (
            variables.traced.setup,
            variables.traced.step,
            variables.traced.calls,
        )
        self.team = team_of(self._setup.replicas.strategy)
        holders = tf.nest.flatten([self._setup.model, self._step.attributes(), self._step.settings()])
        self._layers = layers_in([*holders, *reachable(variables.checkpoint).values()])
        self._is_all_finite: Callable[[], Any] | None = None

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Writes no summary inside, and puts back the random state that lives in Python."""
        with host_seeds_kept(layers_in(tf.nest.flatten(self._setup.model))), tf.summary.record_if(False):
            yield

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Does as `quietly` does, and also puts back every variable."""
        with undone(self._variables.snapshot()), self.quietly():
            yield

    def batch(self, shards: list[Shards]) -> Batch:
        return Batch(shards, self._setup.required_train_stream(), self.team)

    def replay(self, batch: Batch, scale: Callable[[Any], Any] = lambda same: same) -> Replay:
        """Runs the step on a batch, with `scale` applied to each dynamic loss scale."""
        probe, setup = Probe(), self._setup
        error = None
        self.team.meet()
        try:
            with self.leaving_no_trace(), setup.replicas.strategy.scope(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The step has given its own before.
                for variable in self._loss_scales:
                    variable.assign(scale(variable.read_value()))
                with functions_inlined(), probe.attached(self._layers), setup.required_train_stream().held():
                    for shards, probe.positions in zip(batch.shards, batch.positions, strict=True):
                        setup.replicas.run(
                            functools.partial(self._on_replica, probe, len(batch.shards)), shards, ()
                        )
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        own = [
            error,
            list(map(dataclasses.asdict, probe.findings)),
            list(probe.losses.items()),
            probe.loss,
            probe.norms,
        ]
        errors, findings, losses, shares, norms = zip(*self.team.share(own), strict=True)
        if error := next(filter(None, errors), None):
            raise RuntimeError(f"The step could not be run again eagerly. {error}")
        summed = {name: sum(each.get(name, 0.0) for each in norms) for listed in norms for name in listed}
        first = _first([Finding(**fields) for listed in findings for fields in listed])
        return Replay(first, {row: loss for listed in losses for row, loss in listed}, sum(shares), summed)

    def _on_replica(self, probe: Probe, batches: int, batch: Any, share: Any) -> None:
        weight = (1.0 if share is None else float(share)) / batches
        with self._setup.scope.entered(share, functools.partial(probe.receive, weight)):
            self._step.train(batch)

    @property
    def _loss_scales(self) -> list[tf.Variable]:
        return [
            scale
            for adapter in self._setup.adapters.values()
            if (scale := adapter.loss_scale.variable) is not None
        ]

    def non_finite_variable(self) -> str | None:
        """Names the first weight that is not finite, or else the weight of the first such slot."""
        calls = self._calls
        trained = [variable for call in calls for variable in call.variables]
        state = [
            variable for call in calls for variable in call.adapter.variables() if variable.dtype.is_floating
        ]
        if self._is_all_finite is None:
            parts = [copy for variable in (*trained, *state) for copy in copies(plain(variable))]
            self._is_all_finite = compiled(lambda: all_finite([part.read_value() for part in parts]))
        if not self.team.any(not self._is_all_finite()):
            return None
        owners = {id(slot): owner for call in calls for slot, owner in call.adapter.slot_owners()}
        names = {id(plain(variable)): name_of(variable) for variable in trained}
        found = next(filter(_is_not_finite, [*trained, *state]), None)
        own = None if found is None else names.get(id(owners.get(id(found), plain(found))), name_of(found))
        return next(filter(None, self.team.share(own)), None)

    def why_not_finite(self, step: int, shards: list[Shards], was_finite_here: bool) -> Diagnosis | None:
        batch = self.batch(shards)
        unscaled = functools.partial(self.replay, scale=tf.ones_like)
        found = unscaled(batch)
        bad = batch.non_finite()
        if found.finding is None:
            # The skip has halved the scale.
            if self._loss_scales and self.replay(batch, lambda scale: scale * 2).finding:
                return None
            # Rounding may have made the difference, and not the hardware.
            if self._setup.has_noisy_kernels():
                return None
            workers = [
                index for index, is_finite in enumerate(self.team.share(was_finite_here)) if not is_finite
            ]
            where = " and ".join(f"worker {index}" for index in workers or range(self.team.size))
            return Diagnosis(step, "transient", where, batch=batch.arrays)
        # A value in the batch is the cause only if the step does not fail in the same way without it.
        if bad and (clean := unscaled(batch.cleaned()).verdict) != found.verdict:

            def matters(*kept: Any) -> bool:
                return unscaled(batch.cleaned(*kept)).verdict != clean

            *others, last = bad
            kind, where = part = next(filter(matters, others), last)
            rows, is_nan = bad[part]
            if kind == "label" and 1 < len(rows) <= _ROWS_TRIED:
                rows = [row for row in rows if matters(part, row)] or rows
            return Diagnosis(step, kind, where, rows, _value(is_nan), batch.arrays)
        first = found.finding
        rows = first.rows if len(first.rows) < batch.size or batch.size == 1 else []
        return Diagnosis(step, first.cause, first.where, rows, _value(first.is_nan), batch.arrays)

    def why_a_spike(
        self,
        step: int,
        shards: list[Shards],
        healthy: list[Shards] | None,
        usual: dict[str, float] | None = None,
    ) -> Diagnosis:
        """Diagnoses a finite spike, against a `healthy` step's data and the `usual` gradient norms, if known."""
        batch = self.batch(shards)
        spike = self.replay(batch)
        other = healthy and self.replay(self.batch(healthy))
        usual = usual or (other.norms if other else {})
        # A gradient that is usually next to nothing would otherwise win by its noise.
        floor = 1e-3 * max(usual.values(), default=1.0) or 1.0
        growth = {name: norm / (usual.get(name, 0.0) + floor) for name, norm in spike.norms.items()}
        where = max(growth, key=lambda name: np.nan_to_num(growth[name], nan=np.inf))
        losses = {row: abs(loss) for row, loss in spike.losses.items()}
        typical = (
            statistics.fmean(map(abs, other.losses.values() or [0]))
            if other
            else np.median([*losses.values()] or 0)
        )
        limit = max(5 * typical, max(losses.values(), default=0) / 100)
        rows = sorted(row for row, loss in losses.items() if loss > limit)
        return Diagnosis(step, "spike", where, rows, {"growth": growth[where]} if usual else {}, batch.arrays)


def _is_not_finite(variable: Any) -> bool:
    """Looks at each element, since the quick check's sum may have overflowed."""
    return not all(tf.reduce_all(tf.math.is_finite(copy)) for copy in copies(plain(variable)))


def _first(findings: list[Finding]) -> Finding | None:
    """Returns the earliest finding, with the rows of every replica that has found the same."""
    if not findings:
        return None
    first = min(findings, key=lambda finding: finding.order)
    same = (finding for finding in findings if (finding.cause, finding.where) == (first.cause, first.where))
    return dataclasses.replace(first, rows=sorted({row for finding in same for row in finding.rows}))


def _value(is_nan: bool) -> dict[str, str]:
    return {"value": "NaN" if is_nan else "infinite"}
