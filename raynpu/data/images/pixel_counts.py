"""Reads every pair once, so that a bad file is named before a device is taken."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import xxhash

from raynpu.config.paths import cache_folder
from raynpu.data.images.datasets import Pairs
from raynpu.storage import Location


def count_pixels(pairs: Pairs, classes: int, settings: str) -> np.ndarray:
    """The ignored pixels, then each class's. The result is cached for as long as the files and `settings` stay."""
    digest = xxhash.xxh3_128(f"1 {classes} {len(pairs)} {settings}".encode())
    for path in pairs.files():
        with suppress(OSError):
            status = path.stat()
            digest.update(f"{path!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    cached = Location.parse(cache_folder() / "surveys" / f"{digest.hexdigest()}.json")
    with suppress(OSError, json.JSONDecodeError):
        return np.array(cached.read_json())
    threads = ThreadPoolExecutor()
    try:
        counts = threads.map(
            lambda index: np.bincount(pairs[index][1].ravel() + 1, minlength=classes + 1), range(len(pairs))
        )
        total = sum(counts, np.zeros(classes + 1, np.int64))
    finally:
        threads.shutdown(cancel_futures=True)
    with suppress(OSError):
        cached.write_json(total.tolist(), indent=None)
    return total


def balancing_weights(pixels: np.ndarray) -> list[float]:
    """ENet's weights, scaled so that the average labelled pixel weighs 1."""
    shares = pixels / pixels.sum()
    weights = 1 / np.log(1.02 + shares)
    return list(weights / (weights * shares).sum())
