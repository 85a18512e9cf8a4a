import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_a_short_soak():
    result = subprocess.run([sys.executable, "-m", "benchmarks.soak", "--requests=300"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"decoders killed.*Resumed answers: [1-9]", result.stdout), result.stdout
