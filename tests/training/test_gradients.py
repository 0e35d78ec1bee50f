import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from tests import jaxprs
from tests.engine.transforms import under_a_loss_scale
from tests.training.helpers import (
    assert_close,
    assert_same_bits,
    normal,
    regression,
    squared_error,
    stepper,
)

STATE = autoprec.optimizer(optax.sgd(1.0), "fp16").init(0.0)


@pytest.mark.parametrize("argnums", [0, 1, (1,), (0, 1)])
def test_a_power_of_two_scale_gives_jaxs_own_results(argnums):
    def loss_fn(params, batch, *, scale):
        return scale * squared_error(params, batch), {"first": batch[0][0]}

    ours = autoprec.value_and_grad(loss_fn, argnums, has_aux=True)
    theirs = jax.value_and_grad(loss_fn, argnums, has_aux=True)
    assert_same_bits(ours(*regression(), scale=3, opt_state=STATE), theirs(*regression(), scale=3))


def test_the_scale_saves_gradients_that_underflow_in_an_fp16_matmul():
    def loss_fn(w, x):
        return (x @ w).sum() * 1e-8

    args, narrow = (normal(0, 8, 8), normal(1, 8, 8)), autoprec.autocast("fp16")(loss_fn)
    assert not jax.grad(under_a_loss_scale(narrow))(*args).any()
    _, grads = autoprec.value_and_grad(narrow)(*args, opt_state=STATE)
    assert_close(grads, jax.grad(loss_fn)(*args), rtol=3 * 2.0**-11)  # Three fp16 roundings.


def test_an_fp16_loss_survives_the_first_scale_and_comes_back_in_float32():
    loss, grad = autoprec.value_and_grad(lambda w: w + 100)(jnp.float16(1), opt_state=STATE)
    assert_same_bits((loss, grad), (jnp.float32(101), jnp.float32(1)))


def test_float64_stays_float64():
    with jax.enable_x64():
        tx, w = autoprec.optimizer(optax.sgd(1e-12), "fp16", accumulate=2), jnp.float64(1)
        carry, grad_fn = (w, tx.init(w)), autoprec.value_and_grad(lambda w: w * (1 + 1e-10))
        for _ in range(2):
            _, grad = grad_fn(w, opt_state=carry[1])
            carry = jax.jit(stepper(tx))(carry, grad)
        assert (grad, carry[0]) == (1 + 1e-10, 1 - 1e-12)
        assert jax.tree.map(lambda x: x.dtype, carry[1]) == jax.tree.map(
            lambda x: x.dtype, tx.init(w)
        )


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_block_around_the_step_casts_the_loss_and_nothing_of_ours(microbatches):
    policy = autoprec.get_policy("fp16", activation_dtype="fp16")
    whiten = optax.stateless(lambda g, _: jax.tree.map(lambda g: g @ g.T @ g, g))  # As Muon does.
    tx = autoprec.optimizer(optax.chain(whiten, optax.adam(0.1)), policy, loss_scale=2.0**20)
    w, x = normal(0, 8, 8), normal(1, 8, 8)
    state = tx.init(w)

    def loss_fn(w, x):
        return jnp.log((x @ w).max(1) + 1000).mean()

    def gradient(loss_fn):
        grad_fn = autoprec.value_and_grad(loss_fn, microbatches=microbatches)
        return lambda w, x: grad_fn(w, x, opt_state=state)

    around = autoprec.autocast(policy)(gradient(loss_fn))
    assert jaxprs.narrow_share(jaxprs.trace(around, w, x)) == 1
    # Had the scale of 2**20 been cast to float16, it would be inf.
    assert_close(jax.jit(around)(w, x), jax.jit(gradient(loss_fn))(w, x), rtol=4 * 2.0**-11)

    def update(grads):
        return stepper(tx)((w, state), grads)

    assert_same_bits(jax.jit(autoprec.autocast(policy)(update))(x * 300), jax.jit(update)(x * 300))


