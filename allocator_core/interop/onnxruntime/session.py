"""An `InferenceSession` on a backend's memory."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable

import onnxruntime
from onnxruntime import RunOptions

from allocator_core.backends.base import Backend
from allocator_core.errors import BackendUnavailableError
from allocator_core.interop.onnxruntime.api import Api
from allocator_core.interop.onnxruntime.callbacks import Allocator
from allocator_core.interop.onnxruntime.calls import Call, Refusals
from allocator_core.system import c_heap, lifecycle
from allocator_core.system.interrupts import uninterrupted

_USE_ENV_ALLOCATORS = "session.use_env_allocators"
_SHRINK_ARENAS = "memory.enable_memory_arena_shrinkage"

_api = functools.cache(Api)
_allocators = weakref.WeakKeyDictionary[Backend, tuple[Allocator, Refusals]]()
_trimming_options = weakref.WeakSet[RunOptions]()
_load_lock = threading.RLock()
"""Guards the runtime's one place for an allocator, and the options that a load overrides."""


def open_session(
    model: str | os.PathLike[str] | bytes,
    backend: Backend,
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """A session whose intermediate tensors, results and repacked weights come from `backend`.

    `model` is a path or a file's bytes. Exhaustion raises `OutOfMemoryError`, here or in a run.
    The session and its results outlive the backend. An `.ort` model has all its weights there.
    """
    if not isinstance(model, str | os.PathLike | bytes):
        raise TypeError(f"model must be a path or bytes, not {type(model).__name__}")
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
    if options is None:
        options = onnxruntime.SessionOptions()
    elif not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"options must be an onnxruntime.SessionOptions, not {options!r}")
    if not isinstance(model, bytes):
        model = os.fsdecode(model)
        os.stat(model)  # The runtime's own error for a missing file is no `OSError`.
    return Session(model, backend, options)


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Each way to load or run is the runtime's own, and raises the pool's errors."""

    def __init__(
        self, model: str | bytes, backend: Backend, options: onnxruntime.SessionOptions
    ) -> None:
        self._backend, self._options = backend, options
        self._load(functools.partial(super().__init__, model, options, enable_fallback=0))

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        self._load(functools.partial(super().set_providers, providers, provider_options))

    def _load(self, load: Callable[[], object]) -> None:
        """A session keeps the allocator that it was loaded under, so each backend has a turn.

        From Python 3.12, a `contextmanager` would keep a failed load's weights in a cycle.
        """
        options = self._options  # Python can't copy them.
        with _load_lock, contextlib.ExitStack() as afterwards:
            allocator, self._refusals = _allocator_of(self._backend)
            if _entry(options.get_session_config_entry, _USE_ENV_ALLOCATORS) != "1":
                options.add_session_config_entry(_USE_ENV_ALLOCATORS, "1")
            afterwards.callback(c_heap.trim)  # The parser leaves the model's size in free lists.
            # A pattern puts all intermediates in one block, which may not fit where they would.
            afterwards.callback(setattr, options, "enable_mem_pattern", options.enable_mem_pattern)
            options.enable_mem_pattern = False
            afterwards.callback(_api().unregister)
            afterwards.callback(allocator.set_loading, False)
            allocator.set_loading(True)
            _api().register(allocator.address)
            with Call(self._refusals, None):
                load()

    def _call(self, options: RunOptions | None, is_async: bool = False) -> Call:
        """The runtime refuses to shrink a CPU allocator that isn't its arena, so we trim."""
        if options is None:
            return Call(self._refusals, RunOptions(), is_async)
        arenas = _entry(options.get_run_config_entry, _SHRINK_ARENAS).split(";")
        others = [arena for arena in arenas if arena not in ("cpu", "cpu:0")]
        if others == arenas:
            trim = self._trim if options in _trimming_options else None
            return Call(self._refusals, options, is_async, trim)
        # Python can't list the options' adapters or other providers' entries, to copy them.
        if self.get_overridable_initializers() or self.get_providers() != ["CPUExecutionProvider"]:
            _trimming_options.add(ours := options)
        else:
            ours = RunOptions()
            for name, attribute in vars(RunOptions).items():
                if isinstance(attribute, property):
                    setattr(ours, name, getattr(options, name))
        ours.add_run_config_entry(_SHRINK_ARENAS, ";".join(others))
        call = Call(self._refusals, ours, is_async, self._trim)
        if ours is not options:
            call.follow(options)
        return call

    def _trim(self) -> None:
        with contextlib.suppress(BackendUnavailableError):  # A session outlives its backend.
            self._backend.trim()

    def run(
        self, output_names: object, input_feed: object, run_options: RunOptions = None
    ) -> object:
        with self._call(run_options) as options:
            return super().run(output_names, input_feed, options)

    def run_with_ort_values(
        self, output_names: object, input_dict_ort_values: object, run_options: RunOptions = None
    ) -> object:
        with self._call(run_options) as options:
            return super().run_with_ort_values(output_names, input_dict_ort_values, options)

    def run_with_iobinding(self, iobinding: object, run_options: RunOptions = None) -> None:
        with self._call(run_options) as options:
            if run_options is None:
                # The default, which the runtime would find by way of a slow C++ exception.
                options.add_run_config_entry("gpu_graph_id", "0")
            super().run_with_iobinding(iobinding, options)

    def run_with_ortvaluevector(
        self, run_options: RunOptions, *values: object, **named: object
    ) -> None:
        with self._call(run_options) as options:
            super().run_with_ortvaluevector(options, *values, **named)

    def run_async(
        self,
        output_names: object,
        input_feed: dict[str, object],
        callback: Callable[[list[object], object, str], object],
        user_data: object,
        run_options: RunOptions = None,
    ) -> None:
        feed = dict(input_feed)  # Older runtimes read its arrays without keeping them.

        def report(results: list[object], user_data: object, error: str) -> None:
            reason = call.end()
            feed.clear()
            if not isinstance(reason, SystemExit):
                callback([] if reason else results, user_data, str(reason or error))

        with uninterrupted:  # The exit would wait for a call that never started.
            call = self._call(run_options, is_async=True)
            try:
                super().run_async(output_names, feed.copy(), report, user_data, call.options)
            except BaseException:
                call.end()
                raise


def _allocator_of(backend: Backend) -> tuple[Allocator, Refusals]:
    backend._pool.prepare()
    if backend not in _allocators:
        refusals = Refusals(backend.allocator_name)
        allocator = Allocator(backend, _api().memory_info.value or 0, refusals)
        _allocators[backend] = allocator, refusals
    return _allocators[backend]


def _entry(look_up: Callable[[str], str], key: str) -> str:
    try:
        return look_up(key)
    except RuntimeError:
        return ""


def _renew_lock() -> None:
    global _load_lock
    _load_lock = threading.RLock()


lifecycle.at_fork(in_child=_renew_lock)
