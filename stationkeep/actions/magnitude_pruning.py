"""Prunes a model's smallest weights, gradually, as it trains."""

import math

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import plain
from stationkeep.actions import prunable
from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run
from stationkeep.actions.structured import channel_groups
from stationkeep.actions.triggers import At
from stationkeep.optimization.adapters import adapters_in
from stationkeep.optimization.channels.groups import ChannelGroups
from stationkeep.optimization.masks import Mask, Pattern, prune, ramp

# Below this `gamma`, a power average spans more than about a seventh of the run. SWA has 0.
_LONG_AVERAGE = 4
# Up to this many weights, a float copy of the masks saves a cast. With more, the copy would take too much memory.
_WIDENED_UP_TO = 2**24


class MagnitudePruning(Action):
    """Sets the smallest weights of each kernel to zero and holds them there, in the averages too.

    The sparsity rises as s (1 - (1 - p)^3), where p goes from 0 at `begin_step` to 1 at `end_step`. From then on
    a kernel of n weights keeps exactly max(1, round(n (1 - s))). Each output gains `sparsity`: the share of the
    chosen variables' weights that are pruned, or of their channels under the pattern "structured".

    ```python
    actions.MagnitudePruning(0.8, begin_step=500, end_step=2500)
    actions.MagnitudePruning(0.5, pattern="structured", begin_step=500, end_step=2500)
    actions.MagnitudePruning(pattern="2:4", begin_step=500, end_step=2500, variables="block_*")
    ```

    Args:
        sparsity: The share to prune in the end, in [0, 1). An "N:M" pattern implies it.
        begin_step: Where the sparsity starts to rise.
        end_step: Where it reaches `sparsity`. It may equal `begin_step`, to prune all at once.
        frequency: The steps between updates of the masks. The last update is at `end_step`.
        pattern: None prunes single weights. "structured" silences whole channels, with their biases, their
            BatchNorm and the channels that are added to them, so that `optimization.shrink` can remove them.
            "channels" prunes each kernel's output channels alone. "1x4", or any "1xN", prunes blocks of N
            consecutive weights along axis -2, as LiteRT's sparse kernels need. "N:M", such as "2:4", keeps N of
            every M consecutive weights along that axis.
        global_threshold: Ranks the weights or channels of all variables together, so that `sparsity` holds for
            their total and not for each.
        variables: The name of a layer or variable, which may have wildcards; a list of names; or a function of
            each trainable variable's `(name, variable)`. By default, the kernels of all trainable layers.
    """

    changes_training = True
    on = ("train", "eval")

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        begin_step: int,
        end_step: int,
        frequency: int = 100,
        pattern: str | None = None,
        global_threshold: bool = False,
        variables: prunable.Choice = None,
    ) -> None:
        self._pattern = Pattern.parse(pattern)
        self.pattern = pattern
        self.global_threshold = _checks.one_of("global_threshold", global_threshold, (False, True))
        self.sparsity = self._final_sparsity(sparsity)
        self.begin_step = _checks.integer("begin_step", begin_step, minimum=0)
        self.end_step = _checks.integer("end_step", end_step, minimum=0)
        if self.end_step < self.begin_step:
            raise ValueError(
                f"`end_step` must not be before `begin_step`. Received: {begin_step=}, {end_step=}"
            )
        self.frequency = _checks.integer("frequency", frequency, minimum=1)
        self._choice = prunable.checked(variables)
        updates = [*range(self.begin_step, self.end_step, self.frequency), self.end_step]
        steps = [step for step in updates if step]
        # Loops have to end on the updates, and every output gets its `sparsity`.
        self.when = [At(*steps), lambda output: True] if steps else None

    def _final_sparsity(self, sparsity: float | None) -> float:
        if not self._pattern.group:
            return _checks.number("sparsity", sparsity, 0, 1, "[)")
        implied = 1 - self._pattern.keep / self._pattern.group
        if sparsity is not None and not math.isclose(_checks.number("sparsity", sparsity), implied):
            raise ValueError(
                f"The pattern {self.pattern!r} has a sparsity of {implied:g}. Leave out `sparsity`. "
                f"Received: {sparsity!r}"
            )
        if self.global_threshold:
            raise ValueError(
                f"The pattern {self.pattern!r} fixes each variable's sparsity. Leave out `global_threshold`."
            )
        return implied

    def build(self, run: Run) -> None:
        items = prunable.chosen(run.model, self._choice)
        self._groups: ChannelGroups | None = None
        if self._pattern.structured:
            self._groups, items = channel_groups(run, items)
        else:
            items = self._fitting(items, run)
        weights = [plain(item.variable) for item in items]
        size = sum(weight.shape.num_elements() for weight in weights)
        self._size = self._groups.size if self._groups else size
        self._masks = {
            item.path: Mask(weight, item.channel_axes, widened=size <= _WIDENED_UP_TO)
            for item, weight in zip(items, weights, strict=True)
        }
        self._adapters = adapters_in(run.optimizer)
        for averages in (each for adapter in self._adapters for each in adapter.averages.ours):
            # The statistics of the network before it was pruned would stay in a long average, and fit no weights.
            if (
                averages.statistics.norms
                and averages.decay.gamma is not None
                and averages.decay.gamma < _LONG_AVERAGE
            ):
                averages.start_step = max(averages.start_step, self.end_step)
        # An optimizer with `use_ema=True` has averaged a weight before it can be masked.
        self._built_in = {
            id(w): [average] for adapter in self._adapters for average, w in adapter.averages.built_in_pairs()
        }
        # With parameter servers, a worker can average a weight that another has updated and not yet masked.
        self._is_asynchronous = isinstance(
            tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy
        )
        self.state.update(masks=self._mask_variables(), updated_at=None)

    def _mask_variables(self) -> dict[str, tf.Variable]:
        return {path: mask.variable for path, mask in self._masks.items()}

    def _fitting(self, items: list[prunable.Prunable], run: Run) -> list[prunable.Prunable]:
        obstacles = {item: self._pattern.obstacle(item.variable.shape, item.channel_axes) for item in items}
        unfit = "; ".join(f"{item.name} {obstacle}" for item, obstacle in obstacles.items() if obstacle)
        if all(obstacles.values()):
            raise ValueError(f"No variable can take the pattern {self.pattern!r}: {unfit}.")
        if unfit:
            run.warn(f"These cannot take the pattern {self.pattern!r}, and stay dense: {unfit}.")
        return [item for item in items if not obstacles[item]]

    def begin(self, run: Run) -> None:
        """Updates the restored masks to match the arguments, which may have changed since the checkpoint."""
        # The checkpoint may hold the masks of another choice of variables.
        self.state["masks"] = self._mask_variables()
        last = self.state["updated_at"]
        if run.last_step is not None and run.step < run.last_step:
            self._warn_if_cut_short(run.last_step)
        if run.is_training:
            # If a signal postponed this step's update, `__call__` makes it, in its order among the other actions.
            self._update(run.step if last in (None, run.step) else run.step - 1)

    def end(self, outcome: str) -> None:
        if outcome == "completed" and self.run.is_training and self.run.last_step is None:
            self._warn_if_cut_short(self.run.step)  # The length of the data has shown only now.

    def _warn_if_cut_short(self, last_step: int) -> None:
        if last_step < self.end_step:
            reached = ramp(self.sparsity, self._last_update(last_step), self.begin_step, self.end_step)
            self.run.warn(
                f"`MagnitudePruning` ends at step {self.end_step}, and this call at step {last_step}, with a "
                f"sparsity of {reached:.3g} and not {self.sparsity:.3g}. Lower `end_step`, or train for longer."
            )

    def after_rollback(self, run: Run) -> None:
        self.begin(run)

    def after_update(self, step: tf.Tensor) -> None:
        for mask in self._masks.values():
            mask.apply(self._built_in.get(id(mask.weight), ()))

    def __call__(self, output: Output) -> None:
        if self.run.phase == "train":
            if self._is_asynchronous or self._last_update(self.run.step) != self.state["updated_at"]:
                self._update(self.run.step)
        elif not self.run.is_training:  # A job that only evaluates may have restored other masks meanwhile.
            self._pruned = self._count_pruned()
        output["sparsity"] = self._pruned / self._size

    def _count_pruned(self) -> int:
        if self._groups:
            return self._groups.count_pruned(self._masks.values())
        return sum(mask.count_pruned() for mask in self._masks.values())

    def _last_update(self, step: int) -> int:
        """Returns the latest step, up to `step`, at which the masks are due to change, or 0 if there is none."""
        if step >= self.end_step:
            return self.end_step
        return step - (step - self.begin_step) % self.frequency if step >= self.begin_step else 0

    def _update(self, step: int) -> None:
        self.state["updated_at"] = due = self._last_update(step)
        sparsity = ramp(self.sparsity, due, self.begin_step, self.end_step)
        masks = list(self._masks.values())
        if self._groups:
            self._pruned = self._groups.prune(
                masks, sparsity, self._averages_of, global_threshold=self.global_threshold
            )
        else:
            ranked = [masks] if self.global_threshold else [[mask] for mask in masks]
            self._pruned = sum(prune(each, self._pattern, sparsity, self._averages_of) for each in ranked)

    def _averages_of(self, weight: tf.Variable) -> list[tf.Variable]:
        wrapped = [average for adapter in self._adapters for average in adapter.averages.of(weight)]
        return wrapped + self._built_in.get(id(weight), [])
