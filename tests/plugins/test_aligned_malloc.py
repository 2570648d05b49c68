import ctypes
import mmap
from pathlib import Path

import pytest

import allocator_core as ac
from support import mapping_flags

MIB = 1 << 20
HUGE_PAGE_SIZE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.parametrize("size", [1, 4097, 65535, 65536, 3 * MIB + 1])
@pytest.mark.parametrize("alignment", [0, 1, 256, 4096])
def test_blocks_are_aligned_and_disjoint(size, alignment):
    allocator = ac.load_allocator("aligned_malloc")
    blocks = [allocator.allocate(size, alignment) for _ in range(3)]
    for value, block in enumerate(blocks):
        assert block % max(alignment, 128) == 0
        ctypes.memset(block, value, size)
    for value, block in enumerate(blocks):
        assert ctypes.string_at(block, size) == bytes([value]) * size
        allocator.free(block)


@pytest.mark.skipif(not HUGE_PAGE_SIZE.exists(), reason="the kernel has no huge pages")
@pytest.mark.parametrize("wanted", [True, False])
def test_large_block_asks_for_huge_pages(wanted):
    huge_page = int(HUGE_PAGE_SIZE.read_text())
    allocator = ac.load_allocator("aligned_malloc", huge_pages=wanted)
    block = allocator.allocate(huge_page + 5, 0)
    is_asked = "hg" in mapping_flags(block) and block % huge_page == 0
    assert is_asked == (wanted and huge_page <= 2 * MIB)  # A larger one is too much for a touch.
    allocator.free(block)


@pytest.mark.parametrize("size", [MIB // 4, 8 * MIB])
def test_free_returns_memory_to_the_system(size):
    allocator = ac.load_allocator("aligned_malloc")
    *blocks, last = (allocator.allocate(size, 0) for _ in range(32 * MIB // size + 1))
    for block in blocks:
        ctypes.memset(block, 1, size)
    before = resident_bytes()
    for block in blocks:
        allocator.free(block)
    assert before - resident_bytes() > 30 * MIB
    allocator.free(last)


@pytest.mark.parametrize("size", [1 << 60, (1 << 64) + MIB])
def test_impossible_size_is_a_memory_error(size):
    with pytest.raises(MemoryError):
        ac.load_allocator("aligned_malloc").allocate(size, 0)
