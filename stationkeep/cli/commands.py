"""What each subcommand does. Each imports only what it needs, so that `inspect` starts at once.

A run's directory may be a URL. A subcommand returns its exit status, and raises ValueError or OSError to refuse.
"""

import argparse
import os

from stationkeep.reporting import values
from stationkeep.reporting.reading import explanation, inspection
from stationkeep.reporting.reading.overview import Overview
from stationkeep.reporting.reading.run_directory import RunDirectory
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE

_DAMAGED = 1


def run(arguments: argparse.Namespace) -> int:
    if os.name != "posix":
        raise OSError("`stationkeep run` needs POSIX signals. On Windows, use it inside WSL.")
    from stationkeep.cli.supervisor.supervisor import Supervisor

    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    return Supervisor(words, arguments.workers, arguments.hang_seconds, arguments.backoff_seconds).run()


def _runs_among(given: list[str]) -> list[str]:
    """Returns the paths that are not files, since `runs/*` also matches logs and reports beside the runs.

    If all the paths are files, it returns them all.
    """
    return [path for path in given if not os.path.isfile(path)] or given


def inspect(arguments: argparse.Namespace) -> int:
    runs = [RunDirectory(path) for path in _runs_among(arguments.runs)]
    texts, damaged = zip(*(_inspected(run, arguments) for run in runs), strict=True)
    if len(arguments.runs) == 1:
        print(texts[0])
    elif arguments.json:
        print(inspection.comparison_as_json(runs, list(texts)))
    else:
        print(*texts, inspection.comparison_as_text(runs), sep="\n\n")
    return _DAMAGED if arguments.verify and any(damaged) else 0


def _inspected(run: RunDirectory, arguments: argparse.Namespace) -> tuple[str, bool]:
    """Returns the text to print for one run, and whether anything in the run is damaged."""
    overview = Overview(run)
    damage = dict(run.faults)
    intact = None
    if arguments.verify:
        # TensorFlow would log each fault a second time.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        import tensorflow as tf

        from stationkeep.reporting.reading.verification import verify

        try:
            verified = verify([run.path, *overview.exports])
        except tf.errors.OpError as error:  # Such as a lack of permission, which is not damage.
            raise OSError(error.message) from error
        damage |= verified.damage
        intact = verified.intact
    if arguments.json:
        return inspection.as_json(overview, damage), bool(damage)
    return inspection.as_text(overview, damage, intact), bool(damage)


def fork(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from stationkeep.checkpoints.files.bundles import Damaged
    from stationkeep.session import fork as forks

    try:
        step = forks.fork(arguments.run, arguments.new, arguments.step, keep_data=arguments.keep_data)
    except Damaged as error:
        raise ValueError(str(error)) from error
    print(values.printable(f"Forked step {step} of {arguments.run} into {arguments.new}"))
    return 0


def explain(arguments: argparse.Namespace) -> int:
    print(explanation.as_text(Overview(RunDirectory(arguments.run))))
    return 0


def report(arguments: argparse.Namespace) -> int:
    directories = _runs_among(arguments.runs)
    runs = [RunDirectory(path) for path in directories]
    output = paths.normalize(arguments.output)
    # A slip such as `-o RUN/events.jsonl` must not overwrite a file of the run.
    if not output.lower().endswith((".html", ".htm")) or os.path.isdir(output):
        raise ValueError(f"The output must be a file whose name ends in .html. Received: {arguments.output}")
    try:
        from stationkeep.reporting.reading import page
    except ModuleNotFoundError as error:
        raise ValueError(
            f'The report needs {error.name}. Install the extra: pip install "stationkeep[report]"'
        ) from error
    content = page.render(runs).encode()
    DEFAULT_STORAGE.make_directory(os.path.dirname(output))
    DEFAULT_STORAGE.write(output, content)
    message = f"Wrote {arguments.output}"
    if strays := [path for path in arguments.runs if path not in directories]:
        message += f", leaving out files: {', '.join(strays)}"
    print(values.printable(message))
    return 0
