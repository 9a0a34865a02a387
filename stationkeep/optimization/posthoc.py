"""The maths of post-hoc averaging (Karras et al., arXiv 2312.02696), in NumPy alone.

A power average of exponent gamma, taken at update t, weights the weights of time s by
(gamma + 1) s^gamma / t^(gamma + 1). A weighted sum of a few such snapshots comes close to any other.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from stationkeep import _checks

UNIFORM_SIGMA_REL = math.sqrt(1 / 12)


def gamma_of(sigma_rel: float) -> float:
    """Returns the exponent of the power profile whose relative width is `sigma_rel`."""
    inverse = _checks.number("sigma_rel", sigma_rel, 0, UNIFORM_SIGMA_REL, "(]") ** -2
    # (gamma + 2)^2 (gamma + 3) = (gamma + 1) / sigma_rel^2, expanded.
    return max(0.0, float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max()))


def sigma_rel_of(gamma: float) -> float:
    """Returns the relative width of the power profile with the exponent `gamma`."""
    return min(math.sqrt((gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3))), UNIFORM_SIGMA_REL)


def checked_sigma_rels(sigma_rels: Any) -> tuple[float, ...]:
    is_list = isinstance(sigma_rels, Iterable) and not isinstance(sigma_rels, str)
    widths = []
    if is_list:
        widths = [_checks.number("sigma_rels", width, 0, UNIFORM_SIGMA_REL, "(]") for width in sigma_rels]
    if not widths or len(set(widths)) < len(widths):
        raise ValueError(
            f"`sigma_rels` must be a list of one or more different numbers. Received: {sigma_rels!r}"
        )
    return tuple(widths)


@dataclasses.dataclass(frozen=True)
class Fit:
    """The weighted sum of snapshots that comes closest to a target profile.

    Attributes:
        coefficients: One for each snapshot. They sum to 1, and some may be negative.
        error: The L2 distance from the combined profile to the target, over the target's norm.
    """

    coefficients: npt.NDArray[np.float64]
    error: float


def fit(snapshots: Sequence[tuple[float, float]], sigma_rel: float, t: float) -> Fit:
    """Fits the profile `sigma_rel` at update `t` with snapshots given as (t, gamma), by least squares."""
    if not len(snapshots):
        raise ValueError("A post-hoc average needs at least one snapshot.")
    for time, gamma in snapshots:
        _checks.number("a snapshot's t", time, 0, math.inf, "()")
        _checks.number("a snapshot's gamma", gamma, 0, math.inf, "[)")
    newest = max(time for time, _ in snapshots)
    target = (_checks.number("t", t, 0, newest, "(]"), gamma_of(sigma_rel))
    overlaps = _overlaps(np.array([*snapshots, target], np.float64))
    # Profiles of unit norm condition the system, and least squares copes with a repeated snapshot.
    norms = np.sqrt(overlaps.diagonal())
    cosines = overlaps / np.outer(norms, norms)
    coefficients = np.linalg.lstsq(cosines[:-1, :-1], cosines[:-1, -1], rcond=None)[0] / norms[:-1]
    coefficients /= coefficients.sum()
    difference = np.append(coefficients, -1.0)
    return Fit(coefficients, math.sqrt(max(0.0, difference @ overlaps @ difference)) / float(norms[-1]))


def _overlaps(profiles: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """Returns the matrix of the integrals of the product of each pair of profiles."""
    times = profiles[:, :1]
    powers = profiles[:, 1:] + 1
    shared = np.minimum(times, times.T)
    mass = (shared / times) ** powers
    return powers * powers.T / (powers + powers.T - 1) * mass * mass.T / shared
