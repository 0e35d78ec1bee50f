import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from tests.training.helpers import (
    assert_close,
    normal,
    regression,
    run,
    squared_error,
    stepper,
)

STATE = autoprec.optimizer(optax.sgd(1.0), "fp16").init(0.0)


def test_uneven_windows_equal_plain_optax_on_the_joined_batch():
    params, batch = regression()
    inner = optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0.01, 3))
    )
    tx = autoprec.optimizer(inner, "fp16", accumulate=3)
    ours, plain = (params, tx.init(params)), (params, inner.init(params))
    grad, our_step = jax.jit(jax.grad(squared_error)), jax.jit(stepper(tx))
    for _ in range(3):
        plain = jax.jit(stepper(inner))(plain, grad(plain[0], batch))
        for start, stop in ((0, 2), (2, 9), (9, 16)):
            part = [np.asarray(x)[start:stop] for x in batch]
            ours = our_step(ours, grad(ours[0], part), weight=stop - start)
    assert_close((ours[0], ours[1].inner), plain)


def test_the_inner_optimizer_runs_once_a_window():
    calls = []

    def update(grads, state, params=None):
        jax.debug.callback(lambda g: calls.append(float(g)), grads)
        return grads, state

    inner = optax.GradientTransformation(optax.init_empty_state, update)
    run(autoprec.optimizer(inner, "bf16", accumulate=2), 0.0, [1.0, 3.0, np.nan, 1.0, 5.0, 7.0])
    jax.effects_barrier()
    assert calls == [2, 6]


def test_the_loss_that_an_optimizer_reads_is_that_of_the_whole_window():
    inner = optax.polyak_sgd(max_learning_rate=100.0)
    expected = stepper(inner)((1.0, inner.init(1.0)), 2.0, value=5.0)[0]
    tx = autoprec.optimizer(inner, "bf16", accumulate=2)
    carry = stepper(tx)((1.0, tx.init(1.0)), 1.0, value=4.0, weight=3)
    assert stepper(tx)(carry, 5.0, value=8.0, weight=1)[0] == expected


def test_a_micro_batch_of_padding_counts_as_nothing():
    tx = autoprec.optimizer(optax.sgd(1.0), "fp16", accumulate=2)
    step = jax.jit(stepper(tx))
    carry = step(step((0.0, tx.init(0.0)), np.nan, weight=0), 3.0, weight=5)
    assert carry[0] == -3
    w, state = step(step(carry, np.nan, weight=0), np.nan, weight=0)
    stats = autoprec.stats(state)
    assert (w, stats.applied, stats.skipped, stats.loss_scale) == (-3, 1, 1, 2**15)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_negative_weight_is_refused_or_under_jit_skipped(accumulate):
    tx = autoprec.optimizer(optax.sgd(1.0), "bf16", accumulate=accumulate)
    carry = 0.0, tx.init(0.0)
    with pytest.raises(ValueError, match="weight is -1"):
        stepper(tx)(carry, 1.0, weight=-1)
    with pytest.raises(ValueError, match=r"weight has the shape \(3,\)"):
        stepper(tx)(carry, 1.0, weight=np.ones(3))
    for weight in (3, -1)[-accumulate:]:
        carry = jax.jit(stepper(tx))(carry, 1.0, weight=weight)
    assert (carry[0], autoprec.stats(carry[1]).skipped) == (0, 1)


def test_model_state_is_held_from_an_overflow_to_the_end_of_its_window():
    tx = autoprec.optimizer(optax.sgd(1.0), "fp16", accumulate=3)
    state, kept = tx.init(0.0), []
    for grad in (1.0, np.inf, 1.0, 1.0, 1.0, 1.0):
        _, state = tx.update(grad, state)
        kept.append(int(autoprec.unless_skipped(state, 1, 0)))
    assert kept == [1, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_microbatches_equal_the_whole_batch(wrap):
    params, batch = regression()

    def loss_fn(params, batch, gain, *, offset):
        return gain * squared_error(params, batch) + offset.sum(), batch[0][:, 0]

    args, offset = (params, batch, 2.0), jnp.ones(3)
    (expected, column), expected_grads = jax.value_and_grad(loss_fn, (0, 2), has_aux=True)(
        *args, offset=offset
    )
    grad_fn = autoprec.value_and_grad(loss_fn, (0, 2), has_aux=True, microbatches=4)
    (loss, aux), grads = wrap(grad_fn)(*args, offset=offset, opt_state=STATE)
    assert_close((loss, grads), (expected, expected_grads))
    np.testing.assert_array_equal(aux, [column[i::4] for i in range(4)])


def test_weighted_microbatches_equal_a_masked_mean_over_the_whole_batch():
    def loss_fn(w, x, mask):
        return jnp.sum(mask * (x @ w) ** 2) / mask.sum()

    args = normal(0, 3), normal(1, 8, 3), np.float32([1, 1, 0, 1, 1, 0, 0, 0])  # Part 2 is empty.
    grad_fn = autoprec.value_and_grad(loss_fn, microbatches=4, weight_fn=lambda w, x, m: m.sum())
    assert_close(jax.jit(grad_fn)(*args, opt_state=STATE), jax.value_and_grad(loss_fn)(*args))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_micro_batch_gets_its_own_random_key(make_key):
    def loss_fn(w, key, x):
        return (w * x).sum(), jax.random.uniform(key)

    grad_fn = jax.jit(autoprec.value_and_grad(loss_fn, has_aux=True, microbatches=2))
    (_, noise), _ = grad_fn(1.0, make_key(0), jnp.ones(4), opt_state=STATE)
    assert noise[0] != noise[1]


def test_arguments_outside_batch_argnums_arrive_whole():
    def loss_fn(w, table, x):
        return (w * x).mean() * table.sum()

    args = 1.0, jnp.ones(3), jnp.arange(4.0)
    with pytest.raises(ValueError, match=r"args\[1\], with 3 rows.*args\[2\].*batch_argnums"):
        autoprec.value_and_grad(loss_fn, microbatches=2)(*args, opt_state=STATE)
    grad_fn = autoprec.value_and_grad(loss_fn, microbatches=2, batch_argnums=-1)
    assert grad_fn(*args, opt_state=STATE) == (4.5, 4.5)


def test_microbatches_need_the_activation_memory_of_one():
    def loss_fn(w, x):
        for _ in range(4):
            x = jnp.tanh(x @ w)
        return x.mean()

    def memory(rows, microbatches):
        grad_fn = jax.jit(autoprec.value_and_grad(loss_fn, microbatches=microbatches))
        shapes = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((16, 16), (rows, 16)))
        compiled = grad_fn.lower(*shapes, opt_state=STATE).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(8192, 8) < 1.25 * memory(1024, 1) < memory(8192, 1) / 4
