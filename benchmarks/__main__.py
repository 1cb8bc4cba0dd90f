"""Compare jaxmc with its peers, in one run, on whatever backend JAX has."""

import argparse
import importlib
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

from benchmarks import processes
from benchmarks.options import Options
from benchmarks.timing import NUM_CORES

DEFAULT_SUITES = (
    *("corpus", "batches", "evidence", "posteriors", "large", "steps", "gibbs", "sites"),
    *("ensemble", "variates", "scaling", "long", "summary"),
)
SUITES = (*DEFAULT_SUITES, "gpu")
# These two time functions rather than samplers, and take no options.
STANDALONE = ("variates", "summary")
PACKAGES = (
    "jaxmc",
    "jax",
    "jaxlib",
    "numpy",
    "numpyro",
    "blackjax",
    "nutpie",
    "stanli",
    "pymc",
    "emcee",
    "arviz",
)


def parse_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default not gpu")
    add("--posteriordb", type=Path, metavar="PATH", help="the folder holding posterior_database")
    add("--only", action="append", default=[], metavar="NAME", help="one case; may be repeated")
    add("--quick", action="store_true", help="run only the main peer of each suite")
    add("--keys", type=int, metavar="N", help="check answers for N keys, with no peers")
    add(
        "--references",
        type=Path,
        default=Path("build/references"),
        metavar="PATH",
        help="where long reference runs are cached (default: %(default)s)",
    )
    given = parser.parse_args()
    if unknown := [suite for suite in given.suites if suite not in SUITES]:
        parser.error(f"no suite is called {unknown[0]}; choose from {', '.join(SUITES)}")
    if given.posteriordb and not (given.posteriordb / "posterior_database").is_dir():
        parser.error(f"{given.posteriordb} has no posterior_database folder in it")
    if given.keys is not None and given.keys < 1:
        parser.error("--keys must be at least 1")
    options = Options(
        given.posteriordb, given.references, tuple(given.only), given.quick, given.keys
    )
    checks = ["posteriors", "large", "corpus"]
    return given.suites or (checks if given.keys else list(DEFAULT_SUITES)), options


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor()


def print_environment() -> None:
    installed = {d.name.lower(): d.version for d in metadata.distributions() if d.name}
    versions = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    print(f"Python {platform.python_version()}, {', '.join(versions)}\n")
    print(f"Backend {jax.default_backend()} ({devices}); {NUM_CORES} cores, {processor_name()}\n")


def main() -> None:
    suites, options = parse_arguments()
    processes.configure()
    print_environment()
    for name in suites:
        standalone = name in STANDALONE
        suite = importlib.import_module(f"benchmarks.{'' if standalone else 'suites.'}{name}")
        print(f"## {name}\n\n{suite.__doc__.splitlines()[0]}\n", flush=True)
        if standalone:
            suite.main()
            print()
        else:
            suite.main(options)
        jax.clear_caches()


if __name__ == "__main__":
    main()
