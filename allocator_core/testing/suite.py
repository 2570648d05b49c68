"""The conformance rules as pytest tests."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import pytest

from allocator_core import Backend, ICustomAllocator, Tensor
from allocator_core.testing.backend_rules import BackendSubject
from allocator_core.testing.runner import DEFAULT_TIMEOUT, Runner, rules_of
from allocator_core.testing.subject import Subject


class _Conformance:
    timeout: ClassVar[float] = DEFAULT_TIMEOUT
    """The seconds that one rule may take."""

    @classmethod
    def _subject(cls) -> Subject | BackendSubject:
        raise NotImplementedError

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "conformance_rule" in metafunc.fixturenames:
            metafunc.parametrize("conformance_rule", rules_of(self._subject()))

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


class AllocatorConformance(_Conformance):
    """Subclass this as `Test...` and set `allocator`, to get one test for each rule.

    `timeout` is the seconds that one rule may take.
    """

    allocator: ClassVar[str | Callable[..., ICustomAllocator]]
    """An installed name, `module:Class`, or a class or factory that another process can import."""
    allocator_options: ClassVar[Mapping[str, object]] = MappingProxyType({})
    """Keywords for the allocator's factory."""

    @classmethod
    def _subject(cls) -> Subject:
        return Subject(cls.allocator, dict(cls.allocator_options))


class BackendConformance(_Conformance):
    """Subclass this as `Test...` and set `backend`, to get one test for each rule.

    `timeout` is the seconds that one rule may take.
    """

    backend: ClassVar[str | Callable[..., Backend]]
    """An installed name, `module:Class`, or a class or factory that another process can import."""
    backend_options: ClassVar[Mapping[str, object]] = MappingProxyType({})
    """Keywords for the backend's factory."""
    invert: ClassVar[Callable[[Any, Tensor], object] | None] = None
    """A static method `invert(backend, tensor)` that launches a kernel to flip every bit of a flat
    `uint32` tensor. Without one, the rules only move bytes to the device and back."""

    @classmethod
    def _subject(cls) -> BackendSubject:
        return BackendSubject(cls.backend, dict(cls.backend_options), cls.invert)
