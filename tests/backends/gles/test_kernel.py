import numpy as np
import pytest

import allocator_core as ac
from support import KERNELS, kernel, read, write

RESULT = "layout(std430, binding = 0) buffer Result { uint result[]; };"


def shader(declarations, body, group="local_size_x = 1"):
    return f"#version 310 es\nlayout({group}) in;\n{declarations}\nvoid main() {{ {body} }}"


def launch(gles, source, words, *arguments, size=1):
    region = gles.allocate(4 * words)
    write(region, 0)
    gles.kernel(source, "main")(size, region, *arguments)
    return read(region).tolist()


def test_a_build_failure_has_the_log_with_the_callers_line_numbers(gles):
    with pytest.raises(ac.KernelError, match=r"(?s)[:(]6[()].*misspelt"):
        gles.kernel("\n/* two\nlines */ " + shader("", "misspelt = 1;"), "main")


@pytest.mark.parametrize(
    ("source", "name", "error", "cause"),
    [
        (KERNELS["opencl"]["fill"], "fill", ac.KernelError, "GLSL"),
        (shader("", ""), "other", ac.KernelError, "void other"),
        (b"#version 310 es", "main", TypeError, "string"),
        ("#version 310 es\nvoid main() {}", "main", ac.KernelError, "failed to build"),
        (
            shader(RESULT + "uniform U { uint u; };", "result[0] = u;"),
            "main",
            ac.KernelError,
            "'u'",
        ),
        (
            shader(f"{RESULT}\n#define U uniform uint\nU u;", "result[0] = u;"),
            "main",
            ac.KernelError,
            "macro",
        ),
    ],
)
def test_a_source_that_cannot_run_is_refused(gles, source, name, error, cause):
    with pytest.raises(error, match=cause):
        gles.kernel(source, name)


def test_a_source_as_editors_save_it(gles):
    source = "\ufeff// Größe\n\n  " + shader(RESULT, "result[0] = 5u;")
    assert launch(gles, source.replace("\n", "\r\n"), 1) == [5]


def test_the_global_size_is_in_work_items(gles):
    body = "result[gl_GlobalInvocationID.y * 8u + gl_GlobalInvocationID.x] += 1u;"
    source = shader(RESULT, body, "local_size_x = 4, local_size_y = 2")
    assert launch(gles, source, 40, size=(8, 4)) == [1] * 32 + [0] * 8
    assert launch(gles, source, 2, size=(0, 4)) == [0, 0]
    count, region = gles.kernel(source), gles.allocate(160)
    count((8, 4), region, local_size=(4, 2))
    for size in (8, (6, 2), (8, 3)):
        with pytest.raises(ValueError, match=r"group size \(4, 2, 1\)"):
            count(size, region)
    with pytest.raises(ValueError, match="fixes its group size"):
        count((8, 4), region, local_size=(2, 2))
    with pytest.raises(ValueError, match=r"2\*\*32"):
        count((1 << 33, 2), region)


@pytest.mark.parametrize("axis", "xyz")
def test_more_groups_than_the_device_allows(gles, axis):
    groups = 2 * 65535 + 3
    source = shader(
        RESULT + "uniform uint extra;",
        f"result[gl_GlobalInvocationID.{axis}] += "
        f"gl_WorkGroupID.{axis} + gl_NumWorkGroups.{axis} + extra;",
        f"local_size_{axis} = 2",
    ).replace("\n", "\n#if 1\n#extension GL_OES_shader_image_atomic : enable\n#endif\n", 1)
    size = [2 * groups if each == axis else 1 for each in "xyz"]
    expected = np.arange(2 * groups) // 2 + groups + 7
    assert np.array_equal(launch(gles, source, 2 * groups, 7, size=size), expected)


def test_a_region_beyond_the_largest_block_is_refused(gles, monkeypatch):
    monkeypatch.setattr(gles._context, "largest_block", 1024)
    region = gles.allocate(2048)
    with pytest.raises(ValueError, match=r"at most 1\.0 KiB.*subregions"):
        kernel(gles, "fill")(512, region, 1)
    kernel(gles, "fill")(256, region.subregion(1024, 1024), 1)
    assert set(read(region)[256:]) == {1}


def test_regions_go_by_binding_whether_used_or_not(gles):
    source = shader(
        """layout(std430, binding = 3) buffer Last { uint last[]; };
        layout(std430, binding = 2) buffer Unused { uint unused[]; };
        layout(std430, binding = 0) buffer First { uint first[]; };""",
        "first[0] = 1u; last[0] = 3u;",
    )
    regions = [gles.allocate(4) for _ in range(3)]
    write(regions[1], 0)
    gles.kernel(source)(1, *regions)
    assert [read(region)[0] for region in regions] == [1, 0, 3]
    with pytest.raises(TypeError, match="takes 3 regions"):
        gles.kernel(source)(1, *regions[:2])


@pytest.mark.parametrize(
    ("uniforms", "arguments"),
    [
        ("uniform uint z; uniform uint m, a;", (1, 2, 3)),
        ("uniform uint z, idle; /* uniform uint no; */ uniform highp uint m, a;", (1, 9, 2, 3)),
        ("uniform uint z, m;\n#if 0\nuniform uint no;\n#endif\nuniform uint a;", (1, 2, 3)),
        (
            "layout(location = 7) uniform uint a; layout(location = 0) uniform uint z;"
            "layout(location = 3) uniform uint m; layout(location = 1) uniform uint idle;",
            (1, 9, 2, 3),
        ),
    ],
)
def test_numbers_go_by_declaration_or_location(gles, uniforms, arguments):
    source = shader(RESULT + uniforms, "result[2] = a; result[1] = m; result[0] = z;")
    assert launch(gles, source, 3, *arguments) == [1, 2, 3]


