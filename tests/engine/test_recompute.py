"""`recompute` and `activation_dtype`, read from the jaxpr and from what the pullback holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import autoprec
from autoprec import autocast, get_policy
from tests import jaxprs
from tests.engine.transforms import normal, relative_error

ROWS, WIDTH, LAYERS = 256, 16, 3
X = normal(0, ROWS, WIDTH)
PARAMS = {
    "up": normal(1, LAYERS, WIDTH, 4 * WIDTH) / 4,
    "bias": normal(2, LAYERS, 4 * WIDTH),
    "down": normal(3, LAYERS, 4 * WIDTH, WIDTH) / 8,
}
ON, OFF = get_policy("bf16"), get_policy("bf16", recompute=False)
NARROW = get_policy("bf16", activation_dtype="bf16")


def block(x, p):
    return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"] + p["bias"]) @ p["down"]


def unrolled(params, x, block=block):
    for i in range(LAYERS):
        x = block(x, jax.tree.map(lambda p, i=i: p[i], params))
    return jnp.mean(x**2)


def scanned(params, x):
    return jnp.mean(lax.scan(lambda x, p: (block(x, p), None), x, params)[0] ** 2)


def with_form(policy, f):
    def run(*args):
        with autocast(policy):
            return f(*args)

    return run


def saved_bytes(f, *args):
    """What the pullback holds once JAX has dropped what it never reads."""
    jaxpr = jaxprs.trace(lambda *args: jax.vjp(f, *args)[1], *args)
    pullback = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], *args)
    used = jax.jit(lambda pullback: pullback(jnp.float32(1))).lower(pullback).compile()
    assert len(jaxpr.out_avals) == len(jax.tree.leaves(pullback))
    return used.memory_analysis().argument_size_in_bytes


def count(f, name, *args):
    return sum(
        times for eqn, times in jaxprs.walk(jaxprs.trace(f, *args)) if jaxprs.name(eqn) == name
    )


@pytest.mark.parametrize("model", [unrolled, scanned])
def test_recompute_saves_memory_and_repeats_no_matmul(model):
    on, off = with_form(ON, model), with_form(OFF, model)
    assert saved_bytes(on, PARAMS, X) < 0.4 * saved_bytes(off, PARAMS, X)
    assert count(jax.grad(on), "dot_general", PARAMS, X) == count(
        jax.grad(model), "dot_general", PARAMS, X
    )


@pytest.mark.parametrize("model", [unrolled, scanned])
@pytest.mark.parametrize("policy", [ON, NARROW], ids=["default", "narrow"])
def test_recompute_leaves_forward_values_unchanged(model, policy):
    def op_by_op(policy):
        """Without XLA's fusions, which round differently from one program to the next."""
        jaxpr = jaxprs.trace(autocast(policy)(model), PARAMS, X)
        with jax.disable_jit():
            return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *jax.tree.leaves(PARAMS), X)

    assert op_by_op(policy) == op_by_op(get_policy(policy, recompute=False))


@pytest.mark.parametrize("model", [unrolled, scanned])
@pytest.mark.parametrize("policy", [ON, NARROW], ids=["default", "narrow"])
def test_gradients_are_close_to_float32(model, policy):
    actual = jax.jit(jax.grad(autocast(policy)(model)))(PARAMS, X)
    for name, expected in jax.jit(jax.grad(model))(PARAMS, X).items():
        assert relative_error(actual[name], expected) < 2.0**-6  # A few roundings of 2^-8.


def test_side_effects_run_once():
    calls = []

    def f(x):
        h = jnp.tanh(x @ PARAMS["up"][0])
        jax.debug.callback(lambda _: calls.append("callback"), h)
        calls.append("python")
        return (jnp.tanh(h) @ PARAMS["down"][0]).sum()

    jax.jit(jax.grad(autocast(ON)(f)))(X)
    jax.effects_barrier()
    assert calls == ["python", "callback"]


def test_dropout_noise_is_drawn_once_and_saved_as_a_mask():
    def f(params, x):
        h = jax.nn.gelu(x @ params["up"][0])
        keep = jax.random.bernoulli(jax.random.key(0), 0.9, h.shape)
        return (jnp.where(keep, h / 0.9, 0) @ params["down"][0]).sum()

    assert count(jax.grad(autocast(ON)(f)), "random_bits", PARAMS, X) == 1
    # The matmul's result, the mask and the next operand take 5 bytes; float32 noise would add 3.
    assert saved_bytes(autocast(ON)(f), PARAMS, X) < 6.5 * ROWS * 4 * WIDTH


@pytest.mark.parametrize(
    "policy",
    [
        None,
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.save_only_these_names("h"),
    ],
)
def test_the_users_checkpoint_and_its_policy_decide(policy):
    def named(x, p):
        return x + checkpoint_name(jax.nn.gelu(x @ p["up"]), "h") @ p["down"]

    def model(params, x):
        return unrolled(params, x, jax.checkpoint(named, policy=policy))

    for name in ("dot_general", "tanh"):
        expected = count(jax.grad(model), name, PARAMS, X)
        assert count(jax.grad(autocast(ON)(model)), name, PARAMS, X) == expected


