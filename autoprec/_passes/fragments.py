"""Some equations of a program as a function, so that equal layers share one trace."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast import decisions, marks
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.values import Value
from autoprec._facts import links, summaries
from autoprec._facts.pasts import UNKNOWN, Past, Pasts
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.plain import Plain, WideSum
from autoprec._jax import AnyJaxpr, Array, Atom, Eqn, Literal, Var, dtype_of
from autoprec._passes.program import (
    Placed,
    Program,
    Replacement,
    in_rewrite,
    is_cheap,
    replacement,
    site_of,
)
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, F32, NAMES


@dataclasses.dataclass(frozen=True)
class Fragment:
    """A pure function of a program's values. What is planned for one serves all that equal it.

    Attributes:
        written: Its equations, as they stand in the program.
        pasts: The past of each input.
        key: What is equal for the same ops at the same sites.
        caster: What binds its ops.
    """

    written: AnyJaxpr = dataclasses.field(compare=False)
    pasts: tuple[Past, ...]
    key: Hashable = dataclasses.field(hash=False)
    caster: Caster = dataclasses.field(compare=False)

    @functools.cached_property
    def jaxpr(self) -> AnyJaxpr:
        """Its ops with their declared types, each under a label that spells its position."""
        labels = (_jax.NO_NAMES.extend(marks.Label(i)) for i in itertools.count())
        eqns = [
            x.replace(source_info=_jax.SourceInfo(None, next(labels))) for x in self.written.eqns
        ]
        return _jax.split_closed(_jax.inlined(self.written.replace(eqns=eqns), _plainly))[0]

    def with_jaxpr(self, jaxpr: AnyJaxpr, inputs: Sequence[int] | None = None) -> "Fragment":
        """Returns it spelt another way, perhaps with some of its `inputs` twice or not at all.

        Each op must keep the label of one of its own.
        """
        pasts = self.pasts if inputs is None else tuple(self.pasts[i] for i in inputs)
        other = dataclasses.replace(self, pasts=pasts)
        vars(other)["jaxpr"] = jaxpr
        return other

    def under_a_loss_scale(self) -> "Fragment":
        """Returns it as it would run if its gradient were scaled."""

        def scaled(eqn: Eqn) -> Eqn:
            site = site_of(eqn)
            region = dataclasses.replace(site.region, scaled=True)
            return eqn.replace(source_info=Placed(eqn, site._replace(region=region)))

        written = self.written.replace(eqns=list(map(scaled, self.written.eqns)))
        return dataclasses.replace(self, written=written, key=(self.key, "scaled"))

    def op(self, eqn: Eqn, operands: Sequence[Value] = ()) -> Op:
        """Returns one of its ops, at the site where the program wrote it."""
        return Op.of(eqn, operands, site_of(self.written.eqns[position(eqn)]))

    def matmul(self, eqn: Eqn) -> tuple[Matmul, Format | None, marks.Mark]:
        """Returns how the policy runs one of its matmuls; see `decisions.matmul_format`."""
        operands = [Value(None, x.aval, self._past(x)) for x in eqn.invars]
        return decisions.matmul_format(self.op(eqn, operands))

    def bind(
        self,
        eqn: Eqn,
        *arrays: Array,
        wide: bool = False,
        summed: int | None = None,
        **changed: Any,
    ) -> list[Any]:
        """Runs one of its ops under the policy, on arrays of any size and floating-point dtype.

        `wide` gives a matmul a float32 result, and `summed` names an operand whose gradients a loop
        adds up in float32.
        """

        def operand(atom: Atom, array: Array) -> Value:
            aval = jax.typeof(array)
            if dtype_of(atom.aval) in CASTABLE:
                aval = aval.update(dtype=atom.aval.dtype, weak_type=atom.aval.weak_type)
            return Value(array, aval, self._past(atom))

        resized = eqn.replace(params=eqn.params | changed) if changed else eqn
        op = self.op(resized, list(map(operand, eqn.invars, arrays)))
        if "subfuns" not in op.params:
            op = op._replace(eqn=None)
        with jax.named_scope(eqn.source_info.name_stack.stack[0].name):
            if safety.kind_of(eqn) == safety.MATMUL:
                whole, format, mark = self.matmul(eqn)  # A block runs in the format of the whole.
                shapes = op.operands[0].aval.shape, op.operands[1].aval.shape
                wide = wide or whole.wide_result
                own: Any = {"params": op.params, "shapes": shapes, "wide_result": wide}
                matmul = dataclasses.replace(whole, **own)
                narrow = isinstance(format, Plain) and format.operand_dtype != F32
                if summed is not None and narrow and matmul.takes_custom_rules and not matmul.extra:
                    format = WideSum(format, summed, arrays[summed])  # type: ignore[arg-type]
                return [self.caster.multiply(op, matmul, format, mark).data]
            return [value.data for value in self.caster.bind(op)]

    @functools.cached_property
    def _past(self) -> Callable[[Atom], Past]:
        known = Pasts().facts(self.jaxpr, self.pasts)
        return lambda atom: UNKNOWN if isinstance(atom, Literal) else known.get(atom, UNKNOWN)

    def scope(self, name: str, why: str, at: Eqn | None = None) -> marks.Labels:
        """Returns the scope of a replacement at its last op, so that reports can place each."""
        steps = [eqn.source_info for eqn in self.written.eqns]
        return marks.labels(name, why, (at.source_info if at else steps[-1]).name_stack, steps)

    def replaced(
        self,
        results: Sequence[Var],
        scope: marks.Labels,
        run: Callable[..., Sequence[Any]],
        stores: np.dtype | None = None,
    ) -> Eqn:
        """Returns the equation that computes `results` as `run` of its inputs' arrays."""

        def bind(operands: list[Value]) -> list[Value]:
            with in_rewrite(scope, marks.REPLACED):
                arrays = run(*(value.read(value.stored_dtype) for value in operands))
            return [Value(x, var.aval) for x, var in zip(arrays, results, strict=True)]

        how = Replacement(bind, operand_dtypes(self), stores)
        return replacement(self.written.eqns[-1], self.written.invars, results, how)


