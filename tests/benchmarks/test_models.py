"""The baselines are what their names say, and the torch models are the JAX ones."""

import jax
import numpy as np
import pytest

from benchmarks import rows, timing
from benchmarks.models import MODELS
from tests import jaxprs


@pytest.mark.parametrize("name", MODELS)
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


@pytest.mark.parametrize("name", MODELS)
def test_the_torch_model_has_the_same_loss_and_gradient(name):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_models

    model = MODELS[name]
    config = model.configs["tiny"]
    params, batch = timing.inputs(model, config)
    want, grads = jax.jit(rows.step(model, "float32", config))(params, batch)
    params, batch = torch_models.convert(config, params, batch, "cpu")
    got = torch_models.LOSSES[name](config, params, batch)
    got_grads = torch.autograd.grad(got, jax.tree.leaves(params))
    want_grads = jax.tree.leaves(torch_models.convert(config, grads, (), "cpu")[0])
    # Both are float32, and differ only in the order of their sums.
    np.testing.assert_allclose(got.item(), want, rtol=1e-5)
    for a, b in zip(got_grads, want_grads, strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm() + 1e-6
