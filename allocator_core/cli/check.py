"""`allocator-core check`."""

import contextlib
import sys
from typing import Annotated

import typer

from allocator_core.cli.failure import fail
from allocator_core.cli.options import allocator_options
from allocator_core.testing.rules import rules_for
from allocator_core.testing.runner import START, Runner
from allocator_core.testing.subject import Subject


def check(
    name: Annotated[
        str, typer.Argument(help="An installed allocator, module:Class or file.py:Class.")
    ],
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of the allocator. May be repeated."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="Seconds for one rule.")] = 60,
) -> None:
    """Run the conformance suite on an allocator."""
    subject = Subject(name, allocator_options(option or []))
    with Runner(subject, timeout) as runner:
        verdict = runner.judge(START)
        if verdict.outcome != "passed":
            fail(f"{name} can't be checked: {verdict.reason}")
        # Only now is the plugin known to be safe to import here.
        with contextlib.redirect_stdout(sys.stderr):
            rules, broken = rules_for(subject), []
        for rule in rules:
            verdict = runner.judge(rule)
            reason = " ".join(verdict.reason.split())
            typer.echo(f"{rule:{max(map(len, rules))}}  {verdict.outcome:7}  {reason}".rstrip())
            if verdict.is_fault:
                broken.append(rule)
    if broken:
        fail(f"{name} breaks {len(broken)} of {len(rules)} rules: {', '.join(broken)}")
