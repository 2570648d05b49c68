"""Compiles every module whose first line is a `# cython:` directive."""

import os
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

if sys.maxsize < 1 << 32:
    sys.exit("allocator-core needs a 64-bit Python, and this one is 32-bit.")

# The last, because one wide load of two counters that were stored apart stalls the processor.
FLAGS = ["-g0", "-fno-plt", "-fno-semantic-interposition", "-fno-tree-slp-vectorize"]

if "CFLAGS" not in os.environ:
    FLAGS.append("-O2")  # Python's own -O3 takes a third longer to compile.

extensions = [
    Extension(
        ".".join(path.with_suffix("").parts),
        [str(path)],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS,
    )
    for path in sorted(Path("allocator_core").rglob("*.py"))
    if path.read_bytes().startswith(b"# cython:")
]


def remove_stale_modules() -> None:
    """What an earlier build left in the checkout would hide a module that is now plain Python."""
    names = {extension.name for extension in extensions}
    for path in Path("allocator_core").rglob("*.so"):
        if ".".join([*path.parent.parts, path.name.partition(".")[0]]) not in names:
            path.unlink()


if __name__ == "__main__":  # Cython's worker processes may import this file.
    remove_stale_modules()
    cores = os.cpu_count()
    setup(
        ext_modules=cythonize(
            extensions,
            build_dir=f"build/cython/{sysconfig.get_config_var('SOABI')}",
            include_path=["."],
            nthreads=cores,
            # The modules that talk to a device say otherwise.
            compiler_directives={"freethreading_compatible": True},
        ),
        options={"build_ext": {"parallel": cores}},
    )
