"""Controllers in processes of their own."""

import os
import signal
import time

from tests.trainers.controller.jobs import Job, once


def signalled(directory, number, interval):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job = Job(
        directory,
        actions=once(20, lambda job: os.kill(os.getpid(), number)),
        manager={"checkpoint_interval": interval},
    )
    try:
        job.trained(40)
    except KeyboardInterrupt:
        os._exit(42)


def holding_the_lock(directory, is_holding):
    Job(
        directory, actions=once(20, lambda job: (job.manager.sync(), is_holding.set(), time.sleep(600)))
    ).trained(40)


def killed_while_writing(directory):
    """Dies between the data file of step 25 and its index."""
    replace = os.replace

    def fatal(source, target):
        if target == os.path.join(directory, "ckpt-25.index"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = fatal
    Job(directory).trained(40)
