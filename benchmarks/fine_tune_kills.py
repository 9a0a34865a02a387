"""Kills examples/fine_tune.py twice, and checks that it ends as an unbroken run does. Run it with `make fine-tune`."""

import pathlib
import random
import subprocess
import sys
import tempfile
import time

EXAMPLE = pathlib.Path(__file__).parent.parent / "examples/fine_tune.py"


def command(directory):
    return [sys.executable, EXAMPLE, *sys.argv[1:], "--model-dir", directory]


def kill_after_checkpoint(directory, step):
    with subprocess.Popen(command(directory), stdout=subprocess.DEVNULL) as child:
        while not (directory / f"ckpt-{step}.index").exists():
            if child.poll() is not None:
                raise SystemExit(f"The example ended before step {step}, with exit code {child.returncode}.")
            time.sleep(0.1)
        time.sleep(random.uniform(0, 3))
        child.kill()
    print(f"Killed after the checkpoint of step {step}.", flush=True)


def last_line(directory):
    return subprocess.check_output(command(directory), text=True).splitlines()[-1]


def main():
    with tempfile.TemporaryDirectory() as root:
        broken, unbroken = pathlib.Path(root, "broken"), pathlib.Path(root, "unbroken")
        for step in (10, 40):
            kill_after_checkpoint(broken, step)
        lines = last_line(broken), last_line(unbroken)
    print("Killed twice: {}\nUnbroken:     {}".format(*lines))
    if lines[0] != lines[1]:
        raise SystemExit("They differ.")


if __name__ == "__main__":
    main()
