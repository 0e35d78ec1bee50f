"""A staged block is recorded and run when it ends. Under `f32`, no program may be able to tell."""

import contextlib
import gc
import subprocess
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax

from autoprec import autocast
from tests import jaxprs
from tests.engine.transforms import normal, relative_error
from tests.optional import nnx

W, X = normal(0, 8, 8) / 3, normal(1, 4, 8)


def captured():
    return autocast("f32")


def read_later(block, w, x):
    with block():
        h = jnp.tanh(x @ w)
        top, one, same = lax.stop_gradient(h).max(), jnp.float32(1), jnp.asarray(x)
    return (h * top + lax.stop_gradient(h) ** 2 + one * same).sum()


def two_blocks(block, w, x):
    with block():
        h = x @ w
    with block():
        with block():
            g = jnp.sin(h) @ w
        return jax.jit(lambda a: (a * h).sum())(lax.scan(lambda c, _: (c + g, None), h, None, 2)[0])


def derivatives_inside(block, w, x):
    with block():
        slope = jax.grad(lambda x: jnp.tanh(x @ w).sum())(x)
        y, pull = jax.vjp(lambda x: jnp.tanh(x @ w), slope)
    return (pull(y)[0] ** 2).sum()


def rules_with_closures(block, w, x):
    with block():
        h = x @ w
        for cut in -1.0, 0.0:
            mask = (x > cut) * 2.0
            masked = jax.custom_jvp(lambda h: h * mask)  # noqa: B023
            masked.defjvp(lambda hs, dots: (hs[0] * mask, 3 * dots[0] * mask))  # noqa: B023
            h = masked(h)
        return (h**2).sum()


def haiku_state(block, w, x):
    def net(x):
        with block():
            h = hk.BatchNorm(True, True, 0.9)(x @ w, is_training=True)
            h = hk.dropout(hk.next_rng_key(), 0.5, hk.remat(jnp.tanh)(h))
        return h + jax.random.normal(hk.next_rng_key(), h.shape)

    model, key = hk.transform_with_state(net), jax.random.key(0)
    y, state = model.apply(*model.init(key, x), key, x)
    return (y**2).sum() + sum(leaf.sum() for leaf in jax.tree.leaves(state))


def linen_state(block, w, x):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            with block():
                return linen.BatchNorm(use_running_average=False)(x @ w)

    y, state = Net().apply(Net().init(jax.random.key(0), x), x, mutable=["batch_stats"])
    return (y**3).sum() + sum(leaf.sum() for leaf in jax.tree.leaves(state))


def nnx_state(block, w, x):
    norm, drop = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with block():
        y = drop(norm(x @ w))
    return (drop(y) ** 3).sum() + norm.mean[...].sum()


def caught_exception(block, w, x):
    try:
        with block():
            h = jnp.tanh(x @ w)
            raise KeyError
    except KeyError:
        return h.sum()


def mapped(f):
    return lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x])).sum()


AROUND = {"grad": jax.value_and_grad, "grad_of_vmap": lambda f: jax.grad(mapped(f))}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize(
    "program",
    [
        read_later,
        two_blocks,
        derivatives_inside,
        rules_with_closures,
        haiku_state,
        linen_state,
        nnx_state,
        caught_exception,
    ],
)
def test_a_captured_block_changes_nothing(program, around):
    def run(block):
        return jax.tree.leaves(jax.jit(around(lambda w, x: program(block, w, x)))(W, X))

    assert max(map(relative_error, run(captured), run(contextlib.nullcontext))) < 1e-5


@pytest.mark.parametrize("zeros", [False, True])
def test_a_rule_reads_its_variables_when_it_would_without_the_block(zeros):
    def loss(x):
        with captured():
            for slope in 1.0, 2.0, 3.0:
                traced = lax.stop_gradient(x * 0 + slope)
                forward, backward = jax.custom_jvp(lambda h, _: h), jax.custom_vjp(lambda h: h)
                forward.defjvp(lambda hs, dots: (hs[0], dots[0] * slope), symbolic_zeros=zeros)  # noqa: B023
                backward.defvjp(
                    lambda h: (h.value if zeros else h, traced),  # noqa: B023
                    lambda saved, g: (g * saved,),
                    symbolic_zeros=zeros,
                )
                x = backward(forward(x, 1.0))
            return x

    assert jax.jit(jax.grad(loss))(1.0) == 36


@pytest.mark.parametrize("call", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("derivative", [jax.grad, lambda f: jax.grad(jax.grad(f))])
def test_so_does_one_inside_a_call_or_another_rule(derivative, call):
    def loss(block, x):
        with block():
            for slope in 1.0, 5.0:
                f, g = jax.custom_jvp(jnp.sin), jax.custom_vjp(jnp.sin)
                f.defjvp(lambda xs, dots, f=f: (f(*xs), dots[0] * jnp.cos(*xs) * slope))  # noqa: B023
                g.defvjp(lambda a: (jnp.sin(a), a * slope), lambda a, ct: (a * ct,))  # noqa: B023
                x = call(lambda a, f=f, g=g: g(f(a)))(x)
            return x

    got, want = (
        jax.jit(derivative(lambda x, block=block: loss(block, x)))(0.3)
        for block in (captured, contextlib.nullcontext)
    )
    assert relative_error(got, want) < 1e-6


def test_a_rule_gets_a_python_number_as_it_is():
    def head(x, n):
        return x[:n].sum()

    forward, backward = jax.custom_jvp(head), jax.custom_vjp(head)
    forward.defjvp(lambda xs, dots: (head(*xs), head(dots[0], xs[1])))
    backward.defvjp(lambda x, n: (head(x, n), None), lambda _, g: (jnp.full(8, g), None))
    grad = jax.jit(jax.grad(captured()(lambda x: forward(x, 2) + backward(x, 3))))(X[0])
    assert grad.tolist() == [2, 2, 1, 1, 1, 1, 1, 1]


def test_a_value_in_a_cycle_changes_nothing():
    def loss(w, keep):
        with autocast("bf16"):
            h = jax.nn.gelu(X @ w)
            cycle = [h] * keep
            cycle.append(cycle)
            del cycle
            return (h @ w).sum()

    def live(keep):
        return [
            jaxprs.name(eqn)
            for eqn, _ in jaxprs.walk(jaxprs.trace(jax.grad(lambda w: loss(w, keep)), W))
        ]

    gc.disable()
    try:
        assert live(1) == live(0)
    finally:
        gc.enable()


def test_an_error_from_a_trace_outside_names_the_users_line():
    def loss(x):
        with autocast("bf16"):
            return jax.pure_callback(abs, x, x)

    with pytest.raises(ValueError, match="JVP") as caught:
        jax.jit(jax.grad(loss))(0.5)
    assert f"test_capture.py:{loss.__code__.co_firstlineno + 2}" in "".join(caught.value.__notes__)


def test_a_jax_without_the_internals_is_refused_by_name():
    code = "import jax._src.dtypes as d; del d.register_canonicalize_value_handler; import autoprec"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "cannot record a block on JAX" in result.stderr
