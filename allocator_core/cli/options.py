"""Reads the values that several commands take."""

from collections.abc import Iterable

from allocator_core.cli.failure import fail

_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}


def allocator_options(options: Iterable[str]) -> dict[str, object]:
    """Each is `KEY=VALUE`, where the value is a Python literal, or else plain text."""
    return dict(map(_keyword, options))


def _keyword(option: str) -> tuple[str, object]:
    import ast

    key, equals, text = option.partition("=")
    if not key or not equals:
        fail(f"--option takes KEY=VALUE, not {option!r}")
    try:
        # As text, "false" would be true.
        return key, ast.literal_eval(_JSON_WORDS.get(text.lower(), text))
    except (ValueError, TypeError, SyntaxError):
        return key, text
