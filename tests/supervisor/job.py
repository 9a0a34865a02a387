"""A real training script, which meets the next fault of a plan at each start.

Its argument is a JSON file with the run's `directory`, the `script`'s fields and the `faults`, beside which it counts
its starts. A fault strikes `delay` seconds after that start's boundary number `after`, or with 0 after its launch.
"""

import ctypes
import json
import os
import pathlib
import resource
import signal
import sys
import threading

FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}
# After this many more boundaries the run waits for the fault, so that it never finishes with faults left.
LEEWAY = 3


def main(path):
    plan = json.loads(path.read_text())
    cluster = json.loads(os.environ.get("TF_CONFIG", '{"cluster": {"worker": [""]}, "task": {"index": 0}}'))
    workers = len(cluster["cluster"]["worker"])
    fault = None
    if cluster["task"]["index"] == workers - 1:
        with path.with_suffix(".starts").open("a") as starts:
            fault = next(iter(plan["faults"][starts.tell() :]), None)
            starts.write(".")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    timer = fault and threading.Timer(fault["delay"], FAULTS.get(fault["name"]))
    if fault and not fault["after"]:
        timer.start()

    import tensorflow as tf

    import stationkeep as sk
    from tests import toy
    from tests.faults import ways

    class Strike(sk.Action):
        changes_training = False
        boundaries = 0

        def __call__(self, output):
            self.boundaries += 1
            if fault and self.boundaries == fault["after"]:
                if fault["name"] == "stall":
                    threading.Event().wait()
                timer.start()
            if fault and self.boundaries == fault["after"] + LEEWAY:
                timer.join()

    script = ways.Script(**plan["script"])
    strategy = tf.distribute.get_strategy()
    if workers > 1:
        strategy = sk.distribute.get_distribution_strategy("multi_worker_mirrored")
    with strategy.scope():
        model, optimizer = ways.model_of(script), ways.OPTIMIZERS[script.optimizer](toy.KERAS[script.version])
        added = [*(ways.ACTIONS[name]() for name in script.actions), Strike()]
        if fault and fault["name"] == "stall":
            added.append(sk.actions.Watchdog(10))
        ways.WAYS[script.way](
            script, plan["directory"], model, optimizer, added, ways.FaultsBetweenLoops((), 0)
        )


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
