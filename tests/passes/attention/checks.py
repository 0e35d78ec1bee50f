"""Compares each route with the float32 program that it stands for."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType

import autoprec
from autoprec._passes.attention import blockwise
from tests import jaxprs
from tests.passes.attention import cases, stand_in
from tests.passes.attention.cases import ARGS, dpa


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (x, None), lambda _, g: (g,))


def own_kernel(query, key, value, **options):
    """Like most kernels, it has no forward mode."""
    return reverse_only(dpa(query, key, value, **options))


# With float32 matmuls, only the order of sums differs. cuDNN's 16 bits round a few times.
ROUTES = {
    "blockwise": (autoprec.get_policy("f32", attention="blockwise"), 1e-5),
    "own": (autoprec.get_policy("f32", attention=own_kernel), 1e-5),
    "cudnn": (autoprec.get_policy("bf16", attention="cudnn"), 2**-6),
}


@contextlib.contextmanager
def small_blocks(*card, counting=False):
    """Gives a toy several blocks of queries and of heads. Yields cuDNN's calls."""
    sizes = mock.patch.multiple(blockwise, ROWS=4, _CPU_SCORES=128, _RANGES=2)
    with sizes, stand_in.cudnn_on_cpu(*card, counting=counting) as calls:
        yield calls


def notes(fn, *args):
    """Returns what the attention rewrite said, as (kind, reason) pairs."""
    stacks = (eqn.source_info.name_stack.stack for eqn, _ in jaxprs.walk(jaxprs.trace(fn, *args)))
    names = (entry.name for stack in stacks for entry in stack)
    return list(
        dict.fromkeys((x.kind, x.reason) for x in names if getattr(x, "name", "") == "attention")
    )


def with_gradients(fn):
    def step(*args):
        out, pull = jax.vjp(lambda *floats: fn(*floats, *args[4:]), *args[:4])
        return out, *pull(
            jnp.zeros_like(out) + np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape)
        )

    return step


