"""Random programs keep their types, and stay close to float32."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

import autoprec
from tests import jaxprs
from tests.engine.transforms import TRANSFORMS, normal

# Smooth and well conditioned, so that a rounding error cannot flip a branch or blow up.
OPS = {
    "matmul": lambda x, w: x @ w,
    "batched": lambda x, w: (x.reshape(2, 4, 8) @ jnp.stack([w, w.T])).reshape(8, 8),
    "conv": lambda x, w: lax.conv(x[None], jnp.stack([w, w.T, w], -1) / 2, (1,), "SAME")[0],
    "residual": lambda x, w: (x @ w + x @ w.T + x) / 2,
    "bias": lambda x, w: x + w[0],
    "gelu": lambda x, w: jax.nn.gelu(x),
    "gate": lambda x, w: jax.nn.silu(x) * jnp.tanh(x.T),
    "softplus": lambda x, w: jax.nn.softplus(x),
    "softmax": lambda x, w: 4 * jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), x, -1e4)),
    "norm": lambda x, w: jax.nn.standardize(x, epsilon=1.0),
    "logsumexp": lambda x, w: x - jax.nn.logsumexp(x, 0, keepdims=True) / 2,
    "cumsum": lambda x, w: jnp.cumsum(x, 1) / 3,
    "gather": lambda x, w: x[jnp.array([0, 0, 3, 2, 7, 7, 7, 1])],
    "scatter": lambda x, w: x.at[jnp.array([1, 1])].add(w[:2]),
    "halves": lambda x, w: jnp.concatenate(jnp.split(x, 2, 1)[::-1], 1),
    "update": lambda x, w: lax.dynamic_update_slice(x, w[:2], (3, 0)),
    "cast": lambda x, w: jnp.sin(x.astype(jnp.float32)).astype(x.dtype),
}
# `while` has no reverse derivative, and device meshes do not nest.
NESTABLE = [name for name in TRANSFORMS if name not in ("while", "shard_map", "pmap", "custom_vjp")]

programs = st.recursive(
    st.lists(st.sampled_from(sorted(OPS)), min_size=1, max_size=3),
    lambda inner: (
        st.tuples(st.sampled_from(NESTABLE), inner) | st.lists(inner, min_size=2, max_size=2)
    ),
    max_leaves=3,
)


def build(program):
    if isinstance(program, str):
        return OPS[program]
    if isinstance(program, tuple):
        return TRANSFORMS[program[0]](build(program[1]))

    def sequence(x, w):
        for part in program:
            x = build(part)(x, w)
        return x

    return sequence


@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    program=programs,
    outer=st.sampled_from(["plain", "jit", "custom_vjp", "shard_map"]),
    compute=st.sampled_from(["bfloat16", "float16"]),
    written_narrow=st.booleans(),
    narrow_activations=st.booleans(),
    recompute=st.booleans(),
    around_grad=st.booleans(),
)
def test_random_programs(
    program, outer, compute, written_narrow, narrow_activations, recompute, around_grad
):
    f = build((outer, ["matmul", program, "matmul"]))
    cast = autoprec.autocast(
        autoprec.get_policy(
            compute, activation_dtype=compute if narrow_activations else "f32", recompute=recompute
        )
    )

    def with_gradients(f):
        def run(x, w):
            y, pullback = jax.vjp(f, x, w)
            return y, *pullback(normal(2, 8, 8, dtype=y.dtype))

        return run

    dtype = compute if written_narrow else "float32"
    args = normal(0, 8, 8, dtype=dtype), normal(1, 8, 8, dtype=dtype) / 3
    traced = jax.jit(cast(with_gradients(f)) if around_grad else with_gradients(cast(f))).trace(
        *args
    )
    assert traced.jaxpr.out_avals == jaxprs.trace(with_gradients(f), *args).out_avals
    assert jaxprs.operand_dtypes(traced.jaxpr, *jaxprs.MATMULS) == {compute}

    expected = jax.jit(with_gradients(f))(*(arg.astype(jnp.float32) for arg in args))
    for actual, reference in zip(traced.lower().compile()(*args), expected, strict=True):
        # At most a dozen ops, each rounding once or twice on the way forward and on the way back.
        error = np.linalg.norm(np.float64(actual) - reference)
        assert error <= 8 * jnp.finfo(compute).eps * np.linalg.norm(reference)
