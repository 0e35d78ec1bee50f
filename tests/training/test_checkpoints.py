"""States saved with Orbax. Never regenerate the fixture: users hold checkpoints like it."""

import functools
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import autoprec
from tests.training import release_0_1, release_0_2
from tests.training.helpers import assert_close, assert_same_bits, normal, stepper

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "state_0_1"
RUN = FIXTURE.parent / "run_0_1"


def make(rounding):
    """Returns a fresh optimizer's step and start, as a restarted program would have them."""
    tx = autoprec.optimizer(
        optax.adamw(optax.linear_schedule(1e-2, 0, 10)),
        "fp16",
        loss_scale=autoprec.DynamicLossScale(growth_interval=2),
        accumulate=3,
        rounding=rounding,
        state_dtype="bf16",
    )
    params = {
        "bf16": jnp.ones(4, jnp.bfloat16),
        "fp16": jnp.ones(4, jnp.float16),
        "f32": jnp.ones(4, jnp.float32),
    }

    @jax.jit
    def step(carry, grad):
        return stepper(tx)(carry, dict.fromkeys(params, grad), weight=2)

    return step, (params, tx.init(params))


@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_a_run_resumes_bit_for_bit_from_the_middle_of_a_window(rounding, tmp_path):
    grads = np.array(normal(0, 18, 4))
    grads[9, 0] = np.inf
    step, start = make(rounding)
    expected = functools.reduce(step, grads, start)
    new_step, fresh = make(rounding)
    with ocp.StandardCheckpointer() as checkpointer:
        for stop in (4, 10):  # In a good window, and in one that is already lost.
            checkpointer.save(tmp_path / str(stop), functools.reduce(step, grads[:stop], start))
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / str(stop), fresh)
            assert_same_bits(functools.reduce(new_step, grads[stop:], restored), expected)


def test_a_state_saved_by_version_0_1_opens_and_carries_on():
    # It was saved after these gradients: a good window, a lost one, and a third of the next.
    before = np.float32([1, 1, 1, 1, np.inf, 1, 4])[:, None] * np.ones(4, np.float32)
    step, fresh = make("kahan")
    with ocp.StandardCheckpointer() as checkpointer:
        params, state = checkpointer.restore(FIXTURE.resolve(), fresh)
    stats = autoprec.stats(state)
    assert (stats.loss_scale, stats.applied, stats.skipped, stats.skipped_in_a_row) == (
        2**14, 1, 1, 1,
    )  # fmt: skip

    after = np.ones((2, 4), np.float32)
    params, state = functools.reduce(step, after, (params, state))
    expected, _ = functools.reduce(step, [*before, *after], fresh)
    assert autoprec.stats(state).applied == 2
    for name, value in params.items():
        # The fixture's bfloat16 moments may be rounded the other way: 1% of a step of 0.01.
        np.testing.assert_allclose(np.float32(value), np.float32(expected[name]), atol=1e-4)
        assert (value < 0.985).all()


def test_settings_pickled_by_version_0_1_open():
    old = pickle.loads((RUN / "settings.pickle").read_bytes())
    new = release_0_1.settings()
    assert (old, repr(old), hash(tuple(old))) == (new, repr(new), hash(tuple(new)))
    assert autoprec.get_policy(old[0], by_use=False) == autoprec.get_policy(new[0], by_use=False)


@pytest.mark.parametrize("name", release_0_1.INNER)
def test_a_run_with_fp8_state_goes_on_as_it_did_in_version_0_1(name):
    pickled = pickle.loads((RUN / "states.pickle").read_bytes())
    step, fresh = release_0_1.run(name)
    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = ocp.checkpoint_utils.construct_restore_args({name: fresh})
        args = ocp.args.PyTreeRestore({name: fresh}, restore_args=layout, partial_restore=True)
        restored = checkpointer.restore(RUN.resolve() / "orbax", args=args)[name]
    assert_close(restored, pickled["saved"][name], rtol=0)
    expected = pickled["three_calls_later"][name]
    for saved in (restored, pickled["saved"][name]):
        params, state, fp8_state = functools.reduce(step, [1.0, 8.0, 2.0], saved)
        assert_same_bits(state.progress, expected[1].progress)
        # Version 0.1 rounded schedule-free's copy of the weights twice more, by up to 2**-8 each.
        assert_close((params, fp8_state), expected[::2], rtol=1e-5 if name == "adamw" else 2**-6)


@pytest.mark.parametrize("name", release_0_2.OPTIMIZERS)
def test_a_run_goes_on_as_it_did_in_version_0_2(name):
    folder = FIXTURE.parent.resolve() / "run_0_2"
    pickled = pickle.loads((folder / "states.pickle").read_bytes())
    step, fresh = release_0_2.run(name)
    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = ocp.checkpoint_utils.construct_restore_args({name: fresh})
        args = ocp.args.PyTreeRestore({name: fresh}, restore_args=layout, partial_restore=True)
        restored = checkpointer.restore(folder / "orbax", args=args)[name]
    for saved in (restored, pickled["saved"][name]):
        assert jax.tree.structure(saved) == jax.tree.structure(fresh)
        params, _ = step(*step(*step(*saved)))
        # Version 0.2 took Muon's three steps of 0.1 with rounded coefficients, each 5% off.
        rtol = 0.03 if name == "muon" else 1e-5
        assert_close(params, pickled["three_calls_later"][name], rtol=rtol)
    if name == "muon":
        exact = optax.tree.get(fresh, "ns_coeffs")
        for saved in (restored, pickled["saved"][name]):
            assert_same_bits(optax.tree.get(step(*saved)[1], "ns_coeffs"), exact)
