"""Applied models with hard geometry, as people write them, mostly on simulated data.

Each function takes the folder of posteriordb, and returns a PyMC model, a NumPyro model with its
data, or the arguments of `sample`.
"""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks.models import corpus

#: The annual flow of the Nile at Aswan, from 1871 to 1970 (Cobb 1978).
NILE = """
1120 1160 963 1210 1160 1160 813 1230 1370 1140 995 935 1110 994 1020 960 1180 799 958 1140
1100 1210 1150 1250 1260 1220 1030 1100 774 840 874 694 940 833 701 916 692 1020 1050 969
831 726 456 824 702 1120 1100 832 764 821 768 845 864 862 698 845 744 796 1040 759
781 865 845 944 984 897 822 1010 771 676 649 846 812 742 801 1040 860 874 848 890
744 749 838 1050 918 986 797 923 975 815 1020 906 901 1170 912 746 919 718 714 740
"""
#: Hits in 45 turns at bat (Efron and Morris 1975).
HITS = [18, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7]


def nile(posteriordb: Path) -> Any:
    import pymc as pm

    with pm.Model() as model:
        start = pm.Normal.dist(1000, 300)
        level = pm.GaussianRandomWalk(
            "level", sigma=pm.HalfNormal("s_level", 100), init_dist=start, steps=99
        )
        pm.Normal("y", level, pm.HalfNormal("s_obs", 200), observed=np.array(NILE.split(), float))
    return model


def seasonal(posteriordb: Path) -> Any:
    import pymc as pm

    r = corpus.read_file("uk_drivers", posteriordb)
    with pm.Model() as model:
        start, months = pm.Normal.dist(7, 2), pm.Normal.dist(0, 0.3, shape=11)
        level = pm.GaussianRandomWalk(
            "level", sigma=pm.HalfNormal("s_level", 0.1), init_dist=start, steps=191
        )
        season = pm.AR(
            "season",
            rho=-np.ones(11),
            sigma=pm.HalfNormal("s_season", 0.05),
            init_dist=months,
            shape=192,
        )
        b = pm.Normal("b", shape=2)
        pm.Normal(
            "y",
            level + season + b[0] * r["x"] + b[1] * r["w"],
            pm.HalfNormal("s_obs", 0.1),
            observed=r["y"],
        )
    return model


def volatility(posteriordb: Path) -> Any:
    rng, h = np.random.default_rng(0), np.zeros(2500)
    for t in range(1, 2500):
        h[t] = 0.97 * h[t - 1] + 0.15 * rng.normal()

    def log_density(p, y):
        x, phi, s = p["h"] - p["mu"], p["phi"], p["s"]
        prior = (
            -(p["mu"] ** 2) / 50 - jnp.log1p(s**2 / 4) + 19 * jnp.log1p(phi) + 0.5 * jnp.log1p(-phi)
        )
        squares = ((x[1:] - phi * x[:-1]) ** 2).sum() + (1 - phi**2) * x[0] ** 2
        path = 0.5 * jnp.log1p(-(phi**2)) - len(y) * jnp.log(s) - squares / (2 * s**2)
        return prior + path - (p["h"] + y**2 * jnp.exp(-p["h"])).sum() / 2

    return {
        "log_density": log_density,
        "init": {"h": np.zeros(2500), "mu": 0.0, "s": 0.3, "phi": 0.8},
        "data": np.exp((h - 1) / 2) * rng.normal(size=2500),
        "constraints": {"s": jaxmc.positive, "phi": jaxmc.interval(-1, 1)},
    }


def latent_gp(posteriordb: Path) -> Any:
    import pymc as pm

    x = np.linspace(0, 10, 25)
    y = 2 * np.sin(x / 2) + np.random.default_rng(11).normal(size=25)
    with pm.Model() as model:
        covariance = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("ell", 4, 2))
        pm.Normal("y", pm.gp.Latent(cov_func=covariance).prior("f", X=x[:, None]), 1, observed=y)
    return model


def baseball(posteriordb: Path) -> Any:
    import pymc as pm

    with pm.Model() as model:
        phi, kappa = pm.Uniform("phi"), pm.math.exp(pm.Exponential("log_kappa", 1.5))
        pm.Binomial(
            "y", 45, pm.Beta("theta", phi * kappa, (1 - phi) * kappa, shape=18), observed=HITS
        )
    return model


