import jax
import pytest

from autoprec._passes.loss_head import cuts, finding


@pytest.fixture(autouse=True)
def small_heads_are_chunked(monkeypatch):
    """Lowers the thresholds to toy sizes, and turns off LLVM's optimiser, which takes the time."""
    monkeypatch.setattr(finding, "MIN_CLASSES", 64)
    monkeypatch.setattr(finding, "MIN_LOGITS", 4096)
    monkeypatch.setattr(cuts, "MIN_ROWS", 4)
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
