import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import autoprec
from autoprec._training import blocks
from tests.optional import nnx
from tests.training.helpers import assert_close, assert_same_bits, normal, run, stepper

ADAM = optax.adam(0.01)
TX = autoprec.optimizer(ADAM, "bf16", state_dtype="int8")
PARAMS = {"w": normal(0, 32, 128), "b": normal(1, 128)}
GRADS = {"w": normal(2, 32, 128), "b": normal(3, 128)}
STEP = jax.jit(stepper(TX))


def distance(a, b):
    return float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b))


@jax.jit
def round_trip(x, seed=0):
    return blocks.unpacked(blocks.packed(x, jnp.uint32(seed)))


@pytest.mark.parametrize("shape", [(4096,), (8, 768), (1024, 8), (3, 3, 64, 9), (4099,), (67, 71)])
def test_a_moment_takes_little_more_than_a_byte_an_element(shape):
    state = jax.eval_shape(TX.init, {"large": jnp.ones(shape), "small": jnp.ones(4095)}).inner[0]
    assert state.mu["large"].codes.dtype == jnp.int8 and state.nu["small"].dtype == jnp.float32
    assert 2 * state.nu["large"].grids.size <= np.prod(shape) / 32


def test_an_error_is_relative_to_its_own_value_and_is_made_once():
    x = normal(0, 64, 64) * 10.0 ** jnp.linspace(-15, 15, 64)[:, None]
    for moment in x, x**2 + (x * 1e-3) ** 2:
        once = round_trip(moment)
        assert jnp.abs(once / moment - 1).max() < 0.25 and jnp.abs(once / moment - 1).mean() < 0.04
        assert_same_bits(round_trip(once, 1), once)
    mean = jax.vmap(round_trip, (None, 0))(x, jnp.arange(256)).mean(0)
    assert jnp.abs(mean / x - 1).max() < 0.03  # Four deviations of 256 draws on the widest grid.


def test_zeros_and_what_is_not_finite_stay_so():
    x = jnp.ones((64, 64)).at[0].set(0).at[1:5, 0].set(jnp.array([0, jnp.inf, -jnp.inf, jnp.nan]))
    np.testing.assert_array_equal(round_trip(x)[:, 0], x[:, 0])


def test_a_second_moment_decays():
    tx = autoprec.optimizer(optax.scale_by_adam(b2=0.999), "bf16", state_dtype=jnp.int8)
    steady = jnp.zeros(4096).at[::64].set(1)  # These hold each block's largest value still.
    grads = jnp.concatenate([jnp.ones((300, 4096)), jnp.tile(steady, (700, 1))])
    nu = blocks.unpacked(run(tx, jnp.zeros(4096), grads)[1].inner.nu)
    np.testing.assert_allclose(nu[steady == 0].mean(), (1 - 0.999**300) * 0.999**700, rtol=0.01)


@pytest.mark.parametrize("neighbour", [1e4, 1e8, 1e15])
def test_a_step_beside_a_huge_gradient_is_never_larger_than_float32s(neighbour):
    grads = (normal(0, 24, 4096) + 1).at[:, ::64].mul(neighbour).at[20:].set(0)
    wide, narrow = (run(tx, jnp.zeros(4096), grads)[0] for tx in (ADAM, TX))
    assert jnp.abs(narrow).max() < 1.25 * jnp.abs(wide).max()  # One step of the widest grid.
    assert neighbour > 1e8 or distance(narrow, wide) < 0.15


@pytest.mark.parametrize(
    "inner",
    [
        optax.adagrad(0.1),
        optax.sgd(0.01, 0.9),
        optax.amsgrad(0.01),
        optax.rmsprop(0.01),
        optax.contrib.schedule_free_adamw(0.01),
    ],
)
def test_other_optimizers_follow_float32(inner):
    tx = autoprec.optimizer(inner, "bf16", state_dtype="int8", accumulate=2)
    grads = normal(0, 30, 4096) + normal(1, 4096)
    found, state = run(tx, jnp.zeros(4096), jnp.repeat(grads, 2, 0))
    assert any(x.dtype == jnp.int8 for x in jax.tree.leaves(state))
    assert distance(found, run(inner, jnp.zeros(4096), grads)[0]) < 0.1


