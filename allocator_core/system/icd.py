"""Which drivers OpenCL's loader would load, found without loading any."""

import os
import sys
from pathlib import Path


def _vendors_folder() -> Path:
    conda = Path(sys.prefix, "etc/OpenCL/vendors")
    default = conda if conda.is_dir() else "/etc/OpenCL/vendors"
    return Path(os.environ.get("OPENCL_VENDOR_PATH") or default)


def drivers() -> list[str]:
    """Read OCL_ICD_VENDORS as the loader does: a folder, an `.icd` file or a library."""
    setting = os.environ.get("OCL_ICD_VENDORS", "")
    if not setting or os.path.isdir(setting):
        return drivers_in(Path(setting or _vendors_folder()))
    if setting.endswith(".icd"):
        return _named_in(_vendors_folder() / setting) or _named_in(Path(setting))
    return [setting]


def drivers_in(folder: Path) -> list[str]:
    return [driver for file in sorted(folder.glob("*.icd")) for driver in _named_in(file)]


def _named_in(icd_file: Path) -> list[str]:
    try:
        return icd_file.read_text().splitlines()[:1]
    except (OSError, ValueError):  # The loader skips such a file too.
        return []


def is_pocl(library: str) -> bool:
    return "libpocl" in library
