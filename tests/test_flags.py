import dataclasses
import functools
import pathlib
import pickle
import shlex
import types

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import pytest
from absl import flags
from flax import linen

import autoprec
from autoprec import DynamicLossScale, Policy, StaticLossScale
from autoprec._policy import formats
from tests.optional import needs, nnx

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "version_0_1.flags"


class Head(hk.Module):
    class Inner(hk.Module):
        pass


def define(policy="bf16", loss_scale="dynamic"):
    values = flags.FlagValues()
    autoprec.flags.DEFINE_policy("policy", policy, "A policy.", flag_values=values)
    autoprec.flags.DEFINE_loss_scale("scale", loss_scale, "A loss scale.", flag_values=values)
    return values


def parse(*arguments):
    values = define()
    values(["program", *arguments])
    return values


def round_trip(values, folder):
    values.append_flags_into_file(folder / "saved.flags")
    return parse(f"--flagfile={folder / 'saved.flags'}")


EVERYTHING = Policy(
    "fp16",
    modules={
        hk.Conv2D: "bf16x3",
        hk.nets.MLP: Policy("bf16", ops={"tanh": "full"}, output_dtype="f32"),
        "block_[0-3]/*": "fp8_rowwise",
    },
    ops={"exp": "keep", "scatter-add": "activation"},
    activation_dtype="bf16",
    param_dtype="bf16",
    output_dtype="fp16",
    recompute=False,
)
RECIPE = autoprec.FP8(
    inputs=autoprec.Scaled("e4m3", history=16, margin=1),
    weights=autoprec.Scaled("e4m3", per=(1, 32), power_of_two=True),
    gradients="bf16",
    matmuls=("output",),
    min_size=0,
)
SCHEDULE = DynamicLossScale(3.0, growth_interval=7, backoff_factor=1 / 3, min_scale=2.0**-20)


@pytest.mark.parametrize(
    "policy",
    [
        "fp16",
        "mxfp8",
        jnp.float16,
        jmp.get_policy("p=f32,c=f16,o=f32"),
        EVERYTHING,
        RECIPE,
        Policy("bf16", modules={Head: RECIPE, Head.Inner: "f32"}),
        Policy("bf16", modules={"tête, 'a'=(b)\n# c": "f32"}),
    ],
)
def test_a_policy_survives_a_flagfile(policy, tmp_path):
    assert round_trip(define(policy), tmp_path).policy == autoprec.get_policy(policy)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Auto", "auto"),
        ("dynamic", DynamicLossScale()),
        ("off", StaticLossScale(1)),
        ("128", StaticLossScale(128)),
        ("1e-7", StaticLossScale(1e-7)),
        ("2**-3", StaticLossScale(0.125)),
        ("StaticLossScale(4)", StaticLossScale(4)),
        (repr(SCHEDULE), SCHEDULE),
    ],
)
def test_a_loss_scale_is_read_and_survives_a_flagfile(text, expected, tmp_path):
    values = parse(f"--scale={text}")
    assert values.scale == round_trip(values, tmp_path).scale == expected


def test_values_assigned_in_code_are_written_too(tmp_path):
    values = parse()
    values.policy, values.scale = "Half", jmp.StaticLossScale(jnp.float32(8))
    values = round_trip(values, tmp_path)
    assert (values.policy, values.scale) == (Policy("fp16"), StaticLossScale(8))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" BFloat16 ", Policy("bf16")),
        ("compute=bf16,activation_dtype=bf16", Policy("bf16", activation_dtype="bf16")),
        ("fp8, recompute=False, by_use=true", Policy("fp8", recompute=False)),
        ("c=bf16,attention=written", Policy("bf16", attention="written")),
        ("compute_dtype=f16,param_dtype=f32", Policy("fp16", param_dtype="f32")),
        ("params=bf16,output=f32", autoprec.get_policy(jmp.get_policy("params=bf16,output=f32"))),
        ("c=half, o=f32", Policy("fp16", output_dtype="f32")),
        ("Policy('bf16', modules={hk.Linear: 'f32'})", Policy("bf16", modules={hk.Linear: "f32"})),
        ("autoprec.get_policy(jnp.float16, recompute=False)", Policy("fp16", recompute=False)),
        ("FP8(gradients='bf16')", Policy(autoprec.FP8(gradients="bf16"))),
    ],
)
def test_policies_as_people_type_them(text, expected):
    assert parse(f"--policy={text}").policy == expected


class MLP(nnx.Module):
    """Haiku has one too."""


class OnlyOfItsName(nnx.Module):
    pass


OPTIONS = {"attention": "cudnn", "chunk_logits": False, "by_use": False, "reduce_dtype": "bf16"}
CLASSES = hk.Linear, nnx.Linear, eqx.nn.Linear, linen.Conv, nnx.Conv, MLP, OnlyOfItsName


