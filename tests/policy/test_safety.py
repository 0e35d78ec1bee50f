"""The safety list against torch's, and against the primitives of the installed JAX.

torch_ops.tsv lists the ops in torch 2.13's CUDA autocast table, each with a JAX spelling.
"""

import csv
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Literal, Primitive

import autoprec
from autoprec._policy import safety
from docs import safety_list
from tests import jaxprs

with open(pathlib.Path(__file__).with_name("torch_ops.tsv")) as file:
    ROWS = {row["torch_op"]: row for row in csv.DictReader(file, delimiter="\t")}

SHAPES = {
    (8, 8): "x y z p mask",
    (8,): "u v labels sign",
    (4, 8, 8): "bx by",
    (4, 4, 4): "x1d k1d",
    (2, 4, 4, 4): "x2d",
    (4, 4, 3, 3): "k2d",
    (2, 4, 4, 4, 4): "x3d",
    (4, 4, 3, 3, 3): "k3d",
    (2, 8, 2, 8): "q k val",
    (2, 4, 4): "labels2d",
}
OTHER_DTYPES = {"mask": bool, "labels": jnp.int32, "labels2d": jnp.int32}
# These neither round nor sum, so their dtype says nothing about accuracy.
EXACT = re.compile(
    "convert_element_type|eq|ne|[lg][te]|is_finite|jit|remat2|custom_jvp_call|scatter|copy|stage"
)

NO_MATMUL = {"prelu", "addr", "linalg_vecdot", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}
EXPLICIT_PRECISION = {name for name in ROWS if re.search("linear.d|bicubic", name)}
NEEDS_FLOAT32_INPUT = {"nuclear_norm", "nuclear_norm.dim"}
MATMUL_IN_TORCHS_PROMOTE_LIST = {"bilinear", "tensordot"}


def traced(name, dtype):
    arguments = {
        key: jax.ShapeDtypeStruct(shape, OTHER_DTYPES.get(key, dtype))
        for shape, keys in SHAPES.items()
        for key in keys.split()
    }
    modules = {"jax": jax, "jnp": jnp, "lax": lax, "optax": optax}

    def op(arguments):
        return eval(ROWS[name]["jax_spelling"], modules | arguments)

    jaxpr = jaxprs.trace(autoprec.autocast("fp16")(op), arguments)
    assert jaxpr.out_avals == jaxprs.trace(op, arguments).out_avals
    return jaxpr


def test_the_table_is_whole():
    assert len(ROWS) == 119


@pytest.mark.parametrize("name", ROWS)
def test_agrees_with_torch(name):
    narrow = ROWS[name]["torch_class"] == "lower_precision" or name in MATMUL_IN_TORCHS_PROMOTE_LIST
    for dtype in ("float32",) if name in NEEDS_FLOAT32_INPUT else ("float32", "float16"):
        jaxpr = traced(name, dtype)
        matmuls = jaxprs.operand_dtypes(jaxpr, *jaxprs.MATMULS)
        names = {jaxprs.name(eqn) for eqn, _ in jaxprs.walk(jaxpr)}
        others = [n for n in names if n not in jaxprs.MATMULS and not EXACT.fullmatch(n)]
        if name in EXPLICIT_PRECISION:
            assert matmuls == {dtype}
        elif narrow and name not in NO_MATMUL:
            assert matmuls == {"float16"}
        else:
            assert matmuls <= {"float32"}
        for eqn in jaxprs.eqns(jaxpr, *others):
            if not all(isinstance(var, Literal) for var in eqn.invars):
                assert all(var.aval.dtype != jnp.float16 for var in eqn.invars), eqn


def test_the_nuclear_norm_refuses_16_bits_as_it_does_without_autocast():
    for norm in (jnp.linalg.norm, autoprec.autocast("fp16")(jnp.linalg.norm)):
        with pytest.raises((TypeError, NotImplementedError), match="float16"):
            norm(jnp.eye(2, dtype=jnp.float16), "nuc")


def test_each_difference_from_torch_is_documented():
    differences = (
        NO_MATMUL | EXPLICIT_PRECISION | NEEDS_FLOAT32_INPUT | MATMUL_IN_TORCHS_PROMOTE_LIST
    )
    page = safety_list.PAGE.read_text()
    assert [name for name in sorted(differences) if f"`{name}`" not in page] == []


def test_the_page_is_generated_from_the_list():
    assert safety_list.PAGE.read_text() == safety_list.render(), "Run: python docs/safety_list.py"


NOT_FLOATING_POINT = re.compile(
    r"(random_(bits|clone|fold_in|seed|split|unwrap|wrap)|threefry.*|philox.*|rng_bit_generator"
    r"|and|or|xor|not|pxor|reduce_(and|or|xor)|shift_.*|clz|population_count|mulhi"
    r"|iota_2x32_shape|lu_pivots_to_permutation|axis_index|platform_index"
    r"|dim_as_value|dimension_size|create_token|after_all)"
)


def test_every_floating_point_primitive_is_classified():
    """Covers all of JAX that is imported, but for primitives that only occur inside kernels."""
    names = set()
    for module in [m for m in list(sys.modules) if m.startswith("jax._src")]:
        if not re.search("pallas|thunky|tpu_custom_call|state.indexing", module):
            items = list(vars(sys.modules[module]).values())
            names |= {item.name for item in items if issubclass(type(item), Primitive)}
    assert {"dot_general", "exp", "scan", "cholesky"} <= names
    unclassified = names - set(safety.SAFETY_LIST)
    assert sorted(name for name in unclassified if not NOT_FLOATING_POINT.fullmatch(name)) == []


def test_float32_arithmetic_rounds_a_16_bit_result_once():
    x = jnp.linspace(-8, 8, 256, dtype=jnp.bfloat16)
    exact = np.exp(np.float64(x)) / np.exp(np.float64(x)).sum()
    for f in (
        jax.nn.softmax,
        lambda x: jnp.exp(x) / jnp.exp(x).sum(),
        lambda x: jnp.exp(jax.nn.log_softmax(x)),
    ):
        np.testing.assert_allclose(np.float64(autoprec.autocast("bf16")(f)(x)), exact, rtol=2.0**-8)
        assert np.abs(np.float64(f(x)) / exact - 1).max() > 2.0**-8
