import pytest

from allocator_core.backends.opencl.const_casts import heeds_const


def source(body):
    return f"kernel void k(global const uint *restrict in, __global uint *out) {{ {body} }}"


@pytest.mark.parametrize(
    "body",
    [
        "out[0] = (in[0] * 2) * (in[1] * in[2]);",
        "((global uint4 *)out)[0] = ((const global uint4 *)in)[0];",
        "*(global float *)(out + 1) = 1; // not (global uint *)in",
    ],
)
def test_casts_that_keep_const_pass(body):
    assert heeds_const(source(body), "")


@pytest.mark.parametrize(
    "body",
    [
        "*(global uint *)in = 1;",
        "*(volatile __global uint*) (&in[3]) = 1;",
        "global const uint *other = in; *(global uint *)other = 1;",
        "*(global uint *)(size_t)in = 1;",
        "typedef global uint *words; *(words)in = 1;",
        "\n#define WORDS(p) ((global uint *)(p))\n*WORDS(in) = 1;",
    ],
)
def test_casts_that_may_drop_it_are_found(body):
    assert not heeds_const(source(body), "")


def test_so_is_a_conversion_that_the_compiler_warned_of():
    assert not heeds_const(source("global uint *p = in;"), "warning: ... discards qualifiers")
