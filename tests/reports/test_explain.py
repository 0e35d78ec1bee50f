import functools
import html.parser
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console

import autoprec
from tests import jaxprs
from tests.engine.transforms import under_a_loss_scale
from tests.frameworks.models import MODELS
from tests.reports import models
from tests.reports.models import line_of


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


SQUARE, HALF = array(8, 8), array(8, 8, dtype=jnp.bfloat16)


def assert_totals_agree(report, jaxpr):
    matmuls = [(eqn, n) for eqn, n in jaxprs.walk(jaxpr) if jaxprs.name(eqn) in jaxprs.MATMULS]
    assert report.matmul_flops == sum(n * jaxprs.flops(eqn) for eqn, n in matmuls)
    assert report.narrow_share == jaxprs.narrow_share(jaxpr)


def residual_bytes(loss, params, *args):
    """What JAX's own pullback holds, besides arguments and constants."""
    jaxpr = jaxprs.trace(lambda p, *args: jax.vjp(lambda p: loss(p, *args), p)[1], params, *args)
    made = {var for eqn in jaxpr.eqns for var in eqn.outvars}
    saved = [var.aval for var in made if any(var is out for out in jaxpr.jaxpr.outvars)]
    return sum(aval.size * aval.dtype.itemsize for aval in saved)


@pytest.mark.parametrize("activation_dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_totals_agree_with_an_independent_count(name, activation_dtype):
    model = MODELS[name]()
    shapes = model.shapes()
    head = "logits" if name == "haiku_resnet18" else "head"  # Wide, so that the share is not 1.
    policy = autoprec.get_policy("bf16", modules={head: "f32"}, activation_dtype=activation_dtype)
    loss = autoprec.autocast(policy)(model.loss)
    report = autoprec.explain(jax.grad(loss))(shapes)
    assert_totals_agree(report, jaxprs.trace(jax.grad(loss), shapes))
    assert {op.module.split("/")[-1] for op in report.wide_matmuls} == {head}
    # A pullback may also hold a norm's mean that no live op reads, which explain leaves out.
    held = residual_bytes(loss, shapes)
    assert 0.99 * held <= report.saved_bytes <= held
    assert not report.hazards


@pytest.mark.parametrize("model", [models.unrolled, models.scanned])
@pytest.mark.parametrize("policy", ["f32", "fp16"])
def test_a_forward_pass_counts_every_layer_and_what_it_would_save(model, policy):
    args = models.arguments()
    report = autoprec.explain(model, policy)(*args)
    assert report.matmul_flops == models.LAYERS * 2 * models.WIDTH**3
    assert report.narrow_share == (policy == "fp16")
    assert report.saved_bytes == residual_bytes(
        under_a_loss_scale(autoprec.autocast(policy)(model)), *args
    )


def test_needs_only_shapes():
    report = autoprec.explain(lambda w, x: jnp.tanh(x @ w), "bf16")(*[array(2**20, 2**20)] * 2)
    assert report.matmul_flops == 2**61
    assert report.saved_bytes >= 2 * 2**41  # x and the product, in bf16: four terabytes.


def test_says_that_softmax_is_float32_and_where_it_is():
    def attention(q, k):
        with jax.named_scope("block"), jax.named_scope("attention"):
            scores = jnp.einsum("td,sd->ts", q, k)
            return jax.nn.softmax(scores) @ k

    jax.nn.softmax(jnp.ones((8, 8)))  # JAX's caches must not lead to this line.
    report = autoprec.explain(jax.grad(lambda q, k: attention(q, k).sum()), "bf16")(SQUARE, SQUARE)
    exps = {(op.dtype, op.rule, op.module, op.source) for op in report.ops if op.name == "exp"}
    assert exps == {("f32", "full", "block/attention", line_of(attention, "softmax"))}
    matmuls = {(op.dtype, op.module, op.backward) for op in report.ops if op.is_matmul}
    assert matmuls == {("bf16", "block/attention", False), ("bf16", "block/attention", True)}


def test_names_the_reason_for_each_wide_matmul():
    def model(x):
        with jax.named_scope("head"):
            x = x @ x
        x = jnp.dot(x, x, precision="highest")
        with autoprec.autocast(enabled=False):
            x = x @ x
        x = jnp.tanh(x)
        return (x @ x)[0] @ x[0]

    report = autoprec.explain(model, autoprec.get_policy("bf16", modules={"head": "f32"}))(SQUARE)
    expected = ["rule for 'head'", "precision=", "disabled", "vector times a vector"]
    for op, reason in zip(report.wide_matmuls, expected, strict=True):
        assert reason in op.reason and op.reason in str(report)
    (outside,) = autoprec.explain(jnp.matmul)(SQUARE, SQUARE).wide_matmuls
    assert "outside any autocast block" in outside.reason


@pytest.mark.parametrize("compute", ["bf16x3", "bf16x6", "fp8", "mxfp8", "int8", "nvfp4"])
def test_a_matmul_of_several_ops_counts_once_and_as_narrow(compute):
    loss = autoprec.autocast(compute)(lambda w, x: (x @ w).sum())
    report = autoprec.explain(jax.value_and_grad(loss, (0, 1)))(*[array(128, 128)] * 2)
    assert [(op.name, op.dtype) for op in report.ops if op.is_matmul] == [
        ("dot_general", compute)
    ] * 3
    assert (report.matmul_flops, report.narrow_share) == (3 * 2 * 128**3, 1)


def test_counts_all_devices_and_ragged_dots_but_no_dead_code():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    split = jax.shard_map(
        jnp.matmul, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")
    )
    ragged = functools.partial(jax.lax.ragged_dot, group_sizes=np.array([3, 5], np.int32))
    one_of_two = lambda x, w: jax.jit(lambda: (x @ w, w @ x))()[0]  # noqa: E731
    for fn, w in [(split, SQUARE), (ragged, array(2, 8, 8)), (one_of_two, SQUARE)]:
        assert autoprec.explain(fn, "bf16", argnums=None)(SQUARE, w).matmul_flops == 2 * 8**3


def test_says_what_it_cannot_know_about_a_while_loop():
    def power(x):
        return jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: jnp.exp(y @ x), x)

    report = autoprec.explain(power, "bf16")(SQUARE)
    assert (report.narrow_share, report.saved_bytes) == (1, None)
    assert "count once" in str(report) and "cannot differentiate" in str(report)


