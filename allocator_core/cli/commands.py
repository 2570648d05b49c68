"""The table of subcommands."""

from typing import Annotated

import typer

from allocator_core.cli import check, demo, install_driver, listing, plan, report, run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _overview() -> None:
    """Pluggable custom allocators for NumPy, OpenCL and other processes."""


app.command("demo")(demo.demo)
app.command("list")(listing.list_installed)
app.command("install-driver")(install_driver.install_driver)
app.command()(check.check)
app.command()(plan.plan)
app.command()(report.report)


@app.command("run", add_help_option=False, context_settings={"ignore_unknown_options": True})
def _run(words: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run an unchanged program with its NumPy arrays on an allocator."""
    run.run(words or [])
