"""Runs a small residual network twice: with a tensor for each activation, then on a memory group.

Usage: grouped_network.py [ALLOCATOR]
"""

import sys

import numpy as np

import allocator_core as ac

SOURCE = """
kernel void dense_relu(global const float *x, global const float *w, global float *y, int inputs) {
    int output = get_global_id(0), row = get_global_id(1), outputs = get_global_size(0);
    float sum = 0;
    for (int i = 0; i < inputs; i++)
        sum += x[row * inputs + i] * w[i * outputs + output];
    y[row * outputs + output] = fmax(sum, 0.0f);
}

kernel void add(global const float *a, global const float *b, global float *y) {
    int i = get_global_id(0);
    y[i] = a[i] + b[i];
}
"""

BATCH = 32
# Each layer's width and the layers that it reads: one for a dense layer, two for a sum.
LAYERS = {
    "input": (64, []),
    "expand1": (256, ["input"]),
    "project1": (64, ["expand1"]),
    "sum1": (64, ["input", "project1"]),
    "expand2": (256, ["sum1"]),
    "project2": (64, ["expand2"]),
    "sum2": (64, ["sum1", "project2"]),
    "output": (10, ["sum2"]),
}


def separate_activations(backend):
    return {name: backend.tensor((BATCH, width), np.float32) for name, (width, _) in LAYERS.items()}


def grouped_activations(backend):
    last_read = {name: step for step, (_, reads) in enumerate(LAYERS.values()) for name in reads}
    group = backend.memory_group()
    for step, (name, (width, _)) in enumerate(LAYERS.items()):
        lifetime = step, last_read.get(name, step) + 1
        group.declare(name, (BATCH, width), np.float32, lifetime=lifetime)
    return group.allocate()


def randomise(tensor, random):
    with tensor.map("discard") as values:
        values[:] = random.normal(0, 0.2, tensor.shape)


def infer(backend, activations):
    dense_relu, add = backend.kernel(SOURCE, "dense_relu"), backend.kernel(SOURCE, "add")
    random = np.random.default_rng(0)
    for name, (width, reads) in LAYERS.items():
        inputs, output = [activations[read] for read in reads], activations[name]
        if not inputs:
            randomise(output, random)
        elif len(inputs) == 2:
            add((BATCH * width,), *inputs, output)
        else:
            depth = inputs[0].shape[1]
            weights = backend.tensor((depth, width), np.float32)
            randomise(weights, random)
            dense_relu((width, BATCH), inputs[0], weights, output, depth)
    with activations["output"].map("r") as scores:
        return scores.copy()


def main(allocator=None):
    results = []
    for label, allocate in ("separate", separate_activations), ("grouped", grouped_activations):
        with ac.open_backend("opencl", allocator) as backend:
            activations = allocate(backend)
            print(f"{label}: {backend.stats().live_bytes} bytes of activations")
            results.append(infer(backend, activations))
    np.testing.assert_array_equal(*results)
    print(f"the same {results[0].size} scores, with a mean of {results[0].mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
