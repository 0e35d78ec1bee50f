import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from autoprec._formats import nvfp4
from autoprec._formats.dots import scaled_dot
from autoprec._formats.operands import Operand
from autoprec._jax import Hardware
from tests import jaxprs
from tests.formats.reference import (
    BF16_ROUNDING,
    E4M3,
    balanced,
    bf16,
    error,
    normal,
    three_matmuls,
)
from tests.formats.test_fp8 import dots, uneven

# On normal data, int8 gives 0.01. NVFP4 gives 0.14, and 0.18 with stochastic rounding.
ROUNDING = {"int8": 0.015, "nvfp4": 0.2}
SHAPES = (130, 140), (140, 150), (130, 150)  # No block divides these.


@functools.cache
def compiled(name):
    """The three matmuls of a layer. Tests share their shapes, and so their compile."""
    return jax.jit(functools.partial(three_matmuls, name, jnp.matmul))


def in_int8(x):
    """Rounds a matrix whose rows are summed over."""
    scale = np.abs(x).max(1, keepdims=True) / np.float32(127)
    return np.rint(x * (1 / scale)).astype(np.float64) * scale


def in_nvfp4(x, rows=1):
    out, outer = np.zeros(x.shape), np.abs(x).max() / np.float32(448 * 6)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], 16):
            block = x[i : i + rows, j : j + 16].astype(np.float64) / outer
            if scale := float((np.abs(block).max() / 6).astype(E4M3)):
                codes = np.clip(block / scale, -6, 6).astype(jnp.float4_e2m1fn)
                out[i : i + rows, j : j + 16] = codes.astype(np.float64) * scale * outer
    return out


def test_int8_matches_numpy_and_has_int8_operands():
    x, w, g = map(bf16, uneven())
    pairs = (x, w.T), (g, w), [y.T for y in balanced(x, g)]
    expected = [in_int8(a) @ in_int8(b).T for a, b in pairs]
    assert error(compiled("int8")(x, w, g), expected) < BF16_ROUNDING
    assert error(x @ w, expected[0]) > 0.02
    assert dots(autoprec.autocast("int8")(jnp.matmul), x, w) == [("int8", "int8")] * 3


def test_a_long_int8_sum_does_not_wrap_around():
    terms = 2**31 // 127**2 + 2
    x = jax.ShapeDtypeStruct((128, terms), jnp.float32)
    w = jax.ShapeDtypeStruct((terms, 128), jnp.float32)
    (dot,) = jaxprs.eqns(jaxprs.trace(autoprec.autocast("int8")(jnp.matmul), x, w), "dot_general")
    # A real product of this size is slow, so run the same dot on one row and one column.
    ones = jnp.full((1, terms), 127, jnp.int8)
    assert jnp.matmul(ones, ones.T, preferred_element_type=jnp.int32) < 0
    assert dot.invars[0].aval.dtype == jnp.int8 and dot.outvars[0].aval.shape == (2, 128, 128)
    axes, operand = (("m", "k"), ("n", "k"), ("m", "n")), Operand(ones)
    total = scaled_dot(axes, operand, operand, jnp.float32, jnp.float32)
    assert total[0, 0] == pytest.approx(terms * 127**2, rel=1e-7)


def test_nvfp4_matches_numpy_with_unbiased_gradients_that_repeat():
    x, w, g = map(bf16, normal(*SHAPES))
    x[0, 0] = w[0, 0] = 251 / 32  # A prime maximum leaves no ties for the last bit to decide.
    left, right = balanced(x, g)
    run = compiled("nvfp4")
    assert error(run(x, w, g)[0], in_nvfp4(x) @ in_nvfp4(w.T, 16).T) < BF16_ROUNDING

    def draw(step):
        """A change to one element draws every element afresh."""
        changed = g.copy()
        changed[0, 0] = step / 64
        return run(x, w, changed)[1:]

    hadamard = nvfp4._SIGNS[:, None] * functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 4) / 4
    spread = np.eye(130)
    spread[:128, :128] = np.kron(np.eye(8), hadamard)
    expected = g @ in_nvfp4(w, 16).T, in_nvfp4(bf16(left.T @ spread)) @ (right.T @ spread).T
    draws = [draw(step) for step in range(64)]
    for one, many, wanted in zip(draws[0], zip(*draws, strict=True), expected, strict=True):
        assert error(one, wanted) > 0.1
        assert error(np.mean(many, 0), wanted) < 0.025  # 0.14 / sqrt(64), and 0.01 clipped.
    np.testing.assert_array_equal(draw(5)[1], draws[5][1])


