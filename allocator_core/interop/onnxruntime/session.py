"""An `InferenceSession` on a backend's memory."""

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime

from allocator_core.backends.base import Backend
from allocator_core.errors import AllocatorError, format_bytes
from allocator_core.interop.onnxruntime import weights
from allocator_core.interop.onnxruntime.api import Api
from allocator_core.interop.onnxruntime.callbacks import Allocator
from allocator_core.interop.onnxruntime.calls import Call, Refusals
from allocator_core.system import lifecycle

_USE_ENV_ALLOCATORS = "session.use_env_allocators"

_api = functools.cache(Api)
_allocators: weakref.WeakKeyDictionary[Backend, tuple[int, Refusals]] = weakref.WeakKeyDictionary()
_loading = threading.RLock()
"""Guards the runtime's one place for an allocator, and the options that a load overrides."""


def open_session(
    model: str | os.PathLike[str] | bytes,
    backend: Backend,
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """A session whose weights, intermediate tensors and results come from `backend`.

    `model` is a path or a file's bytes. Exhaustion raises `OutOfMemoryError`, here or in a run.
    The session and its results outlive the backend.
    """
    if not isinstance(model, str | os.PathLike | bytes):
        raise TypeError(f"model must be a path or bytes, not {type(model).__name__}")
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
    if options is None:
        options = onnxruntime.SessionOptions()
    elif not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"options must be an onnxruntime.SessionOptions, not {options!r}")
    return Session(model if isinstance(model, bytes) else os.fsdecode(model), backend, options)


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Each way to load or run is the runtime's own, and raises the pool's errors."""

    def __init__(
        self, model: weights.Model, backend: Backend, options: onnxruntime.SessionOptions
    ) -> None:
        self._model, self._backend, self._options = model, backend, options
        self.set_providers()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Load the model again. The runtime's own method would leave the backend."""
        options = self._options
        choices = {"providers": providers, "provider_options": provider_options}

        def load_plainly() -> None:
            with Call(self._refusals, None):
                onnxruntime.InferenceSession(self._model, options, **choices, enable_fallback=0)

        def load(model: weights.Model) -> None:
            # A pattern puts all intermediates in one block, which may not fit where they would.
            unpatterned = weights.overridden(options, enable_mem_pattern=False)
            with unpatterned, _registered(allocator), Call(self._refusals, None):
                super(Session, self).__init__(model, options, **choices, enable_fallback=0)

        with _loading:
            allocator, self._refusals = _allocator_of(self._backend)
            if weights.config_entry(options, _USE_ENV_ALLOCATORS) != "1":
                options.add_session_config_entry(_USE_ENV_ALLOCATORS, "1")
            obstacle = None
            try:
                if weights.is_in_ort_format(self._model) or (
                    obstacle := self._load_converted(load_plainly, load)
                ):
                    load(self._model)
            finally:
                weights.trim_libc()
        if obstacle:
            message = f"only the weights that ONNX Runtime repacks are on the backend: {obstacle}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _load_converted(
        self, load_plainly: Callable[[], None], load: Callable[[str], None]
    ) -> str | None:
        """Load by way of the ORT format, or else say why not."""
        if weights.stored_bytes(self._model, self._options) > weights.LARGEST_MODEL:
            return f"the model has over {format_bytes(weights.LARGEST_MODEL)}."
        if self._options.optimized_model_filepath:
            load_plainly()  # It writes the caller's file.
        try:
            with weights.in_ort_format(self._options, load_plainly) as path:
                load(path)
        except (AllocatorError, MemoryError):
            raise
        except Exception as error:
            return f"the model can't pass through a temporary file in ORT format ({error})"
        return None

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        options = run_options or onnxruntime.RunOptions()
        with Call(self._refusals, options):
            return super().run(output_names, input_feed, options)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        options = run_options or onnxruntime.RunOptions()
        with Call(self._refusals, options):
            return super().run_with_ort_values(output_names, input_dict_ort_values, options)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        options = run_options or onnxruntime.RunOptions()
        if run_options is None:
            # This is the default. The runtime would find that out by way of a slow C++ exception.
            options.add_run_config_entry("gpu_graph_id", "0")
        with Call(self._refusals, options):
            super().run_with_iobinding(iobinding, options)

    def run_with_ortvaluevector(self, run_options: Any, *values: Any, **named: Any) -> None:
        with Call(self._refusals, run_options):
            super().run_with_ortvaluevector(run_options, *values, **named)

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        options = run_options or onnxruntime.RunOptions()
        feed = dict(input_feed)  # Older runtimes read its arrays without keeping them.
        call = Call(self._refusals, options, is_async=True)

        def report(results: list[Any], user_data: Any, error: str) -> None:
            reason = call.end()
            feed.clear()
            if not isinstance(reason, SystemExit):
                callback([] if reason else results, user_data, str(reason or error))

        try:
            super().run_async(output_names, feed.copy(), report, user_data, options)
        except Exception:
            call.end()
            raise


def _allocator_of(backend: Backend) -> tuple[int, Refusals]:
    backend._pool.prepare()
    if backend not in _allocators:
        refusals = Refusals(backend.allocator_name)
        allocator = Allocator(backend, _api().memory_info.value or 0, refusals)
        _allocators[backend] = allocator.address, refusals
    return _allocators[backend]


@contextlib.contextmanager
def _registered(allocator: int) -> Iterator[None]:
    """A session keeps the allocator that it was loaded under, so each backend can have a turn."""
    try:
        _api().register(allocator)
        yield
    finally:
        _api().unregister()


def _renew_lock() -> None:
    global _loading
    _loading = threading.RLock()


lifecycle.at_fork(in_child=_renew_lock)
