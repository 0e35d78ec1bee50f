"""Unmodified models from each library, judged from their gradient's jaxpr."""

import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import autoprec
from tests import jaxprs
from tests.frameworks.models import MODELS

# Softmax, the norms and the loss are made of these.
SENSITIVE = ("exp", "log", "rsqrt", "div", "reduce_sum")


@functools.cache
def build(name):
    model = MODELS[name]()
    return model, model.shapes()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("policy", ["bf16", "fp16"])
def test_matmuls_are_narrow_and_sensitive_ops_are_not(name, policy):
    model, shapes = build(name)
    jaxpr = jaxprs.trace(jax.grad(autoprec.autocast(policy)(model.loss)), shapes)
    assert jaxprs.narrow_share(jaxpr) >= 0.99
    assert jaxprs.operand_dtypes(jaxpr, *SENSITIVE) == {"float32"}
    assert [(x.shape, x.dtype) for x in jaxpr.out_avals] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(shapes)
    ]


@pytest.mark.parametrize("name", MODELS)
def test_the_models_have_no_casts_of_their_own(name):
    model, shapes = build(name)
    assert jaxprs.matmul_dtypes(model.loss, shapes) == {"float32"}


@pytest.mark.parametrize("name", ["haiku_transformer", "haiku_lstm"])
def test_gradients_are_close_to_float32(name):
    model, shapes = build(name)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), shapes)

    def gradient(loss):
        return np.asarray(jax.jit(lambda p: ravel_pytree(jax.grad(loss)(p))[0])(params))

    expected = gradient(model.loss)
    error = np.linalg.norm(gradient(autoprec.autocast("bf16")(model.loss)) - expected)
    # Each bfloat16 rounding costs up to 2**-8, and a gradient passes through about ten matmuls.
    assert 0 < error / np.linalg.norm(expected) < 10 * 2**-8


@pytest.mark.parametrize("name", [name for name in MODELS if name.endswith("transformer")])
def test_one_path_rule_means_the_same_in_every_library(name):
    model, shapes = build(name)
    policy = autoprec.get_policy("bf16", modules={"head": "f32", "attention": "fp16"})
    jaxpr = jaxprs.trace(autoprec.autocast(policy)(model.loss), shapes)
    found = [eqn.invars[0].aval.dtype.name for eqn in jaxprs.eqns(jaxpr, "dot_general")]
    assert found == 2 * (6 * ["float16"] + 2 * ["bfloat16"]) + ["float32"]
