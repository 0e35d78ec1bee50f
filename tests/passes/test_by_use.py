"""Matmuls that are safe by name, and unsafe for what they read or for what reads them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from autoprec import autocast, explain, get_policy
from tests import jaxprs
from tests.engine.transforms import normal, relative_error

F32, BF16 = jnp.float32, jnp.bfloat16


def staged(f, policy="bf16", **options):
    """By default XLA:CPU drops some roundings that an accelerator keeps, which hides errors."""
    cast = autocast(get_policy(policy, **options))(f)
    return jax.jit(cast, compiler_options={"xla_allow_excess_precision": False})


def eager(f, policy="bf16", **options):
    return autocast(get_policy(policy, **options))(f)


def worst(actual, expected):
    return np.abs(np.float64(actual) - np.float64(expected)).max()


def differing(actual, expected):
    return np.mean(actual != expected)


def widened_head():
    h, table = normal(0, 256, 256).at[:, 0].set(30), (normal(1, 2048, 256) / 4).at[:, 0].set(1)
    args = h.astype(BF16), table.astype(BF16)
    return lambda h, table: jax.nn.log_softmax(h.astype(F32) @ table.astype(F32).T), args


def attention():
    qkv = normal(0, 3, 1, 128, 2, 64).at[:2, ..., :2].set(32).astype(BF16).astype(F32)
    return jax.nn.dot_product_attention, tuple(qkv)


def pixels():
    points = np.random.default_rng(0).uniform((-10, -2, 20, 1), (10, 2, 60, 1), (1000, 4))
    camera = jnp.array([[1266.4, 0, 816.3, -120.5], [0, 1266.4, 491.5, 310.2], [0, 0, 1, -0.4]])

    def project(points, camera):
        u = points @ camera.T
        return u[:, :2] / u[:, 2:]

    return project, (jnp.float32(points), camera)


def gram():
    return lambda f: f @ f.mT / f[0].size, (abs(3 * normal(0, 1, 16, 16384)),)


def local_variance():
    bell = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
    kernel = np.float32(np.outer(bell, bell) / bell.sum() ** 2)[None, None]

    def blur(x):
        return lax.conv(x, kernel, (1, 1), "VALID")

    return lambda a: blur(a * a) - blur(a) ** 2, (0.8 + 0.02 * normal(0, 1, 1, 64, 64),)


def router(pick=lambda p: lax.top_k(p, 8)[1]):
    args = normal(0, 2048, 256), normal(1, 256, 64) / 16
    return lambda x, w: jnp.sort(pick(jax.nn.softmax(x @ w))), args


def router_by_sort():
    return router(lambda p: jnp.argsort(-p)[:, :8])


def neighbours(distance=lambda z, c: (z * z).sum(1)[:, None] + (c * c).sum(1) - 2 * z @ c.T):
    return lambda z, c: distance(z, c).argmin(1), tuple(normal(0, 2, 512, 32) * 0.3 + 2)


def index():
    hot = jax.nn.one_hot(jnp.arange(500) * 8 + 1, 4096)
    return lambda hot: (hot @ jnp.arange(4096.0)).astype(int), (hot,)


def filterbank():
    wave = 1.08 * np.sin(2 * np.pi * np.arange(1024) * [[24], [40]] / 1024) * np.hanning(1024)
    bank = np.maximum(0, 1 - abs(np.arange(513)[:, None] - np.linspace(8, 500, 40)) / 12) / 12
    args = jnp.float32(wave), jnp.float32(bank)
    return lambda wave, bank: jnp.log(abs(jnp.fft.rfft(wave)) ** 2 @ bank + 1e-5), args


def covariance(factor=lambda c: jnp.log(jnp.diag(jnp.linalg.cholesky(c))).sum()):
    return lambda h: factor(h @ h.T + 1e-2 * jnp.eye(32)), (normal(0, 32, 8),)


def fixed_point(layer=jnp.matmul):
    def steps(w, b):
        def body(state):
            new = b + 0.5 * jnp.tanh(layer(state[0], w))
            return new, abs(new - state[0]).max(), state[2] + 1

        return lax.while_loop(lambda s: (s[1] > 1e-4) & (s[2] < 1000), body, (b, F32(1), 0))[2]

    keys = jax.random.key(0), jax.random.key(1)
    return steps, (jax.random.normal(keys[0], (32, 32)) / 6, jax.random.normal(keys[1], (8, 32)))


def jittered():
    def factor(h):
        return jnp.linalg.cholesky((h @ h.T).at[jnp.diag_indices(32)].add(0.01))

    return factor, (normal(0, 32, 8),)


def posterior_variance():
    def variance(x):
        k = jnp.exp(-((x[:, None] - x) ** 2))
        return jnp.diag(k - k @ jnp.linalg.solve(k + 0.01 * jnp.eye(32), k))

    return variance, (normal(0, 32),)


def norms_scaled(z, c):
    scale = jnp.linspace(1, 2, 32)
    return (abs(c / scale) ** 2).sum(1) - 2 * (z / scale) @ (c / scale).T


def norms_by_einsum(z, c):
    return jnp.einsum("nd,nd->n", c, c) - 2 * jnp.einsum("bd,nd->bn", z, c)


def norms_squared(z, c):
    return -2 * jnp.dot(z, c.T) + jnp.sum(z**2, 1, keepdims=True) + jnp.linalg.norm(c, axis=1) ** 2


# name: the program, the format, its rule, whether eager code gets it, the error and its limit
UNSAFE = {
    "widened head": (widened_head, "bf16", "sharp", True, worst, 0.01),
    "attention": (attention, "bf16", "sharp", False, relative_error, 0.01),
    "pixels": (pixels, "bf16", "thin", True, worst, 0.1),
    "gram": (gram, "fp16", "sharp", True, relative_error, 0.001),
    "local variance": (local_variance, "bf16", "thin", True, relative_error, 0.01),
    "router": (router, "bf16", "router", False, differing, 0.00025),
    "by sort": (router_by_sort, "bf16", "router", False, differing, 0.00025),
    "neighbours": (neighbours, "bf16", "cancellation", False, differing, 0.01),
    "einsum": (lambda: neighbours(norms_by_einsum), "bf16", "cancellation", False, differing, 0.01),
    "by norm": (lambda: neighbours(norms_squared), "bf16", "cancellation", False, differing, 0.01),
    "scaled": (lambda: neighbours(norms_scaled), "bf16", "cancellation", False, differing, 0.01),
    "jittered": (jittered, "bf16", "linear_algebra", False, relative_error, 0.001),
    "posterior": (posterior_variance, "bf16", "linear_algebra", True, relative_error, 0.01),
    "index": (index, "bf16", "router", False, differing, 1e-9),
    "filterbank": (filterbank, "fp16", "spectrum", True, worst, 0.02),
    "cholesky": (covariance, "bf16", "linear_algebra", False, relative_error, 0.001),
    "solve": (
        lambda: covariance(lambda c: jnp.linalg.solve(c, jnp.ones(32))),
        "bf16", "linear_algebra", False, relative_error, 0.001,
    ),
    "fixed point": (fixed_point, "bf16", "linear_algebra", True, relative_error, 1),
}  # fmt: skip


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_use_is_mended_and_explained(name):
    make, policy, rule, eagerly, error, limit = UNSAFE[name]
    f, args = make()
    expected = jax.jit(f)(*args)
    for cast in [staged, eager] if eagerly else [staged]:
        assert error(cast(f, policy)(*args), expected) < limit
    assert not error(eager(f, policy, by_use=False)(*args), expected) < limit
    assert rule in str(explain(f, policy, argnums=None)(*args))


def test_a_covariance_has_its_gradient():
    f, args = covariance()
    actual = jax.jit(jax.grad(autocast("bf16")(f)))(*args)
    assert relative_error(actual, jax.grad(f)(*args)) < 0.02


def matmuls(f, *args):
    """The operands' and the result's dtypes of each live matmul."""
    found = jaxprs.eqns(jaxprs.trace(f, *args), *jaxprs.MATMULS)
    return [(x.invars[0].aval.dtype.name, x.outvars[0].aval.dtype.name) for x in found]


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, F32) for shape in shapes]


def test_a_product_for_one_point_counts_the_points_of_a_vmap():
    args = shaped((3, 4), (1000, 4))
    assert matmuls(jax.vmap(eager(jnp.matmul), (None, 0)), *args) == [("float32",) * 2]
    wide = shaped((256, 256), (1000, 256))
    assert matmuls(jax.vmap(eager(jnp.matmul), (None, 0)), *wide) == [("bfloat16",) * 2]


def test_a_block_around_the_gradient_reads_uses_too():
    def loss(w, x):
        return lax.top_k(x @ w, 2)[0].sum()

    assert matmuls(eager(jax.value_and_grad(loss)), *shaped((64, 16), (128, 64)))[0][0] == "float32"


def decoding(pick, floats=False):
    def run(table, w):
        def step(state):
            logits = jnp.tanh(table[state[0]] @ w) @ table.T
            tokens, score = pick(jax.nn.log_softmax(logits) + state[1][:, None])
            return tokens, score, state[2] + 1

        def more(state):
            return (state[2] < 9) & ((state[1].max() > -50) if floats else (state[0] != 0).any())

        return lax.while_loop(more, step, (jnp.ones(8, int), jnp.zeros(8), 0))

    return run, shaped((8192, 64), (64, 64))


def sampled(logits):
    best, tokens = lax.top_k(logits, 40)
    choice = jax.random.categorical(jax.random.key(0), best)
    return tokens[jnp.arange(8), choice], best[:, 0]


def beams(logits):
    scores, flat = lax.top_k(logits.reshape(-1), 8)
    return flat % logits.shape[1], scores


def with_accuracy(h, w):
    logits, labels = h @ w, jnp.arange(len(h)) % 100
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return loss, (logits.argmax(-1) == labels).mean(), logits


def convolution(x, kernel):
    groups = x.shape[1] // kernel.shape[1]
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)


def counted_loop(w, x):
    step = jax.jit(lambda i, x: (i + 1, jnp.where(x @ w - 1 > 0, x, 0)))
    return lax.while_loop(lambda state: state[0] < 9, lambda state: step(*state), (0, x))


MLP = shaped((256, 64), (64, 256), (256, 64))
NARROW = {
    **{
        name: (lambda x, a, b, relu=relu: relu(x @ a) @ b, MLP)
        for name, relu in {
            "relu": jax.nn.relu,
            "maximum": lambda x: jnp.maximum(x, 0),
            "where": lambda x: jnp.where(x > 0, x, 0),
            "elu": jax.nn.elu,
            "fake int8": lambda x: jnp.round(x * 9).astype(jnp.int8) / 9,
        }.items()
    },
    "residual and norm": (lambda x, a, b: x @ a @ b + x / (x * x).sum(1, keepdims=True), MLP),
    "lora": (lambda x, w, a, b: x @ w + x @ a @ b, [*MLP[:2], *shaped((64, 8), (8, 256))]),
    "rgb stem": (convolution, shaped((8, 3, 32, 32), (32, 3, 3, 3))),
    "grey stem": (convolution, shaped((8, 1, 28, 28), (16, 1, 3, 3))),
    "depthwise": (convolution, shaped((8, 32, 16, 16), (32, 1, 3, 3))),
    "loss and accuracy": (with_accuracy, shaped((512, 256), (256, 1000))),
    "greedy": decoding(lambda logits: (logits.argmax(-1), logits.max(-1))),
    "top-k": decoding(sampled),
    "beam search": decoding(beams, floats=True),
    "counted loop": (counted_loop, shaped((64, 64), (64, 64))),
    "toy": (lambda x: jnp.sort(jax.nn.softmax(x @ x)), shaped((4, 4))),
}  # fmt: skip


@pytest.mark.parametrize("name", NARROW)
def test_an_ordinary_matmul_stays_narrow_and_runs_once(name):
    f, args = NARROW[name]
    assert [dtype for dtype, _ in matmuls(eager(f), *args)] == ["bfloat16"] * len(matmuls(f, *args))
    assert not explain(f, "bf16", argnums=None)(*args).hazards


def in_a_block(x, w):
    with autocast("bf16"):
        return x @ w


@pytest.mark.parametrize("layer", [in_a_block, jax.named_call(jnp.matmul, name="layer")])
def test_a_module_rule_or_an_inner_block_beats_the_rules(layer):
    options = {} if layer is in_a_block else {"modules": {"layer": "bf16"}}

    def route(x, w):
        return lax.top_k(layer(x, w), 2)

    for f, args in [
        (route, shaped((128, 64), (64, 16))),
        (layer, shaped((1000, 4), (4, 3))),
        fixed_point(layer),
    ]:
        assert matmuls(eager(f, **options), *args) == [("bfloat16",) * 2]
    report = explain(eager(route, **options), argnums=None)(*shaped((128, 64), (64, 16)))
    assert report.hazards and "a module rule or a block" in str(report)


def test_a_wrapped_model_keeps_its_rules_under_the_same_policy():
    f, args = router()
    assert matmuls(eager(eager(f)), *args) == [("float32",) * 2]


def test_a_closure_reads_the_matmul_that_was_bound_again():
    def count(x, w):
        logits = x @ w
        least = lax.top_k(logits, 2)[0][:, -1:]
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "d")
        specs = {"in_specs": jax.P(), "out_specs": jax.P()}
        return jax.shard_map(lambda t: (logits >= t).sum(-1), mesh=mesh, **specs)(least)

    assert (staged(count)(normal(0, 64, 32), normal(1, 32, 16)) == 2).all()


def test_the_order_of_the_uses_does_not_matter():
    def f(x, w):
        logits = x @ w
        return jnp.cumsum(logits, 1), logits @ w.T, lax.top_k(logits, 2)

    args = shaped((128, 64), (64, 16))
    assert [dtype for dtype, _ in matmuls(eager(f), *args)] == ["float32", "bfloat16"]
    assert not explain(f, "bf16", argnums=None)(*args).hazards


def test_a_large_matmul_gets_a_wide_result_and_runs_once():
    def f(h, w):
        with autocast("bf16"):
            logits = h @ w
            return logits, jnp.sin(logits)

    assert matmuls(f, *shaped((8192, 1024), (1024, 4096))) == [("bfloat16", "float32")]
