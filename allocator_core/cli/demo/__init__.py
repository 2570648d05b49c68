"""`allocator-core demo`: an edge filter on an image, through each allocator."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import allocator_core as ac
from allocator_core import registry
from allocator_core.cli.demo.filters import EDGE_FILTERS
from allocator_core.cli.demo.frames import EdgeJob, Outcome
from allocator_core.cli.failure import check_output, fail
from allocator_core.cli.tables import print_table
from allocator_core.discovery import PLUGIN_FAULTS, describe
from allocator_core.errors import format_bytes


def demo(
    image: Annotated[
        Path | None,
        typer.Argument(help="An image file.", readable=False, show_default="test card"),
    ] = None,
    allocator: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use only this allocator.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Save the edges here."),
    ] = None,
    backend: Annotated[
        str,
        typer.Option(metavar="NAME", help="opencl, gles, host, or auto for the first that works."),
    ] = "auto",
    device: Annotated[
        str | None, typer.Option(help="An OpenCL device: its index or a part of its name.")
    ] = None,
) -> None:
    """Run an edge filter through each allocator, check it against NumPy, and time it."""
    from allocator_core.cli.demo import pictures  # No other command needs Pillow.

    picture = pictures.read_grey(image) if image else pictures.make_test_card()
    if output:
        check_output(output, image)
        pictures.format_of(output)
    options: dict[str, Any] = {}
    if device is not None:
        options["device"] = int(device) if device.isdecimal() else device
    backend, place = _choose_backend(backend, options)
    height, width = picture.shape
    typer.echo(f"Edges of {image or 'a test card'} ({width} x {height}) on {place}\n")

    job = EdgeJob(picture)
    outcomes: dict[str, Outcome] = {}
    names, skipped = ([allocator], []) if allocator is not None else _installed_allocators()
    # GL's own buffers are no plugin, and the only memory that gles doesn't stage.
    for name in [None, *names] if backend == "gles" and allocator is None else names:
        try:
            with _open(backend, name, **options) as opened:
                outcomes[name or "default"] = job.run(opened)
        except PLUGIN_FAULTS as fault:
            if allocator is not None:
                fail(describe(fault))
            skipped.append(f"{name or 'default'} can't run here: {describe(fault)}")
    _print_report(outcomes, skipped)

    if not outcomes:
        fail("no allocator could run the filter")
    if wrong := [name for name, outcome in outcomes.items() if not outcome.correct]:
        fail(f"the result through {', '.join(wrong)} differs from NumPy's")
    if output:
        pictures.write(next(iter(outcomes.values())).edges, output)
        typer.echo(f"Saved {output}")


def _open(backend: str, allocator: str | None = None, **options: Any) -> ac.Backend:
    """The demo labels each row with its allocator, so the environment has no say."""
    with registry.ignoring_environment():
        return ac.open_backend(backend, allocator, **options)


def _choose_backend(name: str, options: dict[str, Any]) -> tuple[str, str]:
    """Return the backend's name, and a description of where the filter will run."""
    if name != "auto" and name not in EDGE_FILTERS:
        fail(f"the demo has no filter for backend {name!r}. Choose {' or '.join(EDGE_FILTERS)}.")
    if options and name not in ("auto", "opencl"):
        fail(f"--device chooses an OpenCL device, which the {name} backend doesn't use.")
    may_fall_back = name == "auto" and not options and not os.environ.get("PYOPENCL_CTX")
    name = "opencl" if name == "auto" else name
    try:
        with _open(name, **options) as backend:
            queue = getattr(backend, "queue", None)
            device = queue.device.name if queue else getattr(backend, "renderer", None)
            return name, f"{name} ({device})" if device else name
    except ac.AllocatorError as error:
        if not may_fall_back:
            fail(error)
        with _open("auto") as backend:
            return backend.name, f"{backend.name}, since OpenCL is unavailable: {error}"


def _installed_allocators() -> tuple[list[str], list[str]]:
    """Return the names that can be tried, and a line about each plugin that can't."""
    records = [record for record in ac.list_plugins() if record.kind != "backend"]
    names = dict.fromkeys(record.name for record in records if not record.error)
    return list(names), [
        f"{record.name} ({record.distribution}) can't run here: {record.error}"
        for record in records
        if record.error
    ]


def _print_report(outcomes: dict[str, Outcome], skipped: list[str]) -> None:
    print_table(
        ["allocator", "result", "zero-copy", "copied", "per frame", "speed-up"],
        (
            [
                name,
                "correct" if outcome.correct else "WRONG",
                "yes" if outcome.zero_copy else "no",
                format_bytes(outcome.copied_bytes),
                f"{outcome.seconds * 1e3:.3f} ms",
                f"{outcome.speed_up:.2f}x" if outcome.speed_up else "-",
            ]
            for name, outcome in outcomes.items()
        ),
    )
    typer.echo("In each frame the host writes the picture, the filter runs and the host reads it.")
    if any(outcome.speed_up for outcome in outcomes.values()):
        typer.echo("The speed-up is over pyopencl's to_device and get, with its memory pool.")
    for line in skipped:
        typer.echo(line)
