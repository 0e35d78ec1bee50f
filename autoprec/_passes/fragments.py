"""Some equations of a program as a function without arrays, so that equal layers are equal."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var

from autoprec import _jax
from autoprec._cast import decisions, marks
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import Value
from autoprec._facts import links, summaries
from autoprec._facts.pasts import Past, Pasts
from autoprec._formats.matmul import Format, Matmul
from autoprec._jax import Atom, Aval, Eqn, dtype_of
from autoprec._passes.program import (
    Program,
    Replacement,
    in_rewrite,
    is_cheap,
    replacement,
    site_of,
)
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, NAMES


class Input(NamedTuple):
    """An array that a fragment starts from."""

    aval: Aval
    past: Past


class _Scalar(NamedTuple):
    """A literal, held as bits so that NaN equals itself."""

    bits: bytes
    aval: Aval


class _Node(NamedTuple):
    """An op whose operands are literals, positions of inputs, or (node, result) pairs."""

    what: Hashable
    site: Site
    operands: tuple[_Scalar | int | tuple[int, int], ...]
    avals: tuple[Aval, ...]


@dataclasses.dataclass(frozen=True)
class Fragment:
    """A pure function from `inputs` to its results. What is planned for one serves its equals."""

    inputs: tuple[Input, ...]
    _nodes: tuple[_Node, ...]
    _results: tuple[tuple[int, int], ...]
    _eqns: Sequence[Eqn] = dataclasses.field(compare=False)
    caster: Caster = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return hash((self.inputs, len(self._nodes), self._results))

    @functools.cached_property
    def jaxpr(self) -> Jaxpr:
        """Its ops with their declared types, each under a label that spells its position."""
        inputs = [Var(source.aval) for source in self.inputs]
        eqns: list[Eqn] = []

        def atom(where: Any) -> Atom:
            if isinstance(where, _Scalar):
                value = np.frombuffer(where.bits, where.aval.dtype).reshape(where.aval.shape)
                return _jax.literal(value, where.aval)
            return inputs[where] if isinstance(where, int) else eqns[where[0]].outvars[where[1]]

        for number, (node, eqn) in enumerate(zip(self._nodes, self._eqns, strict=True)):
            label = _jax.SourceInfo(None, _jax.NO_NAMES.extend(marks.Label(number)))
            operands, results = list(map(atom, node.operands)), list(map(Var, node.avals))
            eqns.append(eqn.replace(operands, results, source_info=label))
        whole = _jax.assemble(inputs, list(map(atom, self._results)), eqns)
        return _jax.split_closed(_jax.inlined(whole, _plainly))[0]

    def with_jaxpr(self, jaxpr: Jaxpr) -> "Fragment":
        """Returns it spelt another way. Each op must keep the label of one of its own."""
        other = dataclasses.replace(self)
        vars(other)["jaxpr"] = jaxpr
        return other

    def op(self, eqn: Eqn, operands: Sequence[Value] = ()) -> Op:
        """Returns one of its ops, at the site where the program wrote it."""
        return Op.of(eqn, operands, self._nodes[position(eqn)].site)

    def matmul(self, eqn: Eqn) -> tuple[Matmul, Format | None, marks.Mark]:
        """Returns how the policy runs one of its matmuls; see `decisions.matmul_format`."""
        operands = [Value(None, x.aval, self._past(x)) for x in eqn.invars]
        return decisions.matmul_format(self.op(eqn, operands))

    def bind(self, eqn: Eqn, *arrays: Any, wide: bool = False, **changed: Any) -> list[Any]:
        """Runs one of its ops under the policy, on arrays of any size and floating-point dtype.

        `wide` gives a matmul a float32 result.
        """

        def operand(atom: Atom, array: Any) -> Value:
            aval = jax.typeof(array)
            if dtype_of(atom.aval) in CASTABLE:
                aval = aval.update(dtype=atom.aval.dtype, weak_type=atom.aval.weak_type)
            return Value(array, aval, self._past(atom))

        resized = eqn.replace(params=eqn.params | changed) if changed else eqn
        op = self.op(resized, list(map(operand, eqn.invars, arrays)))
        if "subfuns" not in op.params:
            op = op._replace(eqn=None)
        with jax.named_scope(eqn.source_info.name_stack.stack[0].name):
            if safety.kind_of(eqn) == safety.MATMUL and (decided := self.matmul(eqn))[1]:
                # A block runs in the format that the whole would.
                shapes = tuple(value.aval.shape for value in op.operands[:2])
                matmul = dataclasses.replace(decided[0], params=op.params, shapes=shapes)  # type: ignore[arg-type]
                matmul = dataclasses.replace(matmul, wide_result=wide or matmul.wide_result)
                return [self.caster.multiply(op, matmul, *decided[1:]).data]
            return [value.data for value in self.caster.bind(op)]

    @functools.cached_property
    def operand_dtypes(self) -> list[np.dtype | None]:
        """For each input, the dtype in which matmuls read it, if nothing else does."""
        found: dict[Var, set[Any]] = {}
        for eqn in reversed(self.jaxpr.eqns):
            kind = safety.kind_of(eqn)
            format = self.matmul(eqn)[1] if kind == safety.MATMUL else None
            later = (found.get(var, ()) for var in eqn.outvars)
            read = set().union(*later) if kind == safety.MOVE else {format and format.operand_dtype}
            for var in _jax.variables(eqn.invars):
                found.setdefault(var, set()).update(read)
        return [
            x.pop() if len(x := found.get(var, set())) == 1 else None for var in self.jaxpr.invars
        ]

    @functools.cached_property
    def _past(self) -> Callable[[Atom], Past]:
        known = Pasts().facts(self.jaxpr, [source.past for source in self.inputs])
        return lambda atom: Past() if isinstance(atom, Literal) else known[atom]


class Found(NamedTuple):
    """A fragment as it stands in one program."""

    fragment: Fragment
    sources: list[Var]
    eqns: Sequence[Eqn]

    def scope(self, name: str, why: str, at: Eqn | None = None) -> marks.Labels:
        """Returns the scope of a replacement at its last op, so that reports can place each."""
        steps = [eqn.source_info for eqn in self.eqns]
        return marks.labels(name, why, (at or self.eqns[-1]).source_info.name_stack, steps)

    def replaced(
        self,
        results: Sequence[Var],
        scope: marks.Labels,
        run: Callable[..., Sequence[Any]],
        stores: np.dtype | None = None,
    ) -> Eqn:
        """Returns the equation that computes `results` as `run` of the sources' arrays."""

        def bind(operands: list[Value]) -> list[Value]:
            with in_rewrite(scope, marks.REPLACED):
                arrays = run(*(value.read(value.stored_dtype) for value in operands))
            return [Value(x, var.aval) for x, var in zip(arrays, results, strict=True)]

        how = Replacement(bind, self.fragment.operand_dtypes, stores)
        return replacement(self.eqns[-1], self.sources, results, how)


