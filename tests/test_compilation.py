"""What is compiled once is reused, unless something that it depends on has changed."""

import functools
import types

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmc
from jaxmc.core.closures import Snapshot
from tests.runs import ignoring_problems

pytestmark = ignoring_problems

CENTRE = 0.0


@pytest.fixture
def compilations():
    events = []

    def note(event, seconds, **details):
        if event.startswith("/jax/core/compile/"):
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


def mean_of(log_density, seed=0, init=0.0, **options):
    options = {"num_chains": 16, "num_warmup": 100, "num_draws": 200} | options
    key, kernel = jax.random.key(seed), jaxmc.random_walk()
    return jaxmc.sample(key, log_density, init, kernel=kernel, **options).mean


def test_new_data_keys_starts_and_lengths_compile_and_trace_nothing(compilations):
    traces = []

    def log_density(x, data):
        traces.append(x)
        return -((x - data["table"]["y"].mean() - data["shift"]) ** 2) / 2

    def data_set(index):
        table = pd.DataFrame({"y": np.full(3, index / 2), "label": [f"set {index}"] * 3})
        return {"table": table, "shift": index}

    mean_of(log_density, data=data_set(0))
    before = len(traces), len(compilations)
    assert min(before) > 0
    for index in range(1, 51):
        options = {"init": float(index), "num_draws": 200 + index, "num_warmup": 100 + index}
        mean = mean_of(log_density, index, data=data_set(index), **options)
        assert mean == pytest.approx(1.5 * index, abs=0.3)
    assert (len(traces), len(compilations)) == before


def test_a_changed_global_or_closed_over_array_is_noticed(monkeypatch):
    offsets = np.zeros(2)

    def log_density(x):
        return -((x - CENTRE - offsets) ** 2).mean() / 2

    assert mean_of(log_density, dtype="float32") == pytest.approx(0, abs=0.3)
    monkeypatch.setitem(globals(), "CENTRE", 3.0)
    assert mean_of(log_density, dtype="float32") == pytest.approx(3, abs=0.3)
    offsets[0] = 6
    assert mean_of(log_density, dtype="float32") == pytest.approx(6, abs=0.3)


class Model:
    def __init__(self, values):
        self.values = values

    def __call__(self, x):
        return x - self.values


def module_holding(values):
    module = types.ModuleType("settings")
    module.values = values
    return lambda x: x - module.values


@pytest.mark.parametrize(
    "holding",
    [
        lambda values: lambda x: x - values,
        lambda values: lambda x, values=values: x - values,
        lambda values: functools.partial(np.subtract, values),
        lambda values: functools.partial(lambda x, table: x - table["y"][0], table={"y": [values]}),
        lambda values: jax.vmap(lambda x: x - values),
        lambda values: jax.tree_util.Partial(np.subtract, values),
        lambda values: Model(values).__call__,
        Model,
        module_holding,
    ],
)
@pytest.mark.parametrize("kind", [np.array, list, pd.Series])
def test_a_snapshot_sees_a_change_in_place(holding, kind):
    values = kind([1.0, 2.0])
    function = holding(values)
    before = Snapshot(function)
    assert before.matches(Snapshot(function))
    values[1] = 3.0
    assert not before.matches(Snapshot(function))


def test_a_snapshot_too_large_to_finish_matches_nothing():
    function = Model([0.0] * 10_000)
    assert not Snapshot(function).matches(Snapshot(function))
