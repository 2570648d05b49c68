"""How a command gives up."""

import sys
from typing import NoReturn


def fail(reason: object) -> NoReturn:
    """Print one line on standard error and exit with status 1."""
    print(f"error: {' '.join(str(reason).split())}", file=sys.stderr, flush=True)
    sys.exit(1)
