import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# These cells are added at the end, to set what a notebook found against the exact answer.
CHECKS = {
    "5-learning-with-optax": "assert top - climb[-1] < 0.25",
    "9-counting-planets": """
assert abs(two.log_evidence + 115.79) < 4 * two.log_evidence_error < 0.8
is_found = (abs(np.exp(two.draws["log_period"]) - 3.71) < 0.05).any(-1).mean(1)
assert abs(is_found.mean() - 0.976) < 4.5 * is_found.std(ddof=1) / len(is_found) ** 0.5
""",
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@each_notebook
def test_it_is_stored_with_figures_and_no_errors(path):
    found = outputs(nbformat.read(path, 4))
    assert any("image/png" in output.get("data", {}) for output in found)
    assert not [out for out in found if out.output_type == "error" or out.get("name") == "stderr"]
    assert not re.search(r"site-packages|/home/|/Users/|/tmp/", "".join(map(str, found)))


@pytest.mark.slow
@each_notebook
def test_it_runs_with_no_unexpected_problem(path):
    if "pymc" in path.stem:
        pytest.importorskip("pymc")
    notebook = nbformat.read(path, 4)
    strict = "import jaxmc, warnings; warnings.simplefilter('error', jaxmc.SamplingWarning)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(strict))
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS.get(path.stem, "")))
    nbclient.NotebookClient(notebook, timeout=600).execute()
