"""The reports read the program that really runs, and name what the rewrites and rules did."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autoprec
from autoprec._passes.loss_head import cuts, finding
from tests.reports.models import line_of


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def named(remarks):
    return {(remark.name, remark.module) for remark in remarks}


def convnet(w, x):
    for name in "first", "second":
        with jax.named_scope(name):
            x = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME"))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")  # pool
    return x.sum()


def test_explain_names_recompute_and_its_peepholes_in_each_layer():
    args = array(8, 8, 3, 3), array(2, 8, 16, 16)
    report = autoprec.explain(convnet, "bf16")(*args)
    assert {("pool_before_relu", "first"), ("pool_before_relu", "second")} < named(report.rewrites)
    pool = next(r for r in report.rewrites if r.name == "pool_before_relu")
    assert pool.source == line_of(convnet, "# pool")
    assert f"Rewrite pool_before_relu in first (test_rewrites.py:{pool.source[-2:]})" in str(report)
    off = autoprec.explain(convnet, autoprec.get_policy("bf16", recompute=False))(*args)
    assert off.rewrites == off.declined == off.duplicates == ()


def test_matmuls_that_share_a_trace_keep_their_own_lines():
    def model(w, x):
        x = jnp.tanh(x @ w)  # one
        return jnp.tanh(x @ w).sum()  # two

    earlier = jax.grad(autoprec.autocast("bf16")(jax.jit(lambda w, x: (jnp.tanh(x @ w) @ w).sum())))
    autoprec.explain(earlier)(array(8, 8), array(8, 8))
    step = jax.grad(autoprec.autocast("bf16")(jax.jit(model)))
    report = autoprec.explain(step)(array(8, 8), array(8, 8))
    one, two = (line_of(model, marker) for marker in ("# one", "# two"))
    assert [op.source for op in report.ops if op.is_matmul] == [one, two, two, two, one]


def test_explain_names_the_rule_by_use_of_each_matmul():
    def model(x, experts, table):
        with jax.named_scope("body"):
            x = jnp.tanh(x @ table)
        with jax.named_scope("router"):
            gates = lax.top_k(x @ experts, 2)[0]
        with jax.named_scope("head"):
            return gates.sum() + jax.nn.logsumexp(x @ table, 1).sum()

    args = array(64, 256), array(256, 8), array(256, 256)
    report = autoprec.explain(model, "bf16", argnums=None)(*args)
    matmuls = [(op.module, op.dtype, op.use) for op in report.ops if op.is_matmul]
    assert matmuls == [("body", "bf16", ""), ("router", "f32", "router"), ("head", "bf16", "sharp")]
    text = str(report)
    assert "Extra care for a matmul in head" in text and "(the rule 'sharp')" in text
    assert "Wide matmul in router" in text
    assert not report.hazards
    off = autoprec.explain(model, autoprec.get_policy("bf16", by_use=False), argnums=None)(*args)
    assert {op.use for op in off.ops} == {""}


def test_a_rule_that_cannot_act_is_a_hazard():
    def model(x, w):
        with autoprec.autocast("bf16"):
            h = x @ w
        return h @ w, h.astype(int)

    report = autoprec.explain(model, "bf16", argnums=None)(array(64, 64), array(64, 64))
    (hazard,) = report.hazards
    assert (hazard.kind, hazard.dtype, hazard.source) == (
        "router",
        "bf16",
        line_of(model, "astype"),
    )
    assert hazard.reason in str(report)


def attend(w, x, weights_too=False):
    """Two layers. The projections share a line with the scores, and must not be taken for them."""
    for name in "first", "second":
        with jax.named_scope(name):
            scores = (x @ w[0]) @ (x @ w[1]).mT
            weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[-2], dtype=bool), scores, -jnp.inf))
            x = weights @ x
    return (jnp.square(x).mean(), weights) if weights_too else jnp.square(x).mean()


WRITTEN = autoprec.get_policy("bf16", attention="written")
LONG, SCORES = (array(2, 16, 16), array(4, 256, 16)), 2 * 4 * 256 * 256 * 16  # One matmul's FLOPs.


def test_explain_looks_inside_fused_attention():
    fused, written = (autoprec.explain(attend, policy)(*LONG) for policy in ("bf16", WRITTEN))
    assert {("attention", "first"), ("attention", "second")} <= named(fused.rewrites)
    assert named(written.declined) == {("attention", "first"), ("attention", "second")}
    assert "No rewrite attention in first (test_rewrites.py:" in str(written)
    assert (fused.matmul_flops, fused.narrow_share) == (written.matmul_flops, 1)
    assert {(op.dtype, op.source) for op in fused.ops if op.name == "exp"} == {
        ("f32", line_of(attend, "softmax"))
    }
    assert fused.saved_bytes < written.saved_bytes / 4
    assert fused.duplicates == fused.hidden == fused.hazards == fused.notes == ()


def sharded(w, x):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    mean = lambda w, x: lax.pmean(attend(w, x), "d")  # noqa: E731
    return jax.shard_map(mean, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())(w, x)


@pytest.mark.parametrize(("model", "route"), [(attend, "cudnn"), (sharded, "blockwise")])
def test_a_fused_gradient_counts_the_scores_once_more(model, route):
    def flops(policy):
        return autoprec.explain(jax.grad(autoprec.autocast(policy)(model)))(*LONG).matmul_flops

    assert flops(autoprec.get_policy("bf16", attention=route)) == flops(WRITTEN) + 2 * SCORES


def test_a_kernel_of_the_users_counts_once():
    policy = autoprec.get_policy("bf16", attention=jax.nn.dot_product_attention)
    own, written = (autoprec.explain(attend, p, argnums=None)(*LONG) for p in (policy, WRITTEN))
    assert (own.matmul_flops, own.notes) == (written.matmul_flops, ())


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.grad(f, has_aux=True)])
def test_explain_says_when_the_written_out_copy_stays_alive(wrap):
    report = autoprec.explain(wrap(autoprec.autocast("bf16")(attend)))(*LONG, weights_too=True)
    assert [(r.name, r.module) for r in report.duplicates] == [("attention", "second")]
    assert "Duplicate attention in second" in str(report)


def test_audit_runs_fused_attention_and_measures_its_matmuls():
    """A wrong kernel shows that the audited program is the one with the rewrite."""

    def halved(*args, **kwargs):
        return jax.nn.dot_product_attention(*args, **kwargs) / 2

    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape, np.float32) / 4 for shape in [(2, 8, 8), (1, 8, 8)])
    inner = autoprec.get_policy("bf16", attention=halved)
    policy = autoprec.get_policy("bf16", modules={"second": inner})
    report = autoprec.audit(attend, policy, argnums=None)(w, x)
    assert report.error == pytest.approx(0.75, abs=0.01)  # The loss is a square.
    assert [matmul.module for matmul in report.matmuls] == ["first"] * 4 + ["second"] * 4


def language_model(params, x, labels):
    with jax.named_scope("body"):
        h = jnp.tanh(x @ params[0])
    with jax.named_scope("head"):
        logits = h @ params[1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits


def chunked(*args):
    return language_model(*args)[0]


ROWS, WIDTH, CLASSES = 8192, 64, 32768
LARGE = [array(WIDTH, WIDTH), array(WIDTH, CLASSES)], array(ROWS, WIDTH), np.zeros(ROWS, np.int32)


@pytest.mark.parametrize(("policy", "passes"), [("bf16", 3), ("fp16", 4)])
def test_explain_counts_a_chunked_heads_passes_and_saves_no_logits(policy, passes):
    report = autoprec.explain(jax.value_and_grad(autoprec.autocast(policy)(chunked)))(*LARGE)
    flops = sum(op.flops for op in report.ops if op.is_matmul and op.module == "head")
    assert flops == passes * 2 * ROWS * WIDTH * CLASSES
    assert len([r for r in report.rewrites if r.name == "loss_head"]) == 1
    assert report.saved_bytes < ROWS * CLASSES / 16
    assert report.declined == report.duplicates == report.hazards == ()


def test_logits_that_outlive_the_loss_are_declined_or_computed_twice():
    def in_a_block(*args):
        with autoprec.autocast("bf16"):  # It cannot know yet that the logits will be returned.
            return language_model(*args)

    known = autoprec.explain(language_model, "bf16")(*LARGE)
    assert (named(known.declined), known.duplicates) == ({("loss_head", "head")}, ())
    for fn in in_a_block, jax.grad(in_a_block, has_aux=True):
        twice = autoprec.explain(fn)(*LARGE)
        assert (twice.declined, named(twice.duplicates)) == ((), {("loss_head", "head")})


def test_audit_follows_an_overflow_into_a_chunked_head(monkeypatch):
    monkeypatch.setattr(finding, "MIN_CLASSES", 64)
    monkeypatch.setattr(finding, "MIN_LOGITS", 4096)
    monkeypatch.setattr(cuts, "MIN_ROWS", 4)
    rng = np.random.default_rng(0)
    x, *params = (rng.standard_normal(shape, np.float32) for shape in [(32, 8), (8, 8), (8, 128)])
    args = [params[0], 1e5 * params[1]], x, np.arange(32)
    assert "Rewrite loss_head" in str(autoprec.explain(chunked, "fp16")(*args))
    report = autoprec.audit(chunked, "fp16", tolerance=0.01, argnums=None)(*args)
    assert (report.overflow.module, report.overflow.iteration) == ("head", ())
    assert report.policy == autoprec.Policy("fp16", modules={"head": "bf16"})


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"])
def test_reports_and_delayed_scaling_enter_the_newer_calls(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    w, x = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)

    def figures():
        dot = jax.custom_vjp(lambda x, w: x @ w)
        dot.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (g @ s[1].T, s[0].T @ g))

        @jax.named_scope("layer")
        def loss(w):
            return jax.checkpoint(lambda x: jax.nn.softplus(dot(jax.nn.relu(x @ w), w)))(x).sum()

        audit = autoprec.audit(loss, "bf16", argnums=0 if flag == "jax_remat3" else None)(w)
        recipe = autoprec.FP8(inputs=autoprec.Scaled("e4m3", history=3), min_size=0)
        state = autoprec.delayed_scaling(jax.value_and_grad(autoprec.autocast(recipe)(loss))).init(
            w
        )
        flops = autoprec.explain(loss, "bf16", argnums=None)(w).matmul_flops
        return flops, {(m.module, m.error) for m in audit.matmuls}, jax.tree.structure(state)

    classic, before = figures(), jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert figures() == classic
    finally:
        jax.config.update(flag, before)
