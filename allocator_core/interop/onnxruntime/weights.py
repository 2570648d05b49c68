"""Gets a model into the form whose weights the runtime puts on its allocator.

From an ONNX file, the runtime keeps the weights where its parser and its optimiser left them, in
libc's memory. From its own ORT format, it copies each into the session's allocator.
"""

import contextlib
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import onnxruntime

from allocator_core.system import c_heap

# The format holds 2 GiB and doesn't check, and the optimiser may widen float16 weights.
LARGEST_MODEL = 1 << 30

_ORT_IDENTIFIER = b"ORTM"
# A `StringStringEntryProto` with this key, up to the length of its value, which names a file.
_EXTERNAL_FILE = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_ONLY_FATAL_ERRORS = 4

Model = str | bytes


def is_in_ort_format(model: Model) -> bool:
    if isinstance(model, bytes):
        return model[4:8] == _ORT_IDENTIFIER
    with open(model, "rb") as file:
        return file.read(8)[4:] == _ORT_IDENTIFIER


def stored_bytes(model: Model, options: onnxruntime.SessionOptions) -> int:
    """The size of an ONNX model, with its files of external data."""
    if isinstance(model, bytes):
        folder = config_entry(options, "session.model_external_initializers_file_folder_path")
        return len(model) + _external_bytes(model, Path(folder or "."))
    size = os.path.getsize(model)
    if not size:
        return 0
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return size + _external_bytes(contents, Path(model).parent)


def _external_bytes(contents: bytes | mmap.mmap, folder: Path) -> int:
    names = set()
    for match in _EXTERNAL_FILE.finditer(contents):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        names.add(os.fsdecode(contents[match.end() : match.end() + length]))
    return sum(os.path.getsize(folder / name) for name in names if os.path.isfile(folder / name))


def config_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


@contextlib.contextmanager
def overridden(options: onnxruntime.SessionOptions, **values: object) -> Iterator[None]:
    """Python can't copy session options, so the caller's are changed for a while."""
    before = {name: getattr(options, name) for name in values}
    try:
        for name, value in values.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)


@contextlib.contextmanager
def in_ort_format(options: onnxruntime.SessionOptions, load: Callable[[], object]) -> Iterator[str]:
    """A temporary file of the model as `load` optimises it under `options`."""
    with tempfile.TemporaryDirectory(prefix="allocator-core-") as folder:
        path = os.path.join(folder, "model.ort")
        # It would warn that the file suits only this machine.
        with overridden(
            options,
            optimized_model_filepath=path,
            log_severity_level=_ONLY_FATAL_ERRORS,
            enable_profiling=False,
        ):
            load()
        trim_libc()
        with overridden(options, optimized_model_filepath=""):
            yield path


def trim_libc() -> None:
    """Loading leaves two or three times the model's size in glibc's free lists."""
    c_heap.trim()
