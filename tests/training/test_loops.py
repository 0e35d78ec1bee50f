"""Training loops that would go wrong in silence: each is made right, or refused by name."""

import functools
import pickle
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import autoprec
from tests.engine.transforms import relative_error
from tests.training.helpers import assert_close, assert_same_bits, normal, run, stepper

F32, BF16 = jnp.float32, jnp.bfloat16
ADAM = optax.adam(1e-3)


def steps(tx, params, grads, count, state=None):
    """Returns the parameters and the state after some steps with one gradient."""
    start = params, tx.init(params) if state is None else state
    return lax.scan(lambda carry, _: (stepper(tx)(carry, grads), None), start, length=count)[0]


def once(tx, params, wrap=lambda f: f):
    return wrap(tx.update)(jax.tree.map(jnp.ones_like, params), tx.init(params), params)


CHAINS = {
    "chain": optax.chain,
    "named": lambda *links: optax.named_chain(*zip("abc", links, strict=False)),
    "nested": lambda first, *rest: optax.chain(optax.chain(first), optax.chain(*rest)),
}
WRAPS = pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])


@WRAPS
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(
    "before",
    [
        optax.zero_nans(),
        optax.clip(1),
        optax.trace(0.9),
        optax.stateless_with_tree_map(lambda g, _: jnp.nan_to_num(g)),
    ],
)
def test_what_would_hide_an_overflow_or_keep_it_is_refused(before, chain, wrap):
    params = {"w": jnp.ones((8, 4))}
    with pytest.raises(ValueError, match=r"earlier in an optax.chain.*Put it inside"):
        once(CHAINS[chain](before, autoprec.optimizer(ADAM, "fp16")), params, wrap)
    once(
        CHAINS[chain](before, autoprec.optimizer(ADAM, "bf16")), params, wrap
    )  # No scale needs it.


@pytest.mark.parametrize("before", [optax.clip_by_global_norm(1), optax.add_decayed_weights(0.1)])
def test_what_passes_an_overflow_on_may_come_first(before):
    tx = optax.chain(before, autoprec.optimizer(ADAM, "fp16"))
    assert autoprec.stats(run(tx, 1.0, [1.0, np.inf])[1])[:3] == (2**14, 1, 1)


@pytest.mark.parametrize("around", [optax.apply_if_finite, optax.MultiSteps])
def test_a_wrapper_that_would_take_the_overflow_is_refused(around):
    with pytest.raises(ValueError, match=f"{around.__name__} is outside"):
        once(around(autoprec.optimizer(ADAM, "fp16"), 2), jnp.ones(4))


@WRAPS
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(
    "after",
    [
        optax.scale(0.1),
        optax.clip(0.01),
        optax.scale_by_schedule(optax.piecewise_constant_schedule(1.0, {10: 0.1})),
        optax.scale_by_learning_rate(optax.linear_schedule(0, 1, 9)),
        optax.ema(0.9, False),
    ],
)
def test_what_would_change_a_rounded_update_is_refused(after, chain, wrap):
    tx = CHAINS[chain](autoprec.optimizer(optax.scale_by_adam(), "bf16"), after)
    with pytest.raises(ValueError, match=r"later in an optax.chain.*must come last"):
        once(tx, jnp.ones(4, BF16), wrap)
    once(tx, jnp.ones(4), wrap)


def test_a_freeze_may_come_last():
    tx = optax.chain(autoprec.optimizer(ADAM, "bf16"), optax.freeze({"a": True, "b": False}))
    params, _ = steps(tx, dict.fromkeys("ab", BF16(1)), dict.fromkeys("ab", 1.0), 125)
    assert (params["a"], params["b"]) == (1, 0.875)


@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_weights_that_equinox_promoted_are_named(rounding):
    tx, params = autoprec.optimizer(ADAM, "bf16", rounding=rounding), {"w": jnp.ones(4, BF16)}
    updates, state = once(tx, params)
    with pytest.raises(ValueError, match=r"optax.apply_updates: eqx.apply_updates"):
        tx.update(updates, state, eqx.apply_updates(params, updates))


def losses_of(tx, roots, *, plain=False):
    """Trains on a loss whose gradient is NaN in each step whose root is 0."""

    def loss(w, root):
        return w**2 + jnp.sqrt(root * w**2)

    def step(carry, root):
        grad_fn = functools.partial(autoprec.value_and_grad(loss), opt_state=carry[1])
        value, grads = (jax.value_and_grad(loss) if plain else grad_fn)(carry[0], root)
        return stepper(tx)(carry, grads, value=value), value

    return lax.scan(step, (1.0, tx.init(1.0)), jnp.float32(roots))


@pytest.mark.parametrize(("policy", "accumulate"), [("bf16", 1), ("fp16", 1), ("bf16", 2)])
def test_a_stuck_run_shows_a_loss_of_nan_and_can_recover(policy, accumulate):
    inner = optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau(accumulation_size=1000))
    tx = autoprec.optimizer(inner, policy, accumulate=accumulate)
    (w, state), losses = losses_of(tx, [0] * 240 + [1] * 20)
    assert np.isfinite(losses[:10]).all() and np.isnan(losses[30:240]).all()
    assert np.isfinite(losses[-10:]).all() and w < 0.9
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.inner[1].avg_value))


