"""Follows the axes of one array through a flat jaxpr, and runs the jaxpr on a block of them.

    flow = follow(jaxpr, logits)
    rows = flow.layouts[logits][0][0]
    assert flow.keeps_apart(rows)
    plan = Plan(jaxpr, [(out, flow.layouts[out])], {rows}, flow.layouts)
    sources = plan.prepare(arrays, bind)  # Once.
    block = {rows: Span(start, 256)}
    [piece] = plan.run(plan.take(sources, block), block, bind)

`layouts.put` writes a piece, or a piece's gradient, back into its whole.
"""

import collections
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax

from autoprec import _jax
from autoprec._facts import links
from autoprec._facts.layouts import (
    Axis,
    Block,
    Layout,
    axes_of,
    divided,
    named,
    only,
    reshaped,
    shape_of,
    take,
    unnamed,
)
from autoprec._jax import AnyJaxpr, Array, Atom, Aval, Eqn, Literal, Var, is_inexact

# `bind(eqn, *arrays, **changed_params)` gives the list of an op's results.
Bind: TypeAlias = Callable[..., Any]
Wrap: TypeAlias = Callable[[Bind], Bind]

# The functions whose derivative rules are being looked into.
_checking = contextvars.ContextVar[tuple[str, ...]]("checking", default=())


def as_written(eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
    """The `Bind` that casts nothing."""
    return _jax.bind(eqn, arrays, **changed)


def _same(bind: Bind) -> Bind:
    return bind


def has_static_shapes(jaxpr: AnyJaxpr) -> bool:
    """Returns whether every size is known and above 0, as everything in this module needs."""
    atoms = (atom for eqn in jaxpr.eqns for atom in (*eqn.invars, *eqn.outvars))
    sizes = (size for atom in atoms for size in atom.aval.shape)
    return not any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes)


@dataclasses.dataclass
class Flow:
    """Where the axes of one array go.

    Attributes:
        layouts: The layout of that array, and of every value computed from it.
        reduced: For each axis, the reductions and dots over it.
        mixed: For each axis, the ops that combine its positions in some other way.
    """

    layouts: dict[Var, Layout]
    reduced: dict[Axis, list[Eqn]] = dataclasses.field(default_factory=dict)
    mixed: dict[Axis, list[Eqn]] = dataclasses.field(default_factory=dict)

    def mix(self, axes: Collection[Axis], eqn: Eqn) -> None:
        for axis in axes:
            self.mixed.setdefault(axis, []).append(eqn)

    def keeps_apart(self, axis: Axis) -> bool:
        """Returns whether each position along `axis` is a problem of its own."""
        return axis not in self.reduced and axis not in self.mixed


def follow(jaxpr: AnyJaxpr, seed: Any, layout: Layout | None = None) -> Flow:
    """Returns where the axes of `seed` go.

    Each dimension starts as one axis, or as `layout` says, and is split further if a reshape
    splits it. So read the axes from `flow.layouts[seed]`.
    """
    layout = named(seed.aval.shape) if layout is None else layout
    while True:
        flow = Flow({seed: layout})
        try:
            _forward(jaxpr, flow, may_split=True)
        except _SplitError as split:
            layout = divided(layout, *split.args)
        else:
            return flow


class _SplitError(Exception):
    """An axis has to be split, at a minor size."""


def _forward(closed: AnyJaxpr, flow: Flow, *, may_split: bool) -> None:
    for eqn in _jax.split_closed(closed)[0].eqns:
        operands = [flow.layouts.get(x) if isinstance(x, Var) else None for x in eqn.invars]
        if all(layout is None for layout in operands):
            continue
        if eqn.primitive.name in _jax.CUSTOM_RULES:
            results = _through_call(eqn, operands, flow, may_split=may_split)
        elif _is_reshape(eqn):
            results = [_through_reshape(eqn, operands[0] or (), flow, may_split=may_split)]
        else:
            results = _through_links(eqn, operands, flow)
        flow.layouts.update(zip(eqn.outvars, results, strict=True))


def _is_reshape(eqn: Eqn) -> bool:
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None


