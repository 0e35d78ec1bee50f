import pathlib

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import autoprec
from autoprec import Scaled
from tests import jaxprs
from tests.formats.reference import FP8_ROUNDING, any_size, bf16, error, normal

E4M3, E5M2 = Scaled("e4m3", history=3), Scaled("e5m2", history=3)
DELAYED = any_size(inputs=E4M3, weights=E4M3, gradients=E5M2)
# Most tests need one role only, and compile faster for it.
INPUTS = any_size(inputs=E4M3, weights="bf16", gradients="bf16")
GRADIENTS = any_size(inputs="bf16", weights="bf16", gradients=E5M2)
SAVED = pathlib.Path(__file__).parent / "saved_state"

W, X, G = map(bf16, normal((8, 8), (4, 8), (4, 8)))
PARAMS = {"w": W}


def dense(params, x, g):
    """A loss whose gradient at the layer's output is `g`."""
    return (x @ params["w"] * g).sum()


def wrap(recipe, loss_fn=dense, grad=jax.grad):
    return autoprec.delayed_scaling(grad(autoprec.autocast(recipe)(loss_fn)))


def first_step(grad_fn, *args, **kwargs):
    return jax.jit(grad_fn)(grad_fn.init(*args, **kwargs), *args, **kwargs)


def amax(x):
    return np.abs(bf16(x)).max()


def with_maxima(*maxima):
    return np.concatenate([np.full((2, 8), value, np.float32) for value in maxima])


GRAD_FN = wrap(DELAYED)
STEP = jax.jit(GRAD_FN)


def test_the_history_holds_the_latest_maxima_and_sets_the_scale():
    state = GRAD_FN.init(PARAMS, X, G)
    for size in (8, 1, 2, 4):
        _, state = STEP(state, PARAMS, size * X, G)
    np.testing.assert_array_equal(state["0/w"]["inputs"], amax(X) * np.array([4, 2, 1]))
    np.testing.assert_array_equal(state["0/w"]["weights"], [amax(W)] * 3)
    np.testing.assert_array_equal(state["0/w"]["gradients"], [amax(G)] * 3)

    # Values that outgrow the history saturate at its maximum, which dynamic scaling never does.
    grads, _ = STEP(state, PARAMS, 64 * X, G)
    assert error(grads["w"], np.clip(64 * X, -4 * amax(X), 4 * amax(X)).T @ G) < FP8_ROUNDING


def test_a_margin_leaves_room_to_grow():
    grad_fn = wrap(any_size(inputs=Scaled("e4m3", history=3, margin=2), weights=E4M3))
    _, state = first_step(grad_fn, PARAMS, X, G)
    assert set(state["0/w"]) == {"inputs", "weights"}  # Gradients are dynamic here.
    grads, _ = jax.jit(grad_fn)(state, PARAMS, 4 * X, 1e9 * G)
    assert error(grads["w"], 4e9 * X.T @ G) < FP8_ROUNDING


def test_the_first_step_is_as_accurate_as_later_ones():
    g = 1e-6 * G
    assert error(g.astype(jnp.float8_e5m2), g) == 1  # The usual first scale is 1.
    first, state = STEP(GRAD_FN.init(PARAMS, X, g), PARAMS, X, g)
    second, _ = STEP(state, PARAMS, X, g)
    assert error(first["w"], X.T @ g) < FP8_ROUNDING
    np.testing.assert_array_equal(first["w"], second["w"])


def test_a_role_that_was_zero_so_far_is_scaled_dynamically():
    grads, state = STEP(GRAD_FN.init(PARAMS, X, G), PARAMS, X, 0 * G)
    assert not grads["w"].any()
    grads, _ = STEP(state, PARAMS, X, 1e-6 * G)
    assert error(grads["w"], 1e-6 * X.T @ G) < FP8_ROUNDING


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_skips_the_step_and_stays_out_of_the_history(bad):
    _, state = STEP(GRAD_FN.init(PARAMS, X, G), PARAMS, X, G)
    g = G.copy()
    g[1, 2] = bad
    assert np.isfinite(np.clip(np.inf, -57344, 57344))  # A plain clip would hide it.
    grads, after = STEP(state, PARAMS, 2 * X, g)
    assert not np.isfinite(grads["w"]).all()
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_two_uses_of_one_weight_record_the_larger_maximum():
    def twice(params, x, g):
        return dense(params, x[:2], g[:2]) + dense(params, x[2:], g[2:])

    x = with_maxima(3, 5)
    _, state = first_step(wrap(DELAYED, twice), PARAMS, x, x)
    assert state["0/w"]["inputs"][0] == state["0/w"]["gradients"][0] == 5

    # State that travels as a cotangent is summed.
    record = jax.custom_vjp(lambda y, state: y)
    record.defvjp(lambda y, state: (y, None), lambda _, g: (g, jnp.abs(g).max()))
    assert jax.grad(lambda s: (record(x, s) * 3 + record(x, s) * 5).sum())(0.0) == 8


