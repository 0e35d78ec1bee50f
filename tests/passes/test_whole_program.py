"""What can be got right only with the whole program in view."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoprec
from autoprec import autocast
from tests import jaxprs
from tests.engine.transforms import TRANSFORMS, normal, relative_error
from tests.passes import test_by_use as by_use
from tests.passes import whole_programs
from tests.passes.loss_head.helpers import (
    VOCAB,
    W,
    X,
    Y,
    ce,
    check,
    holds_logits,
    in_block,
    matmuls,
)
from tests.passes.whole_programs import LABELS

STRICT = {"xla_allow_excess_precision": False}


@pytest.fixture
def low_thresholds():
    with whole_programs.low_thresholds():
        yield


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def fused(f, *args):
    report = autoprec.explain(f, "bf16", argnums=None)(*args)
    assert not report.duplicates
    return {x.name for x in report.rewrites} & {"attention", "loss_head"}


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_agree_with_float32_wherever_their_pieces_are(seed):
    assert not whole_programs.failure(seed)


def test_the_random_programs_would_notice_a_reduction_in_each_chunk(monkeypatch):
    def wrong(rows, y):
        pieces = rows.reshape(4, -1) if autoprec.current_policy() else rows.reshape(1, -1)
        return (jax.nn.softmax(pieces) * pieces).sum()

    program = whole_programs.draw(0) | {"total": "wrong", "parts": [], "call": "jit"}
    monkeypatch.setattr(whole_programs, "draw", lambda seed: program)
    monkeypatch.setitem(whole_programs.TOTALS, "wrong", wrong)
    assert "is off" in whole_programs.failure(0)


def nucleus(top):
    weights = jax.nn.softmax(top)
    kept = jnp.cumsum(weights, -1) - weights < 0.1
    return jnp.where(kept, top, jnp.inf).min(-1, keepdims=True)


THRESHOLDS = {
    "top_p": nucleus,
    "sort": lambda top: jnp.sort(top)[..., -1:],
    "at_set": lambda top: top[..., :1].at[0].set(-jnp.inf),
    "loop": lambda top: lax.map(lambda x: x[..., -1:], top),
}


@pytest.mark.parametrize("block", [autocast("bf16"), in_block], ids=["decorator", "with"])
@pytest.mark.parametrize("threshold", THRESHOLDS.values(), ids=THRESHOLDS)
def test_a_threshold_from_top_k_keeps_the_best_token(threshold, block, low_thresholds):
    def sample(x, w):
        logits = x @ w
        least = threshold(lax.top_k(logits, 8)[0])
        return jax.nn.softmax(jnp.where(logits >= least, logits, -jnp.inf))

    assert (
        relative_error(jax.jit(block(sample))(X, W), sample(X, W)) < 1e-5
    )  # The logits are exact.


MEANS = {
    "guarded": lambda total, count: jnp.where(count > 0, total / count, 0),
    "nan_to_num": lambda total, count: jnp.nan_to_num(total / count),
    "unguarded": lambda total, count: total / count,
}


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
def test_a_batch_with_every_label_ignored_has_a_zero_gradient(mean, inside, low_thresholds):
    def parts(x, w, y):
        return jnp.where(y >= 0, ce(x @ w, jnp.maximum(y, 0)), 0).sum(), (y >= 0).sum()

    def loss(*args):
        if inside:
            return autocast("bf16")(lambda: mean(*parts(*args)))()
        return mean(*autocast("bf16")(parts)(*args))

    lowered = jax.jit(jax.grad(loss, (0, 1))).lower(X, W, Y)
    assert not holds_logits(lowered) and matmuls(lowered) == 3
    assert not any(grad.any() for grad in lowered.compile()(X, W, np.full_like(Y, -100)))


@pytest.mark.parametrize("join", [jnp.logical_or, jnp.add, jnp.logical_and])
def test_a_mask_built_by_a_long_loop_is_fused(join):
    def attention(q, shown):
        ahead = jnp.arange(1024)[:, None] - jnp.arange(1024)
        mask = (ahead == 0) | shown
        for offset in range(1, 512):
            mask = join(mask, ahead != offset)
        return jax.nn.softmax(jnp.where(mask, q @ q.mT, -1e9)) @ q

    policy = autoprec.get_policy("bf16", attention=jax.nn.dot_product_attention)
    jaxpr = jaxprs.trace(autocast(policy)(attention), shape(2, 1024, 16), shape(1024, dtype=bool))
    assert "attention" in jaxprs.deferred(jaxpr)


def seconds(f, *args):
    start = time.process_time()
    jax.jit(f).trace(*args)
    return time.process_time() - start


@pytest.mark.parametrize("of_logits", [False, True])
def test_a_python_loop_over_positions_traces_about_as_fast_as_without_chunks(of_logits):
    def loss(head, hidden, labels):
        logits, total = hidden @ head, 0.0
        losses = None if of_logits else ce(logits, labels)
        for step in range(48):
            total = 0.99 * total + (
                ce(logits[:, step], labels[:, step]) if of_logits else losses[:, step]
            )
        return total.mean()

    args = shape(64, 8192), shape(64, 48, 64), shape(64, 48, dtype=jnp.int32)
    plain = autoprec.get_policy("bf16", recompute=False)
    without, chunked = (seconds(jax.grad(autocast(p)(loss)), *args) for p in (plain, "bf16"))
    assert chunked < 5 * without
    assert fused(loss, *args) == {"loss_head"}


def asked_of_a_kernel(mask, length):
    asked = []

    def kernel(q, k, v, **options):
        asked.append(options)
        return q

    def attention(q):
        return jax.nn.softmax(jnp.where(mask(length), q @ q.mT, -1e9)) @ q

    jaxprs.trace(
        autocast(autoprec.get_policy("bf16", attention=kernel))(attention), shape(1, length, 8)
    )
    return {name: x for name, x in asked[0].items() if name != "scale"}


def ahead(n):
    return jnp.arange(n)[:, None] - jnp.arange(n)


CAUSAL = {"is_causal": True}
DIAGONAL = {
    "tri": (lambda n: jnp.tri(n, dtype=bool), CAUSAL),
    "tril": (lambda n: jnp.tril(jnp.ones((n, n))) > 0, CAUSAL),
    "floats": (lambda n: jnp.arange(n, dtype=float)[:, None] >= jnp.arange(n, dtype=float), CAUSAL),
    "window": (lambda n: (ahead(n) >= 0) & (ahead(n) < 9), CAUSAL | {"local_window_size": (8, 0)}),
    "both_sides": (lambda n: abs(ahead(n)) <= 3, {"local_window_size": (3, 3)}),
}


@pytest.mark.parametrize("name", DIAGONAL)
def test_a_mask_by_distance_is_read_without_its_square(name):
    mask, options = DIAGONAL[name]
    start = time.process_time()
    assert asked_of_a_kernel(mask, 2**18) == options
    assert time.process_time() - start < 20  # Reading 2^36 entries takes minutes.


@pytest.mark.parametrize(
    "mask",
    [
        lambda n: (ahead(n) >= 0) & (ahead(n) % 2 == 0),
        lambda n: (ahead(n) >= 0) | ((jnp.arange(n)[:, None] == 5) & (jnp.arange(n) == 9)),
        lambda n: jnp.arange(n)[:, None] // 4 >= jnp.arange(n) // 4,
        lambda n: jnp.arange(n).astype(jnp.int8)[:, None] >= jnp.arange(n).astype(jnp.int8),
        lambda n: jnp.arange(n)[:, None] + jnp.arange(n) < n,
    ],
    ids=["dilated", "one_more", "blocks", "wrapping", "mirrored"],
)
def test_a_near_miss_of_a_causal_mask_goes_as_an_array(mask):
    assert "mask" in asked_of_a_kernel(mask, 160)


PICKS = {
    "diagonal": lambda w, i: w[jnp.arange(64), jnp.arange(64)],
    "rows": lambda w, i: w[jnp.array([0, 5, 9])],
    "triangle": lambda w, i: w[np.tril_indices(64)],
    "elements_by_data": lambda w, i: w[i, i],
    "rows_in_a_loop": lambda w, i: lax.map(lambda j: w[j], jnp.arange(3)),
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_serving_takes_only_rows_that_the_data_chose_for_a_lookup(pick):
    def model(params, x, i):
        return x @ params["w"] @ params["other"], jnp.log(jnp.abs(pick(params["w"], i))).sum()

    params, args = (
        {"w": normal(0, 64, 64), "other": normal(1, 64, 32)},
        (normal(2, 8, 64), Y[0] % 64),
    )
    serve, weights = autoprec.for_inference(model, "bf16", weights="int8")(params, *args)
    assert weights["w"].dtype == jnp.float32 and weights["other"]["values"].dtype == jnp.int8
    np.testing.assert_allclose(
        jax.jit(serve)(weights, *args)[1], model(params, *args)[1], rtol=1e-5
    )


USES = {
    "router": lambda dot, a, b: lax.top_k(jax.nn.softmax(jax.nn.relu(dot(a, b))), 4)[0],
    "distance": lambda dot, a, b: (a * a).sum(1)[:, None] + (b * b).sum(0) - 2 * dot(a, b),
    "cholesky": lambda dot, a, b: jnp.linalg.cholesky(dot(a, a.T) + jnp.eye(32)),
    "index": lambda dot, a, b: dot(abs(a), 99 * abs(b)).astype(int) + 1e6,
}
A, B = normal(0, 32, 32), normal(1, 32, 32)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("call", [name for name in TRANSFORMS if name != "pmap"])
def test_a_use_reaches_a_matmul_in_any_call(call, use):
    def f(a, b):
        return use(TRANSFORMS[call](jnp.matmul), a, b).sum()

    assert jaxprs.matmul_dtypes(autocast("bf16")(f), A, B) == {"float32"}
    if call != "while":
        forward = jax.value_and_grad(autocast("bf16")(f))
        assert jaxprs.matmul_dtypes(lambda *args: forward(*args)[0], A, B) == {"float32"}


@pytest.mark.parametrize("call", [name for name in TRANSFORMS if name != "pmap"])
def test_a_use_in_any_call_reaches_its_matmul(call):
    def f(a, b):
        return TRANSFORMS[call](lambda h, _: jnp.sort(h))(a @ b, b)

    assert jaxprs.matmul_dtypes(autocast("bf16")(f), A, B) == {"float32"}


def test_one_jitted_matmul_follows_the_use_of_each_call():
    dot = jax.jit(lambda a, b: a @ b)
    found = by_use.matmuls(
        autocast("bf16")(lambda a, b: jnp.sort(dot(jnp.tanh(dot(a, b)), b))), A, B
    )
    assert found == [("bfloat16", "bfloat16"), ("float32", "float32")]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    "call", ["plain", "jit", "remat", "scan", "custom_jvp", "custom_vjp", "vmap"]
)
def test_eager_code_gets_the_rules_by_use(call, use):
    def f(a, b):
        return use(TRANSFORMS[call](jnp.matmul), a, b)

    assert relative_error(in_block(f)(A, B), f(A, B)) < 1e-6
    assert (
        relative_error(in_block(f, autoprec.get_policy("bf16", by_use=False))(A, B), f(A, B)) > 1e-6
    )


@pytest.mark.parametrize("inside", [True, False])
def test_an_eager_gradient_gets_them_too(inside):
    def f(a):
        return USES["cholesky"](jnp.matmul, a, a).sum()

    grad = jax.value_and_grad(in_block(f)) if inside else in_block(jax.value_and_grad(f))
    assert relative_error(grad(A)[0], f(A)) < 1e-6


def test_eager_code_reads_one_copy_after_a_matmul_is_widened():
    @autocast("bf16")
    def route(a, b):
        logits = a @ b
        scaled = 2 * logits
        least = lax.top_k(logits, 4)[0][:, -1:]
        return logits, least, (logits >= least).sum(1), (scaled >= 2 * least).sum(1)

    logits, least, *counts = route(A, B)
    assert all((count == 4).all() for count in (*counts, (logits >= least).sum(1)))


def test_eager_code_says_so_if_it_cannot_compute_a_matmul_again():
    with autocast("bf16"):
        b = jnp.array(B)
        logits = A @ b
        b.delete()
        with pytest.raises(RuntimeError, match="deleted or donated"):
            lax.top_k(logits, 4)


@pytest.mark.parametrize("classes", [65, 2048])
@pytest.mark.parametrize("way", ["decorator", "with", "eager", "served"])
def test_logits_that_leave_are_the_losss(way, classes):
    """They are near -60, as GPT-2's are, where bf16 would round by up to 0.125."""
    hidden, table = (
        normal(0, 256, 128).at[:, 0].set(60),
        (normal(1, classes, 128) / 5).at[:, 0].set(-1),
    )
    hidden, table = (x.astype(jnp.bfloat16).astype(jnp.float32) for x in (hidden, table))

    def model(table, hidden):
        return (hidden @ table.T + 1) / 2

    serve, weights = autoprec.for_inference(model, "bf16")(table, hidden)
    run = {
        "decorator": jax.jit(autocast("bf16")(model), compiler_options=STRICT),
        "with": jax.jit(in_block(model), compiler_options=STRICT),
        "eager": in_block(model),
        "served": lambda _, hidden: jax.jit(serve, compiler_options=STRICT)(weights, hidden),
    }[way]
    assert by_use.worst(run(table, hidden), model(table, hidden)) < 1e-4


