"""Which axes of the scores are queries, keys, heads and batches, however they were spelled."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._facts import axes, layouts, links
from autoprec._facts.layouts import Axis, Block, Layout, Span, axes_of
from autoprec._jax import AnyJaxpr, Array, Atom, Eqn, Literal, Var

_LONG = 128


class Roles:
    """A jaxpr that goes from one dot, the scores, to another that mixes the values.

    Attributes:
        jaxpr: The program, with its constants. Its one result is the attention's.
        bind: Runs one of its ops.
        first: The dot of queries and keys.
        second: The dot of weights and values.
        flow: Where the axes of the scores go.
        axes: The axes of the scores.
        keys: Those that come from the keys and are summed by the second dot.
        rows: Those that come from the queries and share their values, such as a group of heads.
        queries: The last long one of those that no op mixes, if there is one.
        others: The axes that are neither keys nor queries.
    """

    def __init__(self, closed: AnyJaxpr, bind: axes.Bind) -> None:
        self.jaxpr, self.bind = closed, bind
        self.open = _jax.split_closed(closed)[0]
        self.makers = _jax.makers(self.open)
        self.first, self.second = (e for e in self.open.eqns if e.primitive.name == "dot_general")
        [scores], [self.result] = self.first.outvars, self.open.outvars
        self.flow = axes.follow(closed, scores, self._with_repeats_split(scores))
        self.layout = self.flow.layouts[scores]
        self.axes = axes_of(self.layout)
        self.weights_side = int(not self.derived(self.second.invars[0]))
        weights = self.flow.layouts.get(self.second.invars[self.weights_side], ())
        summed, shared = (
            axes_of(weights[dim] for dim in dims[self.weights_side])
            for dims in self.second.params["dimension_numbers"]
        )
        summed = summed or [axis for axis in self.axes if axis in self.flow.mixed]  # As by a sink.
        left, right = (set(axes_of(self._linked(self.first, side))) for side in (0, 1))
        own = [left - right, right - left]
        self.keys_side = int(own[0].isdisjoint(summed))
        self.keys = [axis for axis in summed if axis in own[self.keys_side]]
        self.rows = [a for a in self.axes if a in own[1 - self.keys_side] and a not in shared]
        apart = filter(self.flow.keeps_apart, reversed(self.rows))
        self.queries: Any = max(apart, key=lambda axis: min(axis.size, _LONG), default=None)
        self.others = [axis for axis in self.axes if axis not in (self.queries, *self.keys)]
        self._variable = _jax.downstream(self.open.eqns, self.open.invars)

    def derived(self, atom: Atom) -> bool:
        """Returns whether a value is computed from the scores."""
        return not isinstance(atom, Literal) and atom in self.flow.layouts

    def constant(self, atom: Atom) -> bool:
        """Returns whether a value depends on no input."""
        return isinstance(atom, Literal) or atom not in self._variable

    def inputs_of(self, atom: Atom) -> set[int]:
        """Returns the positions of the inputs that a value depends on."""
        eqns = _jax.needed(self.open.eqns, [atom])
        read = set(_jax.variables([atom, *(x for eqn in eqns for x in eqn.invars)]))
        return {i for i, var in enumerate(self.open.invars) if var in read}

    @functools.cached_property
    def operands(self) -> tuple["Side", ...]:
        """The queries, the keys and the values. Their features are axes past the scores'."""
        sides = [(self.first, 1 - self.keys_side), (self.first, self.keys_side)]
        sides.append((self.second, 1 - self.weights_side))
        return tuple(Side(self, e.invars[side], self._linked(e, side)) for e, side in sides)

    @functools.cached_property
    def operand_inputs(self) -> list[int | None]:
        """The position of the input that each of those is made of, unless it is a constant."""
        return [min(self.inputs_of(side.atom), default=None) for side in self.operands]

    @functools.cached_property
    def batch(self) -> list[Axis]:
        """The axes that a kernel takes as batch dimensions."""
        q, k, v = self.operands
        batch = [axis for axis in self.others if axis in k.varying | v.varying]
        # Any choice is right. This one usually needs no transpose.
        later = q.axes[q.axes.index(self.queries) :]
        return batch[:-1] if batch and (batch[-1].dim or batch[1:] or batch[-1] in later) else batch

    @functools.cached_property
    def heads(self) -> list[Axis]:
        """The remaining axes. Keys and values may differ along the first, and no other."""
        _, k, v = self.operands
        rest = (axis for axis in self.others if axis not in self.batch)
        return sorted(rest, key=lambda axis: axis not in k.varying | v.varying)

    @property
    def mixed_layout(self) -> Layout:
        """The layout of the second dot's result, with the values' features named."""
        layout = self.flow.layouts[self.second.outvars[0]]
        return tuple(
            dim if axes_of([dim]) else self._feature(i, sum(axis.size for axis in dim))
            for i, dim in enumerate(layout)
        )

    def _feature(self, index: int, size: int) -> tuple[Axis, ...]:
        return (Axis(len(self.layout) + abs(index), size),) if size > 1 else ()

    def _linked(self, dot: Eqn, side: int) -> Layout:
        """Returns the layout of an operand that is not derived from the scores."""
        rows = links.links(dot).operands
        known: dict[Any, Any] = dict(enumerate(self.layout))
        if dot is self.second:
            weights = self.flow.layouts[dot.invars[1 - side]]
            known = dict(zip(rows[1 - side], weights, strict=True))
        pairs: Any = zip(rows[side], dot.invars[side].aval.shape, strict=True)
        return tuple(known.get(target, self._feature(target, size)) for target, size in pairs)

    def _with_repeats_split(self, scores: Any) -> Layout:
        """Keys that were repeated for a group of heads split the heads into groups and members."""
        layout = layouts.named(scores.aval.shape)
        for var in self.first.invars:
            var = _jax.origin(self.makers, var, lambda eqn: eqn.invars)
            if isinstance(var, Literal):
                continue
            ops = _jax.assemble([var], [scores], self.open.eqns)
            before = axes.follow(ops, var).layouts[scores]
            for i in range(len(self.first.params["dimension_numbers"][1][0])):
                if len(before[i]) > 1 and before[i][-1].dim is None and len(layout[i]) == 1:
                    layout = layouts.divided(layout, layout[i][0], before[i][-1].size)
        return layout