def test_passes_other_arguments_as_they_are():
    def model(x, activation, *, train):
        return activation(x @ x) if train else x

    assert autoprec.explain(model)(SQUARE, jnp.tanh, train=True).matmul_flops == 2 * 8**3
    assert "no matmuls" in str(autoprec.explain(model)(SQUARE, jnp.tanh, train=False))


def total(xs):
    return jax.lax.scan(lambda total, x: (total + x, None), xs[0], xs)[0]


HAND_CAST = {
    "softmax": (jax.nn.softmax, "softmax"),
    "log_softmax": (jax.nn.log_softmax, "softmax"),
    "sum": (jnp.sum, "sum"),
    "bias gradient": (lambda x: jax.vjp(lambda b: x + b, x[0])[1](x), "sum"),
    "cumsum": (jnp.cumsum, "running total"),
    "loop": (total, "running total"),
    "rsqrt": (jax.lax.rsqrt, "sensitive op"),
}


@pytest.mark.parametrize("case", HAND_CAST)
def test_flags_sensitive_maths_in_16_bits(case):
    fn, kind = HAND_CAST[case]
    report = autoprec.explain(fn)(HALF)
    assert (kind, "bf16") in {(hazard.kind, hazard.dtype) for hazard in report.hazards}
    assert f"bf16 {kind}" in str(report)
    assert not autoprec.explain(fn)(SQUARE).hazards
    # Autocast mends them all but a carry, whose type it may not change.
    assert bool(autoprec.explain(fn, "bf16")(HALF).hazards) == (case == "loop")


def test_does_not_flag_careful_casts_or_a_residual_stream():
    def model(x):
        x, _ = jax.lax.scan(lambda x, _: (x + x @ x, None), x, length=3)
        return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)

    assert not autoprec.explain(model)(HALF).hazards


def test_the_table_folds_equal_layers_and_shows_the_odd_one():
    policy = autoprec.get_policy("bf16", modules={"layer_7": "f32"})
    text = str(autoprec.explain(models.unrolled, policy)(*models.arguments()))
    rows = [
        line.split() for line in text.splitlines() if line.startswith("layer_") and "dot" in line
    ]
    assert [row[:3] for row in rows] == [
        ["layer_{0..6,8..11}", "dot", "bf16"],
        ["layer_7", "dot", "f32"],
    ]
    assert "91.7% of 12.3 k" in text and "models.py:" in text


@pytest.mark.parametrize(
    "report", [autoprec.explain, functools.partial(autoprec.audit, tolerance=1e-5)]
)
def test_names_are_never_read_as_markup(report):
    name = "<img src=x>[red]{0}&"
    shown = report(jax.named_call(jnp.matmul, name=name), "bf16")(models.X, models.X)

    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(shown._repr_html_() + shown.table()._repr_html_())
    assert texts.count(name) >= 2 and "table" in tags and "img" not in tags

    console = rich.console.Console(file=io.StringIO(), width=120)
    console.print(shown)
    assert name in console.file.getvalue() and name in str(shown)
