"""What a jaxpr costs: each op's FLOPs, and the bytes that autodiff saves."""

import math

from autoprec import _jax
from autoprec._formats.bilinear import Bilinear
from autoprec._formats.matmul import Matmul
from autoprec._jax import Aval, Eqn, Jaxpr, Var
from autoprec._reports.place import Place
from autoprec._reports.visits import TOP, devices, is_matmul, programs, unwrapped


def flops(eqn: Eqn) -> int:
    """Returns two per multiply-add for a matmul, and one per element for anything else."""
    multiplies, eqn = is_matmul(eqn), unwrapped(eqn)
    shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    if not multiplies:
        return max(math.prod(shape) for shape in shapes)
    lhs, rhs, out = Bilinear.of(Matmul.of(eqn)).axes
    sizes = dict(zip(rhs, shapes[1], strict=True))
    if eqn.primitive.name == "conv_general_dilated":
        return 2 * math.prod(shapes[-1]) * math.prod(sizes[name] for name in rhs if name != "n")
    # Each row of a ragged dot meets one group's matrix only, and its result lacks that axis.
    columns = (sizes[name] for name in rhs if name in out and name not in lhs)
    return 2 * math.prod(shapes[0]) * math.prod(columns)


def saved_bytes(jaxpr: Jaxpr, place: Place = TOP) -> int:
    """Returns the size of what the forward pass makes and the backward pass reads."""
    made: set[Var] = set()
    read: set[Var] = set()
    inside = 0
    for eqn in jaxpr.eqns:
        here = place.enter(eqn)
        if here.backward:
            read.update(_jax.variables(eqn.invars))
        else:
            made.update(eqn.outvars)
            # Iterations and branches that hold both passes reuse one another's memory.
            # What a rewrite's own loop holds is gone before the backward pass starts.
            bodies = () if here.is_replaced else programs(eqn)
            largest = max((saved_bytes(body, here) for body in bodies), default=0)
            inside += largest * devices(eqn)
    return inside + sum(_nbytes(var.aval) for var in made & read)


def _nbytes(aval: Aval) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
