"""The one pass in which a GPU finds each row's maximum and its sum of exponentials."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from autoprec._passes.loss_head import statistics
from tests.passes.loss_head.helpers import VOCAB, W, X, Y, ce, check, with_grads

BANNED = np.arange(VOCAB) % 3 == 0
LOGITS = {
    "plain": lambda z: z,
    "large": lambda z: 64 * z,
    "banned words": lambda z: jnp.where(BANNED & (jnp.arange(VOCAB) != Y[..., None]), -jnp.inf, z),
    "equal": lambda z: z - jax.lax.stop_gradient(z),
}


@pytest.mark.parametrize("name", LOGITS)
def test_it_gives_what_two_passes_give(name):
    def loss(x, w, y):
        z = LOGITS[name](x @ w)
        return (ce(z, y) + 0.01 * jax.nn.logsumexp(z, -1)).mean()

    running = mock.Mock(side_effect=lambda _, x: statistics._running(x))
    with mock.patch.object(statistics, "_for_hardware", running):
        check(autoprec.autocast("bf16")(loss), loss)
    assert running.called


def test_rows_that_are_not_finite():
    rows = np.float32([[-np.inf] * 3, [1, np.inf, np.inf], [0, np.nan, 2], [-np.inf, 5, 5]])
    peak, total = jax.jit(statistics._running)(rows)
    np.testing.assert_allclose(peak + jnp.log(total), jax.nn.logsumexp(rows, -1), rtol=1e-6)


def test_a_gpu_reduces_each_chunk_once_and_sums_the_weights_gradient_in_its_matmul():
    step = jax.jit(with_grads(autoprec.autocast("bf16")(lambda x, w, y: ce(x @ w, y).mean())))
    text = step.trace(X, W, Y).lower(lowering_platforms=("cuda",)).as_text()
    assert any(x.count("init:") == 2 for x in text.splitlines())
    results = [x.rpartition("->")[2] for x in text.splitlines() if "dot_general" in x]
    assert f" tensor<{VOCAB}x8xf32>" in results or f" tensor<8x{VOCAB}xf32>" in results
