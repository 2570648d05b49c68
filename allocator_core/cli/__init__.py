"""The `allocator-core` command. Each subcommand has a module of its own."""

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
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(report.report)


def main() -> None:
    app()
