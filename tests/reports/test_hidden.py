"""`explain` lists the calls whose matmuls autocast cannot reach."""

import jax
import jax.numpy as jnp
import pytest
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import linear_call
from jax.extend.core import Primitive
from jax.interpreters import mlir

import autoprec
from tests.kernels.test_cast_inputs import pallas_dot

X = jnp.ones((16, 16))


def foreign(fn, platform=None):
    primitive = Primitive("foreign")
    primitive.def_abstract_eval(lambda x, w: x)
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False), platform)
    return primitive.bind


CALLS = {
    "custom_vmap_call": lambda fn: sequential_vmap(lambda x, w: jax.jit(fn)(x, w)),
    "linear_call": lambda fn: lambda x, w: linear_call(fn, fn, w, x),
    "composite": lambda fn: jax.lax.composite(lambda x, w: fn(x, w), "my.op"),
    "call_exported": lambda fn: jax.export.export(jax.jit(fn))(X, X).call,
    "foreign": foreign,
}


def hidden(fn, policy="bf16"):
    return autoprec.explain(fn, policy, argnums=None)(X, X).hidden


@pytest.mark.parametrize("name", CALLS)
def test_a_hidden_matmul_is_listed_with_its_place(name):
    call = CALLS[name](jnp.matmul)
    model = jax.named_scope("layer")(jax.jit(lambda x, w: call(x, w)))
    report = autoprec.explain(model, "bf16", argnums=None)(X, X)
    assert [(call.name, call.module) for call in report.hidden] == [(name, "layer")]
    assert f"Hidden matmul ({name}) in layer (test_hidden.py:" in str(report)
    assert hidden(model, "f32") == hidden(model, None) == ()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "inside",
    [
        jnp.add,
        lambda x, w: jnp.matmul(x, w, precision="highest"),
        autoprec.autocast("bf16")(jnp.matmul),
    ],
    ids=["no matmul", "wide on purpose", "a block inside"],
)
def test_a_call_with_nothing_to_narrow_is_not(name, inside):
    assert hidden(CALLS[name](inside)) == ()


def test_a_kernel_is_listed_until_its_inputs_are_cast():
    assert [call.name for call in hidden(pallas_dot)] == ["pallas_call"]
    assert hidden(autoprec.cast_inputs(pallas_dot)) == ()


def test_what_cannot_be_inspected_is_listed():
    (call,) = hidden(foreign(jnp.add, "tpu"))
    assert "cannot be lowered here" in call.reason


@pytest.mark.parametrize("policy", ["bf16", "bf16x3", autoprec.FP8(min_size=1)])
def test_calls_that_autocast_enters_are_not(policy):
    def model(x, w):
        x = jax.lax.scan(lambda x, _: (jax.checkpoint(jnp.dot)(x, w), None), x, length=2)[0]
        return jnp.linalg.solve(w, jax.nn.relu(x))

    assert hidden(model, policy) == ()
