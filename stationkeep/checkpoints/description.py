"""Stores the description of an experiment, and compares two descriptions. It needs no TensorFlow."""

import dataclasses
import difflib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stationkeep.storage import paths
from stationkeep.storage.storage import Storage

ABSENT = "absent"
# The last part of the name of a setting whose text lists the constants of one function.
CONSTANTS_IN = "constants in "
# The end of the text of a setting that stands for a graph.
OPERATIONS = " operations"
VERSIONS = "versions/"
# A run with no description has one digest of all the arrays that `fit` was given.
ARRAYS = "the training arrays"
# Raise this number when an unchanged script gets other digests. Digests of different schemes are not compared.
SCHEME = "1"
_KEY = "experiment"
_FILE = os.path.join(paths.PRIVATE, "settings.json")
# The relative error with which a float32 variable holds a number.
_ROUNDING = 1.2e-7
# The relative error of the numbers that runs with no description stored.
_SIX_DIGITS = 1e-5
# Other actions were described after they had begun, when they may have changed their own attributes.
_STILL_DESCRIBED = re.compile(
    r"model/|optimizer|loss|accumulation_steps|actions/(MagnitudePruning|EarlyStopping|SkipSpikes|ZClip)/"
)
_FLOAT = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


@dataclasses.dataclass(frozen=True)
class Setting:
    """One thing that decides what a run computes.

    Attributes:
        text: The value as people read it. It is what gets compared, unless there are `digests`.
        digests: Two settings are the same if they have one of these in common.
        numbers: A numerical summary. If it has moved, but by less than `tolerance`, the cause is rounding.
        is_required: Whether its absence is a difference. Other settings count only if both descriptions have them.
        within: The name of the setting that this one is a detail of. A detail is ignored if that setting matches.
        depends_on: Prefixes of the environment's keys. The setting is compared only if those entries are equal.
    """

    text: str
    digests: tuple[str, ...] = ()
    numbers: tuple[float, ...] = ()
    tolerance: float = 0.0
    is_required: bool = False
    within: str | None = None
    depends_on: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} #{self.digests[0][:8]}" if self.digests else self.text

    def depending_on(self, *keys: str) -> "Setting":
        return dataclasses.replace(self, depends_on=(*self.depends_on, *keys))


Settings = dict[str, Setting]


def updated(settings: Settings, **fields: Any) -> Settings:
    """Returns the settings with these fields filled in, wherever they are not set yet."""
    return {
        name: dataclasses.replace(each, **{key: getattr(each, key) or value for key, value in fields.items()})
        for name, each in settings.items()
    }


def renamed(settings: Settings, old: str, new: str) -> Settings:
    """Returns the settings with the start `old` of their names replaced by `new`."""
    return {
        new + name.removeprefix(old): dataclasses.replace(
            each, within=each.within if each.within is None else new + each.within.removeprefix(old)
        )
        for name, each in settings.items()
    }


@dataclasses.dataclass(frozen=True)
class Description:
    """What a run computes, and where.

    Attributes:
        environment: What may change without an edit, such as the libraries' versions and the number of replicas.
        is_partial: Whether any setting may be missing, so that nothing counts as added or removed.
    """

    settings: Settings = dataclasses.field(default_factory=dict)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    is_partial: bool = False

    def as_json(self) -> dict[str, Any]:
        def row(name: str, setting: Setting) -> list[Any]:
            return [name, {key: value for key, value in vars(setting).items() if value or key == "text"}]

        rows = [row(name, setting) for name, setting in self.settings.items()]
        return {"settings": rows, "environment": list(self.environment.items()), "partial": self.is_partial}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Description":
        def setting(fields: dict[str, Any]) -> Setting:
            lists: dict[str, Any] = {
                key: tuple(value) for key, value in fields.items() if isinstance(value, list)
            }
            return Setting(**(fields | lists))

        settings = {str(name): setting(fields) for name, fields in stored["settings"]}
        return cls(settings, dict(stored["environment"]), stored["partial"])

    def save_to(self, values: dict[str, Any]) -> None:
        values[_KEY] = self.as_json()


def saved_in(values: Mapping[str, Any], rate_names: Sequence[str] = ()) -> Description:
    """Returns the description among the values that are saved with a checkpoint. It may be empty.

    Args:
        rate_names: The names of the learning rates, which a run with no description has stored in this order.
    """
    if _KEY in values:
        return Description.from_json(values[_KEY])
    rates = values.get("learning_rates", ())
    named = []
    if len(rates) == len(rate_names):
        named = [(name, f"{rate:.6g}") for name, rate in zip(rate_names, rates, strict=True)]
    migrated = _migrated([*values.get("settings", ()), *named])
    source = values.get("passes", {}).get("source", {})
    if "content" in source:
        migrated.settings[ARRAYS] = Setting(
            f"{source['rows']} rows", (source["content"],), depends_on=(VERSIONS,)
        )
        migrated.settings["batch_size"] = Setting(str(source["batch size"]))
    return migrated


def _migrated(pairs: Any) -> Description:
    """Returns a partial description from the names and texts that older runs stored, where they mean the same."""
    texts = {str(name): str(text) for name, text in pairs}
    versions = {name: text for name, text in texts.items() if name.startswith(VERSIONS)}
    settings = {
        name: Setting(text, depends_on=(VERSIONS,) if name.startswith("model/") else ())
        for name, text in texts.items()
        if _STILL_DESCRIBED.match(name) and (name == "optimizer" or _kind_of(text))
    }
    return Description(settings, versions, is_partial=True)


