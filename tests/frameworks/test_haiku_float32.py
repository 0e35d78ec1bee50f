"""Haiku's norms and running statistics, in models that are written in 16 bits."""

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import autoprec
from tests import jaxprs
from tests.frameworks.helpers import KEY, X, dtypes, matmuls, rules

pytestmark = pytest.mark.filterwarnings("error")

HALF = X.astype(jnp.bfloat16)
MEAN = "batch_norm/~/mean_ema"


class GainNorm(hk.LayerNorm):
    def __call__(self, x):
        gain = hk.get_parameter("gain", (), jnp.float32, init=jnp.ones)
        return super().__call__(x) * gain.astype(x.dtype)


def average_twice(x):
    ema = hk.ExponentialMovingAverage(0.999)
    ema.initialize(x.shape, x.dtype)
    return ema(x), ema.average


LAYERS = {
    "BatchNorm": lambda x: hk.BatchNorm(True, True, 0.999)(x, is_training=True),
    "LayerNorm": lambda x: hk.LayerNorm(-1, True, True)(inputs=x),
    "float32 scale": lambda x: hk.LayerNorm(-1, False, True)(x, scale=jnp.ones(8)),
    "InstanceNorm": lambda x: hk.InstanceNorm(True, True)(x[None]),
    "GroupNorm": lambda x: hk.GroupNorm(2)(x=x),
    "RMSNorm": lambda x: hk.RMSNorm(-1)(x),
    "subclass": lambda x: GainNorm(-1, True, True)(x),
    "ExponentialMovingAverage": average_twice,
    "EMAParamsTree": lambda x: hk.EMAParamsTree(0.999)({"layer": {"w": x}}),
    "SpectralNorm": lambda x: hk.SpectralNorm()(x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_only_statistics_change_type(name):
    plain = hk.transform_with_state(LAYERS[name])
    model = autoprec.transform(plain, autoprec.get_policy("bf16", activation_dtype="bf16"))
    plain_params, plain_state = jax.eval_shape(plain.init, KEY, HALF)
    params, state = jax.eval_shape(model.init, KEY, HALF)
    assert params == plain_params
    chex.assert_trees_all_equal_shapes(state, plain_state)
    assert dtypes(state) <= {"float32", "int32"}

    # Float32 parameters promote a 16-bit input, with autocast as without.
    wide_params = jax.tree.map(lambda x: x.update(dtype=jnp.float32), params)
    for weights in (params, wide_params):
        expected, _ = jax.eval_shape(plain.apply, weights, plain_state, None, HALF)
        assert jax.eval_shape(model.apply, weights, state, None, HALF) == (expected, state)

    jaxpr = jaxprs.trace(model.apply, params, state, None, HALF)
    assert jaxprs.operand_dtypes(jaxpr, "sub", "rsqrt", "pow", "dot_general") == {"float32"}


def test_16_bit_initial_values_are_unchanged():
    def forward(x):
        x = hk.LayerNorm(-1, True, False, scale_init=hk.initializers.RandomNormal())(x)
        return hk.SpectralNorm()(x, update_stats=False)

    plain = hk.transform_with_state(forward)
    params, state = autoprec.transform(plain, "bf16").init(KEY, HALF)
    plain_params, plain_state = plain.init(KEY, HALF)
    chex.assert_trees_all_equal(params, plain_params, strict=True)
    chex.assert_trees_all_equal(state, jmp.get_policy("f32").cast_to_param(plain_state))


def test_a_rule_replaces_the_default_format():
    model = autoprec.transform_with_state(LAYERS["SpectralNorm"], rules({hk.SpectralNorm: "fp16"}))
    variables = jax.eval_shape(model.init, KEY, X)
    assert "fp16" in matmuls(model.apply, *variables, None, X)


@pytest.mark.parametrize("std", [0.028, 300])
def test_layer_norm_in_fp16(std):
    rng = np.random.default_rng(0)
    x = (std * rng.normal(size=(4, 256))).astype(np.float16)
    plain = hk.transform(lambda x: hk.LayerNorm(-1, True, True)(x))
    params = plain.init(KEY, x)

    def healthy(model):
        out, pullback = jax.vjp(lambda x: model.apply(params, None, x), x)
        (gradient,) = pullback(out)
        # eps = 1e-5 takes 1.3% from a variance of 0.028**2.
        unit_variance = np.allclose(np.var(np.asarray(out, np.float64), axis=-1), 1, atol=0.02)
        return unit_variance and np.isfinite(gradient).all()

    assert healthy(autoprec.transform(plain, "fp16"))
    assert not healthy(plain)


BATCHES = (5 + 0.1 * np.random.default_rng(0).normal(size=(50, 64, 2))).astype(jnp.bfloat16)


def assert_mean_is_5(state):
    assert state[MEAN]["average"].dtype == jnp.float32
    # Five standard errors of the mean of 3200 samples.
    np.testing.assert_allclose(state[MEAN]["average"], 5, atol=0.01)


def train(model):
    params, state = model.init(KEY, BATCHES[0])
    return jax.lax.scan(lambda s, x: model.apply(params, s, None, x)[::-1], state, BATCHES)[0]


def test_batch_norm_with_a_slow_decay_in_bf16():
    plain = hk.transform_with_state(LAYERS["BatchNorm"])
    assert_mean_is_5(train(autoprec.transform(plain, "bf16")))
    assert np.isnan(train(plain)[MEAN]["average"]).all()


def test_batch_norm_inside_a_module_with_haikus_own_policy():
    plain = hk.transform_with_state(lambda x: Outer()(x))

    class Outer(hk.Module):
        def __call__(self, x):
            return LAYERS["BatchNorm"](x)

    with hk.mixed_precision.push_policy(Outer, jmp.get_policy("p=f32,c=bf16,o=bf16")):
        model = autoprec.transform(plain, "bf16")
        assert dtypes(model.init(KEY, BATCHES[0])[0]) == {"float32"}
        state = train(model)
    assert_mean_is_5({MEAN: state[f"outer/{MEAN}"]})


def scanned(batches):
    return hk.scan(lambda _, x: (None, LAYERS["BatchNorm"](x)), None, batches)[1]


@pytest.mark.parametrize("checkpoint", ["float32", "16-bit"])
def test_statistics_are_float32_as_a_carry(checkpoint):
    plain = hk.transform_with_state(scanned)
    model = autoprec.transform(plain, "bf16")
    params, state = (model if checkpoint == "float32" else plain).init(KEY, BATCHES[:1])
    out, state = model.apply(params, state, None, BATCHES)
    assert out.dtype == jnp.bfloat16
    assert_mean_is_5(state)


@pytest.mark.parametrize("block", ["outside", "inside"])
def test_a_block_widens_a_16_bit_checkpoint_before_a_loop(block):
    def forward(batches):
        norm = hk.BatchNorm(True, True, 0.999)
        return hk.scan(lambda _, x: (None, norm(x, is_training=True)), None, batches)[1]

    params, state = hk.transform_with_state(forward).init(KEY, BATCHES[:1])
    cast = autoprec.autocast("bf16")
    if block == "outside":
        apply = cast(hk.transform_with_state(forward).apply)
    else:
        apply = hk.transform_with_state(cast(scanned)).apply
    assert_mean_is_5(apply(params, state, None, BATCHES)[1])
    assert state[MEAN]["average"].dtype == jnp.bfloat16


def test_a_16_bit_carry_that_cannot_be_widened_is_refused():
    plain = hk.transform_with_state(scanned)
    params, state = jax.eval_shape(plain.init, KEY, BATCHES[:1])
    with pytest.raises(TypeError, match=r"ema.*entered a Haiku loop"):
        jax.eval_shape(autoprec.autocast("bf16")(plain.apply), params, state, None, BATCHES)


def test_evaluation_reads_statistics_in_float32():
    model = autoprec.transform_with_state(
        lambda x, training: hk.BatchNorm(False, False, 0.9)(x, training), "bf16"
    )
    x = jnp.full((2, 1), 256, jnp.bfloat16)
    params, state = model.init(KEY, x, True)
    state[MEAN]["average"] = jnp.full((1, 1), 255.5)  # bfloat16 would round this to 256.
    state["batch_norm/~/var_ema"]["average"] = jnp.ones((1, 1))
    out, _ = model.apply(params, state, None, x, False)
    assert out.dtype == jnp.bfloat16
    assert (out == 0.5).all()


def test_other_state_is_left_alone():
    def forward(x):
        hk.set_state("average", hk.get_state("average", x.shape, x.dtype, init=jnp.zeros) + x)
        return hk.RMSNorm(-1)(x)

    model = autoprec.transform_with_state(forward, "bf16")
    params, state = jax.eval_shape(model.init, KEY, HALF)
    assert dtypes(jax.eval_shape(model.apply, params, state, None, HALF)) == {"bfloat16"}
