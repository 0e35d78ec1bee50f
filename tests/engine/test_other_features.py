"""JAX's other interpreters, its newer call primitives and its debugging switches."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet, sparse
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from autoprec import autocast, get_policy
from tests.engine.transforms import normal, relative_error

W, EYE = normal(0, 16, 16) / 4, jnp.eye(4)
LEAN = get_policy("bf16", activation_dtype="bf16")


def dot_operands(f, *args):
    """The operand types of each dot in the lowered program, which has no calls left to hide in."""
    lines = jax.jit(f).lower(*args).as_text().splitlines()
    return [x.split(" : ")[-1].split("->")[0] for x in lines if "stablehlo.dot_general" in x]


def switched_on(name):
    if not hasattr(jax._src.config, name):
        pytest.skip("not in this JAX")
    return getattr(jax._src.config, name)(True)


@pytest.mark.parametrize("release", [jax.jit(lambda b: b + 1, donate_argnums=0), "delete"])
def test_eager_code_never_reads_a_freed_array(release):
    with autocast(LEAN):
        b = jnp.ones(4)
        h = jnp.tanh(EYE @ EYE + b)
        b.delete() if release == "delete" else release(b)
        assert relative_error(h @ EYE, np.tanh(np.eye(4) + 1)) < 0.01


def test_eager_code_never_reads_a_numpy_array_twice():
    with autocast(LEAN):
        b = np.ones((4, 4), np.float32)
        h = jax.block_until_ready(jnp.tanh(EYE @ EYE + b))
        b[:] = 0
        assert relative_error(h @ EYE, np.tanh(np.eye(4) + 1)) < 0.01


def test_a_mean_that_is_sharded_where_its_data_is_not():
    def f(w, m):
        return jnp.dot((w @ w - m) * m, w, out_sharding=P()).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("m",), (AxisType.Explicit,))):
        args = jnp.eye(4), jax.device_put(jnp.ones((1, 4)), P(None, "m"))
        actual, expected = (jax.jit(jax.grad(g, (0, 1)))(*args) for g in (autocast("bf16")(f), f))
    assert max(map(relative_error, actual, expected)) < 0.01


@pytest.mark.parametrize("right", [EYE, jnp.ones((4, 1)), jnp.ones((4, 64))], ids=np.shape)
@pytest.mark.parametrize("policy", ["bf16", LEAN], ids=["default", "narrow"])
@pytest.mark.parametrize("interpreter", ["jet", "sparsify"])
def test_interpreters_that_take_no_custom_rules(interpreter, policy, right):
    matrix = sparse.BCOO.fromdense(EYE)

    def transform(f):
        if interpreter == "jet":
            return jet.jet(f, (EYE,), ((EYE,),))[1][0]
        return sparse.sparsify(f)(matrix)

    def f(x):
        return jnp.tanh((x * 2) @ EYE) @ right

    assert relative_error(jax.jit(lambda: transform(autocast(policy)(f)))(), transform(f)) < 0.02


def test_a_checked_matmul_has_a_gradient():
    checked = checkify.checkify(autocast("bf16")(jnp.matmul), checkify.float_checks)
    actual = jax.grad(lambda w: checked(W, w)[1].sum())(W)
    assert relative_error(actual, jax.grad(lambda w: (W @ w).sum())(W)) < 0.01


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


def with_vjp(f, **options):
    g = jax.custom_vjp(f)
    try:
        g.defvjp(lambda a: (f(a), a), lambda a, ct: jax.vjp(f, a)[1](ct), **options)
    except TypeError:
        pytest.skip("not in this JAX")
    return g


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["traced", "in_a_jit"])
@pytest.mark.parametrize(
    ("switch", "wrap"),
    [
        ("remat3", lambda f: f),
        ("remat3", jax.checkpoint),
        ("custom_vjp3", with_vjp),
        ("custom_jvp3", with_jvp),
        ("enable_checks", lambda f: with_vjp(f, optimize_remat=True)),
        ("enable_checks", lambda f: with_vjp(f, generic_batching=True)),
    ],
)
def test_newer_call_primitives_are_entered(switch, wrap, outside):
    def loss():
        layer = outside(wrap(lambda a: jax.nn.relu(jax.nn.gelu(a @ a)) @ a))
        return lambda a: (layer(a) ** 2).sum()

    with switched_on(switch):
        grad = jax.grad(autocast("bf16")(loss()))
        dots, actual = dot_operands(grad, W), jax.jit(grad)(W)
    assert len(dots) >= 3 and all("bf16" in dot for dot in dots)
    assert relative_error(actual, jax.grad(loss())(W)) < 2.0**-5


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="not in this JAX")
def test_an_ordered_dot_accumulates_in_float32():
    @autocast("bf16")
    def total(order):
        return lax.dot(jnp.ones((2, 2048)), jnp.ones((2048, 2)), reduction_order=order)

    assert "bf16" in str(jax.make_jaxpr(lambda: total(None))())
    assert "bf16" not in str(jax.make_jaxpr(lambda: total("linear"))())
    if jax.__version_info__ < (0, 12, 2):  # Since then, JAX cannot lower one for XLA.
        assert total("linear")[0, 0] == 2048


def test_a_python_scalar_stays_one():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda t, out, x: 2 * t)
    expected = type(double(1.0))
    with autocast("f32"):
        assert type(double(1.0)) is expected


def test_one_bf16_pass_is_no_explicit_precision():
    with warnings.catch_warnings(), jax.default_matmul_precision("BF16_BF16_F32"):
        warnings.simplefilter("error")
        assert all("bf16" in dot for dot in dot_operands(autocast("bf16")(jnp.matmul), W, W))


@pytest.mark.parametrize("policy", ["bf16", LEAN], ids=["default", "narrow"])
def test_debug_infs_raises_only_for_real_ones(policy):
    with jax.debug_infs(True), autocast(policy):
        assert jnp.isfinite(jax.nn.softmax(W @ W) @ W).all()
        with pytest.raises(FloatingPointError):
            jnp.exp(1e3 * (W @ W))