@pytest.mark.parametrize("label", LABELS.values(), ids=LABELS)
def test_an_op_that_passes_scores_or_logits_on_loses_no_fusion(label, low_thresholds):
    def loss(x, w, y):
        x = jax.nn.softmax(label(x @ x.mT)) @ x
        return ce(label(x @ w), y).mean()

    assert fused(loss, X[:2].repeat(2, 1), W, Y[:2].repeat(2, 1)) == {"attention", "loss_head"}


def recurrent(x, w, y):
    def step(h, row):
        h = jnp.maximum(h, row)
        return h, h @ w + w[0]

    return ce(lax.scan(step, x[0], x, reverse=True)[1], y).mean()


def in_an_inner_block(x, w, y):
    return ce(jax.jit(autocast("bf16")(jnp.matmul))(x, w), y).mean()


def in_two_halves(x, w, y):
    logits, y = x.reshape(y.size, -1) @ w, y.ravel()
    return jax.nn.log_sigmoid(ce(logits[:32], y[:32]).mean() - ce(logits[32:], y[32:]).mean())


def printed(x, w, y):
    logits = x @ w
    jax.debug.callback(lambda _: None, jnp.cumsum(logits.max(-1), 1))
    return ce(logits, y).mean() * jax.nn.softplus(x[0, 0, 0])