def test_a_few_skips_show_nothing():
    assert np.isfinite(losses_of(autoprec.optimizer(ADAM, "bf16"), ([0] * 9 + [1]) * 20)[1]).all()


def test_a_stuck_run_that_logs_an_auxiliary_loss_ends_as_plain_optax_does():
    tx = autoprec.optimizer(ADAM, "bf16")
    grad_fn = autoprec.value_and_grad(lambda w: (w + jnp.sqrt(0 * w), w), has_aux=True)

    def step(carry, _):
        (_, logged), grads = grad_fn(carry[0], opt_state=carry[1])
        return stepper(tx)(carry, grads), logged

    assert np.isnan(lax.scan(step, (1.0, tx.init(1.0)), length=120)[1][-1])


def test_float16_weights_get_a_loss_scale_under_any_policy():
    w = jnp.float16(1)
    state = autoprec.optimizer(ADAM, "bf16").init(w)
    grad_fn = autoprec.value_and_grad(lambda w: F32(w) * 2.0**-28)
    assert grad_fn(w, opt_state=state)[1] == 2.0**-28


def test_under_plain_grad_a_stuck_run_ends_as_plain_optax_does():
    _, losses = losses_of(autoprec.optimizer(ADAM, "bf16"), [0] * 120, plain=True)
    assert np.isfinite(losses[:100]).all() and np.isnan(losses[-10:]).all()


LAYERS = {"base": jnp.zeros(64), "head": jnp.zeros(64)}
HEAD_ONLY = {"base": False, "head": True}
THAWED = {
    "adam": ADAM,
    "adamw": optax.chain(optax.clip_by_global_norm(1), optax.adamw(lambda _: 1e-3, 0.8, 0.99)),
    "injected": optax.inject_hyperparams(optax.adam)(1e-3),
    "amsgrad": optax.amsgrad(1e-3),
    "nadam": optax.nadam(1e-3),
    "rmsprop": optax.rmsprop(1e-3, 0.999, bias_correction=True),
    "narrow momentum": optax.adam(1e-3, mu_dtype=BF16),
    "adafactor": optax.adafactor(1e-3, multiply_by_parameter_scale=False, clipping_threshold=None),
    "adamax": optax.adamax(1e-3),
}


@pytest.mark.parametrize("state_dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", THAWED)
def test_a_layer_that_was_frozen_takes_ordinary_steps(name, state_dtype):
    make = functools.partial(autoprec.optimizer, THAWED[name], "bf16", state_dtype=state_dtype)
    grads = {"base": jnp.full(64, 0.01), "head": jnp.full(64, 0.01)}
    _, old = steps(make(trainable=HEAD_ONLY), LAYERS, grads, 5000)

    def step(state, _):
        updates, state = make().update(grads, state, LAYERS)
        return state, jax.tree.map(lambda x: -x.mean(), updates)

    state, sizes = lax.scan(step, autoprec.adopt(make(), old, LAYERS), length=200)
    assert sizes["base"].max() < 1.5e-3  # With the old count, they would reach 6.5e-3.
    usual = -make(trainable=HEAD_ONLY).update(grads, old, LAYERS)[0]["head"].mean()
    np.testing.assert_allclose(sizes["base"][-1], usual, rtol=0.05)
    np.testing.assert_allclose(sizes["head"], usual, rtol=0.05)
    assert autoprec.stats(state).applied == 5200


def test_an_optimizer_whose_count_cannot_restart_is_refused():
    make = functools.partial(autoprec.optimizer, optax.radam(1e-3), "bf16")
    _, old = steps(make(trainable=HEAD_ONLY), LAYERS, LAYERS, 100)
    with pytest.raises(ValueError, match="was frozen"):
        autoprec.adopt(make(), old, LAYERS)


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (jnp.float16, jnp.float16), (BF16, F32)])
@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_resuming_in_float32_keeps_the_remainders(dtypes, how):
    inner, grads = optax.adam(1e-6), [jnp.sign(normal(i, 64, 8)) for i in (0, 1)]
    start = [(normal(i, 64, 8) / 50).astype(x) for i, x in enumerate(dtypes, 2)]
    tx, wide = autoprec.optimizer(inner, "bf16"), optax.tree.cast(start, F32)
    params, state = steps(tx, start, grads, 20)
    params = optax.tree.cast(params, F32)
    carry = params, autoprec.adopt(tx, state, params)
    if how == "scan":
        carry = steps(tx, params, grads, 3, carry[1])
    else:
        step = jax.jit(stepper(tx)) if how == "jit" else stepper(tx)
        carry = functools.reduce(step, [grads] * 3, carry)
    again = autoprec.adopt(tx, *carry[::-1])
    assert jax.tree.structure(again) == jax.tree.structure(tx.init(params))
    for got, want, first in zip(carry[0], steps(inner, wide, grads, 23)[0], wide, strict=True):
        assert relative_error(got - first, want - first) < 1e-3


