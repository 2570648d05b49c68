"""Preprocess a photo in OpenCL and classify it in PyTorch. Only the photo crosses the bus.

    python examples/classify_photo.py photo.jpg

It needs an NVIDIA GPU, the `cuda` extra and torchvision, which fetches ResNet-18 on first use.
"""

import sys

import numpy as np
from PIL import Image, ImageOps

import allocator_core as ac

SIDE = 224
SOURCE = """
constant float MEAN[] = {0.485f, 0.456f, 0.406f}, DEVIATION[] = {0.229f, 0.224f, 0.225f};

// Each output pixel is the mean of its box in the photo's central square.
kernel void preprocess(global const uchar *photo, int width, int height, global float *planes) {
    int x = get_global_id(0), y = get_global_id(1), side = get_global_size(0);
    int square = min(width, height), left = (width - square) / 2, top = (height - square) / 2;
    int x0 = x * square / side, x1 = ((x + 1) * square + side - 1) / side;
    int y0 = y * square / side, y1 = ((y + 1) * square + side - 1) / side;
    for (int colour = 0; colour < 3; colour++) {
        float sum = 0;
        for (int row = top + y0; row < top + y1; row++)
            for (int column = left + x0; column < left + x1; column++)
                sum += photo[((size_t)row * width + column) * 3 + colour];
        float value = sum / ((x1 - x0) * (y1 - y0) * 255.0f);
        planes[(colour * side + y) * side + x] = (value - MEAN[colour]) / DEVIATION[colour];
    }
}
"""


def read_photo(path: str) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def preprocess(backend: ac.Backend, pixels: np.ndarray) -> ac.Tensor:
    photo = backend.tensor(pixels.shape, np.uint8)
    photo.copy_from(pixels)
    batch = backend.tensor((1, 3, SIDE, SIDE), np.float32)
    height, width, _ = pixels.shape
    backend.kernel(SOURCE, "preprocess")((SIDE, SIDE), photo, width, height, batch)
    return batch


def classify(backend: ac.Backend, pixels: np.ndarray, model):
    """The probability of each class."""
    import torch

    with torch.inference_mode():
        return model(torch.from_dlpack(preprocess(backend, pixels)))[0].softmax(0)


def main(path: str) -> None:
    from torchvision.models import ResNet18_Weights, resnet18

    pixels, weights = read_photo(path), ResNet18_Weights.DEFAULT
    with ac.open_backend("opencl", "cuda") as backend:
        best = classify(backend, pixels, resnet18(weights=weights).cuda().eval()).topk(3)
        for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            print(f"{probability:4.0%} {weights.meta['categories'][index]}")
        print(f"{backend.stats().copied_bytes} bytes copied, for a photo of {pixels.nbytes}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