def may_hold(eqn: Eqn) -> bool:
    """Returns whether a fragment can take in an op that is neither a matmul nor costly."""
    passes = safety.has(eqn, safety.LABEL | safety.ARGMAX) and len(eqn.invars) == 1
    return is_cheap(eqn) or ((passes or summaries.only_scales(eqn)) and not site_of(eqn).handled)


def cut(program: Program, eqns: Sequence[Eqn], results: Sequence[Var]) -> Found:
    """Returns the fragment of some equations, which must be in order."""
    sources: dict[Var, int] = {}
    made: dict[Var, tuple[int, int]] = {}

    def locate(atom: Atom) -> Any:
        if isinstance(atom, Literal):
            scalar = atom.val
        elif atom in made:
            return made[atom]
        elif (scalar := _jax.known_scalar(program.constants.get(atom))) is None:
            return sources.setdefault(atom, len(sources))
        return _Scalar(np.asarray(scalar).astype(atom.aval.dtype).tobytes(), atom.aval)

    nodes = []
    for number, eqn in enumerate(eqns):
        what = eqn.primitive, eqn.source_info.rule or tuple(eqn.params.items()), eqn.ctx
        avals = tuple(var.aval for var in eqn.outvars)
        nodes.append(_Node(what, _shared(eqn), tuple(map(locate, eqn.invars)), avals))
        made.update((var, (number, i)) for i, var in enumerate(eqn.outvars))
    inputs = tuple(Input(var.aval, program.past(var)) for var in sources)
    ends, ops = tuple(made[var] for var in results), list(map(_jax.emptied, eqns))
    return Found(Fragment(inputs, tuple(nodes), ends, ops, program.caster), list(sources), eqns)


def position(eqn: Eqn) -> int:
    """Returns which of the equations that a fragment was cut from one of its ops stands for."""
    return int(eqn.source_info.name_stack.stack[0].name)


def _shared(eqn: Eqn) -> Site:
    """Returns an op's site without its path, unless a format or a report may read that."""
    site = site_of(eqn)
    if not site.path or (
        safety.kind_of(eqn) == safety.MATMUL
        and (site.policy.compute not in NAMES.values() or site.region.report)
    ):
        return site
    return site._replace(path=())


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