def may_hold(eqn: Eqn) -> bool:
    """Returns whether a fragment can take in an op that is neither a matmul nor costly."""
    passes = safety.has(eqn, safety.LABEL | safety.ARGMAX) and len(eqn.invars) == 1
    return is_cheap(eqn) or ((passes or summaries.only_scales(eqn)) and not site_of(eqn).handled)


def cut(program: Program, eqns: Sequence[Eqn], results: Sequence[Var]) -> Fragment:
    """Returns the fragment of some equations, which must be in order."""
    made = {var for eqn in eqns for var in eqn.outvars}
    read = dict.fromkeys(x for eqn in eqns for x in _jax.variables(eqn.invars) if x not in made)
    written = _jax.assemble(list(read), results, eqns)
    key = _jax.structure(written, _what)
    return Fragment(written, tuple(map(program.past, read)), key, program.caster)


@_jax.cache
def operand_dtypes(fragment: Fragment) -> list[np.dtype | None]:
    """Returns for each input the dtype in which matmuls read it, if nothing else does."""
    found: dict[Var, set[Any]] = collections.defaultdict(set)
    for eqn in reversed(fragment.jaxpr.eqns):
        kind = safety.kind_of(eqn)
        format = fragment.matmul(eqn)[1] if kind == safety.MATMUL else None
        later = (found[var] for var in eqn.outvars)
        moves = kind == safety.MOVE or safety.has(eqn, safety.RESHAPES)
        read = set().union(*later) if moves else {format and format.operand_dtype}
        for var in _jax.variables(eqn.invars):
            found[var] |= read
    reads = (found[var] if var.aval.dtype in CASTABLE else () for var in fragment.jaxpr.invars)
    return [next(iter(dtypes)) if len(dtypes) == 1 else None for dtypes in reads]


def position(eqn: Eqn) -> int:
    """Returns which of the equations that a fragment was cut from one of its ops stands for."""
    return int(eqn.source_info.name_stack.stack[0].name)


def _what(eqn: Eqn) -> Hashable:
    """Returns an op's key. Its path counts only if a format or a report may read that."""
    site = site_of(eqn)
    is_matmul = safety.kind_of(eqn) == safety.MATMUL
    if not (is_matmul and (site.policy.compute not in NAMES.values() or site.region.report)):
        site = site._replace(path=())
    return eqn.primitive, eqn.source_info.rule or tuple(eqn.params.items()), eqn.ctx, site


def _plainly(eqn: Eqn) -> Any:
    """Returns the plainer spelling of a request for a buffer, or of a dot that only scales."""
    avals = [atom.aval for atom in eqn.invars]
    if safety.has(eqn, safety.PLACES) and avals == [var.aval for var in eqn.outvars]:
        return _jax.trace(lambda *xs: xs, avals)
    if not summaries.only_scales(eqn):
        return None
    out, sides = eqn.outvars[0].aval, links.links(eqn).operands

    def spread(x: Any, dims: Sequence[Any]) -> Any:
        x = lax.transpose(x.astype(out.dtype), np.argsort(dims).tolist())
        return jnp.expand_dims(x, [dim for dim in range(out.ndim) if dim not in dims])

    return _jax.inlined(_jax.trace(lambda *xs: [jnp.multiply(*map(spread, xs, sides))], avals))
