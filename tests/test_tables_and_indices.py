import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmc
from jaxmc.model.starts import as_start
from jaxmc.run.analysis import analyse
from jaxmc.state.run import Model
from tests.exact import assert_moments

CODES = np.repeat([1, 2, 3], 4)


def by_group(p, data):
    return -(p**2).sum() / 2 - ((data["y"] - p[data["g"]]) ** 2).sum() / 2


def test_codes_that_start_at_one_are_refused_even_after_good_ones(key):
    frame = pd.DataFrame({"g": CODES - 1, "y": 5.0 * CODES})
    result = jaxmc.sample(key, by_group, np.zeros(3), data=frame)
    assert_moments(result.draws, [4, 8, 12], 5**-0.5)
    with pytest.raises(IndexError, match=r"data\['g'\] gives the index 3 into an axis of size 3"):
        jaxmc.sample(key, by_group, np.zeros(3), data=frame.assign(g=CODES))


@pytest.mark.parametrize(
    ("pick", "is_refused"),
    [
        (lambda p, g: p[g - 1, 0], False),
        (lambda p, g: p[-g, 0], False),
        (lambda p, g: p[g - 4, 0], False),
        (lambda p, g: p[g - 1, g], False),
        (lambda p, g: p[:, g][0], False),
        (lambda p, g: p.at[g].get(mode="clip")[:, 0], False),
        (lambda p, g: p[jnp.where(g < 3, g, 0), 0], False),
        (lambda p, g: p[g, g - 1], True),
        (lambda p, g: p[g][:, 0], True),
        (lambda p, g: p[g - 5, 0], True),
        (lambda p, g: p[CODES, 0], True),
    ],
)
def test_indices_are_followed_through_the_model(key, pick, is_refused):
    def check():
        model = Model(
            jaxmc.Target(lambda p, g: pick(p, g).sum(), CODES),
            as_start(np.zeros((3, 4))),
            jaxmc.random_walk(1.0),
            None,
        )
        return analyse(model, 8)

    if is_refused:
        with pytest.raises(IndexError, match="axis of size 3"):
            check()
    else:
        assert check().num_chains == 8


def test_a_frame_keeps_its_length_and_order(key):
    def log_density(mean, frame):
        assert list(frame) == ["y", 0, "label"]
        return -len(frame) * (mean - frame.y.mean()) ** 2 / 2

    frame = pd.DataFrame({"y": np.arange(100.0), 0: 1, "label": "a"})
    assert_moments(jaxmc.sample(key, log_density, 0.0, data=frame).draws, 49.5, 0.1)
