"""The optimizer among Optax, Flax and Equinox, and what it says when they are mismatched."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import autoprec
from tests.optional import nnx
from tests.training.helpers import assert_close, normal, regression, run, squared_error, stepper

INNER = {
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "muon": optax.contrib.muon(0.1),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "schedule_free": optax.contrib.schedule_free_sgd(0.1),
    "partition": optax.partition(
        {"on": optax.lion(0.1), "off": optax.set_to_zero()}, {"w": "on", "b": "off"}
    ),
    "lookahead": optax.lookahead(optax.sgd(0.1), 2, 0.5),
}


@pytest.mark.parametrize("name", INNER)
def test_any_optimizer_takes_the_steps_that_it_would_alone(name):
    params, _ = regression()
    grads = {key: normal(4, 3, *p.shape) for key, p in params.items()}
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    expected, _ = run(INNER[name], params, grads)
    for accumulate in (1, 2):
        tx = autoprec.optimizer(INNER[name], "fp16", accumulate=accumulate)
        with_nan = jax.tree.map(lambda g: np.insert(np.asarray(g), 1, np.nan, 0), grads)
        repeated = jax.tree.map(lambda g, k=accumulate: g.repeat(k, 0), with_nan)
        assert_close(run(tx, params, repeated)[0], expected)


def test_a_line_search_gets_its_extra_arguments():
    def loss_fn(w):
        return ((w - 3) ** 2).sum()

    search = optax.scale_by_backtracking_linesearch(8)
    tx, w = autoprec.optimizer(optax.chain(optax.sgd(1.0), search), "bf16"), jnp.zeros(2)

    @jax.jit
    def step(w, state):
        value, grad = autoprec.value_and_grad(loss_fn)(w, opt_state=state)
        return stepper(tx)((w, state), grad, value=value, grad=grad, value_fn=loss_fn)

    assert loss_fn(step(w, tx.init(w))[0]) < loss_fn(w) / 2  # A full step would not lower it.


def test_inside_a_chain():
    ours = autoprec.optimizer(optax.sgd(1.0), "fp16", accumulate=2)
    tx = optax.chain(optax.scale(2.0), ours)
    carry = 0.0, tx.init(0.0)
    for slope, weight in ((1.0, 3), (5.0, 1), (np.inf, 1), (1.0, 1)):
        _, grad = autoprec.value_and_grad(jnp.multiply)(carry[0], slope, opt_state=carry[1])
        carry = stepper(tx)(carry, grad, weight=weight)
    assert (carry[0], autoprec.stats(carry[1]).skipped) == (-4, 1)


def test_flax_train_state_with_donated_buffers():
    params, batch = regression(jnp.bfloat16)
    tx = autoprec.optimizer(optax.adam(0.05), "fp16", accumulate=2, state_dtype="bf16")
    state = TrainState.create(apply_fn=squared_error, params=params, tx=tx)
    traces = []

    def step(state):
        traces.append(None)
        loss, grads = autoprec.value_and_grad(state.apply_fn)(state.params, batch, opt_state=state)
        return state.apply_gradients(grads=grads), loss

    step, losses = jax.jit(step, donate_argnums=0), []
    for _ in range(40):
        old, (state, loss) = state, step(state)
        losses.append(loss)
    assert all(x.is_deleted() for x in jax.tree.leaves((old.params, old.opt_state.inner)))
    assert (len(traces), autoprec.stats(state).applied) == (1, 20)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nnx_optimizer(dtype):
    model = nnx.Linear(8, 4, param_dtype=dtype, rngs=nnx.Rngs(0))
    model.bias = nnx.Param(jnp.zeros(4))  # Float32, whatever the kernel is.
    tx = autoprec.optimizer(optax.adam(1e-3), "fp16", accumulate=2)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    start = np.float32(model.kernel[...])

    @nnx.jit
    def step(model, optimizer, x):
        graph, params = nnx.split(model)
        grad_fn = autoprec.value_and_grad(lambda params: nnx.merge(graph, params)(x).mean())
        optimizer.update(model, grad_fn(params, opt_state=optimizer)[1], weight=len(x))

    for value in [np.inf] + [1.0] * 201:
        step(model, optimizer, np.full((2, 8), value, np.float32))
    stats = autoprec.stats(optimizer.opt_state)
    assert (stats.applied, stats.skipped, model.kernel.dtype) == (100, 1, dtype)
    # Under a constant gradient, Adam moves by its learning rate.
    assert_close(model.kernel[...], start - 0.1, rtol=max(jnp.finfo(dtype).eps, 1e-4))


@pytest.mark.parametrize("filtered", [True, False])
def test_equinox_filtered_trees(filtered):
    model = eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0), dtype=jnp.bfloat16)
    params, static = eqx.partition(model, eqx.is_inexact_array)
    tx, (_, (x, y)) = autoprec.optimizer(optax.adamw(0.02), "bf16"), regression()

    def loss_fn(params, x, y):
        return jnp.mean((jax.vmap(eqx.combine(params, static))(x) - y) ** 2)

    @eqx.filter_jit
    def step(params, state):
        grad_fn = autoprec.value_and_grad(loss_fn, microbatches=2)
        loss, grads = grad_fn(params, x, y, opt_state=state)
        updates, state = tx.update(
            grads, state, params if filtered else eqx.combine(params, static)
        )
        return optax.apply_updates(params, updates), state, loss

    state, losses = tx.init(params), []
    for _ in range(30):
        params, state, loss = step(params, state)
        losses.append(loss)
    assert losses[-1] < 0.5 * losses[0]
    assert params.layers[0].weight.dtype == jnp.bfloat16


ADAM, W = optax.adam(0.1), jnp.ones(4, jnp.bfloat16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate=0.*such as 4"),
        ({"accumulate": 2.0}, "accumulate=2.0 is not an int"),
        ({"accumulate": True}, "accumulate=True"),
        ({"rounding": "kahn"}, "Did you mean 'kahan'"),
        ({"state_dtype": jnp.float16}, "lacks the range.*bfloat16"),
        ({"state_dtype": jnp.int4}, "state_dtype=int4.*int8"),
        ({"policy": "bf61"}, "bf61"),
        ({"inner": optax.adam}, "not an Optax optimizer"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autoprec.optimizer(**{"inner": ADAM, "policy": "bf16", **options})


@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_16_bit_weights_need_params(rounding):
    tx = autoprec.optimizer(ADAM, "bf16", rounding=rounding)
    with pytest.raises(ValueError, match="no params"):
        tx.update(jnp.ones(4), tx.init(W))
    with pytest.raises(ValueError, match="different structures"):
        tx.update({"w": jnp.ones(4)}, tx.init(W), W)


def test_weights_that_were_cast_after_init_are_refused():
    tx = autoprec.optimizer(ADAM, "bf16", rounding="stochastic")
    with pytest.raises(ValueError, match="dtypes of the parameters"):
        tx.update(W, tx.init(jnp.ones(4)), W)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ADAM, "tuple where the state of autoprec.optimizer belongs"),
        (autoprec.optimizer(optax.sgd(0.1), "bf16"), "lacks inner.*different inner optimizer"),
        (autoprec.optimizer(ADAM, "bf16", accumulate=2), "unexpected window.*accumulate="),
        (autoprec.optimizer(ADAM, "bf16", rounding="nearest"), "lacks remainders.*rounding="),
        (autoprec.optimizer(ADAM, "bf16", state_dtype="bf16"), "state_dtype="),
    ],
)
def test_a_state_from_another_optimizer_is_refused(other, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autoprec.optimizer(ADAM, "bf16").update(W, other.init(W), W)


@pytest.mark.parametrize("layer", [nnx.BatchNorm, nnx.Dropout])
def test_an_nnx_module_whose_state_would_be_lost_is_refused(layer):
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), layer(1, rngs=nnx.Rngs(0)))
    opt_state = autoprec.optimizer(optax.sgd(0.1), "bf16").init(0.0)
    grad_fn = autoprec.value_and_grad(lambda model: model(jnp.ones((2, 1))).sum())
    with pytest.raises(TypeError, match=r"nnx\.split"):
        grad_fn(model, opt_state=opt_state)
    _, grads = grad_fn(model.layers[0], opt_state=opt_state)
    assert grads.kernel[...] == 2


def test_slips_that_optax_and_jax_would_let_through():
    tx = autoprec.optimizer(optax.sgd(0.1), "bf16")
    with pytest.raises(TypeError, match="got weights="):
        tx.update(1.0, tx.init(0.0), weights=3)
    with pytest.raises(ValueError, match="average it over its first axis"):
        autoprec.unless_skipped(tx.init(0.0), jnp.ones((2, 4)), jnp.ones(4))
    with pytest.raises(TypeError, match="takes no policy"):
        autoprec.value_and_grad(jnp.sum, "fp16")
