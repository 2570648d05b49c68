"""Every Python sample in the README and the manual runs, and every link leads somewhere."""

import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import gpus
import runtime_models

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=name_of)
def test_the_samples_of_a_page_run_in_order(page, tmp_path):
    if name_of(page) == "cuda.md" and not gpus.has_cuda():
        pytest.skip("its samples need an NVIDIA GPU")
    script = tmp_path / "samples.py"
    # ONNX Runtime has no wheels for the newest Python, and PyTorch is too large to require.
    optional = "onnxruntime", "torch", "transformers", "openvino", "ai_edge_litert", "gi"
    absent = [
        f"{to} {name}" for name in optional if not find_spec(name) for to in ("import", "from")
    ]
    if page.name == "runtimes.md":
        runtime_models.write_into(tmp_path)
    script.write_text("\n".join(s for s in samples(page) if not any(a in s for a in absent)))
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose, broken = re.sub(r"`[^`]*`", "", prose_of(page)), []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_api_reference_matches_the_docstrings():
    render = runpy.run_path(ROOT / "docs" / "make_api.py")["render"]
    assert render() == (ROOT / "docs" / "api.md").read_text(), "run `make docs`"
