"""int8, and FP8 by tensor and by row, against torchao's. Run with `make test-torchao`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
from torchao.quantization import quantize_

from tests.formats.reference import balanced, bf16, normal, three_matmuls


def with_torchao(recipe, x, w, g):
    """Returns the three matmuls of a layer in float32, before any rounding to bf16."""
    model = torch.nn.Sequential(torch.nn.Linear(*w.shape, bias=False))
    model[0].weight.data = torch.tensor(w.T.copy())
    if recipe == "int8":
        quantize_(model, Int8MixedPrecisionTrainingConfig(module_swap=True))
    else:
        config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
        model = convert_to_float8_training(model, config=config)
    x = torch.tensor(x, requires_grad=True)
    out = model(x)
    out.backward(torch.tensor(g))
    return out.detach().numpy(), x.grad.numpy(), model[0].weight.grad.numpy().T


def roundings_apart(actual, expected):
    """The largest difference, in units of what rounding each element to bf16 can change."""
    # The second term allows for float32 sums in another order, where their terms cancel.
    allowed = 2.0**-8 * np.abs(expected) + 1e-6 * np.abs(expected).max()
    return np.max(np.abs(np.asarray(actual, np.float32) - expected) / allowed)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("fp8", "tensorwise"), ("fp8_rowwise", "rowwise"), ("int8", "int8")]
)
@pytest.mark.parametrize("rows", [(256,), (3, 48)])
@pytest.mark.parametrize("spread", [0, 2])
def test_output_and_both_gradients_match(ours, theirs, rows, spread):
    shapes = (*rows, 256), (256, 192), (*rows, 192)
    x, w, g = (
        bf16(size * values * np.exp(spread * exponents))
        for size, values, exponents in zip(
            (1, 0.02, 1e-5), normal(*shapes), normal(*shapes, seed=1), strict=True
        )
    )
    expected = with_torchao(theirs, x, w, g)
    if ours == "int8":  # Its weight's gradient is torchao's, of balanced operands.
        left, right = balanced(*(y.reshape(-1, y.shape[-1]) for y in (x, g)))
        expected = *expected[:2], with_torchao(theirs, left, w, right)[2]
    for got, wanted in zip(three_matmuls(ours, jnp.matmul, x, w, g), expected, strict=True):
        assert roundings_apart(got, wanted) <= 1
    assert roundings_apart(bf16(x @ w), expected[0]) > 100
