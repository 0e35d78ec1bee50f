"""Replaces each chain of cheap ops by one that the backward pass computes again.

A chain is a graph of cheap ops, such as a GELU, a norm or a softmax. Its sources are the values
that it starts from, mostly 16-bit matmul results. It ends in a matmul's operand, or in a value
that is cheaper to save than its sources are.

What an op selects from, as a top-k does, is in no chain: it is computed once, as written, so that
a comparison with what was selected meets the same numbers.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autoprec import _jax
from autoprec._cast.region import Site
from autoprec._facts import summaries
from autoprec._jax import Atom, Eqn, Var, dtype_of, size_of
from autoprec._passes import fragments
from autoprec._passes.program import Program, is_cheap, replacement_p, site_of
from autoprec._passes.recompute import narrowing, plans, rebuilding
from autoprec._passes.recompute.keeping import SHRINKS
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, F32, FP16, NARROW

# A chain takes time to trace in proportion to its length, so these keep tracing linear.
_MAX_DEPTH = 96
_MAX_SOURCES = 24
_MAX_COPIES = 2


def recompute(program: Program) -> Program:
    """Returns the program with its chains replaced, and with 16-bit activations if it has them."""
    chains = _Chains(program)
    for eqn in program.eqns:
        chains.add(eqn)
    if program.held is None:  # What leaves a block is not known to be differentiated.
        chains.end(program.outputs, program.site)
    eqns = (chains.replaced.get(eqn, eqn) for eqn in chains.eqns)
    return program.with_eqns(list(filter(None, eqns)), chains.originals)


class _Link(NamedTuple):
    """A value's place in its chain.

    Attributes:
        sources: The values that the chain starts from.
        extent: The size of the largest value that the chain computes or reduces.
        depth: The length of the longest path from a source.
        saves: Whether autodiff would save anything for the chain.
        extremes: Whether it takes a maximum or a minimum, which equals one of its values.
    """

    sources: frozenset[Var]
    extent: int
    depth: int
    saves: bool
    extremes: bool


class _Chains:
    """One sweep over a program.

    Attributes:
        eqns: The equations so far, with a chain before each matmul that reads one.
        replaced: What stands in place of some of them.
        originals: The value that each chain's new result is a copy of.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.eqns: list[Eqn] = []
        self.replaced: dict[Eqn, Eqn | None] = {}
        self.originals: dict[Var, Var] = {}
        self._links: dict[Var, _Link] = {}
        self._narrow: set[Var] = set()  # Computed in 16 bits, whatever their declared type.
        self._uses: collections.Counter[Var] = collections.Counter()
        self._operands: dict[Var, dict[Any, Var]] = collections.defaultdict(dict)
        self._uncast: dict[Var, Eqn] = {}  # The chain that gives a value before its matmul's cast.

    def add(self, eqn: Eqn) -> None:
        site, program = site_of(eqn), self._program
        if is_cheap(eqn):
            if not self._add_residual(eqn, site):
                self.eqns.append(eqn)
                self._extend(eqn, site)
            return
        dtypes = program.operand_dtypes(eqn)
        others = [x for i, x in enumerate(eqn.invars) if i >= len(dtypes) or dtypes[i] is None]
        unknown = safety.lookup(eqn.primitive.name) is safety.UNLISTED and not dtypes
        if site.handled or unknown or summaries.traits_of(eqn) & safety.SELECTS:
            self._save(others)
        self.end(others, site)
        if dtypes:
            read = [
                x if t is None else self._operand(x, site, t)
                for x, t in zip(eqn.invars, dtypes, strict=False)
            ]
            stores = result_dtype(program, eqn)
            eqn = eqn.replace([*read, *eqn.invars[len(read) :]])
            if eqn.primitive is not replacement_p and site.activation_dtype in NARROW:
                eqn = rebuilding.matmul_of_chains(program.caster, eqn)
            self._narrow.update(eqn.outvars if stores in NARROW else ())
        self.eqns.append(eqn)

    def end(self, atoms: Sequence[Atom], site: Site) -> None:
        """Makes sources of some values, each from a chain that is cheap to differentiate."""
        for var in _jax.variables(atoms):
            link = self._links.get(var)
            if link and (dtype_of(var.aval) not in CASTABLE or link.extremes):
                self._save([var])
            elif link and link.saves and recomputes(site):
                maker = self._program.makers[var]
                found = self._cut(maker.outvars)
                self.replaced[maker] = plans.chain(found, maker.outvars, None, F32, recompute=True)
                for result in maker.outvars:
                    self._links.pop(result, None)
                self._count(found)

    def _extend(self, eqn: Eqn, site: Site) -> None:
        """Makes a cheap op part of its operands' chains."""
        operands, size = _jax.variables(eqn.invars), max(size_of(x.aval) for x in eqn.outvars)
        tracked = _is_free(site) or site.activation_dtype in NARROW
        if site.differentiated or not tracked:
            self.end(operands, self._program.site)
        if site.differentiated or not tracked or not self._belongs(eqn, size):
            return self._save(operands)
        for var in operands:  # A gain is as cheap to save as to compute again.
            link = self._links.get(var)
            small = link and link.sources and link.extent * SHRINKS <= size
            if small and not self._program.past(var).activation:
                self._save([var])
        links = [self._links[var] for var in operands if var in self._links]
        kind = safety.kind_of(eqn)
        read = [size_of(x.aval) for x in operands] if kind == safety.REDUCTION else []
        linear = kind in safety.LINEAR_KINDS or eqn.primitive.name == "reduce_sum"
        floats = any(dtype_of(x.aval) in CASTABLE for x in eqn.invars)
        link = _Link(
            self._sources(operands),
            max(size, *(x.extent for x in links), *read, 0),
            1 + max((x.depth for x in links), default=0),
            (floats and not linear) or any(x.saves for x in links),
            safety.has(eqn, safety.EXTREME)
            or (not _rounds(eqn) and any(x.extremes for x in links)),
        )
        self._links.update(dict.fromkeys(eqn.outvars, link))
        if self._should_end(eqn, link, size):
            self.end(eqn.outvars, site)
            for var in eqn.outvars:
                self._links.pop(var, None)

    def _save(self, atoms: Iterable[Atom]) -> None:
        """Leaves some values, and all behind them, as they are written. They become sources."""
        pending = _jax.variables(list(atoms))
        while pending:
            if self._links.pop(var := pending.pop(), None):
                pending += _jax.variables(self._program.makers[var].invars)

    def _operand(self, var: Atom, site: Site, dtype: np.dtype) -> Atom:
        """Returns the copy of a value for a consumer that reads it in `dtype`."""
        if not isinstance(var, Var):
            return var
        # `jet` would sum the series of a narrow op in 16 bits.
        narrows = dtype in NARROW and site.region.custom_rules
        narrow = site.activation_dtype if narrows else F32
        copies, key = self._operands[var], (dtype, narrow, recomputes(site))
        link = self._links.get(var)
        if key in copies or not link or dtype_of(var.aval) not in CASTABLE or site.differentiated:
            return copies.get(key, var)
        again = recomputes(site) and link.saves
        if again or narrow != F32:
            found = self._cut([var])
            narrowed = narrow != F32 and narrowing.narrowable(found)
            if again or narrowed:
                results = Var(var.aval), Var(var.aval)
                copies[key] = results[1]
                self.eqns.append(plans.chain(found, results, dtype, narrow, recompute=again))
                self.originals.update(dict.fromkeys(results, var))
                if not narrowed and len(found.written.eqns[-1].outvars) == 1:
                    self._uncast[var] = self.eqns[-1]
                if again:
                    self._count(found)
                else:
                    self._uses.update(x for eqn in found.written.eqns for x in eqn.outvars)
        return copies.get(key, var)

    def _add_residual(self, eqn: Eqn, site: Site) -> bool:
        """Prepares the addends of a residual sum. With 16-bit activations, adds it and says so."""
        if eqn.primitive.name != "add" or site.differentiated or not self._is_residual(eqn.invars):
            return False
        dtype, add = site.activation_dtype, safety.lookup("add", site.policy.ops)
        if (
            dtype in NARROW
            and add.rule == safety.ACTIVATION
            and eqn.outvars[0].aval.dtype in CASTABLE
        ):
            addends = [self._operand(var, site, dtype) for var in eqn.invars]
            self.eqns.append(
                narrowing.residual_sum(self._program.caster, eqn.replace(addends), dtype)
            )
            self._narrow.update(eqn.outvars)
            return True
        # Otherwise a block's input would be differentiated twice, once for the block and once for
        # the skip connection. A sum saves nothing, so starting it from float32 costs no memory.
        for var in eqn.invars:
            if var in self._uncast and var in self._links:
                del self._links[var]
                chain = self._uncast[var]
                self.replaced[chain] = None
                self.replaced[self._program.makers[var]] = chain.replace(
                    outvars=[var, chain.outvars[1]]
                )
        return False

    def _cut(self, results: Sequence[Var]) -> fragments.Fragment:
        eqns = self._program.behind(results, self._links.__contains__)
        return fragments.cut(self._program, eqns, results)

    def _count(self, found: fragments.Fragment) -> None:
        inside = [var for eqn in found.written.eqns for var in eqn.outvars if var in self._links]
        self._uses.update(inside)
        self._save([v for v in inside if self._uses[v] > _MAX_COPIES and self._links[v].sources])

    def _bytes(self, var: Var) -> int:
        """Returns about how many bytes an element of a source takes."""
        dtype = dtype_of(var.aval)
        return (
            2 if var in self._narrow else 4 if dtype in CASTABLE else getattr(dtype, "itemsize", 4)
        )

    def _belongs(self, eqn: Eqn, size: int) -> bool:
        operands, past = _jax.variables(eqn.invars), self._program.past(eqn.outvars[0])
        linked = any(var in self._links for var in operands)
        if safety.kind_of(eqn) == safety.MOVE and operands and not linked:
            whole = operands[0]
            if self._bytes(whole) == 4 and size < size_of(whole.aval) and len(eqn.outvars) == 1:
                return False  # A slice counts as a source of its own, so a recurrence ends.
        dtypes = [dtype_of(x.aval) for x in eqn.outvars]
        if not all(x in CASTABLE or getattr(x, "kind", "") in ("b", "i") for x in dtypes):
            return False
        if any(dtype_of(x.aval) in CASTABLE for x in eqn.invars):
            # A mask that owes nothing to the model, such as dropout's, is smaller than its noise.
            return past.activation or dtypes[0] in CASTABLE
        return linked or dtypes[0] in CASTABLE or all(size_of(x.aval) < size for x in eqn.invars)

    def _should_end(self, eqn: Eqn, link: _Link, size: int) -> bool:
        """Returns whether saving an op's result is cheaper than saving what it is made from."""
        if link.depth >= _MAX_DEPTH or len(link.sources) > _MAX_SOURCES:
            return True
        if eqn.outvars[0].aval.dtype not in CASTABLE or not _rounds(eqn):
            return False  # It may equal an operand, which a later op could test for.
        if size == 1 < link.extent:
            return True  # A loss: no matmul will ever consume it.
        heavy = _full_size(link.sources, link.extent)
        if len(heavy) > 1 and sum(map(self._bytes, heavy)) > F32.itemsize:
            return True
        # A residual stream's later sums end anyway. If its first do too, all layers share a trace.
        stream = eqn.primitive.name == "add" and not link.saves
        return (
            stream
            and site_of(eqn).activation_dtype == F32
            and any(
                self._uses[var] and var in self._links and self._links[var].extent == size
                for var in _jax.variables(eqn.invars)
            )
        )

    def _is_residual(self, addends: Sequence[Atom]) -> bool:
        """Returns whether these are separate activations, one of them a layer's output."""
        size, past = size_of(addends[0].aval), self._program.past

        def unread(var: Var) -> bool:
            link = self._links.get(var)
            return bool(link and link.saves) and var not in self._operands

        return (
            size > 1
            and all(past(var).activation and size_of(var.aval) == size for var in addends)
            and not all(map(unread, addends))
            and sum(past(var).activation for var in _full_size(self._sources(addends), size)) > 1
        )

    def _sources(self, variables: Iterable[Var]) -> frozenset[Var]:
        links = self._links
        return frozenset().union(*(links[v].sources if v in links else (v,) for v in variables))


def result_dtype(program: Program, eqn: Eqn) -> np.dtype | None:
    """Returns the dtype in which a matmul's result is computed, unless that is left wide."""
    if eqn.primitive is replacement_p:
        return eqn.params["how"].stores
    matmul, format, _ = program.matmul(eqn)
    wide = matmul.wide_result or (format and format.operand_dtype == FP16 and matmul.is_batched)
    return None if wide or not format else format.operand_dtype


def _is_free(site: Site) -> bool:
    """Returns whether nothing else decides what the backward pass saves."""
    return site.is_plain and not site.checkpointed and site.policy.recompute


def recomputes(site: Site) -> bool:
    """Returns whether a consumer's chains are computed again, even through a float32 module."""
    return _is_free(site) and site.policy.compute != "f32"


def _rounds(eqn: Eqn) -> bool:
    return eqn.primitive.name in ("add", "sub", "mul", "div", "reduce_sum")


def _full_size(sources: Iterable[Var], extent: int) -> list[Var]:
    return [source for source in sources if size_of(source.aval) >= extent > 1]
