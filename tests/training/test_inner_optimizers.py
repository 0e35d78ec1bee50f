"""Optimizers that keep more than moments, or take more than one gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import autoprec
from tests.training.helpers import assert_close, assert_same_bits, normal, run, stepper


def descend(tx, start, target, steps):
    def body(_, carry):
        return stepper(tx)(carry, carry[0] - target)

    return jax.lax.fori_loop(0, steps, body, (start, tx.init(start)))


def narrowed(inner):
    state = jax.eval_shape(autoprec.optimizer(inner, "bf16", state_dtype="bf16").init, jnp.ones(6))
    return {
        jax.tree_util.keystr(path[-1:], simple=True)
        for path, x in jax.tree.leaves_with_path(state.inner)
        if x.dtype == jnp.bfloat16
    }


@pytest.mark.parametrize(
    ("inner", "steps"),
    [
        (optax.contrib.schedule_free_adamw(1e-4), 400),
        (optax.contrib.mechanize(optax.adam(1.0)), 150),  # Then it is chaotic, in float32 too.
        (optax.contrib.madgrad(1e-4), 400),
    ],
    ids=["schedule_free", "mechanize", "madgrad"],
)
def test_a_16_bit_state_spares_copies_of_the_weights(inner, steps):
    start = normal(0, 4096)
    target = start + 0.05 * normal(1, 4096)
    expected, _ = descend(inner, start, target, steps)
    found, _ = descend(autoprec.optimizer(inner, "bf16", state_dtype="bf16"), start, target, steps)
    # The second moment wanders by a few percent, and the step by half of that.
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected - start)


def homemade():
    """Momentum, and an average of the weights that starts at zero."""

    def init(params):
        return {"velocity": jnp.zeros_like(params), "average": jnp.zeros_like(params)}

    @jax.jit
    def update(grads, state, params):
        velocity = 0.9 * state["velocity"] + grads
        return -velocity, {"velocity": velocity, "average": 0.99 * state["average"] + 0.01 * params}

    return optax.GradientTransformation(init, update)


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        (optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9)), {"trace"}),
        (optax.contrib.schedule_free_adamw(0.1), {"nu"}),
        (optax.contrib.mechanize(optax.adam(0.1)), {"mu", "nu"}),  # Its own have six elements too.
        (optax.contrib.prodigy(), {"exp_avg", "exp_avg_sq", "grad_sum"}),
        (optax.contrib.sam(optax.adam(0.1), optax.sgd(0.1)), {"mu", "nu"}),
        (optax.contrib.momo(), {"exp_avg"}),
        (optax.lbfgs(), set()),
        (homemade(), {"velocity"}),
    ],
)
def test_only_moments_are_narrowed(inner, expected):
    assert narrowed(inner) == expected


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_copy_of_the_weights_that_version_0_1_narrowed_is_widened(accumulate):
    inner, w = optax.contrib.schedule_free_adamw(0.1), jnp.ones(4)
    tx = autoprec.optimizer(inner, "bf16", state_dtype="bf16", accumulate=accumulate)
    state = tx.init(w)
    old = state._replace(inner=state.inner._replace(z=w.astype(jnp.bfloat16)))
    assert_same_bits(*(jax.jit(tx.update)(w, each, w) for each in (old, state)))


def test_value_and_grad_from_state_in_a_window():
    def loss_fn(w):
        return (jnp.arange(1.0, 4.0) * (w - 3) ** 2).sum()

    def minimize(tx, steps):
        def body(_, carry):
            value, grad = optax.value_and_grad_from_state(loss_fn)(carry[0], state=carry[1])
            return stepper(tx)(carry, grad, value=value, grad=grad, value_fn=loss_fn)

        return jax.lax.fori_loop(0, steps, body, (jnp.zeros(3), tx.init(jnp.zeros(3))))

    inner = optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(8, store_grad=True))
    found, state = minimize(autoprec.optimizer(inner, "bf16", accumulate=2), 6)
    assert_close(found, minimize(inner, 3)[0])
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state.window)]
    assert names == [".seen", ".weight", ".value", ".grads"]  # As checkpoints know them.


def test_flax_serializes_a_window():
    tx = autoprec.optimizer(optax.adam(0.1), "bf16", accumulate=2)
    _, state = run(tx, jnp.ones(2), np.ones((3, 2), np.float32))
    restored = serialization.from_bytes(tx.init(jnp.ones(2)), serialization.to_bytes(state))
    assert_same_bits(restored, state)


DPSGD = optax.contrib.dpsgd(0.1, l2_norm_clip=2.0, noise_multiplier=0.5, key=0, momentum=0.9)


def test_a_window_of_dpsgd_equals_one_step_on_the_joined_batch():
    inner = optax.named_chain(("private", DPSGD), ("clip", optax.clip(1.0)))
    params = {"w": normal(0, 2, 2), "b": normal(1, 2)}
    grads = {name: np.array(normal(2, 2, 12, *p.shape)) for name, p in params.items()}
    expected, _ = run(inner, params, grads)  # Some examples are clipped, and some are not.
    parts = {name: g.reshape(6, 4, *g.shape[2:]) for name, g in grads.items()}
    parts = {name: np.concatenate([g[:3] * np.inf, g]) for name, g in parts.items()}
    found, state = run(autoprec.optimizer(inner, "bf16", accumulate=3), params, parts)
    assert_close(found, expected)
    assert autoprec.stats(state).skipped == 1


def test_a_window_that_would_break_dpsgds_guarantee_is_refused():
    tx = autoprec.optimizer(DPSGD, "bf16", accumulate=2)
    updates, state = jax.jit(tx.update)(jnp.ones((4, 2)), tx.init(jnp.ones(2)))
    assert updates.shape == (2,)
    with pytest.raises(ValueError, match="has 3 examples, unlike the others"):
        tx.update(jnp.ones((3, 2)), state)
    assert autoprec.stats(jax.jit(tx.update)(jnp.ones((3, 2)), state)[1]).skipped == 1
    with pytest.raises(ValueError, match="count once"):
        tx.update(jnp.ones((4, 2)), state, weight=3)
    hidden = autoprec.optimizer(optax.masked(DPSGD, True), "bf16", accumulate=2)
    with pytest.raises(ValueError, match=r"shape \(4, 2\).*per-example gradients only if"):
        hidden.update(jnp.ones((4, 2)), hidden.init(jnp.ones(2)))
