import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "camera_pipeline.py"


@pytest.mark.unified_memory
def test_three_processes_filter_every_frame_with_no_copy():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("60 of 60 frames right, 0 bytes copied\n", "")
