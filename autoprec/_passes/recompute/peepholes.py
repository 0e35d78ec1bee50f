"""Small rules that make a chain cheaper to differentiate. Each changes a rounding at most."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.values import cast, rounded, standing_in_once
from autoprec._jax import AnyJaxpr, Array, Atom, DType, Eqn, Jaxpr, Var, size_of
from autoprec._passes.recompute import relu
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, NARROW

# Maps the values so far to what stands in for one of them.
Edit: TypeAlias = Callable[[Mapping[Any, Any]], Any]
Edits: TypeAlias = Iterator[tuple[Var, Edit]]
Peephole: TypeAlias = Callable[[Jaxpr, Sequence[bool], Any], Edits]

_PEEPHOLES: list[tuple[marks.Note, Peephole]] = []


def peephole(why: str) -> Callable[[Peephole], Peephole]:
    """Registers a rule. It gets the `jaxpr`, `products` and `dtype` of a `Chain`."""

    def register(rule: Peephole) -> Peephole:
        _PEEPHOLES.append((marks.note("fired", rule.__name__, why), rule))
        return rule

    return register


def edited(jaxpr: Jaxpr, products: Sequence[bool], dtype: DType) -> Callable[..., list[Any]]:
    """Returns the chain as a function, with every peephole in its derivative."""
    edits = {
        var: (note, edit) for note, rule in _PEEPHOLES for var, edit in rule(jaxpr, products, dtype)
    }
    return functools.partial(with_edits, jaxpr, edits)


def with_edits(
    jaxpr: Jaxpr, edits: Mapping[Var, tuple[marks.Note, Edit]], *arrays: Array
) -> list[Any]:
    """Returns a chain's results, with stand-ins for some values."""
    env: dict[Var, Any] = {}

    def store(var: Var, array: Array) -> Any:
        env[var] = array
        if var in edits:
            with jax.named_scope(edits[var][0]):
                env[var] = edits[var][1](env)
        return env[var]

    def apply(eqn: Eqn, operands: list[Any]) -> list[Any]:
        return list(map(store, eqn.outvars, _jax.bind(eqn, operands)))

    return _jax.evaluate(jaxpr, list(map(store, jaxpr.invars, arrays)), apply)


@peephole("the bias sums its matmul's 16-bit gradient, so XLA has no float32 copy to write out")
def narrow_bias_gradient(jaxpr: AnyJaxpr, products: Sequence[bool], dtype: DType) -> Edits:
    makers = _jax.makers(jaxpr)
    results = [v for v, is_product in zip(jaxpr.invars, products, strict=True) if is_product]

    def before(kind: str, atom: Atom) -> Any:
        return _jax.origin(makers, atom, lambda eqn: safety.kind_of(eqn) == kind)

    for eqn in jaxpr.eqns if dtype in NARROW else ():
        if eqn.primitive is lax.add_p and eqn.outvars[0].aval.dtype == F32:
            for product, bias in eqn.invars, eqn.invars[::-1]:
                small = 1 < size_of(before(safety.REPEAT, bias).aval) < size_of(product.aval)
                if small and any(before(safety.CAST, product) is var for var in results):
                    yield _rounding_gradient(eqn.outvars[0], dtype)


@peephole("a ReLU passes on its matmul's 16-bit gradient, so XLA stores half as much")
def narrow_relu_gradient(jaxpr: AnyJaxpr, products: Sequence[bool], dtype: DType) -> Edits:
    x = relu.operand(_jax.makers(jaxpr), jaxpr.outvars[0], dtype) if dtype in NARROW else None
    if x is not None and x.aval.shape and x.aval.dtype == F32:
        yield _rounding_gradient(x, dtype)  # Exact, unless a skip connection adds to the gradient.


@peephole("in (x - mean) * gain, the mean's gradient shares its sum with a bias's")
def shared_mean_gradient(jaxpr: AnyJaxpr, products: Sequence[bool], dtype: DType) -> Edits:
    makers: relu.Makers = _jax.makers(jaxpr)
    readers = _jax.readers(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn.primitive is not lax.mul_p or eqn.outvars[0].aval.dtype != F32:
            continue
        for difference, gain in eqn.invars, eqn.invars[::-1]:
            made = makers.get(difference) if isinstance(difference, Var) else None
            if made and made.primitive is lax.sub_p and len(readers[difference]) == 1:
                x, mean = made.invars
                small = mean.aval.shape not in ((), x.aval.shape)
                alike = x.aval == difference.aval == eqn.outvars[0].aval
                if small and alike and mean.aval == gain.aval:
                    yield eqn.outvars[0], functools.partial(_centred, (difference, x, mean, gain))


def _rounding_gradient(var: Var, dtype: np.dtype) -> tuple[Var, Edit]:
    return var, lambda env: _with_rounded_gradient(dtype, env[var])


def _centred(variables: Sequence[Var], env: Mapping[Any, Any]) -> Any:
    """Autodiff would make another pass for `-sum(g * gain)`, where `-gain * sum(g)` will do."""
    difference, x, mean, gain = (env[var] for var in variables)
    return _with_mean_gradient(lax.mul(standing_in_once(difference, x), gain), mean, gain)


@jax.custom_jvp
def _with_mean_gradient(product: Any, mean: Any, gain: Any) -> Any:
    """Returns `(x - mean) * gain`, given that product with the mean held constant."""
    return product


@_with_mean_gradient.defjvp
def _with_mean_gradient_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], lax.add(tangents[0], lax.mul(tangents[1], lax.neg(primals[2])))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_rounded_gradient(dtype: np.dtype, array: Array) -> Any:
    return array


@_with_rounded_gradient.defjvp
def _with_rounded_gradient_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # XLA removes a bare pair of casts.
    return primals[0], cast(rounded(cast(tangents[0], dtype)), primals[0].dtype)
