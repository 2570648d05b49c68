"""The conformance rules as pytest tests."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import ClassVar

import pytest

from allocator_core.contract import ICustomAllocator
from allocator_core.testing.rules import rules_for
from allocator_core.testing.runner import DEFAULT_TIMEOUT, Runner
from allocator_core.testing.subject import Subject


class AllocatorConformance:
    """Subclass this as `Test...` and set `allocator`, to get one test for each rule."""

    allocator: ClassVar[str | Callable[..., ICustomAllocator]]
    """An installed name, or a class or factory that another process can import."""
    allocator_options: ClassVar[Mapping[str, object]] = MappingProxyType({})
    """Keywords for the allocator's factory."""
    timeout: ClassVar[float] = DEFAULT_TIMEOUT
    """The seconds that one rule may take."""

    @classmethod
    def _subject(cls) -> Subject:
        return Subject(cls.allocator, dict(cls.allocator_options))

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "conformance_rule" in metafunc.fixturenames:
            metafunc.parametrize("conformance_rule", rules_for(self._subject()))

    @pytest.fixture(scope="class")
    @classmethod
    def conformance_runner(cls) -> Iterator[Runner]:
        with Runner(cls._subject(), cls.timeout) as runner:
            yield runner

    def test_rule(self, conformance_runner: Runner, conformance_rule: str) -> None:
        verdict = conformance_runner.judge(conformance_rule)
        if verdict.is_fault:
            pytest.fail(f"{conformance_rule} {verdict.outcome}: {verdict.reason}", pytrace=False)
        if verdict.outcome == "skipped":
            pytest.skip(verdict.reason)
