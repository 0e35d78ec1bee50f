"""Numerical code, which no norm or nonlinearity shields from a matmul's rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from autoprec import autocast, explain, get_policy
from tests import jaxprs
from tests.engine.transforms import normal, relative_error
from tests.passes.test_by_use import eager, matmuls, shaped, staged

F32, BF16 = jnp.float32, jnp.bfloat16


def by_scan(step, state, count):
    return lax.scan(lambda state, i: (step(i, state), None), state, jnp.arange(count))[0]


def by_while(step, state, count):
    def body(carry):
        return carry[0] + 1, step(*carry)

    return lax.while_loop(lambda carry: carry[0] < count, body, (0, state))[1]


def by_python(step, state, count):
    for i in range(count):
        state = step(i, state)
    return state


LOOPS = {
    "scan": by_scan,
    "fori": lambda step, state, count: lax.fori_loop(0, count, step, state),
    "while": by_while,
    "traced bound": lambda step, state, count: by_while(step, state, jnp.int32(count) + 0),
    "python": by_python,
    "checkpoints": lambda step, state, count: by_scan(jax.checkpoint(step), state, count),
    "jits": lambda step, state, count: by_python(jax.jit(step), state, count),
    "nested": lambda step, state, count: by_scan(
        lambda i, state: by_scan(lambda j, state: step(4 * i + j, state), state, 4),
        state,
        count // 4,
    ),
}


def rotation(size, angle=0.1):
    skew = np.random.default_rng(size).normal(size=(size, size))
    return jax.scipy.linalg.expm(F32(skew - skew.T) * angle / size**0.5)


def state_space(loop):
    def model(a, b, signal):
        return loop(lambda i, h: h @ a.T + signal[i][:, None] * b, jnp.zeros((16, 32)), 64)

    return model, (rotation(32), normal(0, 32), normal(1, 64, 16) + 1)


def rotations(loop, size=3):
    return lambda r: loop(lambda _, pose: pose @ r, jnp.eye(size), 64), (rotation(size),)


def conjugate_gradients(loop):
    def solve(a, b):
        def step(_, state):
            x, r, p = state
            curved = a @ p
            rate = jnp.where(p @ curved > 0, r @ r / (p @ curved), 0)
            left = r - rate * curved
            return x + rate * p, left, left + jnp.linalg.norm(left) ** 2 / (r @ r) * p

        return loop(step, (jnp.zeros_like(b), b, b), 24)[0]

    h = normal(0, 32, 32)
    return solve, (h @ h.T + 4 * jnp.eye(32), normal(1, 32))


def hidden_markov(loop):
    def forward(move, seen):
        def step(i, belief):
            belief = belief @ move * seen[i]
            return belief / belief.sum()

        return loop(step, jnp.ones(16) / 16, 64)

    move = jax.nn.softmax(9 * jnp.eye(16) + normal(0, 16, 16))
    return forward, (move, 1 + jnp.tanh(normal(1, 64, 16)) / 99)


def kalman(loop):
    move, see = (F32(np.kron(np.eye(4), m)) for m in ([[1, 0.1], [0, 1]], [[1, 0]]))

    def likelihood(readings):
        def step(i, state):
            mean, cov = move @ state[0], move @ state[1] @ move.T + 1e-3 * jnp.eye(8)
            spread = see @ cov @ see.T + jnp.eye(4) / 4
            gain = jnp.linalg.solve(spread, see @ cov).T
            fit = jax.scipy.stats.multivariate_normal.logpdf(readings[i], see @ mean, spread)
            mean += gain @ (readings[i] - see @ mean)
            return mean, cov - gain @ spread @ gain.T, state[2] + fit

        return loop(step, (jnp.tile(F32([100, 0]), 4), 10 * jnp.eye(8), F32(0)), 16)[2]

    return likelihood, (100 + F32(np.arange(16))[:, None] / 3 + normal(0, 16, 4) / 2,)


def carried_covariance(loop):
    """The prediction comes at the end of the body, and the factorisation at its start."""

    def last_factor(a, p):
        return loop(lambda _, x: (a @ x[0] @ a.T, jnp.linalg.cholesky(x[0])), (p, p), 4)[1]

    root = normal(0, 16, 4)
    return last_factor, (rotation(16), root @ root.T + 1e-3 * jnp.eye(16))


RECURRENCES = {
    "state space": state_space,
    "poses": rotations,
    "rotations": lambda loop: rotations(loop, 16),
    "conjugate gradients": conjugate_gradients,
    "hidden markov": hidden_markov,
    "kalman": kalman,
    "carried covariance": carried_covariance,
}


def check(f, args, limit=1e-3, policy="bf16", modes=(staged, eager)):
    """Float32 throughout leaves only the order of sums, and the naive cast misses by far."""
    expected = jax.jit(f)(*args)
    for cast in modes:
        assert relative_error(cast(f, policy)(*args), expected) < limit, cast.__name__
    assert not relative_error(staged(f, policy, by_use=False)(*args), expected) < 2 * limit


@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.parametrize("loop", ["scan", "python"])
def test_a_recurrence_is_not_rounded(name, loop):
    check(*RECURRENCES[name](LOOPS[loop]))


@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.parametrize("loop", LOOPS)
def test_the_form_of_its_loop_does_not_matter(name, loop):
    f, args = RECURRENCES[name](LOOPS[loop])
    assert explain(f, "bf16", argnums=None)(*args).narrow_share < 0.02


def test_a_recurrence_has_its_gradient():
    f, args = state_space(by_scan)

    def gradient(f):
        return jax.jit(jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1)))(*args)

    for actual, expected in zip(gradient(autocast("bf16")(f)), gradient(f), strict=True):
        assert relative_error(actual, expected) < 1e-3


def test_a_large_recurrence_takes_three_passes_and_the_layers_around_it_one():
    def layer(x, into, a, out):
        states = lax.scan(lambda h, u: (h := h @ a + u, h), x[0], x @ into)[1]
        return jax.nn.gelu(states @ out)

    report = explain(layer, "bf16", argnums=None)(*shaped((64, 2048, 2048), *[(2048, 2048)] * 3))
    assert [op.dtype for op in report.ops if op.is_matmul] == ["bf16", "bf16x3", "bf16"]


def delta_rule():
    keys = normal(0, 2, 64, 128) + normal(1, 2, 1, 128) / 2

    def chunk(k, v):
        lower = 0.9 * jnp.tril(k @ k.mT, -1)
        inverse, power = jnp.eye(64) - lower, lower
        for _ in range(5):
            power = power @ power
            inverse = inverse + inverse @ power
        return inverse @ v

    return chunk, (unit(keys), normal(2, 2, 64, 128))


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def by_diagonal(x, diagonal=jnp.diag):
    gram = x @ x.T
    return diagonal(gram)[:, None] + diagonal(gram) - 2 * gram


def woodbury(w, x):
    """The squared length of `x` under the covariance `w @ w.T + I / 100`."""
    inner = jnp.linalg.inv(jnp.eye(8) + 100 * w.T @ w)
    return ((100 * x - 1e4 * x @ w @ inner @ w.T) * x).sum(1)


def moved(rows):
    pose = jnp.eye(4).at[:3, 3].set(F32([1001, 2003, 35]))
    points = jnp.ones((rows, 4)).at[:, :3].set(normal(0, rows, 3))
    return lambda points, pose: points @ pose.T - pose[:, 3], (points, pose)


FAR, NEAR = (10 + normal(0, 512, 64),), (1 + normal(0, 64, 32) / 50, 1 + normal(1, 48, 32) / 50)
BASIS = jnp.linalg.qr(normal(0, 64, 16))[0]
PROGRAMS = {
    "doubling": delta_rule(),
    "matrix power": (lambda a: jnp.linalg.matrix_power(a, 64), (rotation(16),)),
    "associative scan": (
        lambda a: lax.associative_scan(jnp.matmul, jnp.broadcast_to(a, (64, 16, 16)))[-1],
        (rotation(16),),
    ),
    "two poses": (lambda a, b: a @ b @ b.T - a, (1000 + rotation(4), rotation(4, 1))),
    "covariance": (lambda x: x.T @ x / len(x) - jnp.outer(x.mean(0), x.mean(0)), FAR),
    "by sums": (
        lambda x: (jnp.einsum("ni,nj->ij", x, x) - x.sum(0)[:, None] * x.sum(0) / 512) / 511,
        FAR,
    ),
    "by kept means": (lambda x: -(m := x.mean(0, keepdims=True)).T @ m + x.T @ x / 512, FAR),
    "cross-covariance": (
        lambda x, y: x.T @ y / 512 - jnp.outer(x.mean(0), y.mean(0)),
        (*FAR, FAR[0][:, :32] * 2),
    ),
    "gram diagonal": (by_diagonal, NEAR[:1]),
    "by einsum": (lambda x: by_diagonal(x, lambda g: jnp.einsum("ii->i", g)), NEAR[:1]),
    "by diagonal": (lambda x: by_diagonal(x, jnp.diagonal), NEAR[:1]),
    "cosine": (lambda a, b: 1 - unit(a) @ unit(b).T, NEAR),
    "negated cosine": (lambda a, b: -(unit(a) @ unit(b).T) + 1, NEAR),
    "of unit vectors": (lambda a, b: 2 - 2 * a @ b.T, tuple(map(unit, NEAR))),
    "divided late": (
        lambda a, b: 1 - a @ b.T / jnp.outer(*(jnp.linalg.norm(x, axis=1) for x in (a, b))),
        NEAR,
    ),
    "angle": (lambda a, b: jnp.arccos(jnp.clip(unit(a) @ unit(b).T, -1, 1)), NEAR),
    "woodbury": (woodbury, (normal(0, 32, 8), normal(1, 16, 8) @ normal(0, 32, 8).T)),
    "projection": (
        lambda x, q: x - x @ q @ q.T,
        (normal(1, 32, 16) @ BASIS.T + normal(2, 32, 64) / 50, BASIS),
    ),
    "finite difference": (
        lambda x, w: (x + 0.02) @ w - x @ w,
        (normal(0, 32, 64), normal(1, 64, 32)),
    ),
    "9 points": moved(9),
    "32 points": moved(32),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_would_compound_or_cancel_is_not_rounded(name):
    check(*PROGRAMS[name], limit=5e-3 if name == "doubling" else 2e-3)


@pytest.mark.parametrize(
    "decay",
    [
        lambda g: jnp.exp(jnp.cumsum(-jax.nn.softplus(g) / 3, 1)),
        lambda g: jnp.cumprod(jax.nn.sigmoid(g + 1.5), 1),
        lambda g: 0.8 ** jnp.arange(64.0)[:, None],
    ],
)
def test_a_decay_that_is_split_between_queries_and_keys_has_its_range_under_fp16(decay):
    def attend(q, k, v, gates):
        return jnp.tril((q * decay(gates)) @ (k / decay(gates)).mT) @ v

    # Its operands are rounded to bf16 once.
    check(attend, (*(normal(0, 3, 4, 64, 64) / 3), normal(1, 4, 64, 64)), 0.01, "fp16")


def by_hand(s):
    return (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "bounded",
    [
        jax.nn.softmax,
        jax.nn.softplus,
        jax.nn.elu,
        by_hand,
        lambda s: jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True),
        lambda s: jnp.exp(jax.nn.log_softmax(s)),
        lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
        lambda s: s / (1 + jnp.exp(-s)),
    ],
)
def test_a_bounded_exponential_stays_in_fp16(bounded):
    found = matmuls(eager(lambda x, w: bounded(x @ w) @ w, "fp16"), *shaped((64, 32), (32, 32)))
    assert [dtype for dtype, _ in found] == ["float16"] * 2


def layer_norm(h):
    return (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


def rms_norm(h):
    return h / jnp.sqrt((h * h).mean(-1, keepdims=True))


def attention(h, w):
    q, k, v = jnp.split(h @ jnp.concatenate([*w[:3]], 1), 3, -1)
    return jax.nn.softmax(q @ k.T) @ v @ w[3]


def lstm(h, w):
    i, f, o, g = (h @ x for x in w)
    return jax.nn.sigmoid(o) * jnp.tanh(jax.nn.sigmoid(f) * h + jax.nn.sigmoid(i) * jnp.tanh(g))


def gru(h, w):
    z = jax.nn.sigmoid(h @ w[0])
    return (1 - z) * jnp.tanh((jax.nn.sigmoid(h @ w[1]) * h) @ w[2]) + z * h


def batch_norm(h):
    mean = h.mean(0)
    scale = lax.rsqrt((h * h).mean(0) - mean * mean + 1e-5)
    return h * scale - mean * scale


def linear_attention(h, w):
    q, k, v = (h @ x + h @ x[:, :8] @ x[:8] for x in w[:3])
    return jnp.tril(q @ k.T) @ v @ w[3]


def rotary(h, w):
    a, b = jnp.split(h @ w[0], 2, -1)
    angle = jnp.arange(64.0)[:, None] * jnp.linspace(0, 1, 16)
    return jnp.tanh(jnp.tile(a * jnp.cos(angle) - b * jnp.sin(angle), 2))


LAYERS = {
    "pre-norm": lambda h, w: h + attention(layer_norm(h), w),
    "post-norm": lambda h, w: layer_norm(h + attention(h, w)),
    "no norm": lambda h, w: h + attention(h, w) + jax.nn.gelu(h @ w[0]) @ w[1],
    "swiglu": lambda h, w: h + (jax.nn.silu(h @ w[0]) * (h @ w[1])) @ w[2],
    "linear attention": lambda h, w: h + linear_attention(rms_norm(h), w),
    "linear and normed": lambda h, w: rms_norm(h + h @ w[0]),
    "lstm": lstm,
    "gru": gru,
    "relu": lambda h, w: jax.nn.relu(h @ w[0]),
    "by where": lambda h, w: jnp.where((x := h @ w[0]) > 0, x, x / 9),
    "by mask": lambda h, w: (x := h @ w[0]) * (x > 0),
    "pre-activation": lambda h, w: h + jax.nn.relu(batch_norm(h)) @ w[0],
    "rotary": rotary,
    "euler": lambda h, w: h - jnp.tanh(h @ w[0]) @ w[1] / 9,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("loop", ["scan", "python"])
def test_a_deep_network_stays_narrow(name, loop):
    def network(h, w):
        return LOOPS[loop](lambda i, h: LAYERS[name](h, w[i]), h, 16)

    report = explain(network, "bf16", argnums=None)(*shaped((64, 32), (16, 4, 32, 32)))
    assert {op.dtype for op in report.ops if op.is_matmul} == {"bf16"}


def test_a_layer_before_a_router_stays_narrow():
    def route(x, up, down, router):
        return lax.top_k((x + jax.nn.gelu(x @ up) @ down) @ router, 2)[1]

    found = matmuls(eager(route), *shaped((64, 32), (32, 64), (64, 32), (32, 8)))
    assert [dtype for dtype, _ in found] == ["bfloat16", "bfloat16", "float32"]


def test_a_loop_over_fixed_steps_of_time_has_no_tolerance():
    def integrate(y, w, end):
        def step(state):
            return state[0] + jnp.minimum(abs(end - state[0]), 0.1), jnp.tanh(state[1] @ w)

        return lax.while_loop(lambda state: state[0] < end, step, (0.0, y))

    assert matmuls(eager(integrate), *shaped((64, 32), (32, 32), ()))[0][0] == "bfloat16"


def classic(value, lost, step):
    new = value + (term := step - lost)
    return new, (new - value) - term


def reversed_sign(value, lost, step):
    new = value + (step + lost)
    return new, (value - new) + (step + lost)


def by_subtracting(value, lost, step):
    new = value - (term := lost - step)
    return new, (new - value) + term


@pytest.mark.parametrize("add", [classic, reversed_sign, by_subtracting])
@pytest.mark.parametrize(
    ("cast", "loop"), [(staged, "scan"), (staged, "python"), (eager, "python")]
)
def test_compensated_summation_in_16_bits(add, cast, loop):
    def total(start, step):
        return LOOPS[loop](lambda _, state: add(*state, step), (start, jnp.zeros_like(start)), 64)

    value, _ = cast(total)(BF16(1), BF16(2**-9))  # Each step alone is rounded away.
    assert value == 1.125
    state = BF16(1), BF16(0)
    step = cast(add)
    for _ in range(64):
        state = step(*state, BF16(2**-9))
    assert state[0] == 1.125


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("loop", ["scan", "fori", "nested", "checkpoints"])
def test_a_16_bit_weight_that_a_long_loop_shares_has_its_gradient(wrap, loop):
    def loss(w, xs):
        def step(i, state):
            h = jnp.tanh(state[0] @ w + xs[i])
            return h, state[1] + h.mean()

        return LOOPS[loop](step, (jnp.zeros((8, 32)), 0.0), 2048)[1] / 2048

    w, xs = (normal(0, 32, 32) / 12).astype(BF16), 1 + normal(1, 2048, 8, 32)
    expected = jax.grad(loss)(F32(w), xs)
    assert relative_error(jax.grad(loss)(w, xs), expected) > 0.02
    assert relative_error(wrap(jax.grad(autocast("bf16")(loss)))(w, xs), expected) < 0.01


def heads(x, w, a, b):
    return jnp.einsum("td,dhk->htk", x, w.reshape(128, 4, 32) + (a @ b).reshape(128, 4, 32))


MERGED = {
    "plain": lambda x, w, a, b: x @ (w + a @ b),
    "scaled": lambda x, w, a, b: x @ (2 * (a @ b) / 3 + w),
    "subtracted": lambda x, w, a, b: x @ ((w - a @ b) / 2),
    "transposed": lambda x, w, a, b: x @ (w.T + b.T @ a.T).T,
    "on the left": lambda x, w, a, b: jax.vmap(lambda row: (w + a @ b) @ row)(x),
    "heads": heads,
    "two": lambda x, w, a, b: x @ (w + a[:, :4] @ b[:4] + a[:, 4:] @ b[4:]),
    "rank 1": lambda x, w, a, b: x @ (w + a[:, :1] @ b[:1]),
    "cast": lambda x, w, a, b: x @ (w.astype(BF16).astype(F32) + a @ b),
    "in a jit": lambda x, w, a, b: jax.jit(lambda x, w: x @ w)(x, w + a @ b),
    "in a checkpoint": lambda x, w, a, b: jax.checkpoint(jnp.matmul)(x, w + a @ b),
}
STAYS_MERGED = {
    "outer": lambda x, w, a, b: x @ (w + jnp.outer(a[:, 0], b[0])),
    "some columns": lambda x, w, a, b: x @ w.at[:, :64].add(a @ b[:, :64]),
    "by column": lambda x, w, a, b: x @ ((w + a @ b) * (1 + jnp.arange(128.0))),
    "before a scan": lambda x, w, a, b: lax.map(lambda w: x @ w, jnp.stack([w + a @ b] * 2)),
    "convolution": lambda x, w, a, b: lax.conv(x[..., None], (w + a @ b)[..., None], (1,), "VALID"),
}
LORA = normal(0, 64, 128), normal(1, 128, 128).astype(BF16) / F32(64), normal(2, 128, 8) / 9


@pytest.mark.parametrize("name", MERGED | STAYS_MERGED)
@pytest.mark.parametrize("cast", [staged, eager])
def test_a_small_adapter_survives(name, cast):
    layer, b = (MERGED | STAYS_MERGED)[name], normal(3, 8, 128)
    expected = (layer(*LORA, b) - layer(*LORA, 0 * b)) * 1e-4

    def effect(f):
        return relative_error(f(*LORA, b * 1e-4) - f(*LORA, 0 * b), expected)

    assert effect(cast(layer)) < 0.02
    assert effect(cast(layer, by_use=False)) > 0.1


@pytest.mark.parametrize("name", MERGED)
def test_a_merged_adapter_costs_what_a_separate_one_does(name):
    def flops(layer):
        loss = autocast("bf16")(lambda a, b: jnp.tanh(layer(*LORA[:2], a, b)).sum())
        step = jaxprs.trace(jax.grad(loss, (0, 1)), LORA[2], normal(3, 8, 128))
        return sum(map(jaxprs.flops, jaxprs.eqns(step, *jaxprs.MATMULS)))

    spare = 2 if name == "in a checkpoint" else 1
    assert flops(MERGED[name]) <= spare * flops(lambda x, w, a, b: x @ w + x @ a @ b)
    report = explain(MERGED[name], "bf16", argnums=None)(*LORA, normal(3, 8, 128))
    assert "adapter" in {x.name for x in report.rewrites}


def by_layer(x, w, a, b):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w + 2 * a @ b)[0]


def by_step(x, w, a, b):
    merged = w[0] + a[0] @ b[0]
    return lax.scan(lambda x, _: (jnp.tanh(x @ merged), None), x, length=3)[0]


@pytest.mark.parametrize("model", [by_layer, by_step])
def test_an_adapter_that_is_merged_before_a_scan_is_taken_apart_in_it(model):
    x, w, a = LORA[0], jnp.stack([LORA[1] * 8] * 3), jnp.stack([LORA[2]] * 3)

    def gradient(f):
        return jax.grad(lambda a, b: jnp.sin(f(x, w, a, b)).sum(), (0, 1))

    b, cast = normal(3, 3, 8, 128) / 99, autocast("bf16")(model)
    step = jaxprs.trace(gradient(cast), a, b)
    assert jaxprs.narrow_share(step) == 1
    assert all(x.outvars[0].aval.shape[-2:] != (128, 128) for x in jaxprs.eqns(step, "dot_general"))
    for actual, expected in zip(jax.jit(gradient(cast))(a, b), gradient(model)(a, b), strict=True):
        assert relative_error(actual, expected) < 0.02  # A few bf16 roundings.


def weighted_covariance(x):
    weights = jnp.linspace(1, 2, len(x)) / (1.5 * len(x))
    return (x * weights[:, None]).T @ x - jnp.outer(weights @ x, weights @ x)


@pytest.mark.parametrize("cast", [staged, eager])
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (weighted_covariance, normal(0, 256, 16) + 30),
        (
            lambda x: x.T @ x / len(x) - jnp.outer(*[jnp.full(16, 30.0)] * 2),
            normal(0, 256, 16) + 30,
        ),
        (lambda q: q.T @ q - jnp.eye(32), rotation(32) + normal(0, 32, 32) / 9999),
    ],
)
def test_a_gram_matrix_less_anything(f, x, cast):
    assert relative_error(cast(f)(x), f(x)) < 0.01 < relative_error(cast(f, by_use=False)(x), f(x))


def test_cosine_attention_with_a_constant_bias_stays_narrow():
    def attend(q, k):
        q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        return jax.nn.softmax(q @ k.mT * 10 + np.float32(-1)) @ k

    assert explain(attend, "bf16")(normal(0, 2, 64, 16), normal(1, 2, 64, 16)).narrow_share == 1


def test_an_activation_with_a_linear_term_ends_a_region():
    def snake(x, ws):
        return lax.scan(lambda x, w: ((h := x @ w) + jnp.sin(h) ** 2, None), x, ws)[0]

    assert explain(snake, "bf16")(normal(0, 64, 32), normal(1, 24, 32, 32)).narrow_share == 1


def test_an_adapter_has_its_gradient():
    def gradient(f):
        loss = lambda *args: jnp.sin(f(*args)).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*LORA, normal(3, 8, 128) / 9)

    cast = autocast(get_policy("bf16"))(heads)
    for actual, expected in zip(gradient(cast), gradient(heads), strict=True):
        assert relative_error(actual, expected) < 0.02  # A few bf16 roundings.
