"""The baselines are what their names say, and the torch models are the JAX ones."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks import rows, timing
from benchmarks.models import MODELS
from tests import jaxprs

DISTINCT = ("gpt", "llama", "resnet50", "scanned")  # The others are these at other sizes.


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize(
    ("row", "matmuls", "sensitive"),
    [
        ("float32", "float32", "float32"),
        ("torch_like", "bfloat16", "float32"),
        ("autoprec", "bfloat16", "float32"),
        ("jmp", "bfloat16", "bfloat16"),
    ],
)
def test_each_row_runs_in_the_dtypes_it_claims(name, row, matmuls, sensitive):
    model = MODELS[name]
    config = model.configs["tiny"]
    jaxpr = jaxprs.trace(rows.step(model, row, config), *model.shapes(config))
    assert jaxprs.operand_dtypes(jaxpr, *jaxprs.MATMULS) == {matmuls}
    assert jaxprs.operand_dtypes(jaxpr, "exp", "rsqrt") == {sensitive}


@pytest.mark.parametrize(("name", "row"), [("gpt2", "expert"), ("llama_128k", "expert_chunked")])
def test_the_experts_compute_the_same_gradient(name, row):
    model = MODELS[name]
    config = model.configs["tiny"]
    args = timing.inputs(model, config)
    got, want = (
        ravel_pytree(jax.jit(rows.step(model, x, config, cudnn=False))(*args)[1])[0]
        for x in (row, "float32")
    )
    assert 0 < np.linalg.norm(got - want) < 2**-5 * np.linalg.norm(want)  # a few bf16 roundings


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", DISTINCT)
def test_the_torch_model_has_the_same_loss_and_gradient(name, fused):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_models

    model = MODELS[name]
    config = model.configs["tiny"]
    params, batch = timing.inputs(model, config)
    want, grads = jax.jit(rows.step(model, "float32", config))(params, batch)
    params, batch = torch_models.convert(config, params, batch, "cpu")
    got = torch_models.LOSSES[name](config, params, batch, fused)
    got_grads = torch.autograd.grad(got, jax.tree.leaves(params))
    want_grads = jax.tree.leaves(torch_models.convert(config, grads, (), "cpu")[0])
    # Both are float32, and differ only in the order of their sums.
    np.testing.assert_allclose(got.item(), want, rtol=1e-5)
    for a, b in zip(got_grads, want_grads, strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm() + 1e-6