@pytest.mark.parametrize(
    ("declaration", "expression", "value", "expected"),
    [
        ("float u", "u * 4.0", 2, 8),
        ("int u", "-u", np.int64(-3), 3),
        ("uint u", "u", 2**32 - 1, 2**32 - 1),
        ("bool u", "u", np.True_, 1),
        ("ivec3 u", "u.z", (1, 2, 3), 3),
        ("mat2x3 u", "u[1][0]", np.arange(6.0), 3),
        ("uvec2 u[3]", "u[1].y", range(6), 3),
    ],
)
def test_a_number_is_converted_by_its_uniform(gles, declaration, expression, value, expected):
    source = shader(f"{RESULT} uniform {declaration};", f"result[0] = uint({expression});")
    assert launch(gles, source, 1, value) == [expected]


def test_uniforms_whose_order_an_if_decides_are_refused(gles):
    uniforms = "\n#if 0\nuniform uint b;\n#endif\nuniform uint a;\n#if 1\nuniform uint b;\n#endif\n"
    with pytest.raises(ac.KernelError, match="order of the uniforms"):
        launch(gles, shader(RESULT + uniforms, "result[0] = a - b;"), 1, 2, 1)


def test_wrong_arguments_name_the_parameter(gles):
    fill, region = kernel(gles, "fill"), gles.allocate(4)
    with pytest.raises(TypeError, match=r"buffer Out \(binding 0\), uniform uint value.*2 and 0"):
        fill(1, region, region)
    with pytest.raises(TypeError, match="uint value takes a whole number, not float"):
        fill(1, region, 1.5)
    with pytest.raises(ValueError, match="out of range for uniform uint value"):
        fill(1, region, -1)


INVERT = shader(RESULT, "for (int i = 0; i < result.length(); i++) result[i] = ~result[i];")


@pytest.mark.parametrize(("offset", "size"), [(0, 1001), (0, 6), (256, 1), (3, 7), (995, 6)])
def test_bytes_that_fill_no_word_are_written_and_their_neighbours_are_not(gles, offset, size):
    region, expected = gles.allocate(1001), np.zeros(1001, np.uint8)
    with region.map("discard") as data:
        data[:] = 0
    gles.kernel(INVERT)(1, region.subregion(offset, size))
    expected[offset : offset + size] = 255
    with region.map("r") as data:
        assert np.array_equal(data, expected)


def test_interleaved_misaligned_arguments_keep_both_writes(gles):
    source = shader(
        RESULT + "layout(std430, binding = 1) buffer Other { uint other[]; };",
        "result[0] = result[2] = 0x01010101u; other[0] = other[2] = 0x02020202u;",
    )
    region = gles.allocate(20)
    write(region, 0)
    gles.kernel(source)(1, region.subregion(1, 12), region.subregion(5, 12))
    with region.map("r") as data:
        assert data.tolist() == [0, *[1, 1, 1, 1, 2, 2, 2, 2] * 2, 0, 0, 0]


def test_a_conditional_readonly_does_not_lose_writes(gles):
    block = "layout(std430, binding = 0)\n#if 0\nreadonly\n#endif\nbuffer R { uint result[]; };"
    assert launch(gles, shader(block, "result[0] = 4u;"), 1) == [4]


def test_launches_see_each_others_writes(gles):
    first, second, add = gles.allocate(4096), gles.allocate(4096), kernel(gles, "add")
    write(first, 0)
    for _ in range(100):
        add(1024, first, second, 1)
        first, second = second, first
    assert set(read(first)) == {100}


def block(members):
    pair = "struct Pair { float a; vec2 b; };"
    return f"{pair}\nlayout(std430, binding = 0) buffer B {{ {members} }};"


@pytest.mark.parametrize(
    ("members", "accepted", "refused"),
    [
        ("float v[];", ["f4"], ["f8", "f2", "i4", "u1"]),
        ("highp vec4 v[];", ["f4", "c8"], ["f8", "u4"]),
        ("mat2 v[];", ["f4"], ["f8"]),
        ("uint v[];", ["u4", "i4"], ["u1", "u2", "i8"]),
        ("ivec2 v[];", ["i4", "u4"], ["f4", "i8"]),
        ("\n#define REAL float\nREAL v[];", ["f4"], ["f8"]),
        ("Pair v[];", ["f4"], ["f8"]),
        ("uint count; float v[];", ["u1", "f8"], []),
    ],
)
def test_a_tensor_must_have_its_blocks_type(open_backend, members, accepted, refused):
    backend = open_backend("gles")
    body = "v[0] = v[1];" + "count++;" * ("count" in members)
    copy = backend.kernel(shader(block(members), body))
    for dtype in accepted:
        copy(1, backend.tensor(64, dtype))
    for dtype in refused:
        tensor = backend.tensor(64, dtype)
        with pytest.raises(TypeError, match=rf"buffer B .*32 elements.* {np.dtype(dtype)}\."):
            copy(1, tensor)
        copy(1, tensor.region)
    backend.finish()


def test_an_empty_tensor_has_length_0_and_touching_it_harms_nothing(gles, intercept):
    source = shader(
        RESULT + "layout(std430, binding = 1) buffer Found { uint found[]; };",
        "result[0] = uint(found.length()); found[gl_GlobalInvocationID.x] = 9u;",
    )
    earlier, bound = gles.allocate(256), []
    assert launch(gles, source, 1, earlier) == [64]
    write(earlier, 1)
    intercept("glBindBufferRange", lambda real, *call: bound.append(call[2]) or real(*call))
    assert launch(gles, source, 1, gles.tensor((0, 4), np.uint32), size=64) == [0]
    assert set(read(earlier)) == {1}
    assert len(bound) == 2
    assert all(bound)
