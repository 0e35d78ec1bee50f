import dataclasses
import pickle

import haiku as hk
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

from autoprec import Policy, get_policy
from autoprec._policy.matching import matching_rules, nested_policy
from autoprec._policy.policy import uses_fp16


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bf16", ["BF16", " bfloat16 ", jnp.bfloat16, np.dtype(jnp.bfloat16), "Compute = bf16"]),
        ("fp16", ["f16", "Float16", "half", "FP 16", np.float16, "c=half,"]),
        ("f32", ["fp32", "float32", "full", jnp.float32]),
        ("bf16x3", ["BF16 x3", "c=bf16x3"]),
        ("fp8_rowwise", ["FP8 rowwise", "fp8-rowwise"]),
    ],
)
def test_spellings(name, spellings):
    for spelling in spellings:
        assert get_policy(spelling) == Policy(name)
    assert Policy(name).compute == name
    assert Policy(name).param_dtype is Policy(name).output_dtype is None


@pytest.mark.parametrize(
    "text", ["p=f32,c=bf16,o=f16", "params=float16,compute=float32,output=bf16"]
)
def test_jmp_strings_and_policies_mean_what_they_mean_to_jmp(text):
    theirs = jmp.get_policy(text)
    for ours in (get_policy(text), get_policy(theirs)):
        assert ours.param_dtype == theirs.param_dtype
        assert ours.compute_dtype == theirs.compute_dtype
        assert ours.output_dtype == theirs.output_dtype


def test_policies_are_frozen_hashable_and_comparable():
    a = get_policy("bf16", modules={hk.Linear: "fp16", "head": "f32"}, ops={"exp": "keep"})
    b = get_policy("bfloat16", modules={"head": "float32", hk.Linear: "half"}, ops={"EXP": "Keep"})
    assert a == b == pickle.loads(pickle.dumps(a))
    assert len({a, b, get_policy(a, recompute=False), get_policy(a, output_dtype="f32")}) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        a.compute = "fp16"


def test_the_repr_is_code():
    policy = get_policy(
        "p=bf16,c=fp16,o=f32",
        modules={hk.Linear: "c=f32,o=f32", "a/*": "bf16x3"},
        ops={"tanh": "full"},
        activation_dtype="bf16",
        recompute=False,
    )
    assert eval(repr(policy), {"Policy": Policy, "Linear": hk.Linear}) == policy


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ("bf61", {}, "'bf61' is not a compute format. Did you mean 'bf16'"),
        ("", {}, "Use one of f32, bf16"),
        ("int16", {}, "'int16' is not a compute format. Use one of"),
        (jnp.int32, {}, "'int32' is not a compute format. Use one of f32"),
        (jnp.float64, {}, "'float64' is not a compute format"),
        (jnp.float8_e4m3fn, {}, "Did you mean 'fp8'"),
        ("bf16", {"compute_dtype": "fp16"}, "Did you mean 'compute'"),
        (None, {}, "None is not a policy"),
        ("x=f32", {}, "Cannot read 'x=f32'"),
        ("c=f32,bf16", {}, "Cannot read 'bf16'"),
        ("c=f32,compute=bf16", {}, "twice"),
        ("p=int8,c=bf16", {}, "param_dtype='int8'"),
        ("bf16", {"ops": {"dot_genral": "full"}}, "Did you mean 'dot_general'"),
        ("bf16", {"ops": {"softmax": "full"}}, "'softmax', which is not a JAX primitive"),
        ("bf16", {"ops": {"exp": "ful"}}, "Did you mean 'full'"),
        ("bf16", {"ops": {jnp.exp: "full"}}, "Use a primitive or its name"),
        ("bf16", {"ops": {"scan": "full"}}, "no arithmetic of its own"),
        ("bf16", {"ops": ["exp"]}, "is not a dict"),
        ("bf16", {"modules": {"head": "f23"}}, "'f23' is not a compute format"),
        ("bf16", {"modules": {3: "f32"}}, "neither a class nor a path"),
        ("bf16", {"modules": {"": "f32"}}, "empty path"),
        ("bf16", {"activation_dtype": jnp.int8}, "activation_dtype=int8"),
        ("bf16", {"recompute": "no"}, "not a bool"),
        ("bf16", {"module": {}}, "Did you mean 'modules'"),
    ],
)
def test_bad_input_names_the_value_and_the_fix(policy, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        get_policy(policy, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"modules": {"head": "fp16"}},
        {"modules": {"head": get_policy("bf16", modules={"inner": "fp16"})}},
        {"activation_dtype": "fp16"},
        {"param_dtype": "fp16"},
        {"output_dtype": "fp16"},
    ],
)
def test_fp16_is_found_anywhere(options):
    assert uses_fp16(get_policy("bf16", **options))
    assert not uses_fp16(get_policy("bf16", modules={"head": "f32"}))


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("head", "head", True),
        ("head", "gpt/head", True),
        ("head", "gpt/lm_head", False),
        ("head", "head/linear", False),
        ("block_*/mlp", "gpt/block_3/mlp", True),
        ("gpt/*", "gpt/block/mlp", False),
        ("gpt/**/mlp", "gpt/a/b/mlp", True),
        ("gpt/**/mlp", "gpt/mlp", True),
        ("mlp/linear_0", "mlp/~/linear_0", True),
        ("layers[0]", "layers[0]", True),
    ],
)
def test_globs_match_whole_trailing_components(glob, path, expected):
    assert (
        bool(matching_rules(get_policy("bf16", modules={glob: "f32"}), path.split("/"))) == expected
    )


def test_a_path_beats_a_class_and_a_subclass_its_base():
    keys = ["gpt/head", "head", "h*", hk.Conv2D, hk.ConvND, hk.Module]
    policy = get_policy("bf16", modules=dict.fromkeys(keys, "f32"))
    assert matching_rules(policy, ["gpt", "head"], hk.Conv2D) == keys


def test_a_bare_rule_changes_the_format_only():
    outer = get_policy("bf16", ops={"exp": "keep"}, activation_dtype="bf16", recompute=False)
    assert nested_policy(outer, "fp16") == dataclasses.replace(outer, compute="fp16")
    assert nested_policy(outer, "f32").activation_dtype == jnp.float32
    assert nested_policy(outer, Policy("fp16")) == Policy("fp16")
