from hypothesis import given, settings
from hypothesis import strategies as st

from underrun.triggers.memory_growth import growth_rate
from underrun.triggers.window import Slice, stayed_below

seeded = settings(derandomize=True, deadline=None, max_examples=60)
MIB = 2**20


def first_firing(rates, threshold=0.5, for_s=30, steps=10):
    """The second at which it first fires."""
    slices = [Slice(1.0, steps, rate) for rate in rates]
    return next(
        (n for n in range(len(slices) + 1) if stayed_below(slices[:n], threshold, for_s)), None
    )


@seeded
@given(st.integers(0, 130), st.integers(0, 29), st.floats(0, 0.49), st.floats(0.5, 0.95))
def test_a_dip_shorter_than_for_never_fires(before, length, depth, threshold):
    assert first_firing([0.95] * before + [depth] * length + [0.96] * 60, threshold - 0.001) is None


@seeded
@given(st.integers(0, 130), st.lists(st.floats(0, 0.49), min_size=30, max_size=30))
def test_a_drop_fires_as_soon_as_it_has_lasted(before, low):
    assert first_firing([1.0] * before + low) == before + 30


@seeded
@given(st.integers(1, 8), st.integers(2, 4))
def test_a_sawtooth_that_averages_low_fires(busy_s, idle_per_busy):
    assert first_firing(([1.0] * busy_s + [0.0] * busy_s * idle_per_busy) * 60) <= 120


@seeded
@given(st.integers(1, 8), st.integers(2, 4))
def test_a_sawtooth_that_averages_high_does_not(idle_s, busy_per_idle):
    assert first_firing((([1.0] * idle_s * busy_per_idle + [0.0] * idle_s) * 60)[:200]) is None


def test_an_earlier_blip_does_not_make_a_short_dip_long():
    assert first_firing([1.0] * 100 + [0.0] + [1.0] * 9 + [0.0] * 22 + [1.0] * 30) is None


def test_a_window_spans_three_steps_however_long_they_take():
    one_step = [Slice(1.0, 0, 0.0)] * 35 + [Slice(1.0, 0, 1.0)] * 64 + [Slice(1.0, 1, 1.0)]
    slices = one_step * 5
    assert not any(stayed_below(slices[:n], 0.5, 30) for n in range(len(slices)))


def ever_grows(used_mib, until_s=2400):
    readings = [(float(t), int((1000 + used_mib(t)) * MIB)) for t in range(0, until_s, 10)]
    rates = (growth_rate(readings[:n], 600) for n in range(len(readings) + 1))
    return next(filter(None, rates), None)


@seeded
@given(st.floats(0.1, 50), st.integers(0, 500))
def test_steady_growth_is_found_under_peaks_with_its_rate(rate, peak):
    found = ever_grows(lambda t: rate * t + (peak if t % 30 == 20 else 0), until_s=700)
    assert 0.8 < found / MIB / rate < 1.3


@seeded
@given(st.integers(20, 400))
def test_a_leak_in_each_epoch_is_growth(epoch_s):
    assert ever_grows(lambda t: t // epoch_s * 100)


@settings(seeded, max_examples=20)
@given(st.integers(1, 330), st.integers(0, 900))
def test_an_allocator_that_levels_off_is_not(ramp_s, start_s):
    assert ever_grows(lambda t: 20 * min(max(t - start_s, 0), ramp_s)) is None


@settings(seeded, max_examples=20)
@given(st.integers(20, 330))
def test_a_sawtooth_is_not(period_s):
    assert ever_grows(lambda t: 10 * (t % period_s)) is None
