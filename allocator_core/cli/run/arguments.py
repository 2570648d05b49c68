"""The command line of `run`, read by hand: importing a parser would slow every program."""

import re
import sys

from allocator_core.cli.failure import fail

HELP = """\
Usage: allocator-core run [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS]...

Run an unchanged program, and the Python processes that it starts, with their NumPy
arrays on an allocator.

Options:
  --allocator NAME         An installed Malloc allocator.
  --option KEY=VALUE       An option of the allocator. May be repeated.
  --limit SIZE             The most memory for each process's NumPy arrays, such as 2GiB.
  --cache-limit SIZE       The most unused memory that each process keeps.
  --cache-seconds SECONDS  How long unused memory is kept, or "none" for no end.
  --report FILE            Trace the first process, and write an HTML report at exit.
  --help                   Show this message and exit.\
"""
_OPTIONS = "--allocator", "--option", "--limit", "--cache-limit", "--cache-seconds", "--report"
_SIZE = r"(\d+(?:\.\d+)?) ?(?:([kmgt])(ib|b)?|b)?"


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Return our options, each as `--name=value`, and the words that `python` would get."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-") and not rest[0].startswith(("-m", "-c")):
        name, equals, value = rest.pop(0).partition("=")
        if name == "--":
            break
        if name in ("--help", "-h"):
            print(HELP)
            sys.exit()
        if name not in _OPTIONS:
            fail(f"run has no option {name}. It takes -m, -c, {', '.join(_OPTIONS)}.")
        if not equals and not rest:
            fail(f"{name} needs a value.")
        options.append(f"{name}={value if equals else rest.pop(0)}")
    return options, rest


def size(option: str, text: str) -> int:
    """`K`, `M`, `G`, `T` and `KiB` to `TiB` are powers of 1024, and `KB` to `TB` of 1000."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match or ("." in match[1] and not match[2]):
        fail(f"{option} takes a number of bytes, or a size such as 512MiB or 2G, not {text!r}")
    whole, _, fraction = match[1].partition(".")
    unit: int = (1000 if match[3] == "b" else 1024) ** " kmgt".index(match[2] or " ")
    return int(int(whole + fraction) * unit // 10 ** len(fraction))


def seconds(option: str, text: str) -> float | None:
    if text.lower() == "none":
        return None
    try:
        value = float(text)
    except ValueError:
        value = -1
    if not 0 <= value < float("inf"):
        fail(f"{option} takes a number of seconds, or none, not {text!r}")
    return value