def _survival_data() -> tuple[np.ndarray, ...]:
    rng, group = np.random.default_rng(2), np.repeat(np.arange(120), 4)
    x, w = np.c_[rng.binomial(1, 0.5, 480), rng.normal(size=480)], rng.gamma(5, 1 / 5, 120)
    time = 300 * (rng.exponential(size=480) / (w[group] * np.exp(x @ [-0.6, 0.3]))) ** (1 / 1.4)
    end = rng.uniform(100, 700, 480)
    return x, group, np.minimum(time, end), end


def frailty(posteriordb: Path) -> Any:
    import pymc as pm

    x, group, time, end = _survival_data()
    with pm.Model() as model:
        k, theta = pm.Gamma("k", 2, 1), pm.HalfNormal("theta")
        hazard = pm.Gamma("w", 1 / theta, 1 / theta, shape=120)[group] * pm.math.exp(
            x @ pm.Normal("b", shape=2)
        )
        scale = pm.math.exp(pm.Normal("b0", 5, 2)) * hazard ** (-1 / k)
        pm.Censored("t", pm.Weibull.dist(k, scale), upper=end, observed=time)
    return model


def probit(posteriordb: Path) -> Any:
    """An ordered probit with one outlier."""
    import pymc as pm

    rng = np.random.default_rng(13)
    x = rng.normal(size=150)
    y = np.digitize(1.5 * x + rng.normal(size=150), [-0.7, 0.9])
    x[0], y[0] = 9, 0
    with pm.Model() as model:
        cuts = pm.Normal("c", [-1, 1], 3, transform=pm.distributions.transforms.ordered)
        pm.OrderedProbit(
            "y", eta=pm.Normal("b", 0, 3) * x, cutpoints=cuts, observed=y, compute_p=False
        )
    return model


def one_factor(posteriordb: Path) -> Any:
    """The signs of the loadings and the scores can flip together."""
    import pymc as pm

    rng = np.random.default_rng(3)
    y = rng.normal(size=(200, 1)) * [0.9, 0.8, 0.7, 0.6, -0.5, 0.4] + 0.6 * rng.normal(
        size=(200, 6)
    )
    with pm.Model() as model:
        mean = pm.Normal("score", shape=200)[:, None] * pm.Normal("loading", shape=6)
        pm.Normal("y", mean, pm.HalfNormal("psi", shape=6), observed=y)
    return model


def sparse_regression(posteriordb: Path) -> Any:
    """A regularised horseshoe: 100 rows, 500 predictors."""
    import numpyro.distributions as d
    from numpyro import sample

    def model(r):
        sigma = sample("sigma", d.HalfNormal(2))
        scale = sample("tau", d.HalfCauchy(sigma / 990)) * sample(
            "local", d.HalfCauchy(1).expand([500])
        )
        slab = sample("slab", d.InverseGamma(2, 8))
        beta = sample("z", d.Normal().expand([500])) * scale * jnp.sqrt(slab / (slab + scale**2))
        sample("y", d.Normal(sample("a", d.Normal(0, 5)) + r["x"] @ beta, sigma), obs=r["y"])

    rng = np.random.default_rng(8)
    x = rng.normal(size=(100, 500))
    return model, {"x": x, "y": x[:, :5] @ [3, -2, 1.5, 1, 0.5] + rng.normal(size=100)}


def compositions(posteriordb: Path) -> Any:
    import pymc as pm

    rng = np.random.default_rng(7)
    totals, shares = rng.integers(20_000, 80_000, 60), rng.dirichlet(np.ones(12))
    counts = np.array([rng.multinomial(total, rng.dirichlet(60 * shares)) for total in totals])
    with pm.Model() as model:
        concentration = pm.Dirichlet("share", np.ones(12)) * pm.LogNormal("total", 3, 2)
        pm.DirichletMultinomial("y", totals, concentration, observed=counts)
    return model


def million_rows(posteriordb: Path) -> Any:
    import numpyro.distributions as d
    from numpyro import sample

    def model(r):
        logits = r["x"] @ sample("b", d.Normal(0, 2).expand([10]))
        sample("y", d.Bernoulli(logits=logits), obs=r["y"])

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000_000, 10))
    y = (rng.logistic(size=len(x)) < x @ rng.normal(size=10) / 2).astype(int)
    return model, {"x": x, "y": y}
