"""The `stationkeep` command. Each subcommand imports only what it needs, so that `inspect` starts at once."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from stationkeep.reporting import values
from stationkeep.reporting.reading import explanation, inspection
from stationkeep.reporting.reading.overview import Overview
from stationkeep.reporting.reading.run_directory import RunDirectory
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE

# Exit statuses.
_DAMAGED = 1
_ERROR = 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.command(arguments))
    except (OSError, ValueError) as error:
        return _refuse(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stationkeep", description="See how a training run went.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run_help = "a run's model_dir, or a controller's checkpoint directory"

    about = "print a run's state, best result, checkpoints and incidents; of several, how they differ"
    inspect = commands.add_parser("inspect", help=about, description=about)
    inspect.add_argument("runs", metavar="RUN", nargs="+", help=run_help)
    inspect.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    inspect.add_argument(
        "--verify", action="store_true", help="read every checkpoint and export, and exit with 1 on damage"
    )
    inspect.set_defaults(command=_inspect)

    about = "print why steps were skipped or rolled back, and what to try"
    explain = commands.add_parser("explain", help=about, description=about)
    explain.add_argument("run", metavar="RUN", help=run_help)
    explain.set_defaults(command=_explain)

    about = "write an offline HTML page of one run, or of several overlaid"
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("runs", metavar="RUN", nargs="+", help=run_help)
    report.add_argument("-o", "--output", metavar="FILE", default="report.html", help="default: %(default)s")
    report.set_defaults(command=_report)

    about = "start a new run from a kept step of another, with all its state"
    fork = commands.add_parser("fork", help=about, description=about)
    fork.add_argument("run", metavar="RUN", help=run_help)
    fork.add_argument("new", metavar="NEW", help="a directory that is empty, or does not exist")
    fork.add_argument("--step", type=int, metavar="N", help="default: that of the newest checkpoint")
    fork.add_argument(
        "--keep-data", action="store_true", help="also copy the training rows that the run has saved"
    )
    fork.set_defaults(command=_fork)
    return parser


def _runs_among(given: list[str]) -> list[str]:
    """Returns the paths that are not files, since `runs/*` also matches logs and reports beside the runs.

    If all the paths are files, it returns them all.
    """
    return [path for path in given if not os.path.isfile(path)] or given


def _inspect(arguments: argparse.Namespace) -> int:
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


def _fork(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from stationkeep.checkpoints.files.bundles import Damaged
    from stationkeep.session.fork import fork

    try:
        step = fork(arguments.run, arguments.new, arguments.step, keep_data=arguments.keep_data)
    except Damaged as error:
        return _refuse(str(error))
    print(values.printable(f"Forked step {step} of {arguments.run} into {arguments.new}"))
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    print(explanation.as_text(Overview(RunDirectory(arguments.run))))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    directories = _runs_among(arguments.runs)
    runs = [RunDirectory(path) for path in directories]
    output = paths.normalize(arguments.output)
    # A slip such as `-o RUN/events.jsonl` must not overwrite a file of the run.
    if not output.lower().endswith((".html", ".htm")) or os.path.isdir(output):
        return _refuse(f"The output must be a file whose name ends in .html. Received: {arguments.output}")
    try:
        from stationkeep.reporting.reading import page
    except ModuleNotFoundError as error:
        return _refuse(f'The report needs {error.name}. Install the extra: pip install "stationkeep[report]"')
    content = page.render(runs).encode()
    DEFAULT_STORAGE.make_directory(os.path.dirname(output))
    DEFAULT_STORAGE.write(output, content)
    message = f"Wrote {arguments.output}"
    if strays := [path for path in arguments.runs if path not in directories]:
        message += f", leaving out files: {', '.join(strays)}"
    print(values.printable(message))
    return 0


def _refuse(message: str) -> int:
    print(f"stationkeep: {values.printable(message)}", file=sys.stderr)
    return _ERROR