def _through_reshape(eqn: Eqn, layout: Layout, flow: Flow, *, may_split: bool) -> Layout:
    while True:
        result: Any = reshaped(layout, eqn.params["new_sizes"])
        if not result or not isinstance(result[0], Axis):
            return result
        if result[1] and may_split:
            raise _SplitError(*result)
        flow.mix([result[0]], eqn)
        layout = only(layout, set(axes_of(layout)) - {result[0]})


def _through_links(eqn: Eqn, operands: Sequence[Layout | None], flow: Flow) -> list[Layout]:
    arriving: dict[int | None, set[tuple[Axis, ...]]] = collections.defaultdict(set)
    for layout, targets in zip(operands, links.links(eqn).operands, strict=True):
        for dim, target in zip(layout or (), targets, strict=False):
            if axes_of([dim]):
                arriving[target].add(dim)
    counts = collections.Counter(axis for dims in arriving.values() for axis in axes_of(dims))
    kept = {}
    for target, dims in arriving.items():
        axes = axes_of(dims)
        if target is None or len(dims) > 1 or any(counts[axis] > 1 for axis in axes):
            flow.mix(axes, eqn)
        elif target < 0:
            for axis in axes:
                flow.reduced.setdefault(axis, []).append(eqn)
        else:
            [kept[target]] = dims
    wholes = (unnamed(var.aval.shape) for var in eqn.outvars)
    return [tuple(kept.get(i, dim) for i, dim in enumerate(whole)) for whole in wholes]


def _through_call(
    eqn: Eqn, operands: Sequence[Layout | None], flow: Flow, *, may_split: bool
) -> list[Layout]:
    body = _jax.split_closed(_jax.inlined(eqn.params["call_jaxpr"]))[0]
    inner = Flow(_seeds(body, operands))
    _forward(body, inner, may_split=may_split)
    results = [
        inner.layouts[x] if isinstance(x, Var) and x in inner.layouts else unnamed(x.aval.shape)
        for x in body.outvars
    ]
    axes = {axis for layout in operands for axis in axes_of(layout or ())}
    # What it reduces may be broadcast again, as in a softmax, so its results do not show it.
    lost = {*_custom(eqn, operands, results, axes).lost, *inner.reduced, *inner.mixed}
    flow.mix(lost, eqn)
    return results


def _seeds(jaxpr: AnyJaxpr, layouts: Sequence[Layout | None]) -> dict[Var, Layout]:
    return {var: x for var, x in zip(jaxpr.invars, layouts, strict=True) if x is not None}


class _Step(NamedTuple):
    eqn: Eqn
    operands: Sequence[Layout]
    results: Sequence[Layout]
    call: "_CustomJvp | None" = None


