"""The `stationkeep` command and its arguments."""

import argparse
import io
import sys
from collections.abc import Sequence

from stationkeep.cli import commands
from stationkeep.reporting import values

_ERROR = 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.action(arguments))
    except (OSError, ValueError) as error:
        print(f"stationkeep: {values.printable(str(error))}", file=sys.stderr)
        return _ERROR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stationkeep", description="Keep a training run going, and see how it went."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    run_help = "a run's model_dir, or a controller's checkpoint directory"

    about = "start a training command, and start it again until its run is finished"
    usage = "%(prog)s [options] -- COMMAND..."
    run = subcommands.add_parser("run", help=about, description=about, usage=usage)
    run.add_argument(
        "--workers", type=int, metavar="N", help="start N local workers, each with its TF_CONFIG"
    )
    run.add_argument(
        "--hang-seconds",
        type=float,
        default=3600,
        metavar="S",
        help="restart when nothing has progressed for this long (default: %(default)s)",
    )
    run.add_argument(
        "--backoff-seconds",
        type=float,
        default=1,
        metavar="S",
        help="wait this long before a restart, and five times longer for each start in a row that made no progress "
        "(default: %(default)s)",
    )
    run.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="a program and its arguments"
    )
    run.set_defaults(action=commands.run)

    about = "print a run's state, best result, checkpoints and incidents; of several, how they differ"
    inspect = subcommands.add_parser("inspect", help=about, description=about)
    inspect.add_argument("runs", metavar="RUN", nargs="+", help=run_help)
    inspect.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    inspect.add_argument(
        "--verify", action="store_true", help="read every checkpoint and export, and exit with 1 on damage"
    )
    inspect.set_defaults(action=commands.inspect)

    about = "print why steps were skipped or rolled back, and what to try"
    explain = subcommands.add_parser("explain", help=about, description=about)
    explain.add_argument("run", metavar="RUN", help=run_help)
    explain.set_defaults(action=commands.explain)

    about = "write an offline HTML page of one run, or of several overlaid"
    report = subcommands.add_parser("report", help=about, description=about)
    report.add_argument("runs", metavar="RUN", nargs="+", help=run_help)
    report.add_argument("-o", "--output", metavar="FILE", default="report.html", help="default: %(default)s")
    report.set_defaults(action=commands.report)

    about = "start a new run from a kept step of another, with all its state"
    fork = subcommands.add_parser("fork", help=about, description=about)
    fork.add_argument("run", metavar="RUN", help=run_help)
    fork.add_argument("new", metavar="NEW", help="a directory that is empty, or does not exist")
    fork.add_argument("--step", type=int, metavar="N", help="default: that of the newest checkpoint")
    fork.add_argument(
        "--keep-data", action="store_true", help="also copy the training rows that the run has saved"
    )
    fork.set_defaults(action=commands.fork)
    return parser
