"""What someone meets who ports a Haiku program: flags at module level, decorators and `off`."""

import copy
import pathlib
import pickle
import re
import subprocess
import sys

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl import flags

import autoprec
from autoprec import Policy
from tests import jaxprs

X = jax.random.normal(jax.random.key(0), (16, 16))
KEY = jax.random.key(1)


def forward(x):
    return hk.Linear(16, name="head")(jax.nn.relu(hk.Linear(16)(x)))


def define(default="bf16"):
    """Returns the flags, not yet parsed, and the one for the policy."""
    values = flags.FlagValues()
    return values, autoprec.flags.DEFINE_policy("mp", default, "The policy.", flag_values=values)


def operand_dtypes(fn, *args):
    dots = jaxprs.eqns(jax.make_jaxpr(lambda: fn(*args))(), "dot_general")
    return [eqn.invars[0].aval.dtype.name for eqn in dots]


def test_the_readmes_first_example_is_a_script(tmp_path):
    readme = (pathlib.Path(__file__).parents[1] / "README.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python train.py\n(.*?)```", readme, re.S)[1])
    command = [sys.executable, "-W", "error::UserWarning", "train.py", "--mp=fp16"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "matmul FLOPs, in fp16" in run.stdout
    assert "loss scale 32768, 100 applied, 0 skipped" in run.stdout
    assert float(re.search(r"loss (\d\.\d+)", run.stdout)[1]) < 0.1  # From log(4).


def test_everything_takes_a_flag_that_is_not_yet_parsed():
    values, mp = define()
    scale = autoprec.flags.DEFINE_loss_scale("scale", "auto", "The scale.", flag_values=values)
    decorated, block = autoprec.autocast(mp)(jnp.matmul), autoprec.autocast(mp)
    model = autoprec.transform(forward, autoprec.get_policy(mp, modules={"head": "f32"}))
    stateful = autoprec.transform_with_state(forward, mp)
    auto = autoprec.optimizer(optax.sgd(1), mp)
    fixed = autoprec.optimizer(optax.sgd(1), mp, loss_scale=scale)
    explain, audit = autoprec.explain(jnp.matmul, mp), autoprec.audit(jnp.matmul, mp)
    prepare = autoprec.for_inference(lambda w, x: jnp.tanh(x @ w), mp)
    ruled = autoprec.get_policy("f32", modules={"head": mp})

    values(["train", "--mp=fp16", "--scale=8"])
    assert operand_dtypes(decorated, X, X) == ["float16"]
    with block:
        assert autoprec.current_policy() == Policy("fp16")
    params = model.init(KEY, X)
    assert operand_dtypes(model.apply, params, None, X) == ["float16", "float32"]
    assert operand_dtypes(stateful.apply, params, {}, None, X) == ["float16"] * 2
    assert [autoprec.stats(tx.init(X)).loss_scale for tx in (auto, fixed)] == [2**15, 8]
    assert explain(X, X).policy == audit(X, X).audited_policy == Policy("fp16")
    assert prepare(X, X)[1].dtype == jnp.float16
    expected = Policy("f32", modules={"head": Policy("fp16")})
    assert ruled == expected and ruled.modules == expected.modules and repr(ruled) == repr(expected)
    assert vars(pickle.loads(pickle.dumps(ruled))) == vars(copy.deepcopy(ruled)) == vars(expected)

    values.mp = "bf16"  # As flagsaver does between tests.
    assert operand_dtypes(decorated, X, X) == ["bfloat16"]


def test_a_flag_that_is_needed_too_early_or_is_empty_says_so():
    values, mp = define(None)
    model = autoprec.transform(forward, autoprec.get_policy(mp, recompute=False))
    with pytest.raises(flags.UnparsedFlagAccessError, match=r"--mp is needed before.*app\.run"):
        model.init(KEY, X)
    values(["train"])
    with pytest.raises(ValueError, match="--mp holds no policy"):
        model.init(KEY, X)


def test_the_decorators():
    model = hk.without_apply_rng(autoprec.transform(policy="bf16")(forward))
    assert operand_dtypes(model.apply, model.init(KEY, X), X) == ["bfloat16"] * 2
    assert isinstance(
        autoprec.transform_with_state(policy="bf16")(forward), hk.TransformedWithState
    )
    for wrong in (forward, "bf16"):  # @transform, and @transform("bf16").
        with pytest.raises(TypeError, match=r"@autoprec.transform\(policy='bf16'\)"):
            autoprec.transform(wrong)
    with pytest.raises(ValueError, match="Did you mean 'bf16'"):
        autoprec.transform(policy="bf61")


@pytest.mark.parametrize("spelling", ["off", "none", "None", " OFF "])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_off_leaves_the_program_as_written(spelling, dtype):
    def normalised(x):
        return hk.BatchNorm(True, True, 0.9)(jax.nn.softmax(forward(x)), is_training=True)

    values, mp = define()
    values(["train", f"--mp={spelling}"])
    assert values.flags_into_string() == "--mp=off\n"
    policy = autoprec.get_policy(mp, modules={"head": "fp16"}, output_dtype="fp16")
    ours = autoprec.transform_with_state(normalised, policy)
    plain, x = hk.transform_with_state(normalised), X.astype(dtype)
    variables = plain.init(KEY, x)
    chex.assert_trees_all_equal(ours.init(KEY, x), variables, strict=True)
    programs = [str(jax.make_jaxpr(f.apply)(*variables, None, x)) for f in (ours, plain)]
    assert programs[0] == programs[1]
    assert autoprec.stats(autoprec.optimizer(optax.sgd(1), policy).init(X)).loss_scale == 1


def test_off_in_blocks_reports_and_rules():
    with autoprec.autocast("bf16"), autoprec.autocast("off"):
        product = X @ X
    np.testing.assert_array_equal(product, X @ X)
    assert autoprec.explain(autoprec.autocast("bf16")(jnp.matmul), "off")(X, X).narrow_share == 0
    assert autoprec.explain(autoprec.autocast("off")(jnp.matmul), "bf16")(X, X).narrow_share == 1
    assert not autoprec.audit(jnp.matmul, "off")(X, X).needs_action
    with pytest.raises(ValueError, match="no layer to widen"):
        autoprec.audit(jnp.matmul, "off", tolerance=0.1)(X, X)
    with pytest.raises(ValueError, match="cannot be 'off'"):
        Policy("bf16", modules={"head": "off"})


def test_help_lists_the_spellings():
    values, _ = define()
    autoprec.flags.DEFINE_loss_scale("scale", "auto", "The scale.", flag_values=values)
    words = set(re.findall(r"\w+", values.get_help()))
    assert {"fp16", "fp8_rowwise", "int8", "off", "activation_dtype", "dynamic"} <= words
