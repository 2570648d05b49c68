import pytest

from allocator_core.backends.opencl.typedefs import typedefs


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
