import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmc.state.moments import Layout, Segment, Shapes, Tally

LAYOUT = Layout(Shapes.of(np.zeros(2, np.float32)), Shapes.of({}), False)


def tally_of(values, longest):
    """Tally (draw, number, chain) values the way the driver does."""
    tally, stats = Tally.empty(LAYOUT, values.shape[-1]), np.zeros((0, values.shape[-1]))
    for offset, length, is_fresh in tally.chunks(len(values), longest):
        zeros = np.zeros_like(values[0])
        fresh = Segment(values[max(offset - 1, 0)], zeros, zeros, stats)
        segment = fresh if is_fresh else tally.segment
        for value in values[offset : offset + length]:
            segment = segment.add(value, stats)
        tally = tally.advance(segment, length)
    return tally


@settings(derandomize=True, deadline=None, max_examples=25)
@given(count=st.integers(2, 1500), longest=st.integers(1, 600), centre=st.sampled_from([0, 1e5]))
def test_moments_are_accurate_and_ignore_chunking(count, longest, centre):
    values = np.random.default_rng(count).normal(centre, 1, (count, 2, 3)).astype(np.float32)
    tally, exact = tally_of(values, longest), values.astype(np.float64)
    mean, sd = tally.total.pooled()
    np.testing.assert_allclose(mean, exact.mean((0, 2)), atol=1e-5, rtol=0)
    np.testing.assert_allclose(sd, exact.std((0, 2), ddof=1), rtol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, tally.total, tally_of(values, count).total)
    late, first = tally.total.after(tally.early), int(tally.early.count)
    assert count < 64 or count / 4 < first <= count / 2
    np.testing.assert_allclose(late.deviance / late.count, exact[first:].var(0), atol=1e-4)
