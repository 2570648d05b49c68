"""The CPU time that an NV12 frame costs from a GStreamer source to a reader in another process."""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import tempfile
import threading
import types
from multiprocessing import shared_memory
from pathlib import Path

import allocator_core as ac
from harness import from_samples

SPAWN = multiprocessing.get_context("spawn")
SIZES = {"1080p": (1920, 1080), "4K": (3840, 2160)}
ROUNDS, ROUND_FRAMES = 11, 100


def serve(stage, job, link, is_last):
    """Run a stage. The last one reports each round's end, and all answer with their CPU time."""
    import video_stages

    def answer():
        while link.recv():
            link.send(video_stages.cpu_seconds())

    steps = getattr(video_stages, stage)(job)
    next(steps)
    link.send("ready")
    threading.Thread(target=answer, daemon=True).start()
    for count, _ in enumerate(steps, 1):
        if is_last:
            job.count.value = count
            if not count % ROUND_FRAMES:
                job.round_over.release()


@contextlib.contextmanager
def running(stages, width, height):
    """Yields a function that runs a round, and gives each stage's CPU seconds for a frame."""
    from video_stages import SLOTS

    def ask():
        for link in links:
            link.send(True)
        return job.count.value, [link.recv() for link in links]

    def send_all(number):
        for process in processes:
            os.kill(process.pid, number)

    def wait_for_round():
        if not job.round_over.acquire(timeout=60):
            raise TimeoutError(f"no frames came through {stages}")

    def measure():
        send_all(signal.SIGCONT)
        wait_for_round()  # which also warms the caches
        first, before = ask()
        wait_for_round()
        last, after = ask()
        send_all(signal.SIGSTOP)
        return [(end - start) / (last - first) for start, end in zip(before, after, strict=True)]

    size, processes, links = width * height * 3 // 2, [], []
    block = shared_memory.SharedMemory(create=True, size=SLOTS * size)
    with tempfile.TemporaryDirectory() as folder:
        job = types.SimpleNamespace(width=width, height=height, size=size, folder=folder)
        job.empty, job.full, job.round_over = (SPAWN.Semaphore(n) for n in (SLOTS, 0, 0))
        job.shared_memory, job.count = block.name, SPAWN.RawValue("q")
        try:
            for stage in stages:
                ours, theirs = SPAWN.Pipe()
                process = SPAWN.Process(
                    target=serve, args=(stage, job, theirs, stage == stages[-1])
                )
                process.start()
                theirs.close()
                processes.append(process)
                links.append(ours)
                ours.recv()
            wait_for_round()
            send_all(signal.SIGSTOP)
            yield measure
        finally:
            for process in reversed(processes):
                process.kill()
                process.join()
            block.unlink()
            for segment in Path("/dev/shm").glob(f"{Path(folder).name}*"):  # iceoryx2's
                segment.unlink()


def take_turns(ways, size):
    """For each way, the rounds' figures."""
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(running(each, *size)) for name, each in ways.items()}
        rounds = [{name: measure() for name, measure in sides.items()} for _ in range(ROUNDS)]
    return {name: [figures[name] for figures in rounds] for name in ways}


def to_a_reader(name):
    from video_stages import Gst

    usual = "`appsink`, a copy into `shared_memory`"
    ways = {"ours": ["publish", "receive"], usual: ["copy_to_shared_memory", "read_shared_memory"]}
    if importlib.util.find_spec("iceoryx2"):
        ways["`appsink`, a copy into iceoryx2"] = ["copy_to_iceoryx", "read_iceoryx"]
    if Gst.ElementFactory.find("unixfdsink"):
        ways["`unixfdsink`"] = ["send_descriptors", "receive_descriptors"]
    figures = {way: list(map(sum, rounds)) for way, rounds in take_turns(ways, SIZES[name]).items()}
    ours = figures.pop("ours")
    yield f"{Gst.version_string()}. CPU time of both processes, less the source's own thread."
    for way, theirs in figures.items():
        yield from_samples(f"{name} NV12 to a reader", way, ours, theirs)


def through_a_relay():
    ways = {way: ["publish", way, "receive_relayed"] for way in ("relay", "relay_by_copy")}
    for name, size in SIZES.items():
        ours, theirs = ([each[1] for each in rounds] for rounds in take_turns(ways, size).values())
        yield from_samples(f"a relay's CPU time, {name}", "a copy", ours, theirs)


PARTS = {
    "1080p": lambda: to_a_reader("1080p"),
    "4K": lambda: to_a_reader("4K"),
    "relay": through_a_relay,
}


def run():
    try:
        for part in PARTS.values():
            yield from part()
    except ac.BackendUnavailableError as error:
        yield f"Stopped here: {error}"
