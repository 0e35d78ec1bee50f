import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from autoprec._training import rounding
from tests.training.helpers import assert_close, assert_same_bits, normal, run, stepper

narrow_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def float32_values(dtype):
    """Returns values all over `dtype`'s normal range, with many ties and powers of two."""
    rng = np.random.default_rng(0)
    low, high = (-14, 15) if dtype == jnp.float16 else (-100, 126)
    near_edges = 1 + np.arange(-8, 8) * 2.0**-24
    ties = 1 + np.arange(1, 16, 2) * float(jnp.finfo(dtype).eps) / 2
    mantissas = np.concatenate([rng.uniform(1, 2, 500), near_edges, ties])
    values = np.outer(2.0 ** np.arange(low + 1, high), mantissas).astype(np.float32).ravel()
    return np.concatenate([values, -values, [0]], dtype=np.float32)


@narrow_dtypes
def test_a_weight_and_its_remainder_hold_every_bit_of_a_float32(dtype):
    x = float32_values(dtype)
    rounded, remainder = jax.jit(lambda x: rounding.split(x, dtype))(x)
    stored = np.asarray(rounded).astype(dtype)
    np.testing.assert_array_equal(stored.astype(np.float32), rounded)
    np.testing.assert_array_equal(abs(rounded - x), abs(x.astype(dtype).astype(np.float32) - x))
    np.testing.assert_array_equal(jax.jit(rounding.join)(stored, remainder), x)


@narrow_dtypes
def test_compensated_adamw_follows_float32_master_weights(dtype):
    w, grads = normal(0, 256, dtype=dtype), normal(1, 300, 256) + 0.3
    adamw = optax.adamw(1e-4, weight_decay=0.1)
    expected, _ = run(adamw, w.astype(jnp.float32), grads)
    ours, state = run(autoprec.optimizer(adamw, "bf16"), w, grads)
    assert ours.dtype == dtype
    # XLA may fuse a multiply and an add in one program and not the other.
    assert_close(rounding.join(ours, state.remainders), expected, rtol=1e-6)
    naive, _ = run(autoprec.optimizer(adamw, "bf16", rounding="nearest"), w, grads)
    assert abs(naive - expected).mean() > 3 * abs(ours - expected).mean()


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [(jnp.bfloat16, 1.0, 2.0**-20), (jnp.float16, 1.0, 2.0**-22), (jnp.float16, 0.0, 2.0**-34)],
)
def test_tiny_steps_add_up(dtype, start, step):
    tx = autoprec.optimizer(optax.sgd(step), "bf16")
    assert run(tx, dtype(start), -np.ones(2**14, np.float32))[0] == start + step * 2**14


@narrow_dtypes
def test_weights_can_be_pruned_between_steps(dtype):
    tx = autoprec.optimizer(optax.sgd(1e-3), "bf16")
    w, state = run(tx, normal(0, 64, dtype=dtype), normal(1, 3, 64))
    assert (state.remainders < 0).any()
    assert not stepper(tx)((jnp.zeros_like(w), state), jnp.zeros(64))[0].any()


@narrow_dtypes
@pytest.mark.parametrize("x", [1.001, -1.9999, 2.0**-26, 0.25])
def test_stochastic_rounding_picks_a_neighbour_and_is_unbiased(dtype, x):
    x, count = np.float32(x), 200 * 200
    found = np.float64(rounding.stochastic(jnp.full((200, 200), x), dtype, jnp.uint32(7)))
    with np.errstate(over="ignore"):
        grid = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    below, above = float(grid[grid <= x].max()), float(grid[grid >= x].min())
    assert set(found.flat) == {below, above}
    assert abs(found.mean() - x) <= 4 * (above - below) / 2 / count**0.5  # Four standard errors.


