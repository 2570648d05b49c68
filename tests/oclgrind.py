"""The pytest plugin of `make test-oclgrind`: a report of the simulator fails its test."""

import os
import re

import pytest

from allocator_core.pool import policy

HOLDS_WORK = "holds work back, and Oclgrind runs it in the thread that flushes"
NEEDS_POCL = "hides, installs or forks PoCL, whose place Oclgrind takes"
# By a part of the test's id. Tests that call `support.held` are skipped when they do.
SKIPPED = {
    "test_failed_commands.py": HOLDS_WORK,
    "test_the_stand_in_shows_a_faulty_transfer[not waited for": HOLDS_WORK,
    "test_the_streaming_example": "has too many work-items to simulate",
    "whichever_wrappers_were_released": "writes beside a map, which Oclgrind takes for inside it",
    "test_the_owners_own_commands_keep_their_order_too": HOLDS_WORK,
    "test_queue_watch.py": HOLDS_WORK,
    "test_exit_waits_for_a_loaded_controls_queue": HOLDS_WORK,
    "test_an_input_is_released_once_the_output_is_seen": HOLDS_WORK,
    "test_concurrent_builds": "builds in several threads, which crashes Oclgrind's compiler",
    "test_the_device_bounds_it": "needs more than Oclgrind's 128 MiB",
    "test_driver.py": NEEDS_POCL,
    "test_no_driver_names_the_command": NEEDS_POCL,
    "where_there_is_no_opencl": NEEDS_POCL,
    "test_child_forked_after_plain_pyopencl": NEEDS_POCL,
}
# These make the driver refuse a call on purpose. Any other report still fails them.
REFUSED_ON_PURPOSE = {
    "test_a_bad_launch_changes_nothing": "clEnqueueNDRangeKernel",
    "test_failed_launch_releases_what_it_acquired": "clEnqueueNDRangeKernel",
    "test_a_failed_build_gives_the_log": "clBuildProgram",
    "test_a_failed_build_gives_the_compilers_log": "clBuildProgram",
    "test_a_global_variable_sees_one_run": "clBuildProgram",
    "test_a_refusal_to_pin_only_slows_transfers": "clCreateBuffer",
    "test_a_bad_slice_fails_as_on_a_plain_buffer": "clCreateSubBuffer",
}
REFUSAL = r"Oclgrind - OpenCL runtime error detected\n\tFunction: {}\n(\t.*\n)+"
HARMLESS = [
    # pyopencl asks every device for NVIDIA's properties, and a program for a `_source` it lacks.
    REFUSAL.format("clGetDeviceInfo"),
    r"Oclgrind - .*\n\tFunction: clCreateKernel\n.*\n\tKernel '_source' not found",
    r"\d+ (error|warning).* generated\.",
]


def pytest_configure():
    # Not through `os.environ`: the programs of `run_python` may print nothing, harmless or not.
    os.putenv("OCLGRIND_CHECK_API", "1")
    # The race detector keeps tens of bytes for each byte of a buffer, touched or not.
    policy._ARENA = 2 << 20


def pytest_itemcollected(item):
    for part, reason in SKIPPED.items():
        if part in item.nodeid:
            item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(autouse=True)
def _skip_held_work(request, monkeypatch):
    if hasattr(request.module, "held"):
        monkeypatch.setattr(request.module, "held", lambda _: pytest.skip(HOLDS_WORK))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Oclgrind carries on after an error, and only writes it to standard error."""
    report = yield
    written = dict(report.sections).get(f"Captured stderr {call.when}", "")
    refused = REFUSED_ON_PURPOSE.get(item.originalname)
    expected = [*HARMLESS, REFUSAL.format(refused)] if refused else HARMLESS
    written = re.sub("|".join(expected), "", written).strip()
    if written and not report.failed:
        report.outcome, report.longrepr = "failed", f"Oclgrind reported:\n{written}"
    return report
