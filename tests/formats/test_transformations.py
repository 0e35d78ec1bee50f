"""Each kind of format, through each transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import autoprec
from tests import jaxprs
from tests.formats.reference import any_size, error, normal

# The error is at least that of the format, so a silent fall back to float32 or bf16 fails too.
FORMATS = {
    "bf16x3": ("bf16x3", 5e-7, 3e-5),
    "fp8": (any_size("fp8"), 0.01, 0.12),
    "mxfp8": (any_size("mxfp8"), 0.01, 0.12),
}
X, W = normal((8, 12), (12, 12))


def mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)


def gradient(f):
    return jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))


def linear_rule(f):
    """A user's rule, in which the matmul is applied to a tangent and then transposed."""
    g = jax.custom_jvp(f)
    g.defjvps(lambda t, _, x, w: f(t, w), lambda t, _, x, w: f(x, t))
    return g


def shard_map(f, **options):
    def body(x, w):
        return lax.psum(f(x, w), "model")

    specs = {"in_specs": (P("data", "model"), P("model")), "out_specs": P("data")}
    return jax.shard_map(body, mesh=mesh(AxisType.Auto), **specs, **options)


TRANSFORMATIONS = {
    "scan": lambda f: gradient(lambda x, w: lax.scan(lambda x, _: (x, f(x, w)), x, length=2)[1]),
    "cond": lambda f: gradient(lambda x, w: lax.cond(x[0, 0] < 9, f, lambda x, _: x, x, w)),
    "remat": lambda f: gradient(jax.checkpoint(lambda x, w: f(x, w) * 2)),
    "grad of vmap": lambda f: gradient(jax.vmap(lambda x, w: f(x.reshape(2, 6), w[:6]), (0, None))),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(gradient(f), (1, None))(x.reshape(4, 2, 12), w),
    "vmap of weights": lambda f: gradient(
        jax.vmap(lambda x, w: f(x, w.reshape(12, 1) * W), (None, 1))
    ),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w.T))[1],
    "hessian": lambda f: lambda x, w: jax.jvp(gradient(f), (x, w), (x, w))[1],
    "grad of grad": lambda f: gradient(lambda x, w: gradient(f)(x, w)[0]),
    "custom_jvp": lambda f: gradient(linear_rule(f)),
    "shard_map": lambda f: gradient(shard_map(f)),
    "unchecked shard_map": lambda f: gradient(shard_map(f, check_vma=False)),
}
BLOCKS_TOO = ("grad of vmap", "vmap of weights", "shard_map")


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    transform = TRANSFORMATIONS[name]
    expected = jax.jit(transform(jnp.matmul))(X, W)
    for policy, low, high in list(FORMATS.values())[: 3 if name in BLOCKS_TOO else 2]:
        actual = jax.jit(transform(autoprec.autocast(policy)(jnp.matmul)))(X, W)
        assert low < error(actual, expected) < high


@pytest.mark.parametrize("name", FORMATS)
def test_explicit_shardings(name):
    policy, low, high = FORMATS[name]

    def layer(x, w):
        return jnp.matmul(x, w, out_sharding=P("data", None))

    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, w = jax.device_put(X, P("data", "model")), jax.device_put(W, P("model", "data"))
        expected = jax.jit(gradient(layer))(x, w)
        actual = jax.jit(gradient(autoprec.autocast(policy)(layer)))(x, w)
    assert low < error(actual, expected) < high
    assert [g.sharding.spec for g in actual] == [g.sharding.spec for g in expected]


@pytest.mark.parametrize("name", ["bf16x3", "fp8"])
def test_a_weight_gradient_can_stay_unreduced(name):
    policy, low, high = FORMATS[name]
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, w = jax.device_put(X, P("data")), jax.device_put(W, P(reduced={"data"}))
        _, partial_sums = jax.jit(gradient(autoprec.autocast(policy)(jnp.matmul)))(x, w)
        assert partial_sums.sharding.spec.unreduced == {"data"}
        total = jax.jit(lambda x: jax.reshard(x, P()))(partial_sums)
    assert low < error(total, 2 * X.T @ X @ W) < high


def test_one_scale_spans_a_sharded_tensor():
    run = jax.jit(autoprec.autocast(any_size())(jnp.matmul))
    sharded = jax.device_put(X, NamedSharding(mesh(AxisType.Auto), P("data")))
    np.testing.assert_array_equal(run(sharded, W), run(X, W))


def test_mapped_examples_keep_their_own_scales():
    run = autoprec.autocast(any_size())(jnp.matmul)
    mapped = jax.jit(jax.vmap(run, (0, None)))(np.stack([X, 1e9 * X]), W)
    np.testing.assert_array_equal(mapped[0], run(X, W))


@pytest.mark.parametrize("name", ["bf16x3", "fp8"])
def test_checkpoint_policies_see_a_dot(name):
    def count(policy):
        layer = autoprec.autocast(FORMATS[name][0])(lambda x, w: jnp.sin(x @ w))
        jaxpr = jaxprs.trace(gradient(jax.checkpoint(layer, policy=policy)), X, W)
        return len(jaxprs.eqns(jaxpr, "dot_general"))

    assert count(None) == 4
    assert count(jax.checkpoint_policies.dots_with_no_batch_dims_saveable) == 3


@pytest.mark.parametrize("name", ["bf16x3", "fp8"])
def test_eager_steps_compile_once(name, caplog):
    step = gradient(autoprec.autocast(FORMATS[name][0])(jnp.matmul))
    x = X[:5]  # A shape that no other test compiles.
    with jax.log_compiles():
        first = step(x, W)
        assert "Compiling" in caplog.text
        caplog.clear()
        step(x, W)
    assert "Compiling" not in caplog.text
    with jax.disable_jit():
        assert error(step(x, W), first) == 0


def test_export_with_a_symbolic_batch():
    (rows,) = jax.export.symbolic_shape("rows")
    run = jax.jit(gradient(autoprec.autocast(any_size("mxfp8"))(jnp.matmul)))
    exported = jax.export.export(run)(jax.ShapeDtypeStruct((rows, 12), jnp.float32), W)
    assert error(exported.call(X, W), run(X, W)) < 1e-6
