"""These tests run where PyTorch is installed. With REQUIRE_TORCH=1 its absence is a failure."""

import importlib.util
import os

if importlib.util.find_spec("torch") is None and not os.environ.get("REQUIRE_TORCH"):
    collect_ignore_glob = ["test_*.py"]
