import jax
import numpy as np

import autoprec
from tests import jaxprs

KEY = jax.random.key(0, impl="rbg")  # Much quicker to compile than the default.
X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
_SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "fp16"}


def matmuls(fn, *args):
    """The operand dtype of each matmul, in program order, as in "bf16 bf16 f32"."""
    eqns = jaxprs.eqns(jaxprs.trace(fn, *args), *jaxprs.MATMULS)
    return " ".join(_SHORT[eqn.invars[0].aval.dtype.name] for eqn in eqns)


def rules(modules, **options):
    return autoprec.get_policy("bf16", modules=modules, **options)


def dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree)}
