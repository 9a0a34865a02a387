"""Finds the shared file systems on which `flock` succeeds, and yet keeps no other machine out."""

import os
import re

TABLE = "/proc/self/mounts"
# The options with which NFS, Lustre and SMB keep locks on this machine.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}


def locks_only_this_machine(directory: str) -> bool:
    """Returns whether Linux lists the directory's mount as one of these."""
    try:
        with open(TABLE, "rb") as table:
            mounts = [os.fsdecode(line).split(" ") for line in table]
    except OSError:  # Only Linux has the table.
        return False
    path = os.path.join(os.path.realpath(directory), "")
    # Of the mounts at one point, the last hides the others.
    around = {
        point: (kind, options)
        for _, escaped, kind, options, *_ in mounts
        if path.startswith(point := os.path.join(_unescaped(escaped), ""))
    }
    kind, options = around.get(max(around, key=len, default=""), ("", ""))
    # The kernel keeps the locks of a FUSE driver that has none, such as one that mounts a bucket.
    is_remote_fuse = kind.partition(".")[0] == "fuse" and "overlay" not in kind
    return is_remote_fuse or not _LOCAL_LOCKS.isdisjoint(options.split(","))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
