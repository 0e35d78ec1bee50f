"""What XLA makes of each format when it compiles for an H100, a B200 or a T4.

Run with `make test-h100`.
"""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

import autoprec
from benchmarks import h100, hlo
from benchmarks.models import MODELS


def matmul_flops(text):
    """Returns the FLOPs of a program's matmul kernels, by whether both operands are FP8."""
    flops = collections.Counter()
    for body in hlo.parse(text).values():
        for op in body.values():
            if op.op == "dot" or "__cublas" in op.attributes:
                lhs, rhs = (body[name].type for name in op.operands[:2])
                (axes,) = re.findall(r"lhs_contracting_dim\w+\W+([\d,\"]+)", op.attributes)
                summed = math.prod(_shape(lhs)[int(axis)] for axis in re.findall(r"\d+", axes))
                is_fp8 = lhs.startswith("f8") and rhs.startswith("f8")
                if op.op != "dot":
                    is_fp8 &= "__cublas$lt$matmul$f8" in op.attributes
                flops["fp8" if is_fp8 else "other"] += 2 * summed * math.prod(_shape(op.type))
    return flops


def _shape(hlo_type):
    return [int(size) for size in re.findall(r"\[([\d,]*)\]", hlo_type)[0].split(",")]


@pytest.mark.parametrize("name", ["fp8", "fp8_rowwise"])
def test_every_dense_layer_of_the_gpt_is_an_fp8_kernel(name):
    model = MODELS["gpt"]
    config = model.configs["full"]
    loss_fn = autoprec.autocast(name)(functools.partial(model.losses["float32"], config))
    cost = h100.compile_cost(jax.value_and_grad(loss_fn), *model.shapes(config))
    flops = matmul_flops(cost.hlo)

    # Three matmuls for each: a block's four dense layers, and the head. Attention is cuDNN's.
    per_weight = 3 * 2 * config.batch * config.context
    assert flops["fp8"] == per_weight * config.layers * 12 * config.width**2
    assert flops["other"] == per_weight * config.width * config.vocab
    assert cost.hlo.count('="__cudnn$fmha') == 2 * config.layers


def layer(policy, m=1000, k=520, n=264):
    loss_fn = autoprec.autocast(policy)(lambda w, x: jnp.tanh(x @ w).sum())
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((k, n), (m, k))]
    return jax.grad(loss_fn, (0, 1)), shapes


@pytest.mark.parametrize(
    ("name", "kind"),
    [("fp8", "fp8"), ("fp8_rowwise", "fp8"), ("mxfp8", "other"), ("bf16", "other")],
)
def test_sizes_that_16_does_not_divide(name, kind):
    grad_fn, shapes = layer(name)
    assert set(matmul_flops(h100.compile_cost(grad_fn, *shapes).hlo)) == {kind}


def test_delayed_scaling_gets_fp8_kernels():
    delayed = autoprec.Scaled("e4m3", history=4)
    grad_fn, shapes = layer(autoprec.FP8(inputs=delayed, weights=delayed))
    grad_fn = autoprec.delayed_scaling(grad_fn)
    # The benchmark's count of traffic refuses a program with branches.
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([h100.device()], "x"), jax.P())
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        (grad_fn.init(*shapes), *shapes),
    )
    assert set(matmul_flops(jax.jit(grad_fn).lower(*args).compile().as_text())) == {"fp8"}


@pytest.mark.parametrize("passes", [3, 6])
def test_multi_pass_dots_keep_their_algorithm(passes):
    grad_fn, shapes = layer(f"bf16x{passes}")
    text = h100.compile_cost(grad_fn, *shapes).hlo
    assert len(re.findall(rf" dot\(.*algorithm=dot_bf16_bf16_f32_x{passes}", text)) == 3


def kernels(policy, capability, devices=1):
    """Compiles a layer for another card. Returns the op and operand types of each matmul."""
    target = re.sub(r"(?<=cuda_compute_capability ){.*}", f"{{ {capability} }}", h100.H100)
    card = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{devices}")
    by_row = jax.NamedSharding(jax.sharding.Mesh(card.devices, "x"), jax.P("x"))
    grad_fn, shapes = layer(policy)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row) for x in shapes]
    return [
        (op.op, *(body[name].type.split("[")[0] for name in op.operands))
        for body in hlo.parse(jax.jit(grad_fn).lower(*shapes).compile().as_text()).values()
        for op in body.values()
        if op.op in ("dot", "scaled-dot") or "__cublas" in op.attributes
    ]


T4, A100 = "major: 7 minor: 5", "major: 8"
HOPPER, B200 = (f"major: {major} feature_extension: ACCELERATED_FEATURES" for major in (9, 10))


@pytest.mark.parametrize("card", [T4, A100, HOPPER])
def test_int8_has_int8_kernels(card):
    assert [types for _, *types in kernels("int8", card)] == [["s8", "s8"]] * 3


@pytest.mark.parametrize(
    ("name", "codes", "scales"),
    [("mxfp8", "f8e4m3fn", "f8e8m0fnu"), ("nvfp4", "f4e2m1fn", "f8e4m3fn")],
)
def test_blocks_are_native_on_one_blackwell_and_emulated_elsewhere(name, codes, scales):
    assert kernels(name, B200).count(("scaled-dot", codes, codes, scales, scales)) == 3
    for card, devices in ((HOPPER, 1), (B200, 2)):
        assert {found[1:3] for found in kernels(name, card, devices)} == {("bf16", "bf16")}


def test_a_t4_emulates_three_passes():
    assert [found[1:3] for found in kernels("bf16x3", T4)] == [("f32", "f32")] * 9
