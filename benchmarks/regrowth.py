"""Tries regrowth by gradient size (RigL, Evci et al., arXiv 1911.11134) against plain pruning, at equal steps.

    python -m benchmarks.regrowth --data /usr/share/datasets/fashion-mnist

It is an experiment, and no part of the library: a run of it must not be interrupted.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import pruning
from benchmarks.fashion_runs import Benchmark, percent, print_table
from stationkeep import actions
from stationkeep._compat.variables import plain
from stationkeep.optimization.masks import Mask, Pattern, as_array, prune

SPARSITY, STEPS, RATE = 0.95, 6000, 1e-2


class Regrowing(actions.MagnitudePruning):
    """At each update before `until`, swaps a kernel's smallest weights for the pruned ones with the largest gradients.

    The share that is swapped falls from `share` to 0 along a cosine.
    """

    def __init__(self, share: float, until: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.share, self.until = share, until
        self.when = [*(self.when or ()), actions.Every(steps=self.frequency)]

    def build(self, run: actions.Run) -> None:
        super().build(run)
        self._gradients = {id(m.weight): tf.Variable(tf.zeros_like(m.weight)) for m in self._masks.values()}

    def before_update(self, update: Any) -> None:
        for variable, gradient in zip(update.variables, update.gradients, strict=True):
            if id(plain(variable)) in self._gradients:
                self._gradients[id(plain(variable))].assign(gradient)

    def __call__(self, output: dict[str, Any]) -> None:
        super().__call__(output)
        step = self.run.step
        if self.run.phase == "train" and self.begin_step < step < self.until and step % self.frequency == 0:
            progress = (step - self.begin_step) / (self.until - self.begin_step)
            for mask in self._masks.values():
                self._swap(mask, self.share * (1 + math.cos(math.pi * progress)) / 2)

    def _swap(self, mask: Mask, share: float) -> None:
        is_kept = as_array(mask.variable).copy()
        kept, pruned = np.flatnonzero(is_kept), np.flatnonzero(~is_kept)
        count = min(int(share * len(kept)), len(pruned))
        sizes, gradients = (
            np.abs(as_array(v)).ravel() for v in (mask.weight, self._gradients[id(mask.weight)])
        )
        grown = pruned[np.argsort(-gradients[pruned])[:count]]
        is_kept.flat[kept[np.argsort(sizes[kept])[:count]]], is_kept.flat[grown] = False, True
        mask.set(is_kept, ())
        for slot, owner in self._adapters[0].slot_owners():
            if owner is mask.weight:
                values = slot.numpy()
                values.flat[grown] = 0
                slot.assign(values)


class AsInThePaper(Regrowing):
    """Sparse from the first step. Each kernel keeps weights in proportion to the sum of its sides."""

    def begin(self, run: actions.Run) -> None:
        shapes = {mask: tuple(mask.weight.shape) for mask in self._masks.values()}
        per_side = (1 - self.sparsity) * self._size / sum(map(sum, shapes.values()))
        self._pruned = sum(
            prune([mask], Pattern(), 1 - per_side * sum(shape) / math.prod(shape), self._averages_of)
            for mask, shape in shapes.items()
        )
        self.state["updated_at"] = 0


def variants(steps: int, *, is_trained: bool) -> dict[str, Any]:
    """Each makes the action from the arguments of the recipe's own. Each schedule also runs with no regrowth."""
    until, at_once = steps * 3 // 4, {"begin_step": 0, "end_step": 0}

    def during_ramp(share: float, **arguments: Any) -> Regrowing:
        return Regrowing(share, arguments["end_step"], **arguments)

    # A global threshold on untrained weights leaves almost nothing of the widest layer.
    without_a_ramp = {
        "none-without-a-ramp": lambda **own: actions.MagnitudePruning(**own | at_once),
        "0.3-without-a-ramp": lambda **own: Regrowing(0.3, until, **own | at_once),
    }
    return {
        "none": actions.MagnitudePruning,
        "0.1-during-the-ramp": functools.partial(during_ramp, 0.1),
        "0.3-during-the-ramp": functools.partial(during_ramp, 0.3),
        "0.1-past-the-ramp": functools.partial(Regrowing, 0.1, until),
        **(without_a_ramp if is_trained else {}),
        "none-as-in-the-paper": lambda **own: AsInThePaper(0, until, **own | at_once),
        "0.3-as-in-the-paper": lambda **own: AsInThePaper(0.3, until, **own | at_once),
    }


def main() -> None:
    benchmark = Benchmark("regrowth", __doc__)
    benchmark.results("start", functools.partial(pruning.train_dense, benchmark))
    short = {"sparsity": SPARSITY, "global_threshold": True}
    recipes = {
        "short": (pruning.TUNING_STEPS, functools.partial(pruning.fine_tune, benchmark, short)),
        "short-at-0.01": (
            pruning.TUNING_STEPS,
            functools.partial(pruning.fine_tune, benchmark, short, rate=0.01),
        ),
        "long": (STEPS, functools.partial(pruning.train_long, benchmark, SPARSITY, STEPS, RATE)),
    }
    rows = []
    for recipe, (steps, train) in recipes.items():
        for name, action in variants(steps, is_trained=recipe != "long").items():
            results = benchmark.results(f"{recipe}-{name}", functools.partial(train, action=action))
            rows.append([recipe, name, percent(results, "validation"), percent(results, "test")])
    print_table(["Recipe", "Regrowth", "Validation accuracy, %", "Test accuracy, %"], rows)


if __name__ == "__main__":
    main()