@pytest.mark.parametrize("loss", [recurrent, in_an_inner_block, in_two_halves, printed])
def test_a_head_is_chunked_wherever_it_is_written(loss, low_thresholds):
    def plain(*args):
        return (
            loss(*args) if loss is not in_an_inner_block else ce(args[0] @ args[1], args[2]).mean()
        )

    args = X, np.concatenate([W, -W], 1), Y
    assert not holds_logits(check(in_block(loss), plain, args), 2 * 60)


def test_what_is_left_of_a_checkpoint_is_still_computed_again(low_thresholds):
    def loss(x, w, y):
        return ce(jax.checkpoint(lambda x: jnp.tanh(x @ w[:, :8]) @ w)(x), y).mean()

    lowered = jax.jit(jax.grad(autocast("bf16")(loss), (0, 1))).lower(X, W, Y)
    assert not holds_logits(lowered)
    assert len(jaxprs.eqns(jaxprs.trace(jax.grad(autocast("bf16")(loss)), X, W, Y), "tanh")) == 2


@pytest.mark.parametrize("rows", [slice(None), slice(None, -1)], ids=["whole", "shifted"])
def test_logits_that_a_block_holds_cost_nothing_unless_read_and_meet_their_maximum(
    rows, low_thresholds
):
    def loss(x, w, y):
        with autocast("bf16"):
            logits = (x @ w / 3)[:, rows]
            top, total = logits.max(-1), ce(logits, y[:, rows]).mean()
        return total, top, logits

    x = normal(0, *X.shape)
    assert not holds_logits(jax.jit(lambda *args: loss(*args)[0]).lower(x, W, Y))
    _, top, logits = jax.jit(loss)(x, W, Y)
    np.testing.assert_array_equal(top, logits.max(-1))
    assert logits.shape[-1] == VOCAB


