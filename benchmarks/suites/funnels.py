"""The default call on hierarchical models as they are written, checked over several keys."""

from benchmarks import contest
from benchmarks.models import hierarchical
from benchmarks.options import Options


def main(options: Options) -> None:
    if options.posteriordb is None:
        print("Skipped: pass --posteriordb PATH.\n")
        return
    makers = options.select({make.__name__: make for make in hierarchical.FUNNELS})
    models = {name: make(options.posteriordb) for name, make in makers.items()}
    contest.check_keys(models, options.keys or 1)
