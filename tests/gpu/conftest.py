"""These tests run real kernels, and skip without a GPU. `make test-gpu` runs them."""

import jax
import pytest


@pytest.fixture(autouse=True)
def capability():
    """The GPU's compute capability, such as 9.0 for an H100."""
    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    return float(jax.devices()[0].compute_capability)
