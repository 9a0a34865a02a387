"""Local paths and `tf.io.gfile` URLs, and the names that this package keeps for itself in a directory."""

import os

PathLike = str | os.PathLike[str]
# Everything in this subdirectory is ours. Outside it, only what a ledger lists is.
PRIVATE = "_stationkeep"
EXTRAS, LEASES, LOCK, SHARED, HIDDEN, STAGING = (
    os.path.join(PRIVATE, name) for name in ("extras", "leases", "lock", "shared", "shelf", "staging")
)
LEDGER = os.path.join(PRIVATE, "ledger.json")
# The folder, in a run's directory, whose numbered folders hold the runs that a restart has replaced.
SET_ASIDE = "set_aside"
SWEEP_FILE, SWEEP_FORMAT = "posthoc_sweep.json", 1


def is_local(path: str) -> bool:
    return "://" not in path


def is_local_file(path: str) -> bool:
    return os.path.isfile(path)


def normalize(path: PathLike) -> str:
    """Expands `~` and makes a local path absolute, so that a later `chdir` cannot move a run."""
    text = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


def draft_of(path: str) -> str:
    """Where `path` is written before it gets its name. No user's file is called so."""
    directory, name = os.path.split(path)
    if PRIVATE in directory.split(os.sep):
        return f"{path}.tmp"
    return os.path.join(directory, f".{name}.stationkeep-draft")