class Plan:
    """How to compute one block of some values, from blocks of others.

    A value that no block changes, or that its op can only compute whole, is a source: it is
    computed once, before any block. Blocks are therefore right along any axis that is not reduced.
    A reduction over a cut axis covers the block alone.

    Attributes:
        wanted: The values that it computes, each with its layout.
        steps: The ops that run on each block, with the layouts of their operands and results.
        sources: The values that blocks are taken from. One may appear with several layouts.
        counted: The cut axes along which an iota counts, or a literal array runs.
    """

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        wanted: Sequence[tuple[Any, Layout]],
        cut: Collection[Axis],
        layouts: Mapping[Var, Layout] | None = None,
    ) -> None:
        """Plans for `wanted` variables, each with a layout, given any `layouts` from `follow`."""
        self._jaxpr, self._consts = _jax.split_closed(jaxpr)
        self._cut, self._layouts = frozenset(cut), layouts or {}
        self.wanted = [(atom, only(layout, cut)) for atom, layout in wanted]
        self.steps: list[_Step] = []
        self.sources: list[tuple[Var, Layout]] = []
        self.counted: set[Axis] = set()
        demands: dict[Var, dict[Layout, None]] = collections.defaultdict(dict)

        def ask(pairs: Any) -> None:
            for atom, layout in pairs:
                if isinstance(atom, Var):
                    demands[atom][layout] = None
                else:
                    self.counted.update(axes_of(layout))

        ask(self.wanted)
        for eqn in reversed(self._jaxpr.eqns):
            done: set[tuple[Var, Layout]] = set()
            for var, layout in [(v, x) for v in eqn.outvars for x in demands.pop(v, ())]:
                if (var, layout) in done:
                    continue
                varies = axes_of(layout) or var in self._layouts
                if varies and (step := self._step(eqn, layout)):
                    self.steps.append(step)
                    done.update(zip(eqn.outvars, step.results, strict=True))
                    ask(zip(eqn.invars, step.operands, strict=True))
                else:
                    self.sources.append((var, layout))
        self.steps.reverse()
        self.sources += [(var, layout) for var, wants in demands.items() for layout in wants]

    @property
    def varying(self) -> set[Axis]:
        """The cut axes along which the wanted values may differ, as opposed to repeat."""
        return self.counted.union(*(axes_of(layout) for _, layout in self.sources))

    def prepare(self, arrays: Sequence[Array], bind: Bind = as_written) -> list[Any]:
        """Returns the sources, given the jaxpr's inputs."""
        jaxpr, wanted = self._jaxpr, [var for var, _ in self.sources]
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*self._consts, *arrays), strict=True))
        for eqn in _jax.needed(jaxpr.eqns, wanted):
            operands = (x.val if isinstance(x, Literal) else env[x] for x in eqn.invars)
            env.update(zip(eqn.outvars, bind(eqn, *operands), strict=True))
        return [env[var] for var in wanted]

    def take(self, sources: Sequence[Any], block: Block) -> list[Any]:
        """Returns one block of each source."""
        pairs = zip(sources, self.sources, strict=True)
        return [take(array, layout, block) for array, (_, layout) in pairs]

    def run(
        self, pieces: Sequence[Any], block: Block, bind: Bind = as_written, wrap: Wrap = _same
    ) -> list[Any]:
        """Returns one block of each wanted value, given that block of each source.

        `wrap` changes `bind`, and also how ops are bound inside custom derivatives.
        """
        bind = wrap(bind)
        env = dict(zip(self.sources, pieces, strict=True))

        def read(atom: Atom, layout: Layout) -> Any:
            return take(atom.val, layout, block) if isinstance(atom, Literal) else env[atom, layout]

        for step in self.steps:
            arrays = list(map(read, step.eqn.invars, step.operands))
            results = _run_step(step, arrays, block, bind, wrap)
            env.update(zip(zip(step.eqn.outvars, step.results, strict=True), results, strict=True))
        return [read(*pair) for pair in self.wanted]

    def __call__(self, arrays: Sequence[Array], block: Block, bind: Bind = as_written) -> list[Any]:
        """Returns one block of each wanted value, given the jaxpr's inputs."""
        return self.run(self.take(self.prepare(arrays, bind), block), block, bind)

    def _step(self, eqn: Eqn, layout: Layout) -> _Step | None:
        """Returns how an op makes a block of a result with this layout, or None if it cannot."""
        cut: dict[Any, Any] = {i: dim for i, dim in enumerate(layout) if axes_of([dim])}
        wholes = [unnamed(var.aval.shape) for var in eqn.outvars]
        results = [tuple(cut.get(i, dim) for i, dim in enumerate(whole)) for whole in wholes]
        if any(shape_of(x, {}) != v.aval.shape for x, v in zip(results, eqn.outvars, strict=True)):
            return None
        known = [self._layouts.get(x) if isinstance(x, Var) else None for x in eqn.invars]
        if eqn.primitive.name in _jax.CUSTOM_RULES:
            call = _custom(eqn, known, results, self._cut)
            return None if call.lost else _Step(eqn, call.operands, results, call)
        if _is_reshape(eqn):
            operand: Any = reshaped(layout, eqn.invars[0].aval.shape)
            blocked = operand and isinstance(operand[0], Axis)
            return None if blocked else _Step(eqn, [operand], results)
        targets, fresh = links.links(eqn)
        if not cut.keys() <= {*fresh, *(target for row in targets for target in row)}:
            return None
        if eqn.primitive.name == "iota":
            self.counted.update(axes_of([layout[eqn.params["dimension"]]]))
        for source, row in zip(known, targets, strict=True):
            for dim, target in zip(only(source or (), self._cut), row, strict=False):
                if target is not None and target < 0 and axes_of([dim]):
                    cut[target] = dim
        operands = [
            tuple(map(cut.get, row, unnamed(atom.aval.shape)))
            for atom, row in zip(eqn.invars, targets, strict=True)
        ]
        return _Step(eqn, operands, results)


