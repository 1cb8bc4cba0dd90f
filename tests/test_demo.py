import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_prints_answers_that_match_the_exact_ones():
    command = [sys.executable, "-m", "jaxmc"]
    root = Path(__file__).parents[1]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"(\d+\.\d{4}) +(\d+\.\d{4})$", output, re.MULTILINE)
    assert len(rows) == 7
    for sampled, exact in rows:
        assert float(sampled) == pytest.approx(float(exact), rel=0.01)
    assert output.count("No problems found.") == 2
