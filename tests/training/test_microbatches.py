"""`microbatches=` equals one step on the joined batch, or refuses."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import autoprec
from tests.engine.transforms import relative_error
from tests.passes.whole_programs import low_thresholds
from tests.training.helpers import assert_close, normal

STATE = autoprec.optimizer(optax.sgd(1.0), "bf16").init(0.0)
W, X = normal(0, 6, 7), normal(1, 8, 16, 6)
LENGTHS = np.array([16, 3, 12, 0, 9, 5, 14, 0])[:, None]  # The last of four parts is all padding.
Y = jnp.where(np.arange(16) < LENGTHS, np.arange(128).reshape(8, 16) % 7, -1)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def tokens(w, x, y):
    return cross_entropy(x @ w, y.clip(0))


def masked(w, x, y):
    return (tokens(w, x, y) * (y >= 0)).sum() / (y >= 0).sum()


def flattened(w, x, y):
    y = y.reshape(-1)
    picked = jax.nn.log_softmax(x.reshape(-1, 6) @ w)[jnp.arange(len(y)), y]
    return -jnp.where(y >= 0, picked, 0).sum() / jnp.count_nonzero(y >= 0)


def in_chunks(w, x, y, size):
    def add(totals, chunk):
        mask = chunk[1] >= 0
        return (totals[0] + (tokens(w, *chunk) * mask).sum(), totals[1] + mask.sum()), None

    (total, count), _ = lax.scan(add, (0.0, 0), size(x, y))
    return total / count


def class_weighted(w, x, y):
    weights = jnp.array([1.0, 2, 3, 4, 5, 6, 7, 0])[y]
    return jnp.vdot(tokens(w, x, y), weights) / weights.sum()


def advantages(w, x, y, ddof=0):
    reward = x[..., 0]
    return (tokens(w, x, y) * (reward - reward.mean()) / (reward.std(ddof=ddof) + 1e-8)).mean()


def halves(w, x, y):
    chosen, rejected = jnp.split(tokens(w, x, y).mean(1), 2)
    return jax.nn.softplus(chosen - rejected).mean()


def by_chunk(w, x, y):
    def totals(chunk):
        mask = jnp.float32(chunk[1] >= 0)
        return (tokens(w, *chunk) * mask).sum(), mask.sum()

    sums, counts = lax.map(totals, (x.swapaxes(0, 1), y.T))
    return sums.sum() / counts.sum()


def sorted_experts(w, x, y):
    x = x.reshape(-1, 6)
    chosen = (x @ w[:, :2]).argmax(1)
    order = jnp.argsort(chosen)
    out = lax.ragged_dot(x[order], jnp.stack([w, w**2]), jnp.bincount(chosen, length=2))
    return cross_entropy(out[jnp.argsort(order)], y.clip(0).ravel()).mean(where=y.ravel() >= 0)


def weighed_by_a_mean(w, x, y):
    return ((x * ((y >= 0) / (y >= 0).mean())[..., None]) ** 2 * jnp.exp(w[:, 0])).mean()


JOINED = {
    "by chunk": by_chunk,
    "sorted experts": sorted_experts,
    "a weight after the count": weighed_by_a_mean,
    "shape in an array": lambda w, x, y: tokens(w, x, y).sum() / jnp.prod(jnp.array(y.shape)),
    "numpy weights": lambda w, x, y: tokens(w, x, y).sum(1) @ np.full(len(x), 1 / len(x)),
    "numpy ones": lambda w, x, y: tokens(w, x, y).sum() / jnp.sum(np.ones(y.shape)),
    "numpy rows": lambda w, x, y: (x[:, 0] @ w)[np.arange(len(x)), y[:, 0]].mean(),
    "sum over count": masked,
    "mean where": lambda w, x, y: tokens(w, x, y).mean(where=y >= 0),
    "average": lambda w, x, y: jnp.average(tokens(w, x, y), weights=y >= 0),
    "at least one": lambda w, x, y: (tokens(w, x, y) * (y == 6)).sum() / max_one((y == 6).sum()),
    "one in all": lambda w, x, y: tokens(w, x, y).sum() / max_one((x > x.dtype.type(3.2)).sum()),
    "epsilon": lambda w, x, y: (tokens(w, x, y) * (y >= 0)).sum() / ((y >= 0).sum() + 0.5),
    "guarded": lambda w, x, y: jnp.where((y >= 0).any(), masked(w, x, y), 0),
    "nan_to_num": lambda w, x, y: jnp.nan_to_num(masked(w, x, y)),
    "less the padding": lambda w, x, y: tokens(w, x, y).sum() / (y.size - (y < 0).sum()),
    "shares": lambda w, x, y: (tokens(w, x, y) * ((y >= 0) / (y >= 0).sum())).sum(),
    "by means": lambda w, x, y: (tokens(w, x, y) * (y >= 0)).mean() / (y >= 0).mean(),
    "shifted": lambda w, x, y: masked(w, x[:, :-1], y[:, 1:]) + masked(w, x[:, 1:], y[:, :-1]),
    "three terms": lambda w, x, y: masked(w, x, y) + ((x @ w) ** 2).mean() + (w**2).sum() / 9,
    "two counts": lambda w, x, y: masked(w, x, y) + masked(w, x, y - 3),
    "near ids": lambda w, x, y: sum(
        tokens(w, x, y).mean(where=y + 50250 != pad) for pad in (50249, 50251)
    ),
    "by sequence": lambda w, x, y: (tokens(w, x, y).sum(1) / max_one((y >= 0).sum(1))).mean(),
    "by position": lambda w, x, y: (tokens(w, x, y).sum(0) / max_one((y >= 0).sum(0))).mean(),
    "flattened": flattened,
    "class weights": class_weighted,
    "jit": jax.jit(masked),
    "checkpoint": jax.checkpoint(masked),
    "scan over time": lambda w, x, y: in_chunks(w, x, y, lambda *a: [b.swapaxes(0, 1) for b in a]),
    "scan over rows": lambda w, x, y: in_chunks(w, x, y, lambda *a: a),
    "map": lambda w, x, y: lax.map(lambda a: tokens(w, *a), (x, y)).mean(where=y >= 0),
    "vmap": lambda w, x, y: jax.vmap(tokens, (None, 0, 0))(w, x, y).mean(where=y >= 0),
    "advantages": advantages,
    "unbiased": lambda w, x, y: advantages(w, x, y, 1),
    "relative": lambda w, x, y: (((x @ w)[..., 0] - y) ** 2).sum() / (y**2).sum(),
    "sum": lambda w, x, y: tokens(w, x, y).sum(),
    "by a fixed number": lambda w, x, y: tokens(w, x, y).sum() / 1000,
    "by the size": lambda w, x, y: tokens(w, x, y).sum() * (1 / len(x)),
    "learned weight": lambda w, x, y: masked(w, x, y) * jnp.exp(w[0, 0]) - w[0, 0],
}  # fmt: skip


def max_one(count):
    return jnp.maximum(count, 1)


def in_parts(loss, parts, *args, wrap=jax.jit, **options):
    grad_fn = autoprec.value_and_grad(loss, microbatches=parts, **options)
    return wrap(grad_fn)(*args, opt_state=STATE)


@pytest.mark.parametrize("parts", [4, 8])
@pytest.mark.parametrize("name", JOINED)
def test_it_equals_the_joined_batch(name, parts):
    expected = jax.jit(jax.value_and_grad(JOINED[name]))(W, X, Y)
    assert_close(in_parts(JOINED[name], parts, W, X, Y), expected, rtol=3e-5)


@pytest.mark.parametrize("loss", [masked, halves, by_chunk])
def test_it_does_in_eager_code(loss):
    assert_close(in_parts(loss, 2, W, X, Y, wrap=lambda f: f), jax.value_and_grad(loss)(W, X, Y))


@low_thresholds()
@pytest.mark.parametrize("policy", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["sum over count", "mean where", "shares", "checkpoint"])
def test_it_does_with_a_chunked_head(name, policy):
    w, loss = normal(0, 6, 256), autoprec.autocast(policy)(JOINED[name])
    assert "loss_head" in {x.name for x in autoprec.explain(loss)(w, X[:4], Y[:4]).rewrites}
    expected = jax.grad(JOINED[name])(w, X, Y)
    assert relative_error(in_parts(loss, 2, w, X, Y)[1], expected) < 0.01  # A few roundings.
    naive = in_parts(loss, 2, w, X, Y, weight_fn=lambda *_: 1)[1]
    assert relative_error(naive, expected) > 0.3


def test_it_does_inside_shard_map():
    def loss(w, x, y):
        mask = y >= 0
        return lax.psum((tokens(w, x, y) * mask).sum(), "d") / lax.psum(mask.sum(), "d")

    specs = {"in_specs": (P(), P("d"), P("d")), "out_specs": P()}
    step = jax.shard_map(lambda *args: in_parts(loss, 2, *args), mesh=mesh(), **specs)
    assert_close(jax.jit(step)(W, X, Y), jax.value_and_grad(masked)(W, X, Y))


def mesh():
    return Mesh(np.array(jax.devices()[:2]), ("d",))


def test_a_mask_that_is_drawn_at_random_is_counted_as_drawn():
    def loss(w, x, y, key):
        mask = jax.random.bernoulli(key, 0.1, y.shape)
        return tokens(w, x, y).mean(where=mask), mask

    (value, masks), grads = in_parts(loss, 4, W, X, Y, jax.random.key(0), has_aux=True)
    mask = masks.swapaxes(0, 1).reshape(Y.shape)
    assert_close((value, grads), jax.value_and_grad(lambda w: tokens(w, X, Y).mean(where=mask))(W))


def test_auxiliary_outputs_are_each_parts_own():
    def loss(w, x, y):
        count = (y >= 0).sum(dtype=float)
        value = (tokens(w, x, y) * (y >= 0)).sum() / count
        return value, (value, count)

    (_, aux), _ = in_parts(loss, 2, W, X, Y, has_aux=True)
    own = [loss(W, X[i::2], Y[i::2])[1] for i in range(2)]
    assert_close(aux, jax.tree.map(lambda *xs: jnp.stack(xs), *own))


def normed(h, mask=None):
    return (h - h.mean((0, 1), where=mask)) * lax.rsqrt(h.var((0, 1), where=mask) + 1e-5)


def haiku_norm(h):
    net = hk.transform_with_state(lambda h: hk.BatchNorm(True, True, 0.9)(h, True))
    return net.apply(*net.init(None, h), None, h)[0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x, y: normed(x),
        lambda w, x, y: normed(x * w[:, 0]),
        lambda w, x, y: normed(x * w[:, 0], (y >= 0)[..., None]),
        lambda w, x, y: haiku_norm(x * w[:, 0]),
        lambda w, x, y: lax.scan(lambda h, v: (jnp.tanh(normed(h) * v), None), x, w.T)[0],
    ],
    ids=["on the input", "learned", "masked", "haiku", "scanned"],
)
def test_batch_norm_keeps_a_micro_batchs_statistics(layer):
    def whole(w):
        parts = [layer(w, X[i::2], Y[i::2]) for i in range(2)]
        return masked(w, jnp.stack(parts, 1).reshape(X.shape), Y)

    actual = in_parts(lambda w, x, y: masked(w, layer(w, x, y), y), 2, W, X, Y)
    assert_close(actual, jax.value_and_grad(whole)(W), rtol=1e-4)  # Norms amplify float32's error.


def rows(w, x, y):
    return tokens(w, x, y).mean(1)


def contrastive(w, x, y):
    return cross_entropy((x[:, 0] @ w) @ (x[:, 1] @ w).T, jnp.arange(len(x))).mean()


def sharded(w, x, y):
    def local(w, x, y):
        return lax.psum(tokens(w, x, y).sum(), "d") / lax.psum((y >= 0).sum(), "d")

    return jax.shard_map(local, mesh=mesh(), in_specs=(P(), P("d"), P("d")), out_specs=P())(w, x, y)


REFUSED = {
    "contrastive": (contrastive, "dot_general at .*test_microbatches.py.* compares each row"),
    "root": (lambda *a: jnp.sqrt(rows(*a).mean()), "sqrt .* not linear"),
    "dice": (lambda w, x, y: (x @ w).sum() / ((x @ w) ** 2).sum(), "div .* not linear"),
    "balance": (lambda w, x, y: (jax.nn.softmax(x @ w).mean(0) ** 2).sum(), "not linear"),
    "covariance": (lambda w, x, y: ((x[:, 0] @ w).T @ (x[:, 1] @ w) / len(x)).var(), "not linear"),
    "variance": (lambda *a: rows(*a).var(), "compares each row with a mean"),
    "worst": (lambda *a: rows(*a).max(), "picks one row"),
    "hardest": (lambda *a: jnp.sort(rows(*a))[len(a[1]) // 2 :].mean(), "along the rows"),
    "softmax": (lambda *a: (jax.nn.softmax(rows(*a)) * rows(*a)).sum(), "row"),
    "neighbours": (lambda *a: (jnp.diff(rows(*a)) ** 2).mean(), "by their place"),
    "rolled": (lambda *a: (jnp.roll(rows(*a), 1) * rows(*a)).mean(), "row"),
    "flipped": (lambda *a: (rows(*a)[::-1] * rows(*a)).mean(), "along the rows"),
    "strided": (lambda *a: (rows(*a)[::2] * rows(*a)[1::2]).mean(), "along the rows"),
    "pairs": (lambda *a: rows(*a).reshape(-1, 2).prod(1).mean(), "groups neighbouring rows"),
    "partners": (lambda *a: (rows(*a)[a[2][:, 0]] * rows(*a)).mean(), "along the rows"),
    "numbered": (lambda *a: (rows(*a) * jnp.arange(len(a[1]))).mean(), "the number of a row"),
    "first rows": (lambda *a: (rows(*a) * (jnp.arange(len(a[1])) < 3)).mean(), "number of a row"),
    "set rows": (lambda *a: rows(*a).at[:2].set(0).mean(), "by their place"),
    "odd rows": (lambda w, x, y: tokens(w, x[:, 0], jnp.arange(len(x)) % 2).mean(), "row"),
    "tiled": (lambda *a: (rows(*a) * jnp.tile(jnp.arange(2), len(a[1]) // 2)).mean(), "of a row"),
    "ramp": (lambda *a: (rows(*a) * np.linspace(0, 1, len(a[1]))).mean(), "number of a row"),
    "carried": (lambda *a: lax.scan(lambda c, r: (c / 2 + r, None), 0.0, rows(*a))[0], "carries"),
    "sum and penalty": (lambda *a: rows(*a).sum() + (a[0] ** 2).sum(), "the size of the batch"),
    "learned count": (lambda *a: rows(*a).mean(where=rows(*a) > 2), "not linear"),
    "python loop": (lambda w, x, y: sum((row @ w).sum() for row in x), "its ops change"),
    "fixed size": (lambda *a: rows(*a).reshape(4).mean(), "another size"),
    "inside shard_map": (sharded, "inside a shard_map"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_no_parts_add_up_to_is_refused(name):
    loss, cause = REFUSED[name]
    with pytest.raises(ValueError, match=f"microbatches=.*{cause}.*weight_fn="):
        in_parts(loss, 2, W, X, Y)


def test_a_weight_asks_for_the_mean_of_the_parts_own_losses():
    expected = jax.value_and_grad(lambda w: sum(contrastive(w, X[i::2], Y) for i in (0, 1)) / 2)(W)
    assert_close(in_parts(contrastive, 2, W, X, Y, weight_fn=lambda *_, **__: 1), expected)
