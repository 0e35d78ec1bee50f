import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from tests.engine.transforms import under_a_loss_scale
from tests.optional import nnx
from tests.reports import models
from tests.reports.models import BAD, X, line_of, relative_error

W = models.WEIGHTS[0]
MATMUL_LINE = line_of(models.layer, "# the matmul")

stacks = pytest.mark.parametrize(
    ("model", "module", "iteration"),
    [(models.unrolled, f"layer_{BAD}", ()), (models.scanned, "layer", (BAD,))],
    ids=["unrolled", "scanned"],
)


def gradient(model, policy, args, scale=1.0):
    """Runs as a training step would, with nothing of audit's."""
    loss = model if policy is None else autoprec.autocast(policy)(model)
    return jax.jit(under_a_loss_scale(jax.grad(lambda *args: loss(*args) * scale)))(*args) / scale


def pasted(report):
    namespace = {"autoprec": autoprec, "hk": hk}
    code = str(report)
    exec(code[code.index("policy = ") :], namespace)
    return namespace["policy"]


@stacks
def test_names_a_planted_overflow_and_its_policy_removes_it(model, module, iteration):
    args = models.arguments(before=1e6, after=1e-6)
    report = autoprec.audit(jax.jit(model), "fp16", tolerance=2e-3)(*args)

    found = report.overflow
    assert (found.module, found.iteration, found.source) == (module, iteration, MATMUL_LINE)
    assert (found.dtype, found.backward, found.in_float32) == ("fp16", False, False)
    assert len(report.matmuls) == models.LAYERS
    assert [m.headroom < 1 for m in report.matmuls] == [i == BAD for i in range(models.LAYERS)]

    assert [key for key, _ in report.policy.modules] == [module]
    assert pasted(report) == report.policy
    assert not np.isfinite(gradient(model, "fp16", args)).all()
    mended = gradient(model, report.policy, args, report.policy_scale)
    assert relative_error(mended, gradient(model, None, args)) <= 2e-3


@stacks
def test_names_a_planted_underflow_and_its_scale_removes_it(model, module, iteration):
    args = models.arguments(after=1e-7)
    report = autoprec.audit(model, "fp16")(*args)

    found = report.underflow
    assert (found.module, found.iteration, found.source) == (module, iteration, MATMUL_LINE)
    assert report.overflow is None
    assert found.underflow > 0.99 and found.scaled_underflow < 0.02
    assert [m.underflow > 0 for m in report.matmuls] == [i == BAD for i in range(models.LAYERS)]

    assert not gradient(model, "fp16", args)[BAD].any()
    mended = gradient(model, "fp16", args, report.recommended_scale)
    # Even scaled, this layer's gradients are fp16 subnormals with two or three digits.
    assert relative_error(mended[BAD], gradient(model, None, args)[BAD]) < 5e-3
    assert (
        autoprec.audit(model, "fp16", loss_scale=report.recommended_scale)(*args).underflow is None
    )


def test_names_an_overflow_in_the_backward_pass_and_lowers_the_scale():
    args = models.arguments(before=1e-2, after=1e2)
    report = autoprec.audit(models.scanned, "fp16", loss_scale=2.0**17)(*args)
    found = report.overflow
    assert (found.module, found.iteration, found.source) == ("layer", (BAD,), MATMUL_LINE)
    assert found.backward and report.error < 1e-3 and report.gradient_error == np.inf
    assert report.recommended_scale < 2**17 and report.scaled_gradient_error < 2e-3


def spoilt(w, x):
    with jax.named_scope("inner"):
        return jnp.tanh(((x * 1e6) @ w) * 1e-6)


@jax.custom_vjp
def spoilt_with_rule(w, x):
    return spoilt(w, x)


spoilt_with_rule.defvjp(lambda w, x: jax.vjp(spoilt, w, x), lambda pullback, g: pullback(g))


def sharded(w, x):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    return jax.shard_map(spoilt, mesh=mesh, **specs)(w, x)


def looped(w, x):
    step = lambda carry: (carry[0] + 1, spoilt(w, carry[1] * carry[0]) + x)  # noqa: E731
    return jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0.0, x))[1]


