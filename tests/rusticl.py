"""The pytest plugin of `make test-rusticl`: it says which tests can't run on that driver."""

import pytest

NEEDS_POCL = "hides, installs or forks PoCL"
NEEDS_LARGE_GROUPS = "needs work groups of more than 32 items"
# By a part of the test's id.
SKIPPED = {
    "test_driver.py": NEEDS_POCL,
    "test_child_forked_after_plain_pyopencl": NEEDS_POCL,
    "test_stored_values_are_used_with_no_trial": NEEDS_LARGE_GROUPS,
    "test_a_higher_level_tunes_again_and_tries_more": NEEDS_LARGE_GROUPS,
    "test_the_callers_local_size_wins": NEEDS_LARGE_GROUPS,
    "test_overlapping_views_are_bounded": "needs a kernel to let go of its last arguments",
    "test_a_command_on_an_unknown_queue": "needs a kernel to let go of its last arguments",
    "stale_data[on the caller's own queue": "needs a failure to spread with no wait list",
}


def pytest_sessionstart():
    from allocator_core.backends.opencl.devices import choose_device

    if (name := choose_device().platform.name) != "rusticl":
        pytest.exit(f"the driver is {name!r}, not rusticl", returncode=1)


def pytest_itemcollected(item):
    for part, reason in SKIPPED.items():
        if part in item.nodeid:
            item.add_marker(pytest.mark.skip(reason))