def _run_step(step: _Step, arrays: Sequence[Array], block: Block, bind: Bind, wrap: Wrap) -> Any:
    eqn, shape = step.eqn, shape_of(step.results[0], block)
    shapes = [shape_of(layout, block) for layout in step.operands]
    before = [atom.aval.shape for atom in (*eqn.invars, eqn.outvars[0])]
    if [*shapes, shape] == before:
        return bind(eqn, *arrays)
    if step.call:
        return bind(eqn, *arrays, **step.call.params(block, wrap))
    changed = links.resized(eqn, shapes[0] if shapes else (), shape)
    if eqn.primitive.name != "iota":
        return bind(eqn, *arrays, **changed)
    dim, dtype = eqn.params["dimension"], eqn.params["dtype"]
    positions = take(lax.iota(dtype, eqn.params["shape"][dim]), (step.results[0][dim],), block)
    return [lax.broadcast_in_dim(positions, shape, (dim,), out_sharding=changed.get("sharding"))]


class _CustomJvp:
    """A `custom_jvp_call` on a block: both its function and its rule are cut.

    Attributes:
        operands: The layout in which it needs each operand.
        lost: The axes along which it cannot be cut.
    """

    def __init__(
        self,
        eqn: Eqn,
        known: Sequence[Layout | None],
        results: Sequence[Layout],
        cut: Collection[Axis],
    ) -> None:
        self._eqn, self._known, self._results, self._cut = eqn, known, results, cut
        self.lost: set[Axis] = set()
        self._reduced: set[Axis] | None = None  # By the function. Its rule may reduce no others.
        body = _jax.inlined(eqn.params["call_jaxpr"])
        self._body, self.operands = self._plan(body, known, results, [None] * len(known))
        self._check_rule()

    def _check_rule(self) -> None:
        eqn = self._eqn
        # JAX's own rules mix no more than their functions do. A rule usually calls its function.
        name = _jax.split_closed(eqn.params["call_jaxpr"])[0].debug_info.func_src_info
        if not _jax.is_library(eqn.params["call_jaxpr"]) and name not in _checking.get():
            floats = (is_inexact(x.aval) for x in eqn.invars)
            token = _checking.set((*_checking.get(), name))
            try:
                self._rule([i for i, x in enumerate(floats) if x and i >= eqn.params["num_consts"]])
            finally:
                _checking.reset(token)

    def _plan(
        self,
        closed: AnyJaxpr,
        known: Sequence[Any],
        results: Sequence[Layout],
        given: Sequence[Any],
    ) -> tuple[Plan, list[Layout]]:
        """Returns a plan that reads each input in one layout, the `given` one if any, and those."""
        jaxpr = _jax.split_closed(closed)[0]
        flow = Flow(_seeds(jaxpr, known))
        _forward(jaxpr, flow, may_split=False)
        plan = Plan(closed, list(zip(jaxpr.outvars, results, strict=True)), self._cut, flow.layouts)
        reads = {v: [] if x is None else [x] for v, x in zip(jaxpr.invars, given, strict=True)}
        for var, layout in plan.sources:
            if var in reads:
                reads[var].append(layout)
            else:
                self.lost.update(axes_of(layout))
        for eqn in _jax.needed(jaxpr.eqns, [var for var, _ in plan.sources]):
            for var in reads.keys() & _jax.variables(eqn.invars):
                reads[var].append(unnamed(var.aval.shape))
        for var, layouts in reads.items():
            layouts[:] = layouts or [
                only(flow.layouts.get(var, unnamed(var.aval.shape)), self._cut)
            ]
            for axis in {axis for layout in layouts for axis in axes_of(layout)}:
                if len({only(layout, {axis}) for layout in layouts}) > 1:
                    self.lost.add(axis)
        # A rule is traced later, so it cannot hold a block's offset.
        if self._reduced is None:
            self._reduced = set(flow.reduced)
        mixed = flow.mixed.keys() | (flow.reduced.keys() - self._reduced)
        self.lost.update(plan.counted, mixed.intersection(self._cut))
        return plan, [layouts[0] for layouts in reads.values()]

    def _rule(self, moving: Sequence[int]) -> Plan:
        """Returns the plan from the operands and some tangents to the results and theirs."""
        count = len(self._eqn.invars)

        def rule(*args: Any) -> list[Any]:
            dots = dict(zip(moving, args[count:], strict=True))
            out, tangents = _jax.pushed(lambda *xs: _jax.bind(self._eqn, xs), args[:count], dots)
            return [*out, *filter(is_inexact, tangents)]

        order = [*range(count), *moving]
        traced = _jax.trace(rule, [self._eqn.invars[i].aval for i in order])
        closed = _jax.inlined(traced, lambda eqn: _jax.jit_body(eqn) or _jax.as_classic(eqn))
        pairs = zip(self._results, self._eqn.outvars, strict=True)
        inexact = [x for x, var in pairs if is_inexact(var.aval)]
        known, given = ([layouts[i] for i in order] for layouts in (self._known, self.operands))
        return self._plan(closed, known, [*self._results, *inexact], given)[0]

    def params(self, block: Block, wrap: Wrap) -> dict[str, Any]:
        """Returns the parameters of this call on blocks of one size."""
        block = {axis: span._replace(start=0) for axis, span in block.items()}

        def run(plan: Plan, args: Sequence[Any]) -> list[Any]:
            return plan.run(plan.prepare(args), block, wrap=wrap)

        def jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
            dots = _jax.nonzero(tangents)
            results = run(self._rule(list(dots)), [*primals, *dots.values()])
            assert not self.lost
            out, rest = results[: len(self._results)], iter(results[len(self._results) :])
            return out, [next(rest) if is_inexact(x) else _jax.no_tangent(x) for x in out]

        # The jit keeps any constants of the function from becoming operands.
        call = jax.custom_jvp(jax.jit(lambda *args: run(self._body, args)))
        call.defjvp(jvp, symbolic_zeros=True)
        pairs = zip(self._eqn.invars, self.operands, strict=True)
        avals = [block_aval(atom.aval, layout, block) for atom, layout in pairs]
        eqn = _jax.trace(call, avals).eqns[-1]
        return (classic.eqns[-1] if (classic := _jax.as_classic(eqn)) else eqn).params


