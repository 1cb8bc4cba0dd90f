"""The default call on awkward posteriors: worst ESS per second, warm-up included."""

from benchmarks import contest
from benchmarks.models import hard
from benchmarks.options import Options


def main(options: Options) -> None:
    contest.run(hard.load(options.references, options.only), options, {})
