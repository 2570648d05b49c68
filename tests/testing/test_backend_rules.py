import pytest

import faulty_backends as faulty
from allocator_core.testing import BackendConformance
from allocator_core.testing.backend_rules import BackendSubject, rules_for
from allocator_core.testing.verdict import Violation
from installing import ROOT


class TestHost(BackendConformance):
    backend = "host"


class TestOpenCL(BackendConformance):
    backend = "opencl"


class TestGLES(BackendConformance):
    backend = "gles"


class TestTheExample(BackendConformance):
    backend = f"{ROOT}/examples/custom_backend.py:CardBackend"
    invert = staticmethod(faulty.invert)


def test_the_example_passes_with_no_kernel():
    for name, rule in rules_for(BackendSubject(faulty.Card, {})).items():
        if name != "ordering":
            rule()


@pytest.mark.parametrize(
    ("backend", "invert", "rule", "reason"),
    [
        (faulty.DownloadsNothing, faulty.invert, "sources", "wrong bytes"),
        (faulty.DownloadsNothing, None, "transfers", "wrong bytes"),
        (faulty.UploadsEverything, faulty.invert, "neighbours", "beside others"),
        (faulty.ClaimsZeroCopy, faulty.invert, "transfers", "wrong bytes"),
        (faulty.DropsItsOptions, None, "options", "limit= has no effect"),
        (faulty.HoldsItself, None, "lifetimes", "refers to it"),
        (faulty.OddAlignment, None, "declarations", "power of two"),
        (faulty.ClaimsOpenCLBuffers, None, "sources", "refuses cl_mem"),
    ],
)
def test_each_fault_fails_its_rule(backend, invert, rule, reason):
    with pytest.raises(Violation, match=reason):
        rules_for(BackendSubject(backend, {}, invert))[rule]()
