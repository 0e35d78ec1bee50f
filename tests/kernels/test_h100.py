"""cuDNN's attention in a float32 model, compiled for an H100. Run with `make test-h100`."""

import functools

import jax
import jax.numpy as jnp
import pytest

import autoprec
from benchmarks import h100
from tests.engine.transforms import under_a_loss_scale

cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", is_causal=True)
QKV = [jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.float32)] * 3


def gradient(attention, policy):
    loss = autoprec.autocast(policy)(lambda *qkv: jnp.square(attention(*qkv)).sum())
    return jax.grad(loss, (0, 1, 2))


def test_cudnn_refuses_a_float32_model():
    h100.devices()
    with pytest.raises(NotImplementedError, match="float32"):
        h100.compiled(gradient(cudnn, "bf16"), *QKV)


@pytest.mark.parametrize(("policy", "operand"), [("bf16", " (bf16["), ("fp16", " (f16[")])
def test_cast_inputs_gives_it_both_fused_kernels(policy, operand):
    h100.devices()
    step = h100.compiled(under_a_loss_scale(gradient(autoprec.cast_inputs(cudnn), policy)), *QKV)
    kernels = [line for line in step.as_text().splitlines() if '="__cudnn$fmha' in line]
    assert sorted("Backward" in line for line in kernels if operand in line) == [False, True]
    # Under fp16, two more stand by in bf16 for values beyond its range.
    assert sum(" (bf16[" in line for line in kernels) == 2
    assert {out.dtype.name for out in step.out_info} == {"float32"}
