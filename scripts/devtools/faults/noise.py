"""The noise of `noisy-weights`."""

import numpy as np
from numpy.typing import NDArray

RELATIVE_NOISE = 0.1


def with_noise(weight: NDArray[np.float32], seed: int) -> NDArray[np.float32]:
    noise = np.random.default_rng(seed).standard_normal(weight.shape, dtype=np.float32)
    return weight + noise * np.float32(RELATIVE_NOISE * weight.std())
