"""ResNet-18 on inputs of mixed sizes: `open_session` against ONNX Runtime's own arena."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import mallocs
from harness import Row, compare_measured, from_figures

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

SIZES = [(1, 224, 224), (4, 224, 224), (1, 480, 640), (2, 320, 320), (1, 720, 1280), (8, 224, 224)]
ROUNDS = 4
IDLE_SECONDS = 4.5  # Memory goes back within twice the default `cache_seconds`.
OURS, ARENA = "ours", "its arena"
UNPATTERNED, SHRINKING = "its arena without patterns", "its arena, shrunk after each run"
NO_ARENA = "no arena or patterns"


class Model:
    def __init__(self, side: str, path: str) -> None:
        options, self._run_options = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = side in (OURS, ARENA)
        options.enable_cpu_mem_arena = side != NO_ARENA
        if side == SHRINKING:
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        if side == OURS:  # The peers never import our package, so that it counts against us.
            import allocator_core as ac
            from allocator_core.interop.onnxruntime import open_session

            self._session = open_session(path, ac.open_backend("host"), options)
        else:
            self._session = onnxruntime.InferenceSession(path, options)

    def infer(self, images: np.ndarray) -> np.ndarray:
        return self._session.run(None, {"images": images}, self._run_options)[0]

    def time(self, inputs: list[np.ndarray]) -> float:
        start = time.perf_counter()
        for images in inputs:
            self.infer(images)
        return time.perf_counter() - start


def batches() -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for count, height, width in SIZES:
        yield random.random((count, 3, height, width), np.float32)


@contextlib.contextmanager
def saved_model() -> Iterator[str]:
    from resnet import resnet18

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.onnx")
        path.write_bytes(resnet18().SerializeToString())
        yield str(path)


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def time_rows() -> Iterator[Row | str]:
    yield f"ONNX Runtime {onnxruntime.__version__}, with one compute thread."
    yield f"A pass has {len(SIZES)} inputs, from 224x224 to 720x1280, in batches of 1 to 8."
    with saved_model() as path:
        ours, arena = Model(OURS, path), Model(ARENA, path)
    inputs = list(batches())
    for images in inputs:
        assert np.array_equal(ours.infer(images), arena.infer(images))
    yield "The outputs are the same, bit for bit."
    mine, theirs = (functools.partial(model.time, inputs) for model in (ours, arena))
    yield compare_measured("ResNet-18: a pass", mine, ARENA, theirs, rounds=ROUNDS)
    with busy_thread():
        row = compare_measured(
            "ResNet-18: a pass beside a busy Python thread", mine, ARENA, theirs, rounds=ROUNDS
        )
    yield row


def measure_memory(side: str, path: str) -> dict[str, int]:
    model = Model(side, path)
    for _ in range(2):  # The arena uses a size's pattern from its second run.
        for images in batches():
            model.infer(images)
    time.sleep(IDLE_SECONDS)
    return {"peak": mallocs.peak_resident_bytes(), "idle": mallocs.resident_bytes()}


def memory_rows() -> Iterator[Row | str]:
    yield "Memory is the whole of a fresh process, which loads the model and makes two passes."
    with saved_model() as path:
        processes = {
            side: subprocess.Popen([sys.executable, __file__, side, path], stdout=subprocess.PIPE)
            for side in (OURS, ARENA, UNPATTERNED, SHRINKING, NO_ARENA)
        }
        figures = {side: json.loads(each.communicate()[0]) for side, each in processes.items()}
    for key, work in ("peak", "peak memory"), ("idle", f"memory after {IDLE_SECONDS} s idle"):
        sides = {side: each[key] for side, each in figures.items()}
        ours, arena = sides.pop(OURS), sides.pop(ARENA)
        yield from_figures(f"ResNet-18: {work}", ARENA, ours, arena, tuned=sides)


PARTS = {"time": time_rows, "memory": memory_rows}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()


if __name__ == "__main__":
    print(json.dumps(measure_memory(*sys.argv[1:])))
