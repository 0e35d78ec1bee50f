"""Failures that users of other mixed-precision tools have met, each beside the naive version."""

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import autoprec
from tests.training.helpers import assert_same_bits, normal, run, stepper

ZERO = np.float32(0)
CLIPPED_SGD = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))


def test_accumulated_gradients_are_clipped_once():
    naive, _ = run(optax.chain(CLIPPED_SGD, optax.apply_every(2)), ZERO, [10.0, -2.0])
    assert naive == 0
    assert run(autoprec.optimizer(CLIPPED_SGD, "bf16", accumulate=2), ZERO, [10.0, -2.0])[0] == -1


@pytest.mark.parametrize("position", range(3))
def test_one_inf_costs_its_window_and_one_back_off(position):
    grads = [1.0] * 6
    grads[position] = np.inf
    assert not np.isfinite(run(optax.MultiSteps(optax.sgd(1.0), 3), ZERO, grads)[0])
    w, state = run(autoprec.optimizer(optax.sgd(1.0), "fp16", accumulate=3), ZERO, grads)
    stats = autoprec.stats(state)
    assert (w, stats.loss_scale, stats.applied, stats.skipped) == (-1, 2.0**14, 1, 1)


def test_micro_batches_count_by_their_weights():
    assert run(optax.MultiSteps(optax.sgd(1.0), 2), ZERO, [1.0, 5.0])[0] == -3
    tx = autoprec.optimizer(optax.sgd(1.0), "bf16", accumulate=2)
    carry = stepper(tx)((ZERO, tx.init(ZERO)), 1.0, weight=3)
    assert stepper(tx)(carry, 5.0, weight=1)[0] == -2


def test_16_bit_micro_gradients_are_summed_in_float32():
    ones, w = jnp.ones(1024, jnp.bfloat16), jnp.bfloat16(0)
    assert jax.lax.scan(lambda total, g: (total + g, None), w, ones)[0] == 256
    tx = autoprec.optimizer(optax.sgd(1024.0), "bf16", accumulate=1024)  # The mean times 1024.
    assert run(tx, w, ones)[0] == -1024
    grad_fn = autoprec.value_and_grad(lambda w, x: (w * x).mean(), microbatches=1024)
    assert jax.jit(grad_fn)(w, ones, opt_state=tx.init(w))[1] * 1024 == 1024


def test_batch_norm_is_rolled_back_with_an_overflowing_step():
    def forward(x):
        return hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), is_training=True).var()

    model = hk.transform_with_state(autoprec.autocast("fp16")(forward))
    tx = autoprec.optimizer(optax.sgd(0.1), "fp16", loss_scale=autoprec.DynamicLossScale(8))
    x = normal(0, 16, 8)
    params, averages = jax.jit(model.init)(jax.random.key(0), x)

    @jax.jit
    def step(x):
        opt_state = tx.init(params)
        grad_fn = autoprec.value_and_grad(model.apply, has_aux=True)
        (_, new), grads = grad_fn(params, averages, None, x, opt_state=opt_state)
        _, opt_state = tx.update(grads, opt_state, params)
        return new, autoprec.unless_skipped(opt_state, new, averages)

    naive, kept = step(x * 1e6)
    assert_same_bits(naive, averages)
    assert_same_bits(kept, averages)
    assert_same_bits(*step(x))


def test_the_scale_stops_at_its_ceiling():
    naive = jmp.DynamicLossScale(jnp.float32(2**15), period=1)
    naive = jax.lax.fori_loop(0, 3000, lambda _, scale: scale.adjust(jnp.bool(True)), naive)
    assert naive.loss_scale == 2.0**127
    assert naive.unscale(naive.scale(jnp.float32(1))) == 0

    scale = autoprec.DynamicLossScale(growth_interval=1)
    w, state = run(autoprec.optimizer(optax.sgd(0), "fp16", loss_scale=scale), ZERO, [1.0] * 3000)
    assert autoprec.stats(state).loss_scale == 2**24
    assert autoprec.value_and_grad(lambda w: w)(w, opt_state=state)[1] == 1


