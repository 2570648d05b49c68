import pytest

from allocator_core.backends.opencl.source_text import heeds_const, typedefs


def source(body):
    return f"kernel void k(global const uint *restrict in, __global uint *out) {{ {body} }}"


@pytest.mark.parametrize(
    "body",
    [
        "out[0] = (in[0] * 2) * (in[1] * in[2]);",
        "((global uint4 *)out)[0] = ((const global uint4 *)in)[0];",
        "*(global float *)(out + 1) = 1; // not (global uint *)in",
        "\n#define AT(p, y) p[(y) * 4]\nAT(out, 1) = in[0] *\n in[1];",
        "\n#define WIDE(p) ((const global uint4 *)(p))\nout[0] = WIDE(in)->x;",
        "\n#include <pyopencl-complex.h>\n",
    ],
)
def test_casts_that_keep_const_pass(body):
    assert heeds_const(source(body), "")


@pytest.mark.parametrize(
    "body",
    [
        "*(global uint *)in = 1;",
        'printf("http://"); *(global uint *)in = 1;',
        "*(global uint \\\n*)in = 1;",
        "*(volatile __global uint*) (&in[3]) = 1;",
        "global const uint *other = in; *(global uint *)other = 1;",
        "*(global uint *)(size_t)in = 1;",
        "typedef global uint *words; *(words)in = 1;",
        "\n#define WORDS(p) ((global uint *)(p))\n*WORDS(in) = 1;",
        "\n#define WORDS(out) ((global uint *)(out))\n*WORDS(in) = 1;",
        "\n#define WORDS global uint *\n*(WORDS)in = 1;",
        "\n#define AS(T, p) ((T)(p))\n*AS(global uint *, in) = 1;",
        "\n#define FIXED const\n{} global FIXED uint *p = in; *(global uint *)p = 1;",
        "typedef const uint fixed; global fixed *p = in; *(global uint *)p = 1;",
        "((global uint (*)[4])in)[0][0] = 1;",
        "union { global const uint *a; global uint *b; } u = {in}; *u.b = 1;",
        '\n#include "casts.h"\n*WORDS(in) = 1;',
    ],
)
def test_casts_that_may_drop_it_are_found(body):
    assert not heeds_const(source(body), "")


def test_so_is_a_conversion_that_the_compiler_warned_of():
    assert not heeds_const(source("global uint *p = in;"), "warning: ... discards qualifiers")


def test_aliases_are_followed_to_the_end():
    source = "typedef float real; typedef real weight;\ntypedef unsigned\n int word ;"
    assert typedefs(source) == {"real": "float", "weight": "float", "word": "unsigned int"}


def test_comments_define_nothing():
    source = "// typedef int real;\ntypedef float real; /* typedef\n int other; */"
    assert typedefs(source) == {"real": "float"}


@pytest.mark.parametrize(
    "source",
    [
        "#if A\ntypedef double real;\n#else\ntypedef float real;\n#endif\ntypedef real weight;",
        "#if A\ntypedef struct { int a; } real;\n#else\ntypedef float real;\n#endif",
        "#define float double\ntypedef float real;",
        '#ifdef A\n#include "real.h"\n#else\ntypedef float real;\n#endif',
    ],
)
def test_an_alias_that_the_preprocessor_decides_is_left_unresolved(source):
    assert typedefs(source) == {}
