"""A run's settings as they are stored: each a name and a line of JSON. Reading them needs no TensorFlow."""

import json
import os
from collections.abc import Sequence

from stationkeep.storage import paths
from stationkeep.storage.storage import Storage

Settings = dict[str, str]
_FILE = os.path.join(paths.PRIVATE, "settings.json")
ABSENT = "absent"


def differences(each: Sequence[Settings]) -> dict[str, list[str]]:
    """The values of the settings that differ. Of a part that some lack as a whole, only its class is listed."""
    rows = {name: [own.get(name, ABSENT) for own in each] for listed in each for name in listed}
    rows = {name: values for name, values in rows.items() if len(set(values)) > 1}

    def follows_from_a_part(name: str) -> bool:
        parts = (name[:end] for end, character in enumerate(name) if character == "/")
        # Where another kind of thing has taken a part's place, or none has, its details say nothing more.
        return ABSENT in rows[name] and any(part in rows for part in parts)

    return {name: values for name, values in rows.items() if not follows_from_a_part(name)}


def write(directory: str, settings: Settings, storage: Storage) -> None:
    storage.write(os.path.join(directory, _FILE), json.dumps(sorted(settings.items()), indent=0).encode())


def read(directory: str, storage: Storage) -> Settings | None:
    """Those of the last call that trained. None for a run that has recorded none."""
    content = storage.read_if_present(path := os.path.join(directory, _FILE))
    try:
        return None if content is None else {str(name): str(value) for name, value in json.loads(content)}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). The run's next start writes it again.") from error
