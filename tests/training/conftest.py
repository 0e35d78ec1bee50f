import jax
import pytest


@pytest.fixture(autouse=True)
def compile_quickly():
    """Turns off LLVM's optimiser, which takes most of the time. XLA still rewrites the HLO."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