def test_some_weights_go_on_in_float32_and_others_in_16_bits():
    inner, grads = optax.sgd(1e-5), [1.0, 1.0]
    tx = autoprec.optimizer(inner, "bf16")
    (a, b), state = steps(tx, [BF16(1), BF16(1)], grads, 100)
    params = [F32(a), b]
    (a, b), _ = steps(tx, params, grads, 100, autoprec.adopt(tx, state, params))
    assert (a, b) == (pytest.approx(0.998, abs=1e-5), 1 - 2**-8)


@pytest.mark.parametrize("odd", [{"rgb": jnp.zeros(3)}, {}])
def test_muons_coefficients_are_no_moments(odd):
    params, inner = {"w": normal(0, 64, 32) / 8} | odd, optax.contrib.muon(1e-3)
    grads = jax.tree.map(lambda x: normal(1, *x.shape), params)
    tx, state = autoprec.optimizer(inner, "bf16", state_dtype=BF16), inner.init(params)
    expected = jax.jit(inner.update)(grads, state, params)[0]["w"]
    assert optax.tree.get(tx.init(params), "ns_coeffs").dtype == F32

    # Version 0.2 stored them in bfloat16 beside a parameter of their shape.
    rounded = optax.tree.get(state, "ns_coeffs").astype(BF16)
    stored = optax.tree.set(tx.init(params), ns_coeffs=rounded)
    for start in tx.init(params), stored, autoprec.adopt(tx, stored, params):
        assert relative_error(jax.jit(tx.update)(grads, start, params)[0]["w"], expected) < 1e-4


GRADS = jnp.float32([[1, 5], [2, 6], [3, 7], [4, 8]])
COUNTS = jnp.float32([[1, 9], [9, 1], [5, 0], [2, 2]])


def on_devices(kind, fn):
    if kind in ("pmap", "vmap"):
        return getattr(jax, kind)(fn, axis_name="d")(GRADS, COUNTS)
    mesh, specs = (
        Mesh(np.array(jax.devices()[:4]), ("d",)),
        {"in_specs": P("d"), "out_specs": P("d")},
    )
    mapped = jax.shard_map(
        lambda *xs: fn(*(x[0] for x in xs))[None], mesh=mesh, check_vma=kind == "typed", **specs
    )
    return jax.jit(mapped)(GRADS, COUNTS)


def window(tx, grads, counts):
    state = tx.init(0.0)
    for grad, count in zip(grads, counts, strict=True):
        update, state = tx.update(grad, state, weight=count)
    return update


@pytest.mark.parametrize("kind", ["pmap", "vmap", "typed", "untyped"])
def test_replicas_agree_though_each_passes_its_own_weight(kind):
    tx = autoprec.optimizer(optax.sgd(1.0), "bf16", accumulate=2)
    updates = on_devices(kind, lambda grads, counts: window(tx, lax.pmean(grads, "d"), counts))
    assert_close(updates, np.full(4, -np.average(GRADS.mean(0), weights=COUNTS.sum(0))))


def test_devices_with_their_own_gradients_keep_their_own_weights():
    tx = autoprec.optimizer(optax.sgd(1.0), "bf16", accumulate=2)
    expected = -np.average(GRADS, 1, weights=COUNTS)
    assert_close(on_devices("pmap", functools.partial(window, tx)), expected)


def test_replicas_agree_though_weight_fn_is_their_own():
    def gradient(x, counts):
        def loss(w, x, _):
            return w * lax.pmean(x.mean(), "d")

        grad_fn = autoprec.value_and_grad(loss, microbatches=2, weight_fn=lambda w, x, n: n.sum())
        return grad_fn(1.0, x, counts, opt_state=autoprec.optimizer(ADAM, "bf16").init(1.0))[1]

    assert np.ptp(on_devices("pmap", gradient)) == 0


@pytest.mark.parametrize("accumulate", [1, 2])
def test_flax_serialises_the_state_of_a_line_search(accumulate):
    state = autoprec.optimizer(optax.lbfgs(), "bf16", accumulate=accumulate).init(jnp.ones(4))
    other = jax.tree.map(jnp.ones_like, state)
    assert_same_bits(serialization.from_bytes(state, serialization.to_bytes(other)), other)


def test_a_state_that_flax_restored_rounds_without_a_warning():
    w = jnp.ones(4, BF16)
    tx = autoprec.optimizer(ADAM, "bf16", rounding="stochastic", state_dtype="bf16")
    _, state = once(tx, w)
    restored = serialization.from_bytes(state, serialization.to_bytes(state))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(tx.update(w, restored, w), tx.update(w, state, w))


@pytest.mark.parametrize("policy", ["bf16", "fp16"])
def test_a_pickled_state_has_the_structure_of_a_fresh_one(policy):
    state = autoprec.optimizer(ADAM, policy).init(jnp.ones(4))
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
