import pytest

import faulty
from allocator_core.testing import AllocatorConformance
from allocator_core.testing.rules import rules_for
from allocator_core.testing.runner import Runner, Verdict
from allocator_core.testing.subject import Subject


class TestAlignedMalloc(AllocatorConformance):
    allocator = "aligned_malloc"


class TestMemfd(AllocatorConformance):
    allocator = "memfd"


class TestClMem(AllocatorConformance):
    allocator = "cl_mem"


class TestTheBaseOfTheFaultyOnes(AllocatorConformance):
    allocator = faulty.Sound


@pytest.mark.parametrize(
    ("allocator", "rule", "reason"),
    [
        (faulty.AlignsTo64, "alignment", "not aligned to 128"),
        (faulty.CapsItsSize, "sizes", "where 5242883 were asked for"),
        (faulty.ReusesLiveBlocks, "overlap", "1000 bytes changed"),
        (faulty.OneBufferForAll, "overlap", "changed"),
        (faulty.ReturnsNull, "exhaustion", "null"),
        (faulty.HidesEmfile, "exhaustion", "RuntimeError: no descriptor"),
        (faulty.KeepsMemory, "memory_leaks", "stayed in use"),
        (faulty.KeepsDescriptors, "descriptor_leaks", "32 descriptors"),
        (faulty.KnowsOneThread, "threads", "freeing raised AttributeError"),
        (faulty.AliasesItsPages, "kernel_on_opencl", "wrong result"),
    ],
)
def test_each_fault_fails_its_rule(allocator, rule, reason):
    with Runner(Subject(allocator, {}), 60) as runner:
        verdict = runner.judge(rule)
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


def test_a_hang_is_reported():
    with Runner(Subject(faulty.Hangs, {}), 1) as runner:
        assert runner.judge("sizes").outcome == "hung"


def test_an_allocator_that_cannot_travel_is_refused():
    with pytest.raises(TypeError, match="top of a module"):
        Runner(Subject(lambda: faulty.Sound(), {}), 60)