def test_eager_steps_compile_nothing_after_the_first_window():
    params, batch = regression(jnp.bfloat16)
    tx = autoprec.optimizer(optax.sgd(0.1, momentum=0.9), "fp16", accumulate=2)
    grad_fn = autoprec.value_and_grad(lambda p, batch: (batch[0] @ p["w"]).mean(), microbatches=2)
    compiles, carry = [], (params, tx.init(params))

    def listen(event, seconds, **_):
        compiles[-1] += "backend_compile" in event

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with autoprec.autocast("fp16"):
            for _ in range(6):
                compiles.append(0)
                carry = stepper(tx)(carry, grad_fn(carry[0], batch, opt_state=carry[1])[1])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles[0] > 0
    assert compiles[2:] == [0] * 4


@pytest.mark.parametrize(
    ("fun", "options", "kwargs", "message"),
    [
        (jnp.vdot, {}, {}, "no opt_state.*opt_state=opt_state"),
        (jnp.vdot, {}, {"opt_state": optax.adam(1).init(0.0)}, "holds no state of autoprec"),
        (jnp.vdot, {}, {"opt_state": (STATE, STATE)}, "holds 2 states"),
        (jnp.add, {}, {"opt_state": STATE}, r"shape \(4,\).*mean"),
        (lambda *args: args, {}, {"opt_state": STATE}, "has_aux=True"),
        (jnp.vdot, {"has_aux": True}, {"opt_state": STATE}, r"pair \(loss, aux\)"),
        (jnp.vdot, {"microbatches": 0}, {}, "microbatches=0"),
        (jnp.vdot, {"microbatches": 3}, {"opt_state": STATE}, "3 does not divide a batch of 4"),
        (jnp.vdot, {"microbatches": 2, "argnums": (0, 1)}, {"opt_state": STATE}, "no array"),
        (jnp.vdot, {"microbatches": 2, "batch_argnums": 0}, {"opt_state": STATE}, "overlaps"),
        (jnp.vdot, {"microbatches": 2, "batch_argnums": 2}, {"opt_state": STATE}, "does not fit"),
    ],
)
def test_a_bad_call_is_refused(fun, options, kwargs, message):
    x = np.ones(4, np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        autoprec.value_and_grad(fun, **options)(x, x, **kwargs)


def strict_jit(f):
    """By default XLA:CPU drops some roundings that an accelerator keeps."""
    return jax.jit(f, compiler_options={"xla_allow_excess_precision": False})


def in_a_block(loss_fn):
    def run(w):
        with autoprec.autocast("bf16"):
            return loss_fn(w)

    return run


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        (autoprec.autocast("bf16"), lambda f: f),
        (lambda f: lambda w: in_a_block(f)(w).astype(jnp.float32), lambda f: f),
        (lambda f: jax.checkpoint(autoprec.autocast("compute=bf16,output=f32")(f)), lambda f: f),
        (in_a_block, strict_jit),
        (lambda f: jax.jit(autoprec.autocast("bf16")(f)), lambda f: f),
        (lambda f: autoprec.autocast("bf16")(jax.jit(f)), strict_jit),
        (lambda f: f, lambda f: strict_jit(autoprec.autocast("bf16")(f))),
    ],
    ids=[
        "eager",
        "cast_back",
        "output_dtype",
        "block",
        "jit_of_autocast",
        "autocast_of_jit",
        "autocast_outside",
    ],
)
def test_the_loss_of_a_bf16_checkpoint_is_not_rounded(inside, outside):
    w = jnp.array([1, 2, 2**-4], jnp.bfloat16)
    state = autoprec.optimizer(optax.adam(1e-3), "bf16").init(w)
    grad_fn = autoprec.value_and_grad(inside(lambda w: (w * w).sum()))
    loss, grad = outside(lambda w: grad_fn(w, opt_state=state))(w)
    assert (loss.dtype, float(loss)) == (jnp.float32, 5 + 2**-8)  # It is 5 in bfloat16.
    assert grad.tolist() == [2, 4, 2**-3]
