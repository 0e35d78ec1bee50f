"""Blocks of a jaxpr, against the same slices of its whole result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec

from autoprec import _jax
from autoprec._facts import axes, layouts
from autoprec._facts.layouts import Span

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 6, 5)).astype(np.float32)
LABELS = RNG.integers(5, size=(2, 6)).astype(np.int32)


@jax.custom_jvp
def doubled_gradient(x):
    return jnp.tanh(x)


@jax.custom_jvp
def centred_gradient(x):
    return x


doubled_gradient.defjvps(lambda t, _, x: 2 * t * x)
centred_gradient.defjvps(lambda t, _, x: t - t.mean(1, keepdims=True))

APART = {
    "softmax": lambda x, _: jax.nn.softmax(x),
    "masked softmax": lambda x, _: jax.nn.softmax(x, where=jnp.tri(6, 5, dtype=bool)),
    "logsumexp": lambda x, _: jax.nn.logsumexp(x, -1),
    "labels": optax.softmax_cross_entropy_with_integer_labels,
    "one-hot": lambda x, y: optax.safe_softmax_cross_entropy(x, jax.nn.one_hot(y, 5)),
    "mapped index": jax.vmap(jax.vmap(lambda row, label: row[label])),
    "merged": lambda x, y: x.reshape(12, 5).sum(-1) * (y.reshape(12) + jnp.arange(12)),
    "moved": lambda x, _: x.transpose(2, 1, 0)[1:4, :, None, ::-1].squeeze(2),
    "argmax": lambda x, y: (x.argmax(-1) == y) * x[..., 0],
    "top-k": lambda x, _: lax.top_k(x, 2)[0].cumsum(-1),
    "pieces": lambda x, _: jnp.concatenate(jnp.split(x, [2], -1)[::-1], -1),
    "one input, two axes": lambda x, y: x * (y[:, :, None] == y[:, None, :5]),
    "whole, then cut": lambda x, y: x * y.cumsum(1)[..., None],
    "table": lambda x, y: x + jnp.asarray(X[0])[y],
    "dot": lambda x, _: x @ X[0].T,
    "own rule": lambda x, _: doubled_gradient(x) + jax.nn.relu(x),
}
MIXED = {
    "sum": lambda x, _: x - x.mean(1, keepdims=True),
    "softmax": lambda x, _: jax.nn.softmax(x, 1),
    "shift": lambda x, _: x[:, 1:],
    "roll": lambda x, _: jnp.roll(x, 1, 1),
    "reversed": lambda x, _: x[:, ::-1],
    "cumsum": lambda x, _: x.cumsum(1),
    "outer": lambda x, _: x[:, :, None] * x[:, None],
    "skew": lambda x, _: x.reshape(2, 5, 6),
    "index": lambda x, y: x[:, y[0]],
    "unknown op": lambda x, _: jnp.fft.fft(x).real,
    "own rule": lambda x, _: centred_gradient(x),
}


def followed(fn, *args):
    closed = _jax.inlined(jax.make_jaxpr(fn)(*args))
    flow = axes.follow(closed, closed.jaxpr.invars[0])
    return closed, flow, flow.layouts[closed.jaxpr.invars[0]]


@pytest.mark.parametrize("name", APART)
def test_a_block_and_its_gradient_match_the_whole(name):
    closed, flow, (_, (rows,), _) = followed(APART[name], X, LABELS)
    assert flow.keeps_apart(rows)
    [out] = closed.jaxpr.outvars
    plan = axes.Plan(closed, [(out, flow.layouts[out])], {rows}, flow.layouts)
    assert not any(var in flow.layouts for var, _ in plan.sources if var not in closed.jaxpr.invars)

    def piece(x, start):
        return plan([x, LABELS], {rows: Span(start, 3)})[0]

    def sliced(x, start):
        return layouts.take(APART[name](x, LABELS), flow.layouts[out], {rows: Span(start, 3)})

    def with_gradient(fn, start):
        return fn(X, start), jax.grad(lambda x: jnp.sin(fn(x, start)).sum())(jnp.asarray(X))

    both = jax.jit(lambda i: (with_gradient(piece, i), with_gradient(sliced, 2)))
    for got, want in zip(*both(2), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)  # Only fusion differs.


@pytest.mark.parametrize("name", MIXED)
def test_ops_that_mix_rows_are_noticed(name):
    _, flow, (_, rows, _) = followed(MIXED[name], X, LABELS)
    assert not all(map(flow.keeps_apart, rows))


def test_a_reshape_splits_an_axis():
    _, flow, layout = followed(lambda x: x.reshape(2, 2, 3, 5).sum(2), X)
    assert [(axis.size, flow.keeps_apart(axis)) for axis in layout[1]] == [(2, True), (3, False)]


def test_a_repeat_does_not_vary():
    closed = _jax.inlined(jax.make_jaxpr(lambda x: jnp.repeat(x, 2, 1))(X))
    layout = layouts.named((2, 12, 5))
    layout = layouts.divided(layout, layout[1][0], 2)
    plan = axes.Plan(closed, [(closed.jaxpr.outvars[0], layout)], layouts.axes_of(layout))
    assert set(layouts.axes_of(layout)) - plan.varying == {layout[1][1]}


def test_put_undoes_take():
    layout = layouts.named(X.shape)
    merged, block = (layout[0] + layout[1], layout[2]), {layout[1][0]: Span(2, 3)}
    piece = layouts.take(X.reshape(12, 5), merged, block)
    np.testing.assert_array_equal(piece, X[:, 2:5].reshape(6, 5))
    want = X * np.isin(np.arange(6), (2, 3, 4))[:, None]
    got = layouts.put(jnp.zeros((12, 5)), piece, merged, block)
    np.testing.assert_array_equal(got, want.reshape(12, 5))


def test_a_block_keeps_an_explicit_sharding():
    def fn(x):
        return jax.nn.softmax(jnp.where(jnp.tri(6, 5, dtype=bool), x, -9.0))

    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(X, PartitionSpec("data"))
        closed, flow, (_, (rows,), _) = followed(fn, x)
        [out] = closed.jaxpr.outvars
        plan = axes.Plan(closed, [(out, flow.layouts[out])], {rows}, flow.layouts)
        got = jax.jit(lambda x: plan([x], {rows: Span(2, 3)})[0])(x)
    assert got.sharding.spec[0] == "data"
    np.testing.assert_allclose(got, fn(X)[:, 2:5], rtol=1e-6)  # Only fusion differs.