@pytest.mark.parametrize("floor", [1.0, 2.0**-10])
def test_the_scale_stops_at_its_floor_and_says_so(floor):
    assert jax.lax.fori_loop(0, 300, lambda _, scale: scale / 2, jnp.float32(2**15)) == 0
    scale = autoprec.DynamicLossScale(min_scale=floor)
    _, state = run(autoprec.optimizer(optax.sgd(1), "fp16", loss_scale=scale), ZERO, [np.nan] * 300)
    with pytest.warns(RuntimeWarning, match=f"stuck.*scale of {floor:g}.*audit.*bf16"):
        stats = autoprec.stats(state)
    assert (stats.loss_scale, stats.skipped_in_a_row, stats.stuck) == (floor, 300, True)


def test_gradients_are_unscaled_by_the_scale_that_was_used():
    naive = jmp.DynamicLossScale(jnp.float32(4), period=1)
    assert naive.adjust(jnp.bool(True)).unscale(naive.scale(3.0)) == 1.5

    scale = autoprec.DynamicLossScale(4, growth_interval=1)
    tx = autoprec.optimizer(optax.sgd(1.0), "fp16", loss_scale=scale)
    w, state, grad_fn = ZERO, tx.init(ZERO), autoprec.value_and_grad(lambda w: 3 * w)
    for step in (1, 2):
        w, state = stepper(tx)((w, state), grad_fn(w, opt_state=state)[1])
        assert (w, autoprec.stats(state).loss_scale) == (-3 * step, 4 * 2**step)


def test_an_fp16_gradient_of_300_is_clipped_to_1():
    w, grads = jnp.float16(0), jnp.float16([300])
    assert stepper(CLIPPED_SGD)((w, CLIPPED_SGD.init(w)), grads[0])[0] == 0
    assert run(autoprec.optimizer(CLIPPED_SGD, "fp16"), w, grads)[0] == -1


def test_adam_on_fp16_weights_takes_the_float32_step():
    adam, w, grads = optax.adam(1e-3), jnp.float16(0), jnp.float16([1e-3])
    expected, _ = run(adam, ZERO, grads.astype(jnp.float32))
    with pytest.raises(ValueError, match="eps"):
        adam.update(grads[0], adam.init(w))
    naive = optax.adam(1e-3, eps=1e-4)  # An eps that float16 holds.
    assert stepper(naive)((w, naive.init(w)), grads[0])[0] / expected > 9
    assert run(autoprec.optimizer(adam, "fp16"), w, grads)[0] == expected.astype(jnp.float16)


def test_weight_decay_moves_a_bf16_weight():
    adamw, w = optax.adamw(1e-3, weight_decay=0.1), jnp.bfloat16(1)
    grads = jnp.zeros(1000, jnp.bfloat16)
    assert run(adamw, w, grads)[0] == 1
    assert run(autoprec.optimizer(adamw, "bf16"), w, grads)[0] == jnp.bfloat16(0.9999**1000)
    assert round(0.9999**1000, 3) == 0.905


def test_two_devices_both_skip_when_one_has_an_inf():
    def weights(axis_name):
        tx = autoprec.optimizer(optax.sgd(1.0), "fp16", axis_name=axis_name)

        @jax.jit
        @jax.shard_map(mesh=Mesh(jax.devices()[:2], "x"), in_specs=P("x"), out_specs=P("x"))
        def step(w, grads):
            return stepper(tx)((w, tx.init(w)), grads)[0]

        return step(np.zeros(2, np.float32), np.float32([1, np.inf])).tolist()

    assert weights(axis_name=()) == [-1, 0]
    assert weights(axis_name="x") == weights(axis_name=None) == [0, 0]
