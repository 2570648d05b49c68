"""Real programs under `use_for_numpy`: their time, and the process's peak resident memory."""

import functools
import importlib
import importlib.util
import math
import time
from collections.abc import Iterator

import numpy as np

import mallocs
from harness import Row

ROUNDS = 7
WARM_UP_SCALE = 0.02


def merge_and_group(scale: float) -> float:
    import pandas as pd

    random, orders_count = np.random.default_rng(0), int(2_000_000 * scale)
    count = orders_count // 10
    customers = pd.DataFrame(
        {
            "customer": random.permutation(count),
            "region": random.integers(50, size=count),
            "discount": random.random(count) / 4,
        }
    )
    total = 0.0
    for _ in range(3):
        orders = pd.DataFrame(
            {
                "customer": random.integers(count, size=orders_count),
                "month": random.integers(12, size=orders_count),
                "price": random.gamma(2, 20, orders_count),
            }
        )
        joined = orders.merge(customers, on="customer")
        joined["paid"] = joined["price"] * (1 - joined["discount"])
        summary = joined[joined["paid"] > 10].groupby(["region", "month"])["paid"]
        total += summary.agg(["sum", "mean", "std"])["sum"].sum()
    return total


def filter_images(scale: float) -> float:
    from skimage import color, filters

    random, total = np.random.default_rng(0), 0.0
    for height, width in (1080, 1920), (720, 1280), (1200, 1600), (1080, 1920):
        photo = random.integers(256, size=(int(height * scale), width, 3), dtype=np.uint8)
        smooth = filters.gaussian(color.rgb2gray(photo), sigma=1.5)
        edges = filters.sobel(filters.unsharp_mask(smooth, radius=1))
        total += (edges > filters.threshold_otsu(edges)).mean()
    return total


def fit_model(scale: float) -> float:
    from sklearn import decomposition, linear_model, pipeline, preprocessing

    random = np.random.default_rng(0)
    features = random.standard_normal((int(200_000 * scale), 40))
    labels = (features[:, :5] + random.standard_normal((len(features), 5))).argmax(axis=1)
    model = pipeline.make_pipeline(
        preprocessing.StandardScaler(),
        decomposition.PCA(32, random_state=0),
        linear_model.LogisticRegression(),
    )
    return model.fit(features, labels).score(features, labels)


PROGRAMS = {
    "pandas": ("a pandas merge and groupby, 2,000,000 rows", merge_and_group),
    "skimage": ("scikit-image filters, four photos of 1 to 2 megapixels", filter_images),
    "sklearn": ("a scikit-learn fit, 200,000 rows of 40", fit_model),
}


def measure(is_ours: bool, library: str) -> dict[str, float]:
    program = PROGRAMS[library][1]
    with mallocs.numpy_allocator(is_ours):
        program(WARM_UP_SCALE)
        start = time.perf_counter()
        result = program(1)
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak": mallocs.peak_resident_bytes(), "result": float(result)}


def program_rows(library: str) -> Iterator[Row | str]:
    if importlib.util.find_spec(library) is None:
        yield f"{library} is not installed, and was skipped."
        return
    yield from mallocs.conditions()
    yield "A small run comes first, to load the libraries. The peak is the whole process's."
    samples = mallocs.sample(measure, library, rounds=ROUNDS)
    results = [each["result"] for rounds in samples.values() for each in rounds]
    assert math.isclose(min(results), max(results), rel_tol=1e-4), results
    work = PROGRAMS[library][0]
    yield mallocs.row(f"{work}: time", samples, "seconds")
    yield mallocs.row(f"{work}: peak memory", samples, "peak", "B")


PARTS = {library: functools.partial(program_rows, library) for library in PROGRAMS}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()
