"""A forked child lets go of inherited memory that it doesn't use, and never calls the plugin."""

import pytest

from installing import ROOT, output_of
from support import run_python

pytestmark = pytest.mark.guest

PROGRAM = """
    import mmap

    class Pages(ac.ICustomAllocator):
        flags = mmap.MAP_PRIVATE
        def allocate(self, size, alignment):
            return mmap.mmap(-1, size, flags=self.flags)
        def free(self, handle):
            handle.close()
        def GetMemorySourceType(self):
            return ac.MemorySource.Malloc

    class SharedPages(Pages):
        flags = mmap.MAP_SHARED

    def held():
        "Private pages, shared mappings, and memfds that are open."
        total = int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * KIB
        for line in open("/proc/self/maps"):
            if "memfd:allocator" in line or "/dev/zero" in line:
                start, stop = (int(each, 16) for each in line.split()[0].split("-"))
                total += stop - start
        paths = [f"/proc/self/fd/{{number}}" for number in os.listdir("/proc/self/fd")]
        return total + sum(os.stat(p).st_size for p in paths if "memfd:" in os.path.realpath(p))

    def filled(size):
        region = backend.allocate(size)
        write(region, 7)
        return region

    backend = ac.open_backend({backend!r}, {allocator}, cache_seconds={seconds})
    kept = filled(MIB)
    before = held()
    dropped_later, idle = filled(40 * MIB + 4), filled(40 * MIB + 4)
    one = (held() - before) // 2
    del idle
    if not os.fork():
        backend.allocator.free = backend.allocator.purge = lambda *_: os._exit(2)
        assert held() < before + one + 8 * MIB
        del dropped_later
        if {seconds}:
            eventually(lambda: held() < before + 8 * MIB)
        assert {backend!r} != "host" or set(read(kept)) == {{7}}
        backend._pool.check()
        os._exit(0)
    assert os.wait()[1] == 0
    assert set(read(kept)) == set(read(dropped_later)) == {{7}}
"""


@pytest.mark.parametrize("seconds", [None, 0.05])
@pytest.mark.parametrize(
    ("backend", "allocator"),
    [
        ("host", "'aligned_malloc'"),
        ("host", "'memfd'"),
        ("host", "Pages()"),
        ("host", "SharedPages()"),
        ("opencl", "'aligned_malloc'"),
        ("opencl", "'memfd'"),
    ],
)
def test_a_child_lets_go_of_idle_memory(backend, allocator, seconds):
    run_python(PROGRAM.format(backend=backend, allocator=allocator, seconds=seconds))


def test_a_child_lets_go_of_the_gaps_in_slabs_of_a_plugin_without_purge():
    run_python("""
        import mmap

        class Private(Ledger):
            def allocate(self, size, alignment):
                return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            def free(self, handle):
                handle.close()

        def resident():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * KIB

        with ac.use_for_numpy(ac.open_backend("host", Private(), cache_seconds=None)):
            arrays = [np.ones(200 * KIB, np.uint8) for _ in range(300)][::4]
            before = resident()
            if not os.fork():
                assert resident() < before - 35 * MIB
                more = [np.full(200 * KIB, 2, np.uint8) for _ in range(300)]
                os._exit(any((each != 1).any() for each in arrays))
        assert os.wait()[1] == 0
    """)


def test_a_child_that_closed_its_descriptors_keeps_the_files_that_took_their_numbers(tmp_path):
    run_python(f"""
        backend = ac.open_backend("host", "memfd")
        regions = [backend.allocate(MIB) for _ in range(4)]
        if not os.fork():
            os.closerange(3, 64)
            logs = [os.open({str(tmp_path / "log")!r}, os.O_CREAT | os.O_WRONLY) for _ in range(30)]
            del regions
            backend.trim()
            os._exit(sum(os.write(log, b"x") for log in logs) != 30)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("flags", ["MAP_PRIVATE", "MAP_SHARED"])
def test_a_child_leaves_alone_the_addresses_of_pages_that_were_kept_out_of_the_fork(flags):
    run_python(f"""
        import mmap

        class KeptOut(Ledger):
            def allocate(self, size, alignment):
                pages = mmap.mmap(-1, size, flags=mmap.{flags})
                pages.madvise(mmap.MADV_DONTFORK)
                return pages
            def free(self, handle):
                handle.close()

        backend = ac.open_backend("host", KeptOut())
        region = backend.allocate(8 * MIB)
        if not os.fork():
            others = [mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE) for _ in range(64)]
            for pages in others:
                pages[0] = 1
            del region
            backend.trim()
            os._exit(not all(pages[0] for pages in others))
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("dropped", ["region", "backend"])
def test_what_a_child_drops_before_our_hook_has_run_never_reaches_the_plugin(dropped):
    output_of(
        f"""
        import os
        held = []
        os.register_at_fork(after_in_child=held.clear)  # as a collection in any earlier hook would
        import allocator_core as ac
        from support import MIB, Ledger
        ledger = Ledger(ac.MemorySource.DmaBuf)
        ledger.reusable = False
        backend = ac.open_backend("host", ledger)
        held.append(backend.allocate(MIB))
        if {dropped!r} == "backend":
            del backend
        if not os.fork():
            os._exit(ledger.frees)
        assert os.wait()[1] == 0
        """,
        PYTHONPATH=str(ROOT / "tests"),
    )
