import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(set((Path(__file__).parents[1] / "examples").glob("*.py")))


@pytest.mark.parametrize("path", [path for path in EXAMPLES if path.stem != "side_by_side"], ids=lambda path: path.stem)
def test_each_example_trains_as_eager(path, tmp_path):
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("The training is the same.\n"), done.stdout + done.stderr
