"""Models on inputs of mixed sizes: `open_session` against ONNX Runtime's own arena."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import mallocs
from harness import Row, compare_measured, from_figures

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

SIZES = [(1, 224, 224), (4, 224, 224), (1, 480, 640), (2, 320, 320), (1, 720, 1280), (8, 224, 224)]
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = [40, 150, 25, 400, 90, 60]
RESNET, SPEECH = "ResNet-18", "Piper"
ROUNDS = 4
IDLE_SECONDS = 4.5  # Memory goes back within twice the default `cache_seconds`.
OURS, ARENA = "ours", "its arena"
UNPATTERNED, SHRINKING = "its arena without patterns", "its arena, shrunk after each run"
NO_ARENA = "no arena or patterns"

Feed = dict[str, np.ndarray]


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

    def infer(self, feed: Feed) -> np.ndarray:
        return self._session.run(None, feed, self._run_options)[0]

    def time(self, inputs: list[Feed]) -> float:
        start = time.perf_counter()
        for feed in inputs:
            self.infer(feed)
        return time.perf_counter() - start


def images() -> Iterator[Feed]:
    random = np.random.default_rng(0)
    for count, height, width in SIZES:
        yield {"images": random.random((count, 3, height, width), np.float32)}


def sentences() -> Iterator[Feed]:
    random, without_noise = np.random.default_rng(0), np.array([0, 1, 0], np.float32)
    for count in PHONEMES:
        phonemes = random.integers(14, 39, (1, count))
        yield {"input": phonemes, "input_lengths": np.array([count]), "scales": without_noise}


FEEDS = {RESNET: images, SPEECH: sentences}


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


def pass_rows(name: str, path: str) -> Iterator[Row | str]:
    ours, arena, inputs = Model(OURS, path), Model(ARENA, path), list(FEEDS[name]())
    for feed in inputs:
        assert np.array_equal(ours.infer(feed), arena.infer(feed))
    yield f"ONNX Runtime {onnxruntime.__version__}, with one compute thread."
    yield "The outputs are the same, bit for bit."
    mine, theirs = (functools.partial(model.time, inputs) for model in (ours, arena))
    yield compare_measured(f"{name}: a pass", mine, ARENA, theirs, rounds=ROUNDS)
    if name == RESNET:
        with busy_thread():
            work = f"{name}: a pass beside a busy Python thread"
            row = compare_measured(work, mine, ARENA, theirs, rounds=ROUNDS)
        yield row


def measure_memory(side: str, name: str, path: str) -> dict[str, int]:
    model = Model(side, path)
    figures = {"peak memory of the load": mallocs.peak_resident_bytes()}
    for _ in range(2):  # The arena uses a size's pattern from its second run.
        for feed in FEEDS[name]():
            model.infer(feed)
    time.sleep(IDLE_SECONDS)
    figures["peak memory"] = mallocs.peak_resident_bytes()
    figures[f"memory after {IDLE_SECONDS} s idle"] = mallocs.resident_bytes()
    return figures


def memory_rows(name: str, path: str) -> Iterator[Row | str]:
    yield "Memory is the whole of a fresh process, which loads the model and makes two passes."
    processes = {
        side: subprocess.Popen([sys.executable, __file__, side, name, path], stdout=subprocess.PIPE)
        for side in (OURS, ARENA, UNPATTERNED, SHRINKING, NO_ARENA)
    }
    figures = {side: json.loads(each.communicate()[0]) for side, each in processes.items()}
    for work in figures[OURS]:
        sides = {side: each[work] for side, each in figures.items()}
        ours, arena = sides.pop(OURS), sides.pop(ARENA)
        yield from_figures(f"{name}: {work}", ARENA, ours, arena, tuned=sides)


def on_resnet(rows: Callable[[str, str], Iterator[Row | str]]) -> Iterator[Row | str]:
    yield f"ResNet-18 gets {len(SIZES)} inputs, from 224x224 to 720x1280, in batches of 1 to 8."
    with saved_model() as path:
        yield from rows(RESNET, path)


def on_speech(rows: Callable[[str, str], Iterator[Row | str]]) -> Iterator[Row | str]:
    from huggingface_hub import hf_hub_download

    lengths = f"{min(PHONEMES)} to {max(PHONEMES)} phonemes"
    yield f"Piper's LJSpeech voice says {len(PHONEMES)} sentences of {lengths}."
    yield from rows(SPEECH, hf_hub_download(*VOICE))


PARTS = {
    "time": functools.partial(on_resnet, pass_rows),
    "memory": functools.partial(on_resnet, memory_rows),
    "speech-time": functools.partial(on_speech, pass_rows),
    "speech-memory": functools.partial(on_speech, memory_rows),
}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()


if __name__ == "__main__":
    print(json.dumps(measure_memory(*sys.argv[1:])))
