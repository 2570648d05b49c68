import os
from pathlib import Path

import pytest

from allocator_core.system import host
from allocator_core.system.host import HUGE_PAGE, PAGE


@pytest.mark.parametrize("size", [PAGE, HUGE_PAGE + PAGE])
def test_part_of_a_hugetlb_file_is_mapped_within_what_is_given_back(size, monkeypatch):
    try:
        size_flag = (HUGE_PAGE.bit_length() - 1) << os.MFD_HUGE_SHIFT
        descriptor = os.memfd_create("part of a page", os.MFD_HUGETLB | size_flag)
    except (AttributeError, OSError):
        pytest.skip("no hugetlb memfds")
    reserved, reserve = [], host._reserve
    monkeypatch.setattr(host, "_reserve", lambda *a: reserved.append(reserve(*a)) or reserved[0])
    with open(descriptor, "rb"):
        os.ftruncate(descriptor, 2 * HUGE_PAGE)
        # The one kind of mapping that works where no such pages are set aside.
        host.map_copy_on_write(descriptor, size).close()
    assert "part of a page" not in Path("/proc/self/maps").read_text()
    [(base, length, address)] = reserved
    assert address + size + -size % HUGE_PAGE <= base + length
    assert length >= size + -size % HUGE_PAGE + HUGE_PAGE - PAGE  # wherever it had landed
