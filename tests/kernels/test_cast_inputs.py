"""`cast_inputs`: narrow in, run as written, and the caller's types out."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import autoprec
from tests import jaxprs
from tests.optional import nnx

F32, BF16, FP16 = jnp.float32, jnp.bfloat16, jnp.float16
X, W = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)


def pallas_dot(x, w):
    def kernel(x, w, out):
        out[...] = (x[...].astype(F32) @ w[...].astype(F32)).astype(out.dtype)

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


kernel = jax.custom_vjp(pallas_dot)
kernel.defvjp(
    lambda x, w: (pallas_dot(x, w), (x, w)),
    lambda saved, g: (pallas_dot(g, saved[1].T), pallas_dot(saved[0].T, g)),
)
dense = autoprec.cast_inputs(kernel)


def kernel_dtypes(fn, policy, *args):
    return jaxprs.operand_dtypes(jaxprs.trace(autoprec.autocast(policy)(fn), *args), "pallas_call")


def rounded(x, dtype):
    return np.asarray(x).astype(dtype).astype(np.float64)


AROUND = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), None), x, length=1)[0],
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize(("policy", "dtype"), [("bf16", BF16), ("fp16", FP16)])
def test_a_pallas_kernel_and_its_rule_run_narrow(around, policy, dtype):
    def step(x, w):
        out, pull_back = jax.vjp(autoprec.autocast(policy)(AROUND[around](dense)), x, w)
        return out, *pull_back(jnp.asarray(W))

    traced = jaxprs.operand_dtypes(jaxprs.trace(step, X, W), "pallas_call")
    assert traced == {np.dtype(dtype).name, "bfloat16"}  # That is for values beyond fp16's range.
    x, w = rounded(X, dtype), rounded(W, dtype)
    for got, want in zip(jax.jit(step)(X, W), (x @ w, w @ w.T, x.T @ w), strict=True):
        assert got.dtype == F32
        np.testing.assert_allclose(got, want, rtol=jnp.finfo(dtype).eps, atol=1e-5)  # One rounding.


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_a_finite_value_stays_finite_under_fp16(wrap):
    attend = autoprec.cast_inputs(lambda scores, bias: jax.nn.softmax(scores + bias))
    bias = np.where(np.tri(16, k=-1), 0, -1e9).astype(np.float32)  # The first row is all hidden.
    assert np.isnan(attend(X.astype(FP16), jnp.asarray(bias).astype(FP16))).any()
    actual = wrap(autoprec.autocast("fp16")(attend))(X, bias)
    np.testing.assert_allclose(actual, attend(X, bias), atol=2**-7)  # A few roundings to bf16.


def test_it_changes_nothing_outside_autocast_or_where_that_is_disabled():
    plain = str(jaxprs.trace(pallas_dot, X, W))
    wrapped = jax.jit(autoprec.cast_inputs(pallas_dot))
    assert str(jaxprs.trace(autoprec.cast_inputs(pallas_dot), X, W)) == plain
    assert kernel_dtypes(wrapped, "bf16", X, W) == {"bfloat16"}
    assert kernel_dtypes(autoprec.autocast(enabled=False)(wrapped), "bf16", X, W) == {"float32"}
    np.testing.assert_array_equal(wrapped(X, W), pallas_dot(X, W))  # The cache is warm by now.


def test_the_function_runs_as_written():
    softmax = autoprec.autocast("bf16")(autoprec.cast_inputs(lambda x: jnp.exp(x @ x)))
    assert jaxprs.operand_dtypes(jaxprs.trace(softmax, X), "exp") == {"bfloat16"}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_only_castable_arrays_are_cast(wrap):
    seen = {}

    @autoprec.cast_inputs
    def record(tree, *, keyword):
        seen.update({k: jnp.asarray(v).dtype.name for k, v in {**tree, "keyword": keyword}.items()})

    tree = {"numpy": np.ones(2), "half": jnp.ones(2, FP16), "weak": jnp.full(2, 1.0), "scalar": 0.1}
    tree |= {"int": jnp.arange(2), "fp8": jnp.ones(2, jnp.float8_e4m3fn), "z": jnp.ones(2) * 1j}
    autoprec.autocast("bf16")(wrap(record))(tree, keyword=jnp.ones(2))
    assert seen == dict.fromkeys(["numpy", "half", "weak", "keyword"], "bfloat16") | {
        "scalar": "float32",
        "int": "int32",
        "fp8": "float8_e4m3fn",
        "z": "complex64",
    }


@pytest.mark.parametrize("policy", ["bf16", "fp16", "f32"])
@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, F32), (FP16, FP16)])
def test_results_keep_the_types_that_the_caller_expects(policy, dtypes):
    def fn(x, w):
        fixed = {"bf16": x.astype(BF16), "f32": x.astype(F32), "index": x.argmax(), "tag": "text"}
        return {"first": x, "promoted": x * w, **fixed}

    def types(fn):
        args = (jnp.ones(2, dtype) for dtype in dtypes)
        return {name: getattr(x, "dtype", x) for name, x in fn(*args).items()}

    assert types(autoprec.autocast(policy)(autoprec.cast_inputs(fn))) == types(fn)


def sixteen_bits_only(x):
    if x.dtype == F32:
        raise NotImplementedError("16 bits only")
    return x + x, x.argmax()


def test_reports_take_a_kernel_that_refuses_float32():
    model = autoprec.cast_inputs(sixteen_bits_only)
    ops = autoprec.explain(model, "fp16", argnums=None)(X).ops
    assert {op.dtype for op in ops if op.name in ("add", "argmax")} == {"fp16"}
    assert not autoprec.audit(model, "fp16")(X).needs_action
    with pytest.raises(NotImplementedError, match="16 bits only"):
        autoprec.explain(model)(X)


def test_a_kernel_that_refuses_float32_and_one_that_is_broken():
    with autoprec.autocast("bf16"):
        out, index = autoprec.cast_inputs(sixteen_bits_only)(X)
        with pytest.raises(TypeError, match="reshape"):
            autoprec.cast_inputs(lambda x: x.reshape(3))(jnp.asarray(X))
    assert (out.dtype, index.dtype) == (F32, jnp.int32)
    np.testing.assert_array_equal(out, 2 * rounded(X, BF16))


@pytest.mark.parametrize("around", AROUND)
def test_a_rule_for_a_scope_chooses_the_dtype(around):
    policy = autoprec.get_policy("bf16", modules={"head": "f32"})
    head = AROUND[around](jax.named_scope("head")(dense))
    assert kernel_dtypes(head, policy, X, W) == {"float32"}


def test_a_rule_for_a_module_chooses_the_dtype():
    class Head(hk.Module):
        def __call__(self, x):
            return jax.jit(dense)(x, x)

    policy = autoprec.get_policy("bf16", modules={Head: "fp16"})
    model = hk.transform(lambda x: Head()(x))
    assert kernel_dtypes(lambda x: model.apply({}, None, x), policy, X) == {"float16", "bfloat16"}


def test_audit_compares_the_kernel_with_float32_and_widens_it():
    model = jax.named_scope("big")(lambda x: dense(x, x))
    report = autoprec.audit(model, "fp16", tolerance=0.01)(np.full((16, 16), 300, np.float32))
    assert (report.overflow.module, report.overflow.in_float32) == ("big", False)
    assert report.policy == autoprec.Policy("fp16", modules={"big": "bf16"})


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_module_that_is_passed_in_keeps_its_updates(wrap):
    class Counted(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.float32(1000))

        @autoprec.cast_inputs
        def __call__(self, x):
            self.calls[...] += 1
            return x

    module = Counted()
    assert wrap(autoprec.autocast("bf16")(lambda module: module(X)))(module).dtype == F32
    assert module.calls[...] == 1001


def test_it_takes_a_function():
    with pytest.raises(TypeError, match=r"cast_inputs\(kernel\)"):
        autoprec.cast_inputs("bf16")