@narrow_dtypes
def test_rounding_keeps_inf_and_nan(dtype):
    x = np.uint32([0x7F800000, 0xFF800000, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    np.testing.assert_array_equal(rounding.stochastic(jnp.asarray(x), dtype, jnp.uint32(0)), x)
    np.testing.assert_array_equal(rounding.split(jnp.asarray(x), dtype)[0], x)


def test_stochastic_steps_are_independent_across_steps_elements_and_arrays():
    steps, gap, chance = 400, 2.0**-7, 0.1
    params = dict.fromkeys("ab", jnp.ones((40, 50), jnp.bfloat16))
    tx = autoprec.optimizer(optax.sgd(gap * chance), "bf16", rounding="stochastic")
    params, _ = run(tx, params, dict.fromkeys("ab", -jnp.ones((steps, 40, 50))))
    a, b = ((np.float64(params[key]) - 1) / gap for key in "ab")
    # A binomial count for each of 2000 weights. The bounds are four standard errors.
    assert abs(a.mean() - steps * chance) < 0.54
    assert abs(a.var() / (steps * chance * (1 - chance)) - 1) < 0.13
    for x, y in ((a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1])):
        assert abs(np.corrcoef(x.flat, y.flat)[0, 1]) < 0.09


def test_a_bf16_second_moment_decays():
    tx = autoprec.optimizer(optax.scale_by_adam(b2=0.999), "bf16", state_dtype=jnp.bfloat16)
    grads = np.zeros((1001, 512), np.float32)
    grads[0] = 1000**0.5
    nu = run(tx, jnp.zeros(512), grads)[1].inner.nu
    assert nu.dtype == jnp.bfloat16
    assert jnp.bfloat16(jnp.float32(1) * 0.999) == 1  # Rounded to nearest, it would stay at 1.
    # Each element's random walk is about 6% wide, so their mean is within 0.3%.
    assert_close(nu.astype(jnp.float32).mean(), 0.999**1000, rtol=0.012)


def test_hyperparameters_stay_in_float32():
    inner = optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)
    state = autoprec.optimizer(inner, "bf16", state_dtype="bf16").init(jnp.ones(4))
    assert optax.tree.get(state, "mu").dtype == jnp.bfloat16
    assert state.inner.hyperparams["b2"] == np.float32(0.999)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (jnp.float32, {}, 12),
        (jnp.bfloat16, {}, 12),
        (jnp.bfloat16, {"state_dtype": "bf16"}, 8),
        (jnp.float16, {"state_dtype": "bf16"}, 8),
        (jnp.bfloat16, {"state_dtype": "bf16", "rounding": "stochastic"}, 6),
    ],
)
def test_bytes_per_parameter(dtype, options, expected):
    tx = autoprec.optimizer(optax.adamw(1e-3), "bf16", **options)
    w = jax.ShapeDtypeStruct((1000, 1000), dtype)
    carry = jax.eval_shape(lambda w: stepper(tx)((w, tx.init(w)), w), w)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
    assert 0 <= size - expected * w.size < 64  # The counters.


@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_leaf_of_a_mixed_tree_is_treated_as_it_would_be_alone(accumulate):
    params = tuple(normal(0, 8, dtype=d) for d in (jnp.bfloat16, jnp.float32, jnp.float16))
    grads = normal(1, 20, 8)
    tx = autoprec.optimizer(optax.sgd(1e-3, momentum=0.5), "bf16", accumulate=accumulate)
    together, _ = run(tx, params, (grads,) * 3)
    assert_same_bits(together, tuple(run(tx, w, grads)[0] for w in params))


def test_pure_fp16_learns_from_gradients_that_underflow_without_the_scale():
    def train(loss_scale):
        tx = autoprec.optimizer(optax.adam(0.05, eps=1e-20), "fp16", loss_scale=loss_scale)
        grad_fn = autoprec.value_and_grad(lambda w: 1e-9 * ((w - 1) ** 2).astype(jnp.float32))

        def step(_, carry):
            return stepper(tx)(carry, grad_fn(carry[0], opt_state=carry[1])[1])

        return jax.lax.fori_loop(0, 200, step, (jnp.float16(0), tx.init(jnp.float16(0))))[0]

    assert train("off") == 0
    assert abs(train(None) - 1) < 0.01