@pytest.mark.parametrize(
    "policy",
    [
        EVERYTHING,
        Policy(RECIPE),
        Policy("bf16", modules={"attention=x": Policy("fp8", **OPTIONS)}, **OPTIONS),
        pytest.param(
            Policy("bf16", modules=dict.fromkeys(CLASSES, "f32")), marks=needs("flax.nnx")
        ),
        Policy("bf16", attention=jax.nn.dot_product_attention),
        *(Policy(name, recompute=False) for name in formats.names()),
    ],
)
def test_a_policys_repr_is_read_also_in_a_shells_quotes(policy, tmp_path):
    (tmp_path / "quoted").write_text(f"--policy={shlex.quote(repr(policy))}\n")
    values = parse(f"--policy={policy!r}")
    assert values.policy == round_trip(values, tmp_path).policy == policy
    assert parse(f"--flagfile={tmp_path / 'quoted'}").policy == policy
    assert pickle.loads(pickle.dumps(policy)) == policy


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--policy=bf16-mixed", Policy("bf16")),
        ("--policy=16-mixed", Policy("fp16")),
        ("--policy=32-true", Policy("f32")),
        ('--policy="fp16"', Policy("fp16")),
        ("--policy=\"Policy('fp16')\"", Policy("fp16")),
        (r"--policy=Policy\(\'fp16\'\)", Policy("fp16")),
        ("--policy=FP8(min_size=2**9)", Policy(autoprec.FP8(min_size=512))),
        ("--scale=none", StaticLossScale(1)),
        ("--scale='2**10'", StaticLossScale(1024)),
        ("--scale=DynamicLossScale(growth_interval=2**10)", DynamicLossScale(growth_interval=1024)),
    ],
)
def test_other_tools_spellings(text, expected):
    assert parse(text)[text[2:].partition("=")[0]].value == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ('--policy="bf16', "The quotes"),
        ('--policy="bf16" # fast', "The quotes"),
        pytest.param(
            "--policy=Policy('bf16', modules={Conv: 'f32'})",
            "flax.linen.Conv, flax.nnx.Conv",
            marks=needs("flax.nnx"),
        ),
        ("--scale=None", "'auto' to let the policy decide, 'dynamic', 'off'"),
        ("--scale=9**9**9", "not a finite number"),
    ],
)
def test_an_ambiguous_value_is_refused(argument, message):
    with pytest.raises(flags.IllegalFlagValueError, match=message):
        parse(argument)


@pytest.mark.parametrize(
    "options",
    [
        {"attention": lambda *args: 0},
        {"attention": functools.partial(print, 1)},
        {"attention": functools.wraps(jax.nn.dot_product_attention)(lambda *args: 0)},
        {"modules": {type("Linear", (nnx.Module,), {}): "f32"}},
    ],
)
def test_what_has_no_name_is_not_taken_for_its_namesake(options):
    values, message = parse(), "define it at the top level of a module"
    values.policy = Policy("bf16", **options)
    with pytest.raises(ValueError, match=message):
        values.flags_into_string()
    with pytest.raises(flags.IllegalFlagValueError, match=message):
        parse(f"--policy={values.policy!r}")


def test_half_in_a_jmp_string_is_bf16_on_a_tpu(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform="tpu")])
    text = "p=f32,c=half,o=half"
    ours = parse(f"--policy={text}").policy
    assert ours == autoprec.get_policy(jmp.get_policy(text))
    assert ours.compute == "bf16"


def test_a_flagfile_written_by_version_0_1_opens():
    """Never regenerate the fixture: users hold flagfiles like it."""
    policies = {"everything": EVERYTHING, "recipe": RECIPE, "name": "fp8_blockwise"}
    scales = {
        "schedule": SCHEDULE,
        "dynamic": DynamicLossScale(),
        "fixed": StaticLossScale(128),
        "off": StaticLossScale(1),
        "automatic": "auto",
    }
    values = flags.FlagValues()
    for name in policies:
        autoprec.flags.DEFINE_policy(name, "f32", "A policy.", flag_values=values)
    for name in scales:
        autoprec.flags.DEFINE_loss_scale(name, 2, "A loss scale.", flag_values=values)
    values(["program", f"--flagfile={FIXTURE}"])
    expected = {name: autoprec.get_policy(policy) for name, policy in policies.items()} | scales
    assert values.flag_values_dict() == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--policy=bfloat61", "Did you mean 'bfloat16'"),
        ("--policy=activation_dtype=bf16", "names no format"),
        ("--policy=c=bf16,activation=bf16", "Did you mean 'activation_dtype'"),
        ("--policy=c=bf16,recompute=maybe", "true or false"),
        ("--policy=c=bf16,modules={'head':'f32'}", "Write it as a call"),
        ("--policy=", "not a compute format"),
        ("--policy=Policy('bf16'", "Cannot read"),
        ("--policy=Policy(bf16)", "Cannot import bf16.*quotes"),
        ("--policy=Policy('bf16', modules={hk.Liner: 'f32'})", "Cannot import hk.Liner"),
        ("--policy=Policy('bf16', module={})", "Did you mean 'modules'"),
        ("--policy=print('bf16')", "cannot call print"),
        ("--policy=Policy([x for x in 'ab'])", "cannot hold the expression"),
        ("--scale=0", "positive"),
        ("--scale=-4", "positive"),
        ("--scale=0**-1", "0"),
        ("--scale=2^15", r"2 \^ 15"),
        ("--scale=nan", "nan cannot be a loss scale"),
        ("--scale=dinamic", "Did you mean 'dynamic'"),
    ],
)
def test_a_bad_value_is_refused(argument, message):
    with pytest.raises(flags.IllegalFlagValueError, match=message):
        parse(argument)


def test_what_cannot_be_read_back_is_not_written():
    class Local(hk.Module):
        pass

    @dataclasses.dataclass(frozen=True)
    class Custom(autoprec.FP8):
        pass

    values = parse()
    values.policy = Policy("bf16", modules={Local: "f32"})
    with pytest.raises(ValueError, match=r"Local cannot be written.*path rule"):
        values.flags_into_string()
    values.policy = Policy(Custom(min_size=1))
    with pytest.raises(ValueError, match="cannot be written"):
        values.flags_into_string()


def test_a_flag_belongs_to_the_module_that_defined_it():
    assert define().find_module_defining_flag("policy") == __name__


def test_importing_autoprec_defines_no_flag():
    modules = flags.FLAGS.flags_by_module_dict()
    assert not [name for name in modules if name.partition(".")[0] == "autoprec"]