def with_own_operands(jaxpr: AnyJaxpr) -> tuple[AnyJaxpr, list[int]]:
    """Returns an attention in which nothing else reads the inputs of its dots' three operands.

    Also returns the position of the old input that each new one stands for.
    """
    first, second = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general")
    derived, makers = _jax.downstream(jaxpr.eqns, first.outvars), _jax.makers(jaxpr)
    inputs, sources, eqns = [*jaxpr.invars], [*range(len(jaxpr.invars))], list[Eqn]()

    def own(atom: Atom) -> Atom:
        if isinstance(atom, Literal) or atom in derived:
            return atom
        copy = Var(atom.aval)
        if atom in makers:
            eqns.append(makers[atom].replace(list(map(own, makers[atom].invars)), [copy]))
        else:
            sources.append(jaxpr.invars.index(atom))
            inputs.append(copy)
        return copy

    for eqn in jaxpr.eqns:
        eqns.append(eqn.replace(list(map(own, eqn.invars))) if eqn in (first, second) else eqn)
    eqns = _jax.needed(eqns, jaxpr.outvars)
    read = {var for eqn in eqns for var in _jax.variables(eqn.invars)}
    kept = [i for i, var in enumerate(inputs) if var in read]
    return _jax.assemble([inputs[i] for i in kept], jaxpr.outvars, eqns), [sources[i] for i in kept]


class Examples(list[Array]):
    """Inputs that are made up, on one device, to see what a mask does with them."""


class Side:
    """A value that meets the scores, without its repeats.

    Attributes:
        axes: Its axes, in order.
        plan: How to compute a block of it.
        varying: Those along which it does not merely repeat.
    """

    def __init__(self, roles: Roles, atom: Atom, layout: Layout, jaxpr: AnyJaxpr = None) -> None:
        """A `jaxpr` of our own making may stand for the program's."""
        self.atom, self.axes = atom, axes_of(layout)
        self._bind = axes.as_written if jaxpr else roles.bind
        self._jaxpr = jaxpr or roles.jaxpr
        self._planned = functools.partial(axes.Plan, wanted=[(atom, layout)], cut=roles.axes)
        self.plan = self._planned(self._jaxpr)
        self.features = sorted(axis for axis in self.axes if axis not in roles.axes)
        self.varying = self.plan.varying.union(self.features)

    def __call__(
        self, xs: Sequence[Array] | None, order: Sequence[Axis], block: Block
    ) -> jax.Array:
        """Returns a block with one dimension for each axis in `order`, of size 1 if it repeats.

        Under `_jax.evaluate_now`, pass `Examples` as the inputs `xs`, or None for a constant.
        """
        plan = self.plan
        if xs is None or isinstance(xs, Examples):
            plan = self._planned(_jax.without_mesh(self._jaxpr))
            xs = xs or [None] * len(self._jaxpr.in_avals)
        block = {**block, **{a: Span(0, 1) for a in self.axes if a not in self.varying}}
        [array] = plan(xs, block, self._bind)
        held = [axis for axis in self.axes if axis in self.varying]
        array = jnp.reshape(array, [block.get(axis, axis).size for axis in held])
        array = array.transpose([held.index(axis) for axis in order if axis in held])
        return jnp.expand_dims(array, [i for i, axis in enumerate(order) if axis not in held])