@pytest.mark.parametrize("name", ROUNDING)
def test_zeros_tiny_and_huge_values_and_overflows(name):
    x, w, g = normal(*SHAPES)
    run = compiled(name)
    x[3] = 0
    assert not run(x, w, g)[0][3].any()
    assert not any(result.any() for result in run(0 * x, w, 0 * g))
    for size in (1e-20, 1e20):
        assert error(run(x, w, size * g), (x @ w, size * g @ w.T, size * x.T @ g)) < ROUNDING[name]
    for bad in (np.inf, np.nan):
        x[7, 1] = g[2, 5] = bad
        out, dx, dw = run(x, w, g)
        assert not np.isfinite(np.concatenate([out[7], dx[2], dw[1], dw[:, 5]])).any()


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize(("rows", "share"), [(slice(100, None), 0), (0, 0), (0, 1e-4)])
def test_a_huge_token_with_little_gradient_sets_no_scale(name, rows, share):
    x, w, g = normal(*SHAPES)
    x[rows], g[rows] = 1e4 * x[rows], share * g[rows]
    assert error(compiled(name)(x, w, g)[2], x.T @ g) < ROUNDING[name]
    assert error(in_int8(x.T) @ in_int8(g.T).T, x.T @ g) > 0.5


@pytest.mark.parametrize("name", ["int8", "fp8", "fp8_rowwise"])
def test_a_gpu_gets_the_same_products(name):
    x, w, g = normal(*SHAPES)
    program = jaxprs.trace(
        lambda *xs: jax.vjp(autoprec.autocast(name)(jnp.matmul), *xs)[1](g), x, w
    )
    for eqn in jaxprs.eqns(program, "autoprec_matmul"):
        operands = [x.astype(jnp.bfloat16) for x in normal(*(v.aval.shape for v in eqn.invars))]
        run = jax.jit(eqn.params["rule"].evaluate, static_argnums=1)
        found, plain = (np.float32(run(operands, card)) for card in (Hardware("cuda", 9), None))
        np.testing.assert_allclose(found, plain, rtol=2**-7)  # Neighbours in bf16, at most.
        assert np.mean(found != plain) < 0.1


def test_nvfp4_in_a_sharded_einsum():
    def fn(a, b):
        return jnp.einsum("bthd,dhk->btk", a, b)

    x, w, g = normal(*SHAPES)
    arrays = x.reshape(2, 65, 5, 28), w.reshape(5, 28, 150).swapaxes(0, 1), g.reshape(2, 65, 150)
    halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data"))
    out, dx, dw = three_matmuls("nvfp4", fn, *jax.device_put(arrays, halves))
    exact = x @ w, g @ w.T, x.T @ g
    flat = out.reshape(g.shape), dx.reshape(x.shape), dw.swapaxes(0, 1).reshape(w.shape)
    assert 0.1 < error(flat, exact) < ROUNDING["nvfp4"]


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_blackwell_multiplies_what_the_emulation_does(name):
    x, w, g = normal((2, 65, 5, 28), (28, 5, 150), (65, 2, 150))
    forward = autoprec.autocast(name)(functools.partial(jnp.einsum, "bthd,dhk->tbk"))
    program = jaxprs.trace(lambda x, w, g: jax.vjp(forward, x, w)[1](g)[1], x, w, g)
    (eqn,) = jaxprs.eqns(program, "autoprec_matmul")  # The weight's gradient.
    operands = [x.astype(jnp.bfloat16) for x in normal(*(var.aval.shape for var in eqn.invars))]

    @jax.jit
    def both(*operands):
        return [eqn.params["rule"].evaluate(operands, Hardware("cuda", card)) for card in (10, 9)]

    # On a CPU, JAX expands a scaled dot into what it means.
    assert len(jaxprs.eqns(both.trace(*operands).jaxpr, "scaled_dot")) == 1
    assert error(*both(*operands)) < 1e-4  # A few sums round the other way.


def test_explain_counts_one_matmul_and_says_what_stays_in_bf16():
    def loss(w, x):
        return (jnp.tanh(x @ w) @ w[:, :65]).sum()

    w, x = normal((128, 128), (128, 128))
    report = autoprec.explain(autoprec.autocast("nvfp4")(loss))(w, x)
    assert "100% of 6.32 M" in str(report)  # The Hadamard transform is not counted.
    assert "128 x 128 x 65 is too small to gain from nvfp4" in str(report)
