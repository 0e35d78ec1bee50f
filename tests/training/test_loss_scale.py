import warnings

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest

import autoprec
from autoprec import DynamicLossScale, StaticLossScale
from tests.training.helpers import assert_same_bits, regression, run, stepper

OK, INF = 1.0, np.inf


def scales(loss_scale, grads, policy="fp16", **options):
    tx = autoprec.optimizer(optax.sgd(1.0), policy, loss_scale=loss_scale, **options)

    def step(state, grad):
        _, state = tx.update(grad, state)
        return state, autoprec.stats(state).loss_scale

    return jax.lax.scan(step, tx.init(0.0), jnp.float32(grads))[1].tolist()


def test_the_schedule_is_that_of_torchs_grad_scaler():
    grads = [OK, OK, OK, INF, OK, OK, OK, OK]
    assert scales(DynamicLossScale(1, growth_interval=2), grads) == [1, 2, 2, 1, 1, 2, 2, 4]


def test_a_jmp_scale_follows_jmps_schedule():
    theirs = jmp.DynamicLossScale(jnp.float32(64), period=3, factor=4, min_loss_scale=np.float32(2))
    grads = [OK] * 4 + [INF] * 5 + [OK] * 7
    ours, expected = scales(theirs, grads), []
    for grad in grads:
        theirs = theirs.adjust(jnp.isfinite(grad))
        expected.append(theirs.loss_scale)
    assert ours == expected


@pytest.mark.parametrize(
    ("loss_scale", "expected"),
    [
        (StaticLossScale(8), 8),
        (8, 8),
        (jnp.float32(0.5), 0.5),
        (jmp.StaticLossScale(jnp.float32(8)), 8),
        (jmp.NoOpLossScale(), 1),
        (" Off", 1),
    ],
)
def test_a_static_scale_never_moves(loss_scale, expected):
    assert scales(loss_scale, [OK, INF]) == [expected] * 2


@pytest.mark.parametrize(
    ("policy", "dynamic"),
    [
        ("f32", False),
        ("bf16", False),
        ("fp16", True),
        (jnp.float16, True),
        ("p=f16,c=bf16", True),
        (jmp.get_policy("p=f32,c=f16,o=f32"), True),
        (autoprec.get_policy("bf16", modules={"head": "fp16"}), True),
        (autoprec.get_policy("bf16", activation_dtype="fp16"), True),
    ],
)
def test_fp16_anywhere_in_the_policy_turns_scaling_on(policy, dynamic):
    for options in ({}, {"loss_scale": "auto"}):
        state = autoprec.optimizer(optax.sgd(1.0), policy, **options).init(0.0)
        assert autoprec.stats(state).loss_scale == (2**15 if dynamic else 1)


def test_the_scale_is_fixed_within_a_window():
    grads = [OK, OK, OK, INF, INF, OK, OK, OK, OK]
    found = scales(DynamicLossScale(4, growth_interval=1), grads, accumulate=3)
    assert found == [4, 4, 8, 8, 8, 4, 4, 4, 8]


@pytest.mark.parametrize(
    ("policy", "dtype", "bad", "options"),
    [
        ("f32", jnp.float32, np.nan, {}),
        ("bf16", jnp.bfloat16, np.inf, {"state_dtype": "bf16"}),
        ("fp16", jnp.float16, -np.inf, {"rounding": "stochastic", "accumulate": 2}),
    ],
)
def test_a_non_finite_step_changes_no_bit(policy, dtype, bad, options):
    params, _ = regression(dtype)
    tx = autoprec.optimizer(optax.adamw(optax.linear_schedule(0.1, 0, 9)), policy, **options)
    step, grads = jax.jit(stepper(tx)), jax.tree.map(jnp.cos, params)
    params, state = step(step((params, tx.init(params)), grads), grads)
    params["b"] = params["b"].at[0].set(-0.0)
    grads["w"] = grads["w"].at[3, 1].set(bad)
    new_params, new_state = step(step((params, state), grads), grads)
    assert_same_bits(new_params, params)
    assert_same_bits(new_state._replace(progress=None), state._replace(progress=None))
    assert autoprec.stats(new_state).skipped == 2 // options.get("accumulate", 1)


