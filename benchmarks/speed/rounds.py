"""Interleaved rounds, and the ratios between contenders."""

import contextlib
import gc
import io
import statistics
import time

import tensorflow as tf

import stationkeep as sk


def untuned(dataset):
    """Freeing an autotuned iterator now and then takes seconds, in whichever round happens to do it."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def timed(call):
    """A contender that is timed as a whole."""

    def contender():
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return contender


def race(contenders, rounds):
    """Each contender returns the seconds that it took. They take turns, after one round of warming up."""
    seconds = {name: [] for name in contenders}
    names = list(contenders)
    with contextlib.redirect_stdout(io.StringIO()):
        for index in range(rounds + 1):
            turn = index % len(names)
            for name in names[turn:] + names[:turn]:
                gc.collect()
                seconds[name].append(contenders[name]())
            if index == 0:
                gc.freeze()  # Walking the traced graphs at each collection would take longer than the rounds.
    gc.unfreeze()
    return {name: taken[1:] for name, taken in seconds.items()}


def pooled_race(make_contenders, rounds):
    """For a difference of a few percent. Two equal models can differ by as much, so it takes four of each."""
    races = [race(make_contenders(), -(-rounds // 2)) for _ in range(4)]
    return {name: [each for seconds in races for each in seconds[name]] for name in races[0]}


def ratio(seconds, name, base):
    """The median of the rounds' ratios, and their quartiles."""
    low, median, high = statistics.quantiles(
        [a / b for a, b in zip(seconds[name], seconds[base], strict=True)]
    )
    return f"{median:.2f}x ({low:.2f} to {high:.2f})"


def milliseconds(seconds, name, per=1):
    return f"{statistics.median(seconds[name]) / per * 1e3:.4g} ms"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*titles):
    print()
    row(*titles)
    print("|" + "---|" * len(titles))


def against_both(title, seconds, per=1):
    """A row of the main table."""
    has_limit = "limit" in seconds
    limits = [ratio(seconds, name, "limit") if has_limit else "" for name in ("garden", "ours")]
    row(title, milliseconds(seconds, "ours", per), ratio(seconds, "ours", "garden"), limits[1], limits[0])


class Stopwatch(sk.Action):
    """The time of each boundary of a `fit`, which leaves out its restore and its last save."""

    def begin(self, run):
        self.times = [time.perf_counter()]

    def __call__(self, output):
        self.times.append(time.perf_counter())


def fitting(trainer, steps, after_loops=0):
    """A contender that times `steps` more steps, after some loops of 100 that take up what a restore has left."""
    trainer.add_action(watch := Stopwatch())

    def contender():
        trainer.fit(int(trainer.global_step.numpy()) + 100 * after_loops + steps)
        return watch.times[-1] - watch.times[after_loops]

    return contender