def test_weights_that_the_next_layer_reads_are_not_computed_twice():
    def layers(q):
        scores = q @ q.mT
        q = jax.nn.softmax(scores) @ q
        return jax.nn.softmax(q @ q.mT + scores) @ q

    report = autoprec.explain(layers, "bf16", argnums=None)(shape(4, 256, 16))
    assert not report.duplicates and "another op reads its scores" in report.declined[0].reason


def test_a_head_of_zeros_has_its_second_derivative(low_thresholds):
    def product(loss):
        return jax.jvp(lambda w: jax.grad(loss)(X, w, Y), (0 * W,), (W,))[1]

    def loss(x, w, y):
        return ce(x @ w, y).mean()

    assert relative_error(jax.jit(lambda: product(autocast("bf16")(loss)))(), product(loss)) < 2**-6


@pytest.mark.parametrize(
    "largest",
    [
        lambda t: lax.map(lambda rows: rows.max(-1, keepdims=True), t),
        lambda t: lax.top_k(t, 1)[0],
        autocast(enabled=False)(lambda t: t.max(-1, keepdims=True)),
    ],
)
def test_a_teachers_logits_meet_their_own_maximum(largest, low_thresholds):
    def f(x, w):
        teacher = x @ w[::-1]
        best = teacher >= largest(teacher)
        return jnp.where(best, jax.nn.log_softmax(x @ w), 0).sum(-1), jax.nn.relu(teacher) @ w.T

    assert jax.jit(autocast("bf16")(f), compiler_options=STRICT)(X, W)[0].all()