HIDING_PLACES = {
    "checkpoint": jax.checkpoint(spoilt),
    "cond": lambda w, x: jax.lax.cond(x[0, 0] < 9, spoilt, jnp.add, w, x),
    "custom_vjp": spoilt_with_rule,
    "vmap": jax.vmap(jax.jit(spoilt), (None, 0)),
    "shard_map": sharded,
    "while": looped,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_sees_inside_every_transformation(place):
    def loss(w, x):
        with jax.named_scope("outer"):
            return HIDING_PLACES[place](w, x).sum()

    report = autoprec.audit(loss, "fp16", argnums=None if place == "while" else 0)(W, X)
    assert (report.overflow.module, report.overflow.source) == ("outer/inner", line_of(spoilt, "@"))
    assert report.overflow.iteration == ((1,) if place == "while" else ())
    assert {m.module for m in report.matmuls} == {"outer/inner"}
    assert min(m.headroom for m in report.matmuls) == pytest.approx(
        65504e-6 / abs(X @ W).max(), 0.6
    )
    if place not in ("while", "custom_vjp"):
        assert [m.underflow is not None for m in report.matmuls] == [True]


def product(w, x):
    return jnp.matmul(x, w)


def test_a_matmuls_figures_match_numpy():
    weights = np.logspace(-12, 0, W.size, dtype=np.float32).reshape(W.shape)
    report = autoprec.audit(lambda w, x: (product(w, x) * weights).sum(), "fp16")(W, X)
    (matmul,) = report.matmuls
    exact = X.astype(np.float64) @ W
    narrow = (X.astype(np.float16).astype(np.float32) @ W.astype(np.float16)).astype(np.float16)
    assert matmul.error == pytest.approx(relative_error(narrow, exact), rel=1e-2)
    assert matmul.headroom == pytest.approx(65504 / max(abs(x).max() for x in (X, W, exact)))
    assert matmul.underflow == np.mean(weights.astype(np.float16) == 0)
    largest = max(weights.max(), abs(X.T @ weights).max())
    assert 65504 / 8 < largest * report.recommended_scale <= 65504 / 4


@pytest.mark.parametrize("compute", ["bf16", "bf16x3", autoprec.FP8(min_size=8)], ids=str)
def test_the_error_is_against_true_float32_whatever_the_function_was_wrapped_with(compute):
    expected = relative_error(autoprec.autocast(compute)(product)(W, X), X.astype(np.float64) @ W)
    for fn in (product, jax.jit(autoprec.autocast("fp16")(product))):
        report = autoprec.audit(fn, compute)(W, X)
        # Float32 itself is 1e-7 from float64, a fiftieth of three passes' error.
        assert report.error == pytest.approx(expected, rel=0.03)
        assert report.matmuls[0].error == pytest.approx(expected, rel=0.03)


def test_a_policy_is_not_compared_with_itself():
    assert autoprec.audit(autoprec.autocast("bf16")(product), "bf16")(W, X).error > 1e-3


def test_the_reference_ignores_casts_written_by_hand():
    def by_hand(w, x):
        return product(w.astype(jnp.bfloat16), x.astype(jnp.bfloat16)).astype(jnp.float32)

    expected = relative_error(by_hand(W, X), X.astype(np.float64) @ W)
    assert autoprec.audit(by_hand, "bf16")(W, X).error == pytest.approx(expected, rel=1e-3)


def test_code_with_its_own_casts_can_be_audited_as_written():
    def by_hand(x):
        x = x.astype(jnp.float16)
        return x / jnp.sqrt(jnp.mean(x * x))

    assert autoprec.audit(by_hand, "fp16")(300 * X).overflow is None
    report = autoprec.audit(autoprec.autocast(enabled=False)(by_hand), "fp16")(300 * X)
    # The result is finite, but all zeros.
    assert (report.overflow.op, report.overflow.dtype, report.error) == ("mul", "fp16", 1)


def test_an_inner_block_is_kept_but_the_wrapping_one_is_replaced():
    def model(w, x):
        x = x @ w
        with autoprec.autocast("bf16"):
            return x @ w

    for fn in (model, autoprec.autocast("f32")(model)):
        report = autoprec.audit(fn, "fp16")(W, X)
        assert [matmul.format for matmul in report.matmuls] == ["fp16", "bf16"]
        assert report.error > 1e-3  # So the reference did not keep the inner block.


def test_fp8_underflow_is_relative_to_the_scale_and_needs_no_history():
    weights = np.where(np.arange(8) < 2, 1e-14, 1e-3).astype(np.float32)
    recipe = autoprec.FP8(min_size=8, inputs=autoprec.Scaled("e4m3", history=4))
    report = autoprec.audit(lambda w, x: (product(w, x) * weights).sum(), recipe)(W, X)
    assert report.matmuls[0].underflow == 0.25
    assert report.gradient_error < 0.2 and "first step" in str(report)


def test_infinities_that_float32_makes_too_are_no_overflow():
    def loss(w, x):
        probabilities = jax.nn.softmax(jnp.where(np.tri(8, dtype=bool), x @ w, -jnp.inf))
        return jnp.maximum(jnp.log(probabilities), -9).sum()

    report = autoprec.audit(loss, "fp16", argnums=None)(W, X)
    assert report.overflow is None and report.error < 1e-3


def test_a_nan_that_is_not_precisions_fault_is_named_as_such():
    def loss(w, x):
        return jnp.log(x @ w).sum()

    report = autoprec.audit(loss, "fp16", tolerance=0.1, argnums=None)(W, X)
    assert (report.overflow.op, report.overflow.in_float32, report.policy) == ("log", True, None)
    assert "args[1] already holds inf" in str(autoprec.audit(product, "fp16")(W, X * np.inf))


def test_a_pointwise_overflow_is_mended_by_widening_its_module():
    def model(w, x):
        with jax.named_scope("first"):
            x = (x @ w) * 1e3
        with jax.named_scope("second"):
            return ((x * 1e3) * 1e-6) @ w

    policy = autoprec.get_policy("fp16", activation_dtype="fp16")
    report = autoprec.audit(model, policy, tolerance=2e-3)(W, X)
    assert (report.overflow.op, report.overflow.module) == ("mul", "second")
    assert report.policy.modules == (("second", "f32"),)


def test_says_so_when_no_policy_meets_the_tolerance():
    def model(w, x):
        return product(w, x).astype(jnp.bfloat16)

    report = autoprec.audit(model, "bf16", tolerance=1e-5)(W, X)
    assert report.policy is None and "No policy is within 1e-05" in str(report)


def test_a_policy_with_class_rules_and_a_recipe_can_be_pasted():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(8, name="head")(x)))
    params = {"head": {"w": W, "b": X[0]}}
    policy = autoprec.get_policy(autoprec.FP8(min_size=8), modules={hk.Linear: "bf16"})
    report = autoprec.audit(model.apply, policy, tolerance=1e-5)(params, X)
    assert pasted(report) == report.policy
    assert dict(report.policy.modules) == {hk.Linear: "bf16", "head": "f32"}


