"""How a rule ends. It returns if it holds, and otherwise raises."""

import dataclasses
from typing import Literal


class Violation(Exception):
    """The plugin broke a rule."""


class Inapplicable(Exception):
    """The rule has nothing to say about this plugin."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "skipped", "failed", "crashed", "hung"]
    reason: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome not in ("passed", "skipped")
