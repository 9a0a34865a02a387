"""Local paths and URLs, and the names that this package keeps for itself in a directory."""

import os
import re

PathLike = str | os.PathLike[str]
# Everything in this subdirectory belongs to this package. Outside it, only the files that a ledger lists do.
PRIVATE = "_stationkeep"
EXTRAS = os.path.join(PRIVATE, "extras")
LEASES = os.path.join(PRIVATE, "leases")
LOCK = os.path.join(PRIVATE, "lock")
SHARED = os.path.join(PRIVATE, "shared")
HIDDEN = os.path.join(PRIVATE, "shelf")
STAGING = os.path.join(PRIVATE, "staging")
LEDGER = os.path.join(PRIVATE, "ledger.json")
# A run's ledger, while the run is being set aside.
OLD_LEDGER = os.path.join(PRIVATE, "ledger.old.json")
# The folder, in a run's directory, whose numbered folders hold the runs that a restart has replaced.
SET_ASIDE = "set_aside"
SWEEP_FILE = "posthoc_sweep.json"
SWEEP_FORMAT = 1


def is_local(path: str) -> bool:
    return "://" not in path


def is_bucket(path: str) -> bool:
    return path.startswith(("s3://", "gs://"))


def is_local_file(path: str) -> bool:
    return os.path.isfile(path)


def normalize(path: PathLike) -> str:
    """Expands `~` and makes a local path absolute, so that a later `chdir` cannot move a run."""
    text = os.fspath(path).removeprefix("file://")
    if is_bucket(text) and not re.fullmatch(r"[\w.-]+(/[^?]*)?", text[5:]):
        # It is not quoted, since what is wrong with it may be a key or a signature.
        raise ValueError(
            f"A URL must have the form {text[:5]}BUCKET/FOLDER, with no `?`. Credentials go in the environment, "
            "and never in the URL."
        )
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


def parts_of(log: str) -> str:
    """Returns the folder of the numbered files that continue an event log, as it is written in a bucket."""
    return f"{log}.parts"


def draft_of(path: str) -> str:
    """Returns the temporary path that a file is written to before it is renamed. No user's file has that name."""
    directory, name = os.path.split(path)
    if PRIVATE in directory.split(os.sep):
        return f"{path}.tmp"
    return os.path.join(directory, f".{name}.stationkeep-draft")