def _kind_of(text: str) -> str | None:
    """Returns which kind of single value a text stands for, if any."""
    if text in ("None", "True", "False") or _FLOAT.fullmatch(text):
        return "number"
    return "string" if text.startswith('"') else None


def write(directory: str, description: Description, storage: Storage) -> None:
    storage.write(os.path.join(directory, _FILE), json.dumps(description.as_json()).encode())


def read(directory: str, storage: Storage) -> Description | None:
    """Returns the description of the last call that trained, or None for a run that has recorded none."""
    path = os.path.join(directory, _FILE)
    content = storage.read_if_present(path)
    if content is None:
        return None
    try:
        stored = json.loads(content)
        return _migrated(stored) if isinstance(stored, list) else Description.from_json(stored)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}). The run's next start writes it again.") from error


@dataclasses.dataclass(frozen=True)
class Difference:
    """A setting that two descriptions disagree on. `before` or `now` is None if that description lacks it."""

    name: str
    before: Setting | None
    now: Setting | None

    def __str__(self) -> str:
        name = self.name if "/" in self.name or " " in self.name else f"`{self.name}`"
        if self.before is None or self.now is None:
            return f"{name} was {'added' if self.before is None else 'removed'}"
        if CONSTANTS_IN in self.name:
            return _constants_in_words(self.name, self.before.text, self.now.text)
        if self.now.text.endswith(OPERATIONS):
            return f"{name} computes something else"
        if self.before.text == self.now.text:
            return f"{name} has changed ({self.now.text})"
        return f"{name} was {self.before.text}, and is now {self.now.text}"


def _constants_in_words(name: str, before: str, now: str) -> str:
    part, _, function = name.partition(f"/{CONSTANTS_IN}")
    old, new = before.split("; "), now.split("; ")
    phrases = []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        gone, come = ", ".join(old[start:end]), ", ".join(new[new_start:new_end])
        subject, verb = ("the constant", "is") if max(end - start, 1) == 1 else ("the constants", "are")
        if tag == "replace":
            phrases.append(f"{subject} {gone} in {function} {verb} now {come}")
        elif tag != "equal":
            phrases.append(f"{function} {'has gained' if come else 'has lost'} the constants {come or gone}")
    return f"{part}: {'; '.join(dict.fromkeys(phrases))}"


def differences(before: Description, now: Description) -> list[Difference]:
    """Returns where two experiments differ. A setting is left out if its details tell how it differs."""
    shared = before.environment.keys() & now.environment.keys()
    changed = {key for key in shared if before.environment[key] != now.environment[key]}
    is_partial = before.is_partial or now.is_partial or "way in" in changed
    has_other_versions = any(key.startswith(VERSIONS) for key in changed)
    rounding = _SIX_DIGITS if is_partial else _ROUNDING
    both = before.settings | now.settings

    def is_same(name: str) -> bool | None:
        """Returns whether a setting is the same in both descriptions, or None if it cannot be compared."""
        old, new = before.settings.get(name), now.settings.get(name)
        conditions = tuple(key for each in (old, new) if each for key in each.depends_on)
        if any(key.startswith(conditions) for key in changed):
            return None
        if old is None or new is None:
            return False if both[name].is_required and not is_partial else None
        if "scheme" in changed and (old.digests or new.digests):
            return None
        # Another version may write the same config in another form.
        is_of_a_config = is_partial or (has_other_versions and name.startswith("model/"))
        if is_of_a_config and _kind_of(old.text) != _kind_of(new.text):
            return None
        return _are_same(old, new, rounding)

    def wholes(name: str) -> list[str]:
        whole = both[name].within
        return [whole, *wholes(whole)] if whole is not None and whole in both else []

    verdicts = {name: is_same(name) for name in both}
    found = [name for name in both if verdicts[name] is False and not any(map(verdicts.get, wholes(name)))]
    explained = {whole for name in found for whole in wholes(name)}
    return [
        Difference(name, before.settings.get(name), now.settings.get(name))
        for name in found
        if name not in explained
    ]


def _are_same(old: Setting, new: Setting, rounding: float) -> bool:
    if old.digests or new.digests:
        return bool({*old.digests} & {*new.digests}) or _differ_by_rounding(old, new)
    if _FLOAT.fullmatch(old.text) and _FLOAT.fullmatch(new.text) and not (old.text + new.text).isdigit():
        return math.isclose(float(old.text), float(new.text), rel_tol=rounding)
    return old.text == new.text


def _differ_by_rounding(old: Setting, new: Setting) -> bool:
    """Returns whether the settings' numbers have moved, but by no more than the tolerance.

    If the numbers have not moved at all, the digests differ by something that the numbers do not summarize.
    """
    if old.text != new.text or len(old.numbers) != len(new.numbers):
        return False
    gaps = [abs(a - b) for a, b in zip(old.numbers, new.numbers, strict=True) if a != b]
    return any(gap > 1e-6 * new.tolerance for gap in gaps) and all(gap <= new.tolerance for gap in gaps)