def test_eager_code_computes_each_op_once(monkeypatch):
    runs = []
    impl = lax.tanh_p.impl
    monkeypatch.setattr(lax.tanh_p, "impl", lambda *a, **k: runs.append(1) or impl(*a, **k))

    def f(x):
        return (lax.tanh(x @ PARAMS["up"][0]) @ PARAMS["down"][0]).sum()

    jax.grad(autocast(ON)(f))(X)
    assert len(runs) == 1


def test_f32_runs_a_float32_model_as_written():
    for name in ("tanh", "remat2"):
        expected = count(jax.grad(unrolled), name, PARAMS, X)
        assert count(jax.grad(autocast("f32")(unrolled)), name, PARAMS, X) == expected


def test_a_long_chain_stays_linear():
    def f(x, n):
        for _ in range(n):
            x = jnp.tanh(x)
        return (x @ PARAMS["up"][0]).sum()

    assert count(jax.grad(autocast(ON)(lambda x: f(x, 150))), "tanh", X) <= 2 * 150


def test_narrow_activations_carry_pointwise_ops_and_the_residual_stream():
    def full_size_sums(policy):
        sums = jaxprs.eqns(jaxprs.trace(autocast(policy)(unrolled), PARAMS, X), "add")
        return [
            eqn.outvars[0].aval.dtype.name for eqn in sums if eqn.outvars[0].aval.shape == X.shape
        ]

    jaxpr = jaxprs.trace(jax.grad(autocast(NARROW)(unrolled)), PARAMS, X)
    assert jaxprs.operand_dtypes(jaxpr, "tanh") == {"bfloat16"}
    assert jaxprs.operand_dtypes(jaxpr, "reduce_sum", "rsqrt") == {"float32"}
    assert set(full_size_sums(ON)) == {"float32"}
    assert full_size_sums(NARROW)[-2:] == ["bfloat16"] * 2
    assert saved_bytes(autocast(NARROW)(unrolled), PARAMS, X) < saved_bytes(
        autocast(ON)(unrolled), PARAMS, X
    )


@pytest.mark.parametrize(
    "sensitive",
    [
        lambda h: jax.nn.softmax(0.37 * h + jnp.where(h > 0, 0, -1e30)),
        lambda h: jax.nn.standardize(h + 100.3),
        lambda h: h * lax.rsqrt(jnp.mean(h * h * 1e6, -1, keepdims=True)),
        lambda h: jnp.mean((h + 0.1 - normal(5, *h.shape)) ** 2) * jnp.ones_like(h),
    ],
    ids=["masked_softmax", "layer_norm", "rms_norm", "loss"],
)
def test_narrow_activations_leave_sensitive_maths_alone(sensitive):
    def f(x):
        return sensitive(x @ PARAMS["up"][0]) @ PARAMS["down"][0]

    narrow = autoprec.get_policy("fp16", activation_dtype="fp16")
    strict = {"xla_allow_excess_precision": False}
    lean, default = (jax.jit(autocast(p)(f), compiler_options=strict) for p in (narrow, "fp16"))
    np.testing.assert_array_equal(lean(X), default(X))


NAMES = "celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log1mexp log_sigmoid mish "
NAMES += "relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus "
NAMES += "standardize tanh"
ACTIVATIONS = {name: getattr(jax.nn, name) for name in NAMES.split()} | {
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu by erf": lambda x: x * (1 + jax.lax.erf(x / 2**0.5)) / 2,
    "squared relu": lambda x: jax.nn.relu(x) ** 2,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_saves_no_more_than_its_16_bit_input(name):
    def mlp(x, up, bias, down):
        h = ACTIVATIONS[name](x @ up + bias)
        return (h @ down[: h.shape[1]]).sum()

    shapes = (300, 128), (128, 512), (512,), (512, 128)
    args = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    saved = jax.eval_shape(lambda *xs: jax.vjp(autoprec.autocast("bf16")(mlp), *xs)[1], *args)
    hidden = [x for x in jax.tree.leaves(saved) if x.shape == (300, 512)]
    assert 0 < sum(x.dtype.itemsize for x in hidden) <= 2 + 2  # The next matmul saves its operand.


def test_a_pool_with_no_window():
    def loss(w, x):
        h = jax.nn.relu(x @ w)
        return (
            h.sum() + jax.lax.reduce_window(h, -jnp.inf, jax.lax.max, (2, 1), (2, 1), "VALID").sum()
        )

    w, x = jnp.eye(16), jnp.ones((1, 16))
    assert (jax.jit(jax.grad(autoprec.autocast("bf16")(loss)))(w, x) == 1).all()