def test_micro_batches_and_the_loss_scale_leave_no_trace_in_the_history():
    grad_fn = wrap(DELAYED, grad=lambda f: autoprec.value_and_grad(f, microbatches=2))
    step = jax.jit(grad_fn)
    x = with_maxima(3, 5)[[0, 2, 1, 3]]  # Micro-batches take alternate rows.
    state = None
    for scale in (2.0**15, 2.0**-10, 2.0**20):
        tx = autoprec.optimizer(optax.sgd(1), "fp8", loss_scale=autoprec.StaticLossScale(scale))
        opt_state = tx.init(PARAMS)
        state = state or grad_fn.init(PARAMS, x, x, opt_state=opt_state)
        (_, grads), state = step(state, PARAMS, x, x, opt_state=opt_state)
        assert error(grads["w"], x.T @ x) < FP8_ROUNDING
    np.testing.assert_array_equal(state["0/w"]["inputs"], [5] * 3)
    np.testing.assert_array_equal(state["0/w"]["gradients"], [5] * 3)


def test_a_haiku_model_trains_with_accumulation_and_a_skipped_step():
    model = hk.without_apply_rng(
        hk.transform(autoprec.autocast(DELAYED)(lambda x: hk.Linear(8)(x)))
    )
    params = model.init(jax.random.key(0), X)
    tx = autoprec.optimizer(
        optax.sgd(1.0), DELAYED, accumulate=2, loss_scale=autoprec.DynamicLossScale()
    )
    grad_fn = autoprec.delayed_scaling(
        autoprec.value_and_grad(lambda params, x: jnp.mean((model.apply(params, x) - G) ** 2))
    )

    @jax.jit
    def step(params, opt_state, fp8_state, x):
        (loss, grads), fp8_state = grad_fn(fp8_state, params, x, opt_state=opt_state)
        updates, opt_state = tx.update(grads, opt_state, params)
        return loss, (optax.apply_updates(params, updates), opt_state, fp8_state)

    opt_state = tx.init(params)
    state, losses = (params, opt_state, grad_fn.init(params, X, opt_state=opt_state)), []
    for i in range(60):
        loss, state = step(*state, X * (np.float32("inf") if i == 5 else 1))
        losses.append(loss)
    assert autoprec.stats(state[1]).skipped == 1
    assert losses[-1] < 0.02 * losses[0]
    np.testing.assert_array_equal(state[2]["0/linear/w"]["inputs"], [amax(X)] * 3)


def test_equinox_modules_keep_their_static_fields():
    model = eqx.nn.MLP(8, 8, 8, depth=1, key=jax.random.key(0))
    grad_fn = wrap(INPUTS, lambda model, x: jax.vmap(model)(x).sum(), eqx.filter_grad)
    _, state = eqx.filter_jit(grad_fn)(grad_fn.init(model, X), model, X)
    assert set(state) == {"0/layers/0/weight", "0/layers/1/weight"}
    assert state["0/layers/0/weight"]["inputs"][0] == amax(X)


@pytest.mark.parametrize("remat", [False, True])
def test_scanned_layers_have_a_history_each(remat):
    def loss_fn(params, x):
        def layer(x, w):
            return jnp.abs(x @ w), None

        return lax.scan(jax.checkpoint(layer) if remat else layer, x, params["w"])[0].sum()

    # Sizes so far apart that one scale for all layers would flush most of them to zero.
    params = {"w": np.stack([2.0**20 * np.eye(8, dtype=np.float32)] * 3)}
    grad_fn = wrap(any_size(inputs=E4M3, weights="bf16", gradients=E5M2), loss_fn)
    step, x = jax.jit(grad_fn), with_maxima(1)
    _, state = step(grad_fn.init(params, x), params, x)
    grads, state = step(state, params, x)
    assert list(state) == ["0/w[3]"]
    np.testing.assert_array_equal(state["0/w[3]"]["inputs"][:, 0], 2.0 ** np.array([0, 20, 40]))
    np.testing.assert_array_equal(state["0/w[3]"]["gradients"][:, 0], 2.0 ** np.array([40, 20, 0]))
    assert error(grads, jax.grad(loss_fn)(params, x)) < FP8_ROUNDING


