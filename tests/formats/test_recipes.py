import pickle

import jax.numpy as jnp
import pytest

import autoprec
from autoprec import FP8, Scaled


def test_spellings_of_one_recipe_are_equal():
    a = FP8(inputs=jnp.float8_e5m2, weights="BFloat16", gradients=Scaled(" E4M3", per=[1, 32]))
    b = FP8(inputs=Scaled("e5m2"), weights=jnp.bfloat16, gradients=Scaled("e4m3", per=(1, 32)))
    assert a == b and hash(a) == hash(b)
    assert FP8(matmuls=["weight_gradient", "output"]) == FP8(matmuls=("output", "weight_gradient"))
    assert autoprec.get_policy(FP8()) == autoprec.get_policy("FP8")


def test_a_recipe_survives_its_repr_and_pickle():
    recipe = FP8(
        inputs=Scaled("e4m3", history=8, margin=1),
        weights=Scaled("e4m3", per=(2, 4), power_of_two=True),
        gradients="bf16",
        matmuls=("output",),
        batched=True,
    )
    assert eval(repr(recipe)) == pickle.loads(pickle.dumps(recipe)) == recipe


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Scaled('e4m4')", "Did you mean 'e4m3'"),
        ("Scaled(jnp.int8)", "dtype='int8' is not an FP8 format"),
        ("Scaled('e4m3', per='column')", "per='column'"),
        ("Scaled('e4m3', per=(1, 0))", "two positive sizes"),
        ("Scaled('e4m3', history=-1)", "history=-1"),
        ("Scaled('e4m3', history=True)", "history=True"),
        ("Scaled('e4m3', history=4, per='row')", "Use per='tensor'"),
        ("Scaled('e4m3', margin=0.5)", "margin=0.5"),
        ("Scaled('e4m3', margin=100)", "margin=100"),
        ("Scaled('e4m3', power_of_two='yes')", "not a bool"),
        ("FP8(weights='fp16')", "weights='fp16'.*'bf16' to leave"),
        ("FP8(inputs=None)", "inputs=None"),
        ("FP8(inputs='bf16', weights='bf16', gradients='bf16')", "quantises nothing"),
        ("FP8(matmuls='output')", "Pass a tuple"),
        ("FP8(matmuls=())", "quantises nothing"),
        ("FP8(min_size=-1)", "min_size=-1"),
        ("FP8(batched=1)", "not a bool"),
        ("FP8(weight_side='lhs')", "'left' or 'right'"),
    ],
)
def test_bad_recipes_are_refused(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code)