def test_backing_off_is_not_being_stuck_and_one_good_step_ends_it():
    tx = autoprec.optimizer(optax.sgd(1.0), "fp16")
    with warnings.catch_warnings(action="error"):
        _, state = run(tx, 0.0, [INF] * (15 + 9))
        assert not autoprec.stats(state).stuck
    with pytest.warns(RuntimeWarning, match="stuck"):
        _, state = tx.update(INF, state)
    with warnings.catch_warnings(action="error"):
        stats = autoprec.stats(tx.update(OK, state)[1])
    assert (stats.applied, stats.skipped, stats.skipped_in_a_row, stats.stuck) == (1, 25, 0, False)


def test_stats_reads_a_state_that_was_closed_over_or_fetched_to_the_host():
    _, state = run(autoprec.optimizer(optax.sgd(1.0), "fp16"), 0.0, [INF])
    assert jax.jit(lambda: autoprec.stats(state))().skipped == 1
    assert autoprec.stats(jax.device_get(state)).skipped == 1


def test_unless_skipped_refuses_trees_that_differ():
    state = autoprec.optimizer(optax.sgd(1.0), "fp16").init(0.0)
    with pytest.raises(ValueError, match="different structures"):
        autoprec.unless_skipped(state, {"a": 1.0}, {})


def test_a_run_with_no_loss_scale_can_be_stuck_too():
    _, state = run(autoprec.optimizer(optax.sgd(1.0), "bf16"), 0.0, [INF] * 10)
    with pytest.warns(RuntimeWarning, match="stuck"):
        assert autoprec.stats(state).stuck


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StaticLossScale(0), "scale=0 .*positive"),
        (lambda: StaticLossScale(np.nan), "scale=nan"),
        (lambda: StaticLossScale("8"), "scale='8' is not a number"),
        (lambda: DynamicLossScale(-1.0), "initial_scale=-1.0 .*positive"),
        (lambda: DynamicLossScale(2.0**127), r"2\*\*64"),
        (lambda: DynamicLossScale(min_scale=0), "min_scale=0"),
        (lambda: DynamicLossScale(2, min_scale=4), "not between min_scale=4"),
        (lambda: DynamicLossScale(growth_interval=0), "growth_interval=0"),
        (lambda: DynamicLossScale(growth_interval=2.5), "growth_interval=2.5"),
        (lambda: DynamicLossScale(growth_factor=1), "growth_factor=1 .*StaticLossScale"),
        (lambda: DynamicLossScale(backoff_factor=2), "backoff_factor=2 .*between 0 and 1"),
        (lambda: scales(0, []), "loss_scale=0"),
        (lambda: scales(True, []), "loss_scale=True"),
        (lambda: scales("dinamic", []), "Did you mean 'dynamic'"),
        (lambda: scales(jmp.StaticLossScale(-2.0), []), "scale=-2.0"),
    ],
)
def test_a_bad_scale_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_run_that_had_a_fixed_scale_resumes_at_the_initial_one():
    fixed, dynamic = (autoprec.optimizer(optax.sgd(1.0), policy) for policy in ("bf16", "fp16"))
    for state in (fixed.init(0.0), fixed.update(OK, dynamic.init(0.0))[1]):
        assert autoprec.stats(state).loss_scale == 1
        assert autoprec.stats(dynamic.update(OK, state)[1]).loss_scale == 2**15


def test_strings_spell_a_scale_as_they_do_in_a_flag():
    assert scales("1024", [OK]) == [1024]
    with pytest.raises(ValueError, match="'auto' to let the policy decide, 'dynamic', 'off'"):
        scales("None", [OK])
