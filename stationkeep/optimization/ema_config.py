"""The arguments of `ExponentialMovingAverage`: their checks, and their form in a config."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from stationkeep import _checks
from stationkeep.optimization.decay import DecayProfile

AverageDecay = float | DecayProfile | Mapping[str, float | DecayProfile]
UNNAMED = "average"
LIVE = "live"
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


def profiles(average_decay: AverageDecay, dynamic: bool) -> dict[str, DecayProfile]:
    """Returns the decay profile of each average, by the average's name."""
    if not isinstance(average_decay, Mapping):
        return {UNNAMED: _profile("average_decay", average_decay, dynamic)}
    if not average_decay:
        raise ValueError("`average_decay` must name at least one average. Received: {}")
    for name in average_decay:
        # Names go into checkpoint keys, directories and metric names, beside those of the live weights.
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name, re.ASCII)) or name == LIVE:
            raise ValueError(
                "An average's name is made of letters, digits, '_', '.' and '-', and is not 'live'. "
                f"Received: {name!r}"
            )
    return {
        name: _profile(f"average_decay[{name!r}]", decay, dynamic) for name, decay in average_decay.items()
    }


def _profile(argument: str, decay: Any, dynamic: bool) -> DecayProfile:
    if isinstance(decay, DecayProfile):
        return decay
    return DecayProfile(limit=_checks.number(argument, decay, 0, 1, "[)"), dynamic=dynamic)


def check_keywords(keywords: dict[str, Any]) -> None:
    """Refuses all keywords but clipping ones that are None, which Model Garden passes to every optimizer."""
    for name, value in keywords.items():
        if name not in _CLIPPING:
            raise TypeError(f"`ExponentialMovingAverage` got an unexpected keyword argument {name!r}.")
        if value is not None:
            raise ValueError(f"Give `{name}` to the inner optimizer, which clips. Received: {name}={value!r}")


def to_json(decay: Any) -> Any:
    """Returns `average_decay` in a form that JSON can hold. A dict becomes a list, since its order matters."""
    if isinstance(decay, Mapping):
        return [[name, to_json(value)] for name, value in decay.items()]
    return dataclasses.asdict(decay) if isinstance(decay, DecayProfile) else float(decay)


def from_json(decay: Any) -> Any:
    if isinstance(decay, list):
        return {name: from_json(value) for name, value in decay}
    return DecayProfile(**decay) if isinstance(decay, dict) else decay
