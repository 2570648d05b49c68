import dataclasses
import html.parser
from pathlib import Path

import pytest

import allocator_core as ac
from support import KIB

pytest.importorskip("matplotlib")


class Page(html.parser.HTMLParser):
    def __init__(self, trace, folder):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        trace.write_report(folder / "report.html")
        self.source = (folder / "report.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data

    def section(self, title, following):
        return " ".join(self.text.split(title)[1].split(following)[0].split())


@pytest.fixture
def trace():
    return ac.load_trace(Path(__file__).parent / "data" / "version-1.trace")


def test_the_page_shows_the_traces_figures(trace, tmp_path):
    page = Page(trace, tmp_path)
    assert page.tags.count("svg") == 2
    assert "Peak live13.0 KiB" in page.text
    leaks = page.section("Leaks", "Copies")
    assert "pipeline.py:2 in <module> 14.0 KiB pipeline.py:6 in <module> 11000 B" in leaks
    assert "pipeline.py:7" in page.section("Top call sites", "Leaks")
    assert "pipeline.py:7" not in leaks
    assert "Copy from the device, at pipeline.py:5 in <module> 14.0 KiB" in page.text


def test_names_stay_text_and_nothing_is_fetched(trace, tmp_path):
    name = '"><img src=x onerror=alert(1)><script>$x^$ &amp;'
    hostile = dataclasses.replace(
        trace,
        backend=name,
        allocator=name,
        causes=[name] * len(trace.causes),
        sites=[site._replace(file=f"{name}/{name}\udcff", function=name) for site in trace.sites],
    )
    page = Page(hostile, tmp_path)
    assert page.tags == Page(trace, tmp_path).tags
    assert f"{name}\\udcff:2 in {name} {name}/" in page.text
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "default-src 'none'" in page.source


def test_an_empty_trace_has_a_page(open_backend, tmp_path):
    page = Page(ac.Tracer(open_backend("host")).snapshot(), tmp_path)
    assert "Nothing was allocated." in page.text


def test_the_page_stays_small_whatever_the_trace(open_backend, tmp_path):
    backend, kept = open_backend("host"), []
    lines = compile("kept.append(backend.allocate(64))\n" * 100, "many.py", "exec")
    with ac.Tracer(backend) as tracer:
        for _ in range(500):
            exec(lines, {"kept": kept, "backend": backend})
    page = Page(tracer.snapshot(), tmp_path)
    assert "And 80 more." in page.section("Leaks", "Copies")
    assert len(page.source) < 2000 * KIB
