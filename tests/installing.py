"""Installs plugins into folders, and runs new processes that see them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMAND = Path(sys.executable).with_name("allocator-core")

_PAGES = """
import mmap
import allocator_core as ac

class Pages(ac.ICustomAllocator):
    def allocate(self, size, alignment):
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    def free(self, handle):
        handle.close()
    def GetMemorySourceType(self):
        return ac.MemorySource.Malloc
"""


def install_plugin(site, distribution, source):
    """Lay out a distribution as pip does. Its module starts with `ac` and an allocator, `Pages`."""
    module = distribution.replace("-", "_")
    (site / f"{module}.py").write_text(_PAGES + textwrap.dedent(source))
    info = site / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[allocator_core]\nplugin = {module}\n")
    return info


def offering(answer):
    """Return the source of a hook that answers with the given expression."""
    return f"\n@ac.hookimpl\ndef allocator_core_allocators():\n    return {answer}\n"


def without_drivers(folder):
    """Return the environment variables of a machine with no OpenCL or EGL driver."""
    (folder / "vendors").mkdir(exist_ok=True)
    return {
        "OCL_ICD_VENDORS": folder / "vendors",
        "OCL_ICD_FILENAMES": "",
        "PYOPENCL_CTX": "",
        "__EGL_VENDOR_LIBRARY_FILENAMES": os.devnull,
        "XDG_DATA_HOME": folder / "user data",
    }


def environment(**variables):
    """Return this process's environment with changes. An empty value removes a variable."""
    if variables.get("PYTHONPATH") and os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = f"{variables['PYTHONPATH']}:{os.environ['PYTHONPATH']}"
    return {name: str(value) for name, value in (os.environ | variables).items() if value}


def run(*command, cwd=None, timeout=280, **variables):
    variables = environment(**variables)
    return subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=timeout
    )


def output_of(source, **variables):
    """Run a script that must succeed, and return what it printed."""
    done = run(sys.executable, "-c", textwrap.dedent(source), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
