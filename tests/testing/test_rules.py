import multiprocessing
import os

import pytest

import faulty
import gpus
import realistic
from allocator_core import BackendUnavailableError
from allocator_core.backends.opencl.backend import OpenCLBackend
from allocator_core.testing import AllocatorConformance
from allocator_core.testing.rules import rules_for
from allocator_core.testing.runner import START, Runner
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Verdict, Violation


@pytest.fixture
def _quick_start(monkeypatch):
    """Each runner still gets a fresh process, from a server that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "numpy.random", "allocator_core.testing.runner"])
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)


class TestAlignedMalloc(AllocatorConformance):
    allocator = "aligned_malloc"


class TestMemfd(AllocatorConformance):
    allocator = "memfd"


class TestClMem(AllocatorConformance):
    allocator = "cl_mem"


@pytest.mark.usefixtures("_quick_start")
@pytest.mark.parametrize(
    ("allocator", "options", "skipped"),
    [
        (faulty.Sound, {}, "capacity purge"),
        (realistic.Purging, {}, "capacity"),
        (realistic.PurgingLazily, {}, "capacity"),
        (realistic.Mimalloc, {}, "capacity purge"),
        (realistic.Locked, {}, "capacity purge"),
        (realistic.DiskSpill, {}, "purge"),
        (realistic.PurgingDiskSpill, {}, ""),
        (realistic.PosixShm, {}, "capacity purge"),
        (realistic.CarveOut, {"size": 4 << 20}, "purge"),
        (realistic.Exclusive, {}, "instances purge"),
        (realistic.Counting, {"inner": "cl_mem"}, "capacity purge"),
        (realistic.Quarantining, {"inner": "memfd"}, "capacity purge"),
    ],
)
def test_a_correct_allocator_raises_no_alarm(allocator, options, skipped):
    subject = Subject(allocator, options)
    with Runner(subject, 60) as runner:
        if (start := runner.judge(START)).outcome == "skipped":
            pytest.skip(start.reason)
        verdicts = {rule: runner.judge(rule) for rule in rules_for(subject) if "kernel" not in rule}
    assert {rule: verdict for rule, verdict in verdicts.items() if verdict.is_fault} == {}
    # Whether the machine has room for `huge_size` varies.
    found = {rule for rule, verdict in verdicts.items() if verdict.outcome == "skipped"}
    assert found - {"huge_size"} == set(skipped.split())


@pytest.mark.usefixtures("_quick_start")
@pytest.mark.parametrize(
    ("allocator", "rule", "reason"),
    [
        (faulty.AlignsTo64, "alignment", "not aligned to"),
        (faulty.CapsItsSize, "sizes", "where 5242883 were asked for"),
        (faulty.ReusesLiveBlocks, "overlap", "1000 bytes changed"),
        (faulty.OneBufferForAll, "overlap", "changed"),
        (faulty.ReturnsNull, "exhaustion", "null"),
        (faulty.HidesEmfile, "exhaustion", "RuntimeError: no descriptor"),
        (faulty.KeepsMemory, "memory_leaks", "stayed in use"),
        (faulty.KeepsDescriptors, "descriptor_leaks", "32 descriptors"),
        (faulty.KnowsOneThread, "threads", "freeing raised AttributeError"),
        (faulty.AliasesItsPages, "kernel_on_opencl", "wrong result"),
        (faulty.NeverTakesBack, "reuse", "free doesn't give them back"),
        (faulty.KeepsLargeSpans, "reuse", "blocks of 12.0 MiB"),
        (faulty.OverrunsItsArena, "exhaustion", "writable memory lie there"),
        (faulty.OverrunsALargeArena, "exhaustion", "writable memory lie there"),
        (faulty.WrapsAround, "exhaustion", "memory that is in use"),
        (faulty.CutsItsSize, "huge_size", "32 bits"),
        (faulty.CutsItsFile, "huge_size", "32 bits"),
        (faulty.Descriptors, "descriptor_leaks", "made to fail"),
        (faulty.LeaksIfItCannotMap, "descriptor_leaks", "made to fail"),
        (faulty.LeaksOverItsQuota, "descriptor_leaks", "made to fail"),
        (faulty.KeepsLargeBlocks, "memory_leaks", "blocks of 12.0 MiB"),
        (faulty.KeepsHugeBlocks, "memory_leaks", "blocks of 136.0 MiB"),
        (faulty.SharesItsArena, "instances", "gave the same memory"),
        (faulty.SharesItsFile, "instances", "changed another"),
        (faulty.OverstatesItsCapacity, "capacity", "32.0 MiB, and it ran out with 16.0 MiB"),
        (faulty.CapacityInWords, "capacity", "64 MiB"),
        (faulty.ReusableAsAMethod, "capacity", "reusable"),
        (faulty.PurgesFromTheStart, "purge", "outside that range"),
        (faulty.PurgesToTheEnd, "purge", "outside that range"),
        (faulty.PurgesAnotherHandle, "purge", "another handle"),
        (faulty.PurgesNothing, "purge", "gave up only"),
        (faulty.PurgesByProtecting, "purge", "must stay valid"),
        (faulty.PurgesSharedPages, "purge", "MADV_REMOVE"),
        (faulty.PopulatesWhatItPurges, "purge", "leave pages untouched"),
    ],
)
def test_each_fault_fails_its_rule(allocator, rule, reason):
    with Runner(Subject(allocator, {}), 60) as runner:
        verdict = runner.judge(rule)
    if verdict.outcome == "skipped" and "too little memory" in verdict.reason:
        pytest.skip(verdict.reason)
    assert verdict.outcome == "failed"
    assert reason in verdict.reason


def test_a_crash_is_reported_and_the_next_rule_still_runs():
    with Runner(Subject(faulty.Crashes, {}), 60) as runner:
        crash = runner.judge("sizes")
        assert runner.judge("overlap") == Verdict("passed")
    assert crash == Verdict("crashed", "the process died of signal 11 (Segmentation fault)")


def test_an_allocator_of_opencl_buffers_gets_no_rule_for_other_backends():
    everywhere, opencl_only = (set(rules_for(Subject(name, {}))) for name in ("memfd", "cl_mem"))
    assert everywhere - opencl_only == {"kernel_on_host", "kernel_on_gles"}


@pytest.mark.parametrize("rule", ["alignment", "sizes", "descriptor_leaks", "kernel_on_opencl"])
def test_rules_take_memory_that_the_host_cannot_map(monkeypatch, profile, rule):
    if not gpus.has_cuda():
        gpus.stand_in_for("opencl", monkeypatch, profile)
    # In this process, which has the stand-in. A rule raises unless it holds.
    rules_for(Subject(gpus.CudaAllocator, {}))[rule]()


class SharesItsDeviceMemory(gpus.CudaAllocator):
    first = None

    def allocate(self, size, alignment):
        self.first = self.first or super().allocate(size, alignment)
        return os.dup(self.first)

    def free(self, handle):
        os.close(handle)


def test_device_memory_is_checked_without_opencl(monkeypatch, cuda_for):
    def no_driver(*arguments, **options):
        raise BackendUnavailableError("no OpenCL driver")

    cuda_for("cuda")
    monkeypatch.setattr(OpenCLBackend, "__init__", no_driver)
    sound = rules_for(Subject(gpus.CudaAllocator, {}))
    for rule in ("sizes", "overlap", "pooled"):
        sound[rule]()
    with pytest.raises(Violation, match="Blocks overlap"):
        rules_for(Subject(SharesItsDeviceMemory, {}))["overlap"]()


def test_a_hang_is_reported():
    with Runner(Subject(faulty.Hangs, {}), 1) as runner:
        assert runner.judge("sizes").outcome == "hung"


def test_an_allocator_that_cannot_travel_is_refused():
    with pytest.raises(TypeError, match="top of a module"):
        Runner(Subject(lambda: faulty.Sound(), {}), 60)