def test_a_scan_is_not_opened_at_the_cost_of_stacking_its_weights(low_thresholds):
    def f(x, w):
        return lax.map(lambda scale: x[0, :2] @ jnp.sin(w * scale), jnp.arange(64.0))

    assert f"64x8x{VOCAB}x" not in jax.jit(autocast("bf16")(f)).lower(X, W).as_text()


def test_a_scan_keeps_an_op_that_cannot_be_mapped(low_thresholds):
    def step(x):
        logits = x @ W
        return logits, jax.pure_callback(np.max, shape(), logits)

    logits, largest = jax.jit(autocast("bf16")(lambda x: lax.map(step, x)))(X)
    np.testing.assert_array_equal(largest, logits.max((1, 2)))


@pytest.mark.parametrize(
    "statistic",
    [lambda z, loss: lax.stop_gradient(loss), lambda z, loss: lax.stop_gradient(z).std()],
)
@pytest.mark.parametrize("chunked", [True, False])
def test_a_rule_may_close_over_a_value_without_a_gradient(chunked, statistic, low_thresholds):
    def loss(x, w, y):
        logits = x @ w
        total = ce(logits, y).mean()
        scale, scaled = statistic(logits, total), jax.custom_vjp(lambda a: a)
        scaled.defvjp(lambda a: (a, None), lambda _, g: (g / scale,))
        return scaled(total)

    check(in_block(loss, autoprec.get_policy("bf16", chunk_logits=chunked)), loss)


def test_eager_arrays_from_before_a_use_agree_with_it_everywhere():
    with autocast("bf16"):
        logits = A @ B
        doubled = 2 * logits
        least = lax.top_k(logits, 2)[0][:, -1:]
        closed_over = jax.jit(lambda least: logits >= least)(least)
        disabled = jax.jit(autocast(enabled=False)(lambda least: doubled >= 2 * least))(least)
    for kept in closed_over, disabled, logits >= least, doubled >= 2 * least:
        assert (kept.sum(1) == 2).all()


def test_an_eager_loss_does_not_keep_its_batch():
    with autocast("bf16"):
        before = len(jax.live_arrays())
        losses = [((normal(i, 32, 32) @ B - normal(i, 32, 32)) ** 2).mean() for i in range(8)]
        assert len(jax.live_arrays()) - before == len(losses)


@pytest.mark.parametrize("call", ["custom_jvp", "custom_vjp", "cond"])
@pytest.mark.parametrize("with_softmax", [False, True])
def test_attention_that_goes_into_a_closed_call_says_so(with_softmax, call):
    def softmax(x):
        return (e := jnp.exp(x)) / e.sum(-1, keepdims=True)

    def attention(q):
        inside, outside = (softmax, jnp.asarray)[:: 1 if with_softmax else -1]
        mix = TRANSFORMS[call](lambda s, v: jnp.tile(inside(s) @ v, 16))
        return mix(outside(q @ q.mT), q)

    report = autoprec.explain(attention, "bf16", argnums=None)(shape(4, 256, 16))
    assert any("cannot open" in x.reason for x in report.declined)
