"""PyTorch and CuPy taking turns on one GPU: a step's time, and memory as the driver counts it."""

import importlib.util
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from cuda.bindings import driver

from harness import Row, from_figures

USUAL = "each library's own pool"
PEERS = {
    USUAL: ("own", ""),
    "the same with expandable segments": ("own", "expandable_segments:True"),
    "RMM under both": ("rmm", ""),
    "the driver's asynchronous pool under both": ("async", "backend:cudaMallocAsync"),
}
OURS = {"cuda": ("ours:cuda", ""), "opencl": ("ours:opencl", "")}
NEEDS = {"rmm": "rmm", "ours:opencl": "pyopencl"}
IDLE_SECONDS = 5
SEED = int(os.environ.get("GPU_JOB_SEED", "0"))


def start(name: str, setting: str) -> subprocess.Popen:
    """It imports its libraries, and then waits with CUDA untouched."""
    command = [sys.executable, Path(__file__).with_name("gpu_job.py"), name, str(SEED)]
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": setting}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes)


def used_bytes() -> int:
    _, free, total = driver.cuMemGetInfo()
    return total - free


def measure(job: subprocess.Popen) -> dict:
    with job:
        print(file=job.stdin)
        job.stdout.readline()
        peak = before = used_bytes()
        print(file=job.stdin)
        while not select.select([job.stdout], [], [], 0.005)[0]:
            peak = max(peak, used_bytes())
        figures = json.loads(job.stdout.readline())
        time.sleep(IDLE_SECONDS)
        return {**figures, "peak": peak - before, "idle": used_bytes() - before}


def run() -> Iterator[Row | str]:
    try:
        has_gpu = not driver.cuInit(0)[0]
    except RuntimeError:
        has_gpu = False
    if not has_gpu or not all(map(importlib.util.find_spec, ["torch", "cupy"])):
        yield "This needs an NVIDIA GPU, PyTorch and CuPy."
        return
    device = driver.cuDeviceGet(0)[1]
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(device)[1])
    jobs = {}
    for label, (name, setting) in {**PEERS, **OURS}.items():
        if importlib.util.find_spec(NEEDS.get(name, "torch")):
            jobs[label] = start(name, setting)
        else:
            yield f"{NEEDS[name]} is not installed."
    results = {label: measure(job) for label, job in jobs.items()}
    for backend in filter(results.get, OURS):
        for work, key, unit in [
            ("a step", "seconds", "s"),
            ("peak memory", "peak", "B"),
            (f"after {IDLE_SECONDS} s idle", "idle", "B"),
        ]:
            peers = {label: results[label][key] for label in PEERS if label in results}
            ours, usual = results[backend][key], peers.pop(USUAL)
            yield from_figures(f"{work}, `{backend}`", USUAL, ours, usual, tuned=peers, unit=unit)
    gpu = driver.cuDeviceGetName(64, device)[1].partition(b"\0")[0].decode()
    live = results["cuda"]["peak_bytes"] / 2**30
    yield f"On {gpu}, with {live:.1f} GiB live at the peak."
    yield "Milliseconds, then GiB at the peak and idle:"
    for label, each in results.items():
        calls = f", {each['upstream_allocations']} plugin calls" if label in OURS else ""
        sizes = f"{each['peak'] / 2**30:.1f}, {each['idle'] / 2**30:.1f}"
        yield f"{label}: {each['seconds'] * 1e3:.1f}, {sizes}{calls}."
