"""Every Python snippet in the manual runs, and the answers that it arrives at are right."""

import re
import runpy
from itertools import filterfalse
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# For each page, expressions in its snippets' names, with their exact values.
ANSWERS = {
    "README": {"result.mean['b']": "np.polyfit(table['x'], table['y'], 1)[0]"},
    "kernels": {
        "gamma.mean": "3",
        "(modes.draws['x'] > 0).mean()": "0.8",
        "np.exp(modes.log_evidence)": "1",
        "outside.std": "1",
        "with_gradient.std": "1",
    },
    "evidence": {
        "first.mean['rate']": "21 / 5",
        "second.mean['rate']": "30 / 7",
        "marginal.mean": "1",
    },
    "gibbs": {
        "pumps.mean['alpha']": "0.6972",
        "chosen.mean['beta']": "0.9268",
        "by_hand.mean['beta']": "0.9268",
    },
    "first-steps": {"result.mean['mean']": "4.4", "result.std['mean']": "3.3"},
    "problems": {"bool(result.problems)": "True"},
    "coming-from": {"again['y'].mean((0, 1))": "result.mean['line']"},
    "batches": {
        "fits.mean": "(5 + tables.sum(1)) / 7",
        "centre": "3",
        "results.mean": "(5 + tables[:10].sum(1)) / 7",
    },
    "gradients": {
        "slope": "1 / 7",
        "change.value['shape']": "1 / 7",
        "evidence_slope": "jax.scipy.special.digamma(jnp.array([5.0, 30])) @ np.array([-1, 1])"
        " + np.log(2 / 7)",
    },
    "long-runs": {"further.num_draws": "600", "streamed.draws['x']": "first.draws['x']"},
    "writing-a-kernel": {
        "result.std": "1",
        "draws.std()": "1",
        "alone.mean['x']": "3",
        "as_block.std['scale']": "0.75**0.5",
    },
}


def snippets(page):
    """The page's Python blocks, less those that need a cluster."""
    pattern = r"(?<!<!-- needs a cluster -->\n)^```python\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def needs_pymc(code):
    return "import pymc" in code or "import bambi" in code


def run(blocks, answers):
    names = {"__name__": "__main__", "np": np}
    for code in blocks:
        exec(code, names)
    for found, exact in answers.items():
        # That is 3.5 standard errors of an sd, at the least ESS of a default run.
        np.testing.assert_allclose(eval(found, names), eval(exact, names), rtol=0.07, err_msg=found)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.stem)
@pytest.mark.slow
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    run(filterfalse(needs_pymc, snippets(page)), ANSWERS.get(page.stem, {}))
    pyplot.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "library", "answers"),
    [
        ("README.md", "pymc", {"idata.posterior['rate'].mean()": "30 / 7"}),
        ("docs/coming-from.md", "pymc", {"result.std['rate']": "30**0.5 / 7"}),
        (
            "docs/coming-from.md",
            "bambi",
            {"idata.posterior['Intercept'].mean()": "np.polyfit(table['x'], table['y'], 1)[1]"},
        ),
    ],
)
def test_snippets_that_need_pymc_run(page, library, answers):
    pytest.importorskip(library)
    run([code for code in snippets(ROOT / page) if f"import {library}" in code], answers)


def test_the_api_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_api.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["render"]()
    assert is_current, "Run python docs/make_api.py"


def test_every_kind_of_problem_is_explained():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "jaxmc").rglob("*.py"))
    page = (ROOT / "docs/problems.md").read_text(encoding="utf-8")
    explained = set(re.findall(r"^\| `(\w+)`", page, re.MULTILINE))
    assert explained == {
        *re.findall(r'(?:Problem\(\s*|message, |kind=)"(\w+)"', source),
        *("failed_check", "symmetry"),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
