import jax
import jax.numpy as jnp

from benchmarks import serving
from tests.formats.reference import error, normal


def test_every_row_decodes_what_float32_does():
    shapes, cache, *_ = serving.shapes(serving.TINY)
    arrays = normal(*(x.shape for x in shapes.values()))
    params = {name: jnp.asarray(x / 4) for name, x in zip(shapes, arrays, strict=True)}
    args = [jnp.ones(x.shape, x.dtype) for x in cache], jnp.array([3, 5]), jnp.int32(1)
    versions = [serving.version(row, params, *args) for row in serving.ROWS]
    exact, *others = (jax.jit(step)(weights, *args)[0] for step, weights in versions)
    # Three rows in bf16, then int8, e4m3 with its three bits, and two rows of four bits.
    for logits, limit in zip(others, (0.01, 0.01, 0.01, 0.02, 0.08, 0.2, 0.2), strict=True):
        assert limit / 10 < error(logits, exact) < limit
