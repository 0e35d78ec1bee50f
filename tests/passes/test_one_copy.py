"""A rewrite never changes a branch, a mask or a rule. These run under XLA's default flags."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from autoprec import autocast, explain, get_policy
from tests.engine.test_recompute import count, saved_bytes
from tests.engine.transforms import normal, relative_error
from tests.passes import programs

X, W, V, B = normal(0, 1024, 64), normal(1, 64, 64), normal(2, 64, 64), normal(3, 64)
LEAN = get_policy("bf16", activation_dtype="bf16")


def similarity(x):
    h = x @ W
    return h / jnp.linalg.norm(h, axis=-1, keepdims=True) + B / 9


def nearest(x):
    d = similarity(x)
    return (jnp.where(d == d.min(-1, keepdims=True), d, 0) @ V).sum()


def shifted(x):
    d = similarity(x)
    return ((d - d.min(-1, keepdims=True)) ** 1.5 @ V).sum()


def gate(x):
    p = jax.nn.sigmoid(x @ W / 24) + B / 9
    return (jnp.where(p >= lax.top_k(p, 1)[0], p, 0) @ V).sum()


@pytest.mark.parametrize("by_use", [True, False])
@pytest.mark.parametrize("f", [nearest, shifted, gate])
def test_every_row_keeps_its_gradient(f, by_use):
    grad = jax.jit(jax.grad(autocast(get_policy("bf16", by_use=by_use))(f)))(X)
    assert jnp.isfinite(grad).all() and grad.any(1).all()


@pytest.mark.parametrize("by_use", [True, False])
def test_a_cross_entropys_gradient_sums_to_zero(by_use):
    def loss(b, x, w):
        return optax.softmax_cross_entropy(x @ w + b, jnp.eye(4, 64)).sum()

    step = jax.jit(jax.grad(autocast(get_policy("bf16", by_use=by_use))(loss)))
    assert max(abs(step(0 * B, x, 12 * W).sum()) for x in X.reshape(-1, 4, 64)[:64]) < 1e-4


@pytest.mark.parametrize("by_use", [True, False])
def test_top_k_keeps_its_winner_with_bf16_activations(by_use):
    def kept(x):
        h = x @ W + B
        return jnp.where(h >= lax.top_k(h, 1)[0], h, 0) @ jnp.eye(64)

    assert jax.jit(autocast(get_policy(LEAN, by_use=by_use))(kept))(X).any(1).all()


@pytest.mark.parametrize("primal", [jnp.sign, jax.nn.relu.fun])
def test_each_custom_rule_is_its_own(primal):
    x = jnp.array([[-3.0, 0.5], [3.0, -0.5]])
    for slope in jnp.ones_like, lambda x: abs(x) < 1, jax.nn.sigmoid:
        f = programs.with_slope(primal, slope)
        loss = autocast("bf16")(lambda x, f=f: (f(x @ jnp.eye(2)) @ jnp.eye(2)).sum())
        assert relative_error(jax.jit(jax.grad(loss))(x), slope(x)) < 0.01


def test_a_rule_that_reads_a_variable_follows_it():
    slope, f = [1.0], jax.custom_jvp(jnp.sign)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * slope[0]))
    for slope[0] in 1.0, 2.0:
        loss = autocast("bf16")(lambda x: (f(x @ jnp.eye(2)) @ jnp.eye(2)).sum())
        np.testing.assert_array_equal(jax.jit(jax.grad(loss))(jnp.eye(2)), slope[0])


def test_a_norm_of_equal_rows_meets_its_own_mean():
    """The backward pass on a CPU sees rounded rows, so a saved mean would not cancel."""

    def loss(gain, x):
        h = x @ W
        centred = h - h.mean(0)
        return ((centred * lax.rsqrt((centred**2).mean(0) + 1e-5) * gain) @ V).sum()

    grad = jax.jit(jax.grad(autocast("bf16")(loss)))(B, jnp.tile(X[:1], (32, 1)))
    assert abs(grad).max() < 1  # It is 0, and a rounding of h would make it thousands.


@pytest.mark.parametrize("compute", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["relu", "maximum"])
def test_a_norm_and_a_relu_have_a_second_derivative(compute, name):
    relu = {"relu": jax.nn.relu, "maximum": lambda x: jnp.maximum(x, 0)}[name]

    def loss(w):
        h = (X + 1) @ w
        normed = (h - h.mean(0, keepdims=True)) * lax.rsqrt(h.var(0, keepdims=True))
        return ((relu(normed + B) @ V) ** 2).mean()

    def curvature(fn):
        return jax.jit(lambda w: jax.jvp(jax.grad(fn), (w,), (V,))[1])(W)

    assert relative_error(curvature(autocast(compute)(loss)), curvature(loss)) < 0.05


@pytest.mark.parametrize("pooled", [False, True], ids=["alone", "pooled"])
@pytest.mark.parametrize("name", programs.RELUS)
def test_each_relu_keeps_its_derivative_at_zero_and_saves_no_mask(name, pooled):
    x = jnp.tile(jnp.float32([-1, 0, 0, 0, -2, -1, 1e-9, 3]), (256, 2))
    compute = "fp16" if pooled else "bf16"

    def loss(x):
        h = programs.RELUS[name](x * 2, None)
        return ((programs.pool(h) if pooled else h) @ jnp.eye(16, 32)).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(autocast(compute)(loss)))(x), jax.grad(loss)(x))
    if not pooled:

        def layer(w, x):
            return (programs.RELUS[name](x @ w + B, None) @ w).sum()

        assert saved_bytes(autocast("bf16")(layer), W, X) < 2.2 * 2 * X.size


@pytest.mark.parametrize("name", ["relu", "maximum", "where_above"])
def test_a_pool_treats_nan_as_its_relu_does(name):
    x = jnp.tile(jnp.float32([1, 2, np.nan, 3, -1, -1, -2, 0]), (4, 1))

    def f(x):
        return programs.pool(programs.RELUS[name](x, None)) @ jnp.eye(8)

    np.testing.assert_array_equal(jax.jit(autocast("bf16")(f))(x), f(x))


FAKE_FP8 = programs.with_slope(lambda h: h.astype(jnp.float8_e4m3fn).astype(h.dtype), jnp.ones_like)
BIASED_SUM = jax.custom_jvp(lambda a, b: a + b + 1)
BIASED_SUM.defjvp(lambda primals, dots: (BIASED_SUM(*primals), dots[0] - dots[1]))


def tanh_with(rule):
    f = jax.custom_jvp(lambda h: jnp.tanh(h))
    f.defjvp(rule)
    return f


NEAR_MISSES = {
    "quantised relu": lambda h: FAKE_FP8(jax.nn.relu(h / 2048)),
    "quantised relu, pooled": lambda h: programs.pool(FAKE_FP8(jax.nn.relu(h))),
    "a rule on a sum": lambda h: BIASED_SUM(h @ V / 64, h / 8),
    "a key": lambda h: h * jax.random.normal(jnp.where(h.sum() > 0, *map(jax.random.key, (0, 1)))),
    "a pool of a split": lambda h: jnp.tile(programs.pool(jnp.split(jnp.tanh(h / 8), 2, 1)[0]), 2),
    "a rule's constant": tanh_with(lambda p, t: (jnp.tanh(*p), jax.jit(lambda t: t * B)(*t))),
    "a rule's remat": tanh_with(lambda p, t: jax.jvp(jax.checkpoint(jnp.tanh), p, t)),
    "many maxima": lambda h: functools.reduce(lambda h, _: jnp.maximum(h, h * 0.9), range(24), h),
    "many integers": lambda h: h * functools.reduce(lax.add, [1] * 400, (h > 0).astype(int)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_give_what_the_plain_caster_does(name):
    def run(policy):
        loss = autocast(policy)(lambda x: ((NEAR_MISSES[name](x @ W) @ V) ** 2).sum())
        return jax.jit(jax.value_and_grad(loss))(X[:8])

    expected = run(get_policy("bf16", recompute=False))
    for actual, want in zip(run(LEAN if "sum" in name else "bf16"), expected, strict=True):
        assert relative_error(actual, want) < 2.0**-6


def test_each_peephole_fires_and_explain_names_it():
    def loss(p, x):
        h = programs.pool(jax.nn.relu(programs.batch_norm(x @ p["w"], p)))
        return (jax.nn.gelu(h @ p["w"] + p["gain"]) @ p["w"]).sum()

    report = str(explain(jax.grad(autocast("bf16")(loss)))({"w": W, "gain": B}, X))
    for name in "narrow_bias_gradient", "narrow_relu_gradient", "shared_mean_gradient":
        assert name in report
    assert "pool_before_relu" in report


def test_a_recurrence_with_a_read_out_at_each_step_stays_linear():
    def total(b, u, v):
        h, total = jnp.zeros_like(u[0]), 0
        for step in u:
            h = h * jax.nn.sigmoid(b) + step
            total += (h @ v).sum()
        return total

    def products(steps):
        grad = jax.grad(autocast("bf16")(total), (0, 1, 2))
        return count(grad, "mul", B, normal(4, steps, 32, 64), V)

    assert products(24) <= 2.2 * products(12)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_with_the_plain_caster(seed):
    assert not programs.failure(seed)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its XLA gets this wrong in float32")
def test_a_maximum_and_its_comparison_read_one_copy():
    """Plain JAX can miss this maximum under jit too, so the reference runs op by op."""
    p, x = {"gain": B[:16], "in": W[:16, :16] / 4}, X[:32, :16]

    def loss(x):
        h = programs.batch_norm(programs.batch_norm(x @ p["in"], p), p)
        return (jax.nn.gelu(programs.OPS["from_max"](h, p)) * V[:32, :16]).sum()

    expected = jax.grad(autocast("bf16")(loss))(x)
    assert relative_error(jax.jit(jax.grad(autocast("bf16")(loss)))(x), expected) < 2.0**-5


def test_the_random_programs_would_notice_a_wrong_mask(monkeypatch):
    def wrong(h, p):
        recomputes = programs.autoprec.current_policy().recompute
        return jnp.where(h > 0, h, 0) if recomputes else jnp.where(h >= 0, h, 0)

    program = {**programs.draw(0), "chain": ["wrong"], "second": False}
    monkeypatch.setattr(programs, "draw", lambda seed: program)
    monkeypatch.setitem(programs.OPS, "wrong", wrong)
    assert "gradient is off" in programs.failure(0)