def assert_close(got, want, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        finite = np.isfinite(b)
        assert np.linalg.norm((a - b)[finite]) <= tolerance * np.linalg.norm(b[finite]) + 1e-6


def check_values(attend, route, asked=None):
    """Checks the result and the gradients, and what cuDNN was asked for."""
    policy, tolerance = ROUTES[route]
    fused = autoprec.autocast(policy)(attend)
    with small_blocks(counting=True) as calls:
        assert [kind for kind, _ in notes(fused, *ARGS)] == ["fired"]
        got, want = (jax.jit(with_gradients(fn))(*ARGS) for fn in (fused, attend))
        jax.effects_barrier()
    assert_close(got, want, tolerance)
    np.testing.assert_array_equal(np.isnan(got[0]), np.isnan(want[0]))
    if route == "cudnn" and asked:
        [backward] = (call for call in calls if call["half"] == "backward")
        assert asked.items() <= backward.items()


def model(x, bias):
    """Grouped, causal attention with a bias, on queries, keys and values that depend on `x`."""
    return dpa(x, jnp.sin(x[..., :2, :]), jnp.cos(x[..., 2:, :]), bias, is_causal=True)


def loss_of(fn):
    return lambda x, bias: jnp.sin(fn(x, bias)).sum()


def both_gradients(fn):
    return jax.grad(loss_of(fn), (0, 1))


def scanned(fn):
    return lambda x, bias: lax.scan(lambda x, _: (fn(x, bias), None), x, length=2)[0]


def twice(x):
    return jnp.stack([x, x[::-1] / 2])


# name: function of `cast`, which puts a function under autocast, and of `model`'s arguments
TRANSFORMATIONS = {
    "jvp": lambda cast, *args: jax.jvp(cast(model), args, args),
    "linearize": lambda cast, *args: jax.linearize(cast(model), *args)[1](*args),
    "forward over reverse": lambda cast, *args: jax.jvp(both_gradients(cast(model)), args, args),
    "reverse over reverse": lambda cast, *args: both_gradients(
        lambda *xs: both_gradients(cast(model))(*xs)[0]
    )(*args),
    "reverse over forward": lambda cast, *args: both_gradients(
        lambda *xs: jax.jvp(cast(model), xs, args)[1]
    )(*args),
    "hessian": lambda cast, x, bias: jax.hessian(
        lambda w: loss_of(cast(model))(w[0] * x, w[1] * bias)
    )(jnp.ones(2)),
    "jacrev": lambda cast, *args: jax.jacrev(lambda *xs: cast(model)(*xs)[:, -1, 0, 0], (0, 1))(
        *args
    ),
    "transposed gradient": lambda cast, x, bias: jax.linear_transpose(
        jax.vjp(cast(model), x, bias)[1], x
    )((x, bias)),
    "vmap of grad": lambda cast, x, bias: jax.vmap(both_gradients(cast(model)), (0, None))(
        twice(x), bias
    ),
    "grad of vmap": lambda cast, x, bias: both_gradients(jax.vmap(cast(model), (0, None)))(
        twice(x), bias
    ),
    "vmap over the bias": lambda cast, x, bias: both_gradients(jax.vmap(cast(model), (None, 0)))(
        x, twice(bias)
    ),
    "vmap inside": lambda cast, x, bias: both_gradients(cast(jax.vmap(model, (0, None))))(
        twice(x), bias
    ),
    "scan inside": lambda cast, *args: both_gradients(cast(scanned(model)))(*args),
    "scan outside": lambda cast, *args: both_gradients(scanned(cast(model)))(*args),
    "remat inside": lambda cast, *args: both_gradients(cast(jax.checkpoint(model)))(*args),
    "remat outside": lambda cast, *args: both_gradients(
        jax.checkpoint(cast(model), policy=jax.checkpoint_policies.dots_saveable)
    )(*args),
    "cond": lambda cast, *args: both_gradients(
        cast(lambda x, bias: lax.cond(bias.sum() < 1e3, model, lambda x, _: x, x, bias))
    )(*args),
    "nested blocks": lambda cast, *args: both_gradients(cast(jax.jit(cast(model))))(*args),
}


def check_transformation(name, route):
    policy, tolerance = ROUTES[route]
    # With AVX2, LLVM aborts on a transposed slice of six or seven bf16 rows, in plain JAX too.
    args = cases.Q[:, :9], cases.BIAS[:, :9, :9]

    def fused(*args):
        return TRANSFORMATIONS[name](autoprec.autocast(policy), *args)

    with small_blocks():
        assert {kind for kind, _ in notes(fused, *args)} == {"fired"}
        got = jax.jit(fused)(*args)
    want = jax.jit(lambda *args: TRANSFORMATIONS[name](lambda fn: fn, *args))(*args)
    assert_close(got, want, 4 * tolerance)  # Most run the attention's derivative twice.


def padded_and_biased(q, k, v, bias, lengths):
    return dpa(q, k, v, bias[None], cases.left_padding(lengths), is_causal=True)


def pinned(q, k, v, *rest):
    def pin(scores):
        return lax.with_sharding_constraint(scores, P("batch", "heads"))

    return cases.between(lambda s, *_: pin(jax.nn.softmax(cases.hide(pin(s)))))(q, k, v, *rest)


# name: (attention, heads of the keys)
SHARDED = {
    "causal": (cases.FOR_KERNELS["jax.nn"][0], cases.H),
    "grouped, padded and biased": (padded_and_biased, 2),
    "packed": (cases.softmax_of(cases.segments), cases.H),
    "left padding, added": (cases.FULLY_MASKED["absorbed"], cases.H),
    "dropout": (cases.between(cases.dropout), cases.H),
    "soft cap": (cases.FOR_CUDNN["padded soft cap"][0], cases.H),
    "one key head": (lambda q, k, v, *_: dpa(q, k, v, is_causal=True), 1),
    "by hand": (cases.softmax_of(lambda s, bias, _: cases.hide(s + bias)), cases.H),
    "pinned": (pinned, cases.H),
}


def check_sharded(name, mode, route):
    """Shards the batch and the heads, and checks the values and that nothing is gathered."""
    (attend, heads), (policy, tolerance) = SHARDED[name], ROUTES[route]
    if (name == "dropout" or (name, mode) == ("soft cap", "shard_map")) and route == "cudnn":
        policy, route = autoprec.get_policy("bf16", attention="blockwise"), "blockwise"
    args = ARGS[0], ARGS[1][:, :, :heads], ARGS[2][:, :, :heads], *ARGS[3:]
    q = P("batch", None, "heads")
    kv = q if heads > 1 else P("batch")
    specs = q, kv, kv, P("heads"), P("batch")
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    fused = autoprec.autocast(policy)(attend)
    with (
        small_blocks() as calls,
        jax.set_mesh(jax.make_mesh((2, 2), ("batch", "heads"), (kind,) * 2)),
    ):
        if mode == "shard_map":
            fused, attend = (jax.shard_map(f, in_specs=specs, out_specs=q) for f in (fused, attend))
        args = list(map(jax.device_put, args, specs))
        assert [kind for kind, _ in notes(fused, *args)] == ["fired"]
        step = jax.jit(with_gradients(fused)).lower(*args).compile()
        assert_close(step(*args), jax.jit(with_gradients(attend))(*args), tolerance)
    assert not any(
        op in step.as_text() for op in ("all-gather", "all-to-all", "collective-permute")
    )
    if route == "cudnn":
        assert calls[-1]["shapes"][0][:3] == (cases.B // 2, cases.T + 1, cases.H // 2)
