"""Worst ESS per second as the chains multiply: 1,024 to 65,536 on an accelerator, 128 on a CPU."""

import jax

from benchmarks import peers, tables
from benchmarks.models import Model, large, textbook
from benchmarks.models.references import with_reference
from benchmarks.options import Options
from benchmarks.scoring import Score, score_jaxmc

NUM_DRAWS = 100
# Every chain pays for warm-up, so NUTS gets a short one, which suffices on these targets.
NUTS_WARMUP = 200


def score_all(model: Model, num_chains: int) -> dict[str, Score]:
    scores = {"jaxmc": score_jaxmc(model, num_chains=num_chains, num_draws=NUM_DRAWS)}
    if peers.installed("numpyro"):
        from benchmarks.peers.nuts import Nuts

        program = Nuts(model, False, num_chains, NUTS_WARMUP, NUM_DRAWS)
        scores["NumPyro NUTS"] = program.score(num_chains)
    for label, score in peers.gradient_samplers("BlackJAX ChEES").items():
        scores[label] = score(model, num_chains, NUM_DRAWS)
    return scores


def main(options: Options) -> None:
    chain_counts = (128,) if jax.default_backend() == "cpu" else (1024, 8192, 65_536)
    builders = {
        "eight_schools": textbook.eight_schools,
        "logistic_regression": lambda: with_reference(
            large.logistic_regression(), options.references
        ),
    }
    models = [build() for build in options.select(builders).values()]
    cases = {f"{m.name}, {count:,} chains": (m, count) for m in models for count in chain_counts}
    tables.compare(cases, lambda case: score_all(*case))
