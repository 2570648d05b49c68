"""Arm NN's custom-allocator sample: a fully connected layer with weight 1 turns 3 into 3."""

import mmap

import numpy as np

import allocator_core as ac

SOURCE = """
kernel void fully_connected(global const float *inputs, global const float *weights,
                            global float *outputs, uint width) {
    size_t neuron = get_global_id(0);
    float sum = 0;
    for (uint i = 0; i < width; i++) sum += inputs[i] * weights[neuron * width + i];
    outputs[neuron] = sum;
}
"""


class SampleAllocator(ac.ICustomAllocator):
    def allocate(self, size: int, alignment: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def free(self, handle: mmap.mmap) -> None:
        handle.close()

    def GetMemorySourceType(self) -> ac.MemorySource:
        return ac.MemorySource.Malloc


def infer(number: float, allocator: str | ac.ICustomAllocator) -> float:
    with ac.open_backend("opencl", allocator) as backend:
        inputs, weights, outputs = (backend.tensor((1, 1), np.float32) for _ in range(3))
        inputs.copy_from(np.float32([[number]]))
        weights.copy_from(np.float32([[1]]))
        backend.kernel(SOURCE, "fully_connected")(1, inputs, weights, outputs, 1)
        return outputs.numpy().item()


if __name__ == "__main__":
    print(f"3 gives {infer(3, SampleAllocator()):g}")