@pytest.mark.parametrize("state_dtype", ["bf16", "int8"])
def test_a_centred_variance_stays_positive(state_dtype):
    inner, grads = optax.rmsprop(0.01, centered=True), normal(0, 80, 4096) / 50 + normal(1, 4096)
    tx = autoprec.optimizer(inner, "bf16", state_dtype=state_dtype)
    wide, narrow = (run(each, jnp.zeros(4096), grads)[0] for each in (inner, tx))
    assert jnp.abs(narrow).max() < jnp.abs(wide).max()


def test_it_skips_and_resumes_bit_for_bit(tmp_path):
    first = STEP((PARAMS, TX.init(PARAMS)), GRADS)
    skipped = STEP(first, jax.tree.map(lambda g: g * jnp.inf, GRADS))
    assert_same_bits(skipped[1].inner, first[1].inner)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", first[1])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", TX.init(PARAMS))
        bare = checkpointer.restore(tmp_path / "run")
    for state in restored, pickle.loads(pickle.dumps(first[1])), autoprec.adopt(TX, bare, PARAMS):
        assert_same_bits(STEP((first[0], state), GRADS), STEP(first, GRADS))


def test_adopt_converts_both_ways():
    plain = ADAM.update(GRADS, ADAM.init(PARAMS))[1]
    narrow, wide_tx = autoprec.adopt(TX, plain, PARAMS), autoprec.optimizer(ADAM, "bf16")
    wide = autoprec.adopt(wide_tx, narrow, PARAMS)
    assert narrow.inner[0].nu["w"].codes.dtype == jnp.int8 and autoprec.stats(wide).applied == 1
    assert 0 < distance(wide.inner[0].mu["w"], plain[0].mu["w"]) < 0.05
    for tx, state in (TX, wide), (wide_tx, narrow):
        with pytest.raises(ValueError, match=r"state_dtype=.*adopt"):
            tx.update(GRADS, state, PARAMS)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
def test_it_is_sharded_like_its_parameter(kind, spec):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    with jax.set_mesh(mesh):
        w, g = jax.device_put((PARAMS["w"], GRADS["w"]), spec)
        state = TX.init(w)
        after, new = STEP((w, state), g)
        for each in state, new, autoprec.adopt(TX, new, w):
            assert each.inner[0].nu.codes.sharding.is_equivalent_to(w.sharding, 2)
    whole = STEP((PARAMS["w"], TX.init(PARAMS["w"])), GRADS["w"])
    assert_same_bits(new.inner, whole[1].inner)
    assert_close(after, whole[0])


def test_it_runs_on_shards_that_are_small():
    mesh, (w, g) = jax.sharding.Mesh(jax.devices(), "x"), (PARAMS["w"], GRADS["w"])
    specs = jax.P("x"), jax.tree.map(lambda x: jax.P("x") if x.ndim else jax.P(), TX.init(w))
    step = jax.jit(jax.shard_map(STEP, mesh=mesh, in_specs=(specs, jax.P("x")), out_specs=specs))
    found, expected = (f(f((w, TX.init(w)), g), g)[0] - w for f in (step, STEP))
    assert distance(found, expected) < 0.05


def test_an_nnx_optimizer():
    layer = nnx.Linear(64, 64, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.zeros)
    optimizer = nnx.Optimizer(layer, TX, wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: layer(jnp.ones(64)).sum())(layer))

    for _ in range(3):
        step(layer, optimizer)
    np.testing.assert_allclose(layer.kernel[...], -0.03, rtol=0.05)
    assert any(x.dtype == jnp.int8 for x in jax.tree.leaves(nnx.state(optimizer)))


def test_parameters_may_have_the_names_of_its_fields():
    params = {"codes": jnp.ones(4), "grids": jnp.ones(3)}
    state = autoprec.adopt(TX, ADAM.init(params), params)
    assert_close(TX.update(params, state, params)[0], ADAM.update(params, ADAM.init(params))[0])