def haiku_pair():
    def forward(x):
        return hk.Linear(8, name="second")(1e6 * hk.Linear(8, name="first")(x))

    params = {name: {"w": W, "b": X[0]} for name in ("first", "second")}
    return lambda params, x: hk.transform(forward).apply(params, None, x), params, "second"


def linen_pair():
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(8)(x)
            return nn.Dense(8)(1e6 * x)

    params = {f"Dense_{i}": {"kernel": W, "bias": X[0]} for i in range(2)}
    return Pair().apply, {"params": params}, "Pair/Dense_1"


def nnx_pair():
    def linear():
        return nnx.Linear(8, 8, kernel_init=lambda *_: jnp.asarray(W), rngs=nnx.Rngs(0))

    return (
        lambda model, x: model(x),
        nnx.Sequential(linear(), lambda x: 1e6 * x, linear()),
        "layers/2",
    )


def equinox_pair():
    model = eqx.nn.MLP(8, 8, 8, 1, activation=lambda x: 1e6 * x, key=jax.random.key(0))
    return lambda model, x: jax.vmap(model)(x), model, "layers/1"


@pytest.mark.parametrize("build", [haiku_pair, linen_pair, nnx_pair, equinox_pair])
def test_names_a_module_of_each_library_as_its_rules_do(build):
    apply, params, module = build()
    report = autoprec.audit(apply, "fp16", tolerance=0.02)(params, X)
    assert (report.overflow.module, report.policy.modules) == (module, ((module, "bf16"),))
    assert not np.isfinite(autoprec.autocast("fp16")(apply)(params, X)).all()
    assert (
        relative_error(autoprec.autocast(report.policy)(apply)(params, X), apply(params, X)) < 0.02
    )


def test_the_plot_has_a_row_for_each_iteration_and_spans_the_data():
    report = autoprec.audit(models.scanned, "fp16")(*models.arguments(before=1e6, after=1e-6))
    values, gradients = report.plot().axes
    assert [tick.get_text() for tick in values.get_yticklabels()][BAD] == f"layer[{BAD}]  fp16"
    assert [max(line.get_xdata()) > 65504 for line in values.lines].index(True) == BAD
    assert gradients.get_xlim()[0] < 2**-25


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: autoprec.audit(product, "fp61"), ValueError, "fp61"),
        (lambda: autoprec.audit("fp16", product), TypeError, "takes a function"),
        (lambda: autoprec.audit(product, "fp16", tolerance=0), ValueError, "tolerance=0"),
        (lambda: autoprec.audit(product, "fp16", tolerance="1%"), TypeError, "tolerance='1%'"),
        (lambda: autoprec.audit(product, "fp16", loss_scale=-1), ValueError, "loss_scale=-1"),
        (lambda: autoprec.audit(product, "fp16", loss_scale=8)(W, X), ValueError, "scalar loss"),
        (lambda: autoprec.audit(product, "fp16", argnums=2)(W, X), ValueError, "argnums=2"),
        (lambda: autoprec.audit(jnp.argmax, "fp16")(X), ValueError, "no floating-point"),
        (
            lambda: autoprec.audit(lambda w: looped(w, X).sum(), "fp16")(W),
            ValueError,
            "argnums=None",
        ),
        (
            lambda: autoprec.audit(product, "fp16")(W, jax.ShapeDtypeStruct((8, 8), jnp.float32)),
            TypeError,
            r"args\[1\] is a ShapeDtypeStruct",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_derivative_that_jax_computes_early_belongs_to_the_backward_pass():
    norm = autoprec.audit(lambda w, x: jnp.linalg.norm(x @ w), "fp16")(0 * W, X).overflow
    assert (norm.op, norm.backward, norm.in_float32) == ("div", True, True)
    ratio = autoprec.audit(lambda w, x: (1 / (x @ w)).sum(), "fp16")(0 * W, X).overflow
    assert (ratio.op, ratio.backward) == ("div", False)
