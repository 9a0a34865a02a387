import numpy as np
import pytest
import tensorflow as tf

from stationkeep.optimization import DecayProfile, PowerDecay, posthoc
from stationkeep.optimization.averages import Averages

PATH = np.cumsum(np.random.default_rng(0).normal(size=(25, 3)), axis=0)


def follow(profile, dtype="float64", **options):
    """The average of `PATH` after each of its 24 steps."""
    weight = tf.Variable(PATH[0].astype(dtype))
    averages, seen = Averages([weight], profile, **options), []
    for step in range(1, len(PATH)):
        weight.assign(PATH[step].astype(dtype))
        averages.update(tf.constant(step, tf.int64))
        seen.append(averages.of(weight).numpy())
    return np.array(seen)


@pytest.mark.parametrize(
    ("profile", "decay"),
    [
        (DecayProfile(0.9), lambda n: 0.9),
        (DecayProfile(0.6, dynamic=True), lambda n: min(0.6, (1 + n) / (10 + n))),
        (DecayProfile.half_life(4), lambda n: 0.5**0.25),
        (PowerDecay(0.1), lambda n: (1 - 1 / n) ** 7.937204 if n else 0),
    ],
)
@pytest.mark.parametrize(
    ("start", "stride", "dtype"), [(0, 1, "float32"), (5, 1, "float64"), (5, 4, "float32")]
)
def test_profiles_match_numpy(profile, decay, start, stride, dtype):
    mean, kept, expected = PATH[0], 1.0, []
    for step in range(1, len(PATH)):
        kept *= decay(step - start) if step >= start else 0
        if step % stride == 0:
            mean, kept = kept * mean + (1 - kept) * PATH[step], 1.0
        expected.append(mean)
    seen = follow(profile, dtype, start_step=start, update_every=stride)
    np.testing.assert_allclose(seen, expected, atol=2e-6)


@pytest.mark.parametrize(("start", "stride"), [(0, 1), (6, 1), (6, 3)])
def test_uniform_is_the_plain_mean(start, stride):
    seen = follow(DecayProfile.uniform(), start_step=start, update_every=stride)
    np.testing.assert_allclose(seen[-1], PATH[start + stride :: stride].mean(0), atol=1e-12)


def test_a_late_step_keeps_its_digits():
    weight = tf.Variable(0.0)
    averages = Averages([weight], PowerDecay(0.05))
    weight.assign(1.0)
    averages.update(tf.constant(10**9, tf.int64))
    assert averages.of(weight).numpy() == pytest.approx(17.9722e-9, rel=1e-5)


def test_bad_profiles():
    for message, make in [
        ("sigma_rel.*0.3", lambda: PowerDecay(0.3)),
        ("sigma_rel.*0", lambda: PowerDecay(0)),
        ("steps.*-1", lambda: DecayProfile.half_life(-1)),
        ("limit.*1.0", DecayProfile),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize("sigma_rel", [0.01, 0.05, 0.1, 0.25, posthoc.UNIFORM_SIGMA_REL])
def test_sigma_rel_is_the_profiles_standard_deviation(sigma_rel):
    times = (np.arange(100_000) + 0.5) / 100_000
    gamma = posthoc.gamma_of(sigma_rel)
    assert np.cov(times, aweights=times**gamma, ddof=0) ** 0.5 == pytest.approx(sigma_rel, rel=1e-5)
    assert ((gamma + 1) / (gamma + 3)) ** 0.5 / (gamma + 2) == pytest.approx(sigma_rel)


SNAPSHOTS = [(t, posthoc.gamma_of(width)) for t in range(100, 2001, 100) for width in (0.05, 0.1)]


def shares(t, gamma):
    """Each of 2,000 steps' share of a power average."""
    return np.diff(np.minimum(np.arange(2001) / t, 1) ** (gamma + 1))


@pytest.mark.parametrize(("sigma_rel", "t"), [(0.03, 2000), (0.07, 2000), (0.15, 2000), (0.08, 1500)])
def test_snapshots_rebuild_another_profile(sigma_rel, t):
    walk = np.cumsum(np.random.default_rng(0).normal(size=(2000, 200)), axis=0)
    fit = posthoc.fit(SNAPSHOTS, sigma_rel, t)
    built = fit.coefficients @ np.array([shares(*snapshot) for snapshot in SNAPSHOTS])
    wanted = shares(t, posthoc.gamma_of(sigma_rel))
    norm = np.linalg.norm
    assert norm((built - wanted) @ walk) / norm(wanted @ walk) < 1e-3
    assert fit.error == pytest.approx(norm(built - wanted) / norm(wanted), rel=0.01)
    assert fit.coefficients.sum() == pytest.approx(1)


def test_a_stored_profile_is_exact_and_a_far_one_is_poor():
    exact = posthoc.fit([*SNAPSHOTS, SNAPSHOTS[0]], 0.1, 2000)
    assert exact.error < 1e-6 and exact.coefficients[39] == pytest.approx(1)
    assert posthoc.fit(SNAPSHOTS[-2:], 0.25, 2000).error > 0.3
    with pytest.raises(ValueError, match="2001"):
        posthoc.fit(SNAPSHOTS, 0.1, 2001)
    with pytest.raises(ValueError, match="at least one"):
        posthoc.fit([], 0.1, 1)
