"""The short examples train, under fp16 so that the loss scale takes part."""

import importlib.util
import pathlib

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["resnet", "flax_nnx", "equinox_mlp"])
def test_the_loss_falls(name, capsys):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    losses = example.train("fp16", steps=30)
    assert losses[-1] < 0.7 * losses[0]
    assert "Loss scale" in capsys.readouterr().out
