"""Runs rules in another process, so that a crash or a hang is a verdict like any other."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import resource
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

from allocator_core.discovery import describe
from allocator_core.errors import BackendUnavailableError
from allocator_core.testing import backend_rules, rules
from allocator_core.testing.backend_rules import BackendSubject
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Inapplicable, Verdict, Violation

DEFAULT_TIMEOUT = 60
START = "start"
"""Not a rule: whether the allocator can be built, and gives a handle of the right kind."""


def rules_of(subject: Subject | BackendSubject) -> dict[str, rules.Rule]:
    if isinstance(subject, BackendSubject):
        return backend_rules.rules_for(subject)
    return rules.rules_for(subject)


class Runner:
    """One process serves rule after rule, until a fault may have spoilt it."""

    def __init__(self, subject: Subject | BackendSubject, timeout: float) -> None:
        try:
            self._subject = pickle.dumps(subject)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                "the rules run in another process, so the plugin must be an installed name, or "
                f"a class at the top of a module, with options that can be pickled ({error})"
            ) from None
        self._timeout = timeout
        self._worker: tuple[BaseProcess, Connection] | None = None

    def judge(self, rule: str) -> Verdict:
        process, connection = self._worker = self._worker or self._start()
        try:
            connection.send(rule)
            if connection.poll(self._timeout):
                verdict: Verdict = connection.recv()
            else:
                verdict = Verdict("hung", f"no answer in {self._timeout:g} s")
        except (EOFError, ConnectionError):
            process.join(self._timeout)
            verdict = Verdict("crashed", _cause_of_death(process.exitcode or 0))
        if verdict.is_fault:
            self._stop()
        return verdict

    def _start(self) -> tuple[BaseProcess, Connection]:
        # OpenCL doesn't survive a fork.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_serve, args=(self._subject, theirs))
            process.start()
        return process, ours

    def _stop(self, grace: float = 0) -> None:
        if self._worker is not None:
            (process, connection), self._worker = self._worker, None
            connection.close()
            process.join(grace)
            process.kill()
            process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # The plugin may have files to remove as the process ends.
        self._stop(0 if any(exception) else 5)


def _cause_of_death(status: int) -> str:
    if status < 0:
        return f"the process died of signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"


def _serve(subject: bytes, connection: Connection) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Ctrl-C is for the parent, which ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What a plugin prints is no part of the report.
    os.dup2(2, 1)
    gc.freeze()  # The rules collect often, and needn't look through the modules so far.
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_apply(connection.recv(), subject))


def _apply(rule: str, pickled_subject: bytes) -> Verdict:
    gc.collect()  # The last rule's instance may hold what this one needs.
    # An exception from the plugin's `free` goes nowhere else.
    unraisable: list[BaseException | None] = []
    sys.unraisablehook = lambda report: unraisable.append(report.exc_value)
    try:
        subject = pickle.loads(pickled_subject)
        if rule == START:
            rules.start(subject)
        else:
            rules_of(subject)[rule]()
    except (Inapplicable, BackendUnavailableError) as error:
        return Verdict("skipped", str(error))
    except Violation as error:
        return Verdict("failed", str(error))
    except Exception as error:
        return Verdict("failed", describe(error))
    if failure := next(filter(None, unraisable), None):
        return Verdict("failed", f"freeing raised {describe(failure)}")
    return Verdict("passed")
