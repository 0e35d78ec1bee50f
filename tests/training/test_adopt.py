"""A run that is adopted goes on as if nothing had changed."""

import functools

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autoprec
from tests.optional import nnx
from tests.training.helpers import assert_close, assert_same_bits, normal, run, stepper

ADAMW = optax.adamw(optax.linear_schedule(0.1, 0.01, 6))
PARAMS = {"b": normal(0, 4), "w": normal(1, 8, 4)}
GRADS = {name: np.asarray(normal(2, 6, *p.shape)) for name, p in PARAMS.items()}
ONLY_W = {"b": False, "w": True}


def ours(inner=ADAMW, policy="bf16", **options):
    return autoprec.optimizer(inner, policy, **options)


def rows(start, stop, repeat=1):
    return {name: g[start:stop].repeat(repeat, 0) for name, g in GRADS.items()}


def carry_on(tx, params, state, grads):
    return jax.lax.scan(lambda c, g: (stepper(tx)(c, g), None), (params, state), grads)[0]


def narrow(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


@functools.cache
def uninterrupted(steps):
    return run(ADAMW, PARAMS, rows(0, steps))


@pytest.mark.parametrize(
    ("old", "old_window", "new_window"),
    [
        (ADAMW, 1, 2),
        (ours(accumulate=2), 2, 1),
        (optax.apply_if_finite(optax.MultiSteps(ADAMW, 2), 5), 2, 2),
    ],
)
def test_the_run_equals_one_that_was_never_interrupted(old, old_window, new_window):
    params, state = run(old, PARAMS, rows(0, 3, old_window))
    tx = ours(accumulate=new_window)
    state = autoprec.adopt(tx, jax.device_get(state), params)
    assert autoprec.stats(state)[:2] == (1, 3)
    params, state = carry_on(tx, params, state, rows(3, 6, new_window))
    assert_close((params, state.inner), uninterrupted(6))


def test_a_checkpoint_that_was_restored_without_a_target(tmp_path):
    params, state = run(ours(accumulate=2), narrow(PARAMS), rows(0, 3, 2))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", {"ours": state, "plain": state.inner})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "old")
    assert_same_bits(autoprec.adopt(ours(), restored["ours"], params), state._replace(window=None))
    assert_same_bits(autoprec.adopt(ours(), restored["plain"], params).inner, state.inner)


def test_other_dtypes_and_roundings():
    params, plain = uninterrupted(3)
    lean = autoprec.adopt(ours(state_dtype="bf16"), plain, narrow(params))
    assert_same_bits(lean.inner[0].nu, narrow(plain[0].nu))
    params, lean = carry_on(ours(state_dtype="bf16"), narrow(params), lean, rows(3, 4))
    assert lean.remainders["w"].any()
    assert_same_bits(autoprec.adopt(ours(), lean, params).remainders, lean.remainders)
    for tx, dtype in ((ours(rounding="stochastic"), jnp.bfloat16), (ours(), jnp.float32)):
        params = optax.tree.cast(params, dtype)
        state = autoprec.adopt(tx, lean, params)
        assert_same_bits(state.inner[0].mu, optax.tree.cast(lean.inner[0].mu, jnp.float32))
        jax.eval_shape(tx.update, PARAMS, state, params)


@pytest.mark.parametrize(
    "old",
    [
        ours(trainable=ONLY_W),
        optax.masked(ADAMW, ONLY_W),
        optax.partition({True: ADAMW, False: optax.set_to_zero()}, ONLY_W),
    ],
)
def test_freezing_drops_moments_and_unfreezing_starts_them(old):
    (params, state), (_, expected) = run(old, PARAMS, rows(0, 3)), uninterrupted(3)
    thawed = autoprec.adopt(ours(), state, params)
    assert_close(thawed.inner[0].mu, {"b": jnp.zeros(4), "w": expected[0].mu["w"]})
    frozen = autoprec.adopt(ours(trainable={"b": True, "w": False}), thawed, params)
    assert (frozen.inner[0].mu["w"], frozen.inner[0].count) == (None, 3)


def test_the_step_count_of_an_optimizer_that_keeps_none():
    _, state = run(optax.MultiSteps(optax.sgd(0.1), 2), 0.0, [1.0] * 4)
    assert autoprec.stats(autoprec.adopt(ours(optax.sgd(0.1)), state, 0.0)).applied == 2


def test_a_dynamic_scale_and_the_skips_carry_over():
    _, state = run(ours(policy="fp16"), 0.0, [np.inf, 1.0])
    assert autoprec.stats(autoprec.adopt(ours(policy="fp16"), state, 0.0))[:3] == (2**14, 1, 1)
    _, state = run(ours(), 0.0, [1.0])
    assert autoprec.stats(autoprec.adopt(ours(policy="fp16"), state, 0.0)).loss_scale == 2**15


def test_the_state_is_sharded_like_the_parameters_and_inside_a_chain():
    sharding = NamedSharding(Mesh(jax.devices(), "x"), P("x"))
    params, plain = uninterrupted(3)
    tx = optax.chain(optax.scale(1.0), ours())
    state = autoprec.adopt(tx, (optax.EmptyState(), plain), jax.device_put(params, sharding))
    assert state[1].inner[0].mu["w"].sharding.is_equivalent_to(sharding, 2)
    assert_same_bits(state[1].inner, plain)


def test_an_nnx_optimizer():
    model = nnx.Linear(
        4, 4, kernel_init=nnx.initializers.ones, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
    )
    grads = jax.tree.map(lambda p: jnp.full(p.shape, 0.3), nnx.state(model))
    old = nnx.Optimizer(model, ours(), wrt=nnx.Param)
    step = nnx.jit(lambda optimizer, model: optimizer.update(model, grads))
    step(old, model)
    new = nnx.Optimizer(model, ours(accumulate=2), wrt=nnx.Param)
    adopted = autoprec.adopt(new.tx, old.opt_state, nnx.state(model, nnx.Param))
    nnx.update(new.opt_state, nnx.state(adopted))
    assert_close(new.opt_state._replace(window=None), old.opt_state, rtol=0)
    nnx.eval_shape(step, new, model)


@pytest.mark.parametrize(
    ("old", "params", "message"),
    [
        (ours(accumulate=2), PARAMS, r"half-filled window: old_state\.window\.seen is 1"),
        (optax.MultiSteps(ADAMW, 2), PARAMS, r"half-filled window: old_state\.mini_step is 1"),
        (optax.sgd(0.1), PARAMS, r"old_state\.0\.count is missing"),
        (optax.adabelief(0.1), PARAMS, r"old_state\.0\.count has no place in a ScaleByAdamState"),
        (ADAMW, {"w": PARAMS["w"]}, r"old_state\.0\.mu\.b has no place"),
        (ADAMW, {**PARAMS, "c": jnp.ones(1)}, r"old_state\.0\.mu\.c is missing"),
        (ADAMW, {**PARAMS, "b": jnp.ones(5)}, r"mu\.b is float32\[4\], not float32\[5\]"),
    ],
)
def test_what_cannot_be_carried_over_whole_is_refused(old, params, message):
    state = jax.tree.map(np.ones_like, old.init(PARAMS))  # As if after one call of update.
    with pytest.raises(ValueError, match=message):
        autoprec.adopt(ours(accumulate=4), state, params)


def test_slips_are_refused_and_other_errors_point_here():
    plain = ADAMW.init(PARAMS)
    with pytest.raises(TypeError, match=r"does not come from autoprec\.optimizer"):
        autoprec.adopt(ADAMW, plain, PARAMS)
    for wrong in (None, PARAMS):
        with pytest.raises(ValueError, match="Cannot adopt"):
            autoprec.adopt(ours(), wrong, PARAMS)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(functools.partial(autoprec.adopt, ours()))(plain, PARAMS)
    for state in (plain, ours(accumulate=2).init(PARAMS), ours(trainable=ONLY_W).init(PARAMS)):
        with pytest.raises((TypeError, ValueError), match=r"autoprec\.adopt"):
            ours().update(PARAMS, state, PARAMS)


def replicated(tree):
    return jax.pmap(lambda _: tree)(jnp.arange(2))


def one_step(tx):
    return tx.update({name: g[0] for name, g in GRADS.items()}, tx.init(PARAMS), PARAMS)[1]


@pytest.mark.parametrize(
    "old", [ADAMW, ours(policy="fp16", loss_scale=autoprec.DynamicLossScale(8))]
)
def test_a_state_that_pmap_replicated(old):
    tx, state = ours(policy="fp16"), one_step(old)
    expected = autoprec.adopt(tx, state, PARAMS)
    assert_same_bits(autoprec.adopt(tx, replicated(state), PARAMS), expected)
    both = autoprec.adopt(tx, replicated(state), replicated(PARAMS))
    assert_same_bits(both, replicated(expected))
    _, stepped = jax.pmap(tx.update)(replicated(PARAMS), both, replicated(PARAMS))
    scale = 2**15 if old is ADAMW else 8
    assert str(autoprec.stats(stepped)) == f"loss scale {scale}, 2 applied, 0 skipped"
    with pytest.raises(ValueError, match="pmap had replicated the parameters alone"):
        autoprec.adopt(tx, state, replicated(PARAMS))


@pytest.mark.parametrize("inner", [optax.sgd(1), optax.sgd(1, momentum=0.9)])
def test_a_replicated_state_with_no_count(inner):
    state, params = jax.pmap(lambda _: (one_step(inner), PARAMS))(jnp.arange(jax.device_count()))
    tx = ours(inner)
    updates, _ = jax.pmap(tx.update)(params, autoprec.adopt(tx, state, params), params)
    assert_close(updates, jax.pmap(inner.update)(params, state)[0])
    rows = {"b": PARAMS["b"]}  # As many as there are devices, but not copies.
    assert autoprec.stats(autoprec.adopt(tx, inner.init(rows), rows)).applied.shape == ()


def test_replicas_that_differ_are_all_kept_or_refused():
    states = jax.tree.map(lambda *xs: jnp.stack(xs), one_step(ADAMW), ADAMW.init(PARAMS))
    assert_same_bits(autoprec.adopt(ours(), states, replicated(PARAMS)).inner, states)
    with pytest.raises(ValueError, match="2 replicas differ"):
        autoprec.adopt(ours(), states, PARAMS)


@pytest.mark.parametrize("copies", [lambda tree: tree, replicated])
def test_jmps_loss_scale_goes_on(copies):
    old = jmp.DynamicLossScale(jnp.float32(256), period=3)
    old = old.adjust(jnp.bool(True)).adjust(jnp.bool(True))
    tx = ours(policy="fp16", loss_scale=autoprec.DynamicLossScale(growth_interval=3))
    state = autoprec.adopt(tx, copies(one_step(ADAMW)), PARAMS, loss_scale=copies(old))
    assert autoprec.stats(state).loss_scale == 256
    grown = autoprec.stats(tx.update(PARAMS, state, PARAMS)[1]).loss_scale
    assert grown == old.adjust(jnp.bool(True)).loss_scale == 512
    assert autoprec.stats(ours(loss_scale=copies(old)).init(PARAMS)).loss_scale == 256


@pytest.mark.parametrize(
    ("policy", "old", "scale"),
    [
        ("fp16", 64, 64),
        ("bf16", 64, 1),
        ("fp16", jmp.StaticLossScale(8), 8),
        ("fp16", jmp.NoOpLossScale(), 2**15),
    ],
)
def test_a_dynamic_scale_goes_on_from_any_that_was_in_use(policy, old, scale):
    state = autoprec.adopt(ours(policy=policy), one_step(ADAMW), PARAMS, loss_scale=old)
    assert autoprec.stats(state).loss_scale == scale


def test_stats_prints_as_one_line():
    tx = ours(optax.sgd(1), "bf16")
    state = tx.init(1.0)
    for _ in range(10):
        state = jax.jit(tx.update)(jnp.nan, state)[1]
    with pytest.warns(RuntimeWarning):
        assert (
            f"{autoprec.stats(state)}" == "loss scale 1, 0 applied, 10 skipped (10 in a row), stuck"
        )
    members = jax.vmap(lambda g: tx.update(g, tx.init(1.0))[1])(jnp.array([1, jnp.nan]))
    assert "[1, 0] applied" in repr(autoprec.stats(members))
    assert "applied" in repr(jax.eval_shape(autoprec.stats, state))