def recurrent(params, x, g):
    return lax.scan(lambda _, xg: (None, dense(params, *xg)), None, (x[:, None], g[:, None]))[
        1
    ].sum()


def branching(params, x, g):
    return lax.cond(
        x[0, 0] > 0, dense, lambda params, x, g: dense(params, 100 * x, g), params, x, g
    )


def sharded(check_vma):
    def loss_fn(params, x, g):
        return jax.shard_map(
            lambda *args: lax.psum(recurrent(*args), "d"),
            mesh=jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)),
            in_specs=(P(), P("d"), P("d")),
            out_specs=P(),
            check_vma=check_vma,
        )(params, x, g)

    return loss_fn


@pytest.mark.parametrize("loss_fn", [recurrent, branching, sharded(True), sharded(False)])
def test_control_flow_and_devices_record_one_maximum(loss_fn):
    x = with_maxima(3, 5)
    grads, state = first_step(wrap(GRADIENTS, loss_fn), PARAMS, x, x)
    assert list(state) == ["0/w"]
    np.testing.assert_array_equal(state["0/w"]["gradients"], [5, 0, 0])
    assert error(grads["w"], x.T @ x) < FP8_ROUNDING


def test_a_forward_pass_can_use_the_state_and_a_while_loop():
    def doubling(params, x):
        return lax.while_loop(lambda x: x[0, 0] < 5, lambda x: jax.nn.relu(x @ params["w"]), x)

    params = {"w": 2 * np.eye(8, dtype=np.float32)}
    out, state = first_step(wrap(INPUTS, doubling, lambda f: f), params, with_maxima(1))
    assert out[0, 0] == 8 and state["0/w"]["inputs"][0] == 4


def test_inside_pmap_every_device_keeps_the_same_state():
    grad_fn, x = wrap(INPUTS), with_maxima(3, 5)[:, None]
    state = grad_fn.init(PARAMS, x[0], x[0])
    _, state = jax.pmap(grad_fn, in_axes=(None, None, 0, 0))(state, PARAMS, x, x)
    np.testing.assert_array_equal(state["0/w"]["inputs"][:, 0], [5] * 4)


def test_explicit_shardings():
    x = with_maxima(3, 5)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))):
        rows = jax.device_put(x, P("d"))
        grads, state = first_step(wrap(GRADIENTS), PARAMS, rows, rows)
    assert state["0/w"]["gradients"][0] == 5 and error(grads["w"], x.T @ x) < FP8_ROUNDING


def test_once_the_history_is_filled_no_cast_waits_for_a_maximum():
    state = GRAD_FN.init(PARAMS, X, G)
    (cond,) = jaxprs.eqns(jaxprs.trace(GRAD_FN, state, PARAMS, X, G), "cond")
    filled, empty = (
        jaxprs.eqns(branch.jaxpr.replace(outvars=branch.jaxpr.outvars[:1]), "reduce_max")
        for branch in cond.params["branches"]
    )
    assert empty and not filled


def test_a_saved_state_still_opens_and_a_new_one_round_trips(tmp_path):
    # The fixture holds the state after these two steps. Never rewrite it.
    state = empty = GRAD_FN.init(PARAMS, X, G)
    for size in (3, 5):
        _, state = STEP(state, {"w": np.eye(8, dtype=np.float32)}, *[with_maxima(size, 1)] * 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        for path in (tmp_path / "state", SAVED):
            jax.tree.map(np.testing.assert_array_equal, checkpointer.restore(path, empty), state)


def test_misuse_is_refused():
    loss_fn = autoprec.autocast(DELAYED)(dense)
    state = GRAD_FN.init(PARAMS, X, G)
    for grad_fn in (jax.grad(loss_fn), jax.jit(jax.grad(loss_fn))):
        with pytest.raises(ValueError, match="without its state"):
            grad_fn(PARAMS, X, G)
    with pytest.raises(TypeError, match="not a delayed scaling state"):
        GRAD_FN(PARAMS, X, G)
    with pytest.raises(ValueError, match=r"'0/w' need a history of shape \(3,\).* has none"):
        GRAD_FN({}, PARAMS, X, G)
    with pytest.raises(ValueError, match=r"has one of shape \(2,\)"):
        GRAD_FN(jax.tree.map(lambda x: x[:2], state), PARAMS, X, G)
    with pytest.raises(ValueError, match="Put it outside"):
        jax.grad(lambda params: autoprec.delayed_scaling(loss_fn)(state, params, X, G)[0])(PARAMS)
    with pytest.raises(TypeError, match="not a function"):
        autoprec.delayed_scaling(state)