class _CustomVjp(_CustomJvp):
    """A `custom_vjp_call` on a block. Its backward pass runs both of its rules on that block."""

    def _check_rule(self) -> None:
        eqn, self._moving = self._eqn, _jax.float_operands(self._eqn)
        seeds = [
            x for x, var in zip(self._results, eqn.outvars, strict=True) if is_inexact(var.aval)
        ]
        wanted = [self.operands[i] for i in self._moving]
        present = {axis for layout in self._results for axis in axes_of(layout)}
        # What a rule gives an operand that all rows share need not be a sum over them.
        self.lost.update(*(present.difference(axes_of(layout)) for layout in wanted))
        if (rule := _jax.reverse_rule(eqn)) is None:
            self.lost.update(self._cut)
        else:
            known, given = [*self._known, *seeds], [*self.operands, *seeds]
            self._backward = self._plan(rule, known, wanted, given)[0]

    def params(self, block: Block, wrap: Wrap) -> dict[str, Any]:
        block = {axis: span._replace(start=0) for axis, span in block.items()}

        def run(plan: Plan, args: Sequence[Any]) -> list[Any]:
            return plan.run(plan.prepare(args), block, wrap=wrap)

        def backward(args: Any, cotangents: Any) -> tuple[Any, ...]:
            seeds = [
                x
                for x, var in zip(cotangents, self._eqn.outvars, strict=True)
                if is_inexact(var.aval)
            ]
            grads = dict(zip(self._moving, run(self._backward, [*args, *seeds]), strict=True))
            return tuple(map(grads.get, range(len(args))))

        function = jax.jit(lambda *args: run(self._body, args))
        call = jax.custom_vjp(function)
        call.defvjp(lambda *args: (function(*args), args), backward)
        pairs = zip(self._eqn.invars, self.operands, strict=True)
        avals = [block_aval(atom.aval, layout, block) for atom, layout in pairs]
        return _jax.trace(call, avals).eqns[-1].params


def _custom(eqn: Eqn, *layouts: Any) -> _CustomJvp:
    return (_CustomJvp if eqn.primitive.name == _jax.CUSTOM_JVP else _CustomVjp)(eqn, *layouts)


def block_aval(aval: Aval, layout: Layout, block: Block) -> Any:
    """Returns the type of one block of an array."""
    shape = shape_of(layout, block)
    return aval.update(shape=shape, sharding=links.fitted(aval.sharding, shape))
