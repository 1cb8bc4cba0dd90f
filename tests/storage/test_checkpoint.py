"""A checkpointed run ends with the same draws, whatever happens to it on the way."""

import errno
import os
import shutil
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray

import jaxmc
from jaxmc.run.executor import Executor
from jaxmc.storage.archive import Archive
from tests.exact import COUNTS, poisson_rate
from tests.runs import (
    POISSON,
    assert_same,
    ignoring_problems,
    interrupt_at,
    poisson_run,
    start_python,
)

pytestmark = ignoring_problems


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("options", [{}, {"keep": "moments"}, {"num_draws": None}], ids=str)
def test_the_same_call_returns_the_finished_run(options, path, monkeypatch):
    expected = poisson_run(**options)
    assert_same(poisson_run(checkpoint=path, **options), expected)
    assert_same(jaxmc.load(path), expected)
    for name in ("find_starts", "warm", "draw"):
        monkeypatch.delattr(Executor, name)
    assert_same(poisson_run(checkpoint=path, **options), expected)


@pytest.mark.parametrize("iteration", [20, 100], ids=["warm-up", "sampling"])
def test_the_same_call_continues(iteration, path, monkeypatch):
    interrupt_at(monkeypatch, iteration)
    with pytest.raises(KeyboardInterrupt):
        poisson_run(checkpoint=path)
    monkeypatch.undo()
    assert jaxmc.load(path).run.iteration == jaxmc.interrupted().run.iteration >= iteration
    expected = poisson_run()
    monkeypatch.delattr(Executor, "find_starts")
    assert_same(poisson_run(checkpoint=path), expected)


def test_a_checkpoint_grows_with_the_call_or_by_resuming(path):
    short = poisson_run(num_draws=30)
    jaxmc.resume(short, num_draws=20, checkpoint=path)
    poisson_run(checkpoint=path)
    jaxmc.resume(jaxmc.load(path), **POISSON, num_draws=1100, checkpoint=path)
    assert_same(jaxmc.load(path), poisson_run(num_draws=1200))
    assert xarray.open_zarr(path, group="posterior", consolidated=False).sizes["draw"] == 1200
    with pytest.raises(ValueError, match="another length"):
        jaxmc.resume(short, num_draws=20, checkpoint=path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "key"),
        ({"thin": 2}, "thin was 3, not 2"),
        ({"num_warmup": 61}, "num_warmup was 60"),
        ({"num_draws": 99}, "already has 100"),
        ({"data": COUNTS + 1}, "different data"),
        ({"init": {"rate": 4.0}}, "different init"),
        ({"kernel": jaxmc.random_walk(1.0)}, "different kernel"),
        ({"log_density": lambda p, y: poisson_rate(p, y) / 2}, "different log_density"),
    ],
)
def test_a_different_call_is_refused(change, message, path):
    result = poisson_run(checkpoint=path)
    with pytest.raises(ValueError, match=message):
        poisson_run(checkpoint=path, **change)
    assert_same(jaxmc.load(path), result)


@pytest.mark.slow
def test_a_different_init_function_is_refused(path):
    poisson_run(checkpoint=path, init=lambda key: {"rate": 1 + jax.random.uniform(key)})
    with pytest.raises(ValueError, match="different init"):
        poisson_run(checkpoint=path, init=lambda key: {"rate": 2 + jax.random.uniform(key)})


def test_a_disk_that_fills_at_any_write_keeps_a_state_to_go_on_from(path, monkeypatch):
    poisson_run(checkpoint=path.with_name("first"), num_draws=40)
    expected, rename, room = poisson_run(num_draws=42), Path.replace, 0

    def until_full(source, target):
        if next(budget, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(source, target)

    while True:
        budget, copy = iter(range(room)), path.with_name(f"room for {room}")
        shutil.copytree(path.with_name("first"), copy)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", until_full)
            try:
                poisson_run(checkpoint=copy, num_draws=42)
                break
            except OSError as error:
                assert "intact" in str(error)
        kept = jaxmc.load(copy)
        assert_same(kept, poisson_run(num_draws=int(kept.num_draws)))
        assert_same(poisson_run(checkpoint=copy, num_draws=42), expected)
        room += 1
    assert room > 4


def test_a_disk_that_is_too_small_is_found_before_warm_up(path, monkeypatch):
    usage = shutil.disk_usage(path.parent)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.delattr(Executor, "warm")
    with pytest.raises(OSError, match=r"GB free.*thin="):
        poisson_run(checkpoint=path, num_draws=10**8)


def test_ctrl_c_waits_for_a_write_to_end(path, monkeypatch):
    write, written = Archive.write, []

    def interrupted_write(*args):
        signal.raise_signal(signal.SIGINT)
        written.append(write(*args))

    monkeypatch.setattr(Archive, "write", interrupted_write)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            poisson_run(checkpoint=path)
    finally:
        signal.signal(signal.SIGINT, previous)
    monkeypatch.undo()
    assert len(written) == 1
    assert_same(poisson_run(checkpoint=path), poisson_run())


# Legs of one step, each committed, so that most of the time goes into writing.
KILLED = """
import sys, warnings
from jaxmc.run import loop
from jaxmc.storage import store as storage
from tests.runs import poisson_run

warnings.simplefilter("ignore")
loop._FIRST_WORK = loop._CHUNK_SECONDS = storage._COMMIT_SHARE = 0
commit = storage.Checkpoint.commit

def announce(self, run, force):
    print(int(run.iteration))
    commit(self, run, force)

storage.Checkpoint.commit = announce
poisson_run(checkpoint=sys.argv[1], num_draws=1000)
"""


@pytest.mark.slow
def test_ten_kills_change_no_draw(path, tmp_path_factory):
    cache, generator, reached = tmp_path_factory.mktemp("cache"), np.random.default_rng(0), [0]
    for _ in range(10):
        with start_python(KILLED, path, cache=cache) as process:
            try:
                steps = [int(process.stdout.readline()) for _ in range(generator.integers(5, 14))]
                time.sleep(generator.uniform(0, 0.03))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        assert steps[0] == reached[-1]
        reached.append(int(jaxmc.load(path).run.iteration))
        assert reached[-1] >= steps[-2]
    assert reached[1] < 60 < reached[-1]
    assert_same(poisson_run(checkpoint=path, num_draws=1000), poisson_run(num_draws=1000))
    assert not list(path.rglob("*.partial"))
    assert {entry.name for entry in path.parent.iterdir()} <= {"run", ".run.jaxmc-lock"}


@pytest.mark.slow
def test_a_different_external_density_is_refused(key, path):
    def run(centre, num_draws):
        density = jaxmc.external(lambda x: -((x - centre) ** 2).sum(-1), vectorized=True)
        options = {"kernel": jaxmc.random_walk(), "num_draws": num_draws, "checkpoint": path}
        return jaxmc.sample(key, density, np.zeros(2), **options)

    run(0.0, 200)
    with pytest.raises(ValueError, match="different log_density"):
        run(0.1, 300)
    assert run(0.0, 300).num_draws == 300
