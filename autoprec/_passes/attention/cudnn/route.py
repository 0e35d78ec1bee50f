"""Sends each batch to cuDNN with its mask in the cheapest form that fits it.

Rows that see no key are filled in beside the kernel, or left to the program's own ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._jax import Array, Cudnn, Hardware, Some
from autoprec._passes.attention.band import Reach
from autoprec._passes.attention.batches import Batch, is_covered
from autoprec._passes.attention.blockwise import Blockwise
from autoprec._passes.attention.cudnn import calls, forms
from autoprec._passes.attention.cudnn.forms import Form
from autoprec._passes.attention.cudnn.launch import Arrays, Options
from autoprec._passes.attention.kernel import Kernel
from autoprec._passes.attention.masks import Masks
from autoprec._passes.attention.routes import Moving, Route, refusal

WIDEST = 256  # On Hopper. Other GPUs take heads of up to 128.
MOST_SEQUENCES = 64  # In a row. Each costs the kernel a float32 for every query and head.
# As a log-sum-exp, either gives a row no weights. The second marks one that takes its own ops.
_LEFT_OUT, _UNFIT = 2.0**100, 2.0**101


def route(kernel: Kernel, other: Route, *, insist: bool) -> Route:
    """Returns the route that takes cuDNN where it can, and else `other`."""

    def has_cudnn(target: Hardware, moving: Moving) -> bool:
        if (reason := obstacle(target, kernel, moving, insist=insist)) and insist:
            raise refusal(reason)
        return not reason

    def forward(moving: Moving, target: Hardware | None, *xs: Array) -> list[Array]:
        if target and has_cudnn(target, moving):
            return _Call(kernel, target, moving, xs).forward() + other.unsaved(moving)
        out, *saved = other.forward(moving, target, *xs)
        lse = jnp.zeros_like(kernel.unarrange(out)[..., 0].mT, jnp.float32)
        return [out, lse, *saved] if moving else [out]

    def backward(moving: Moving, target: Hardware, xs: Any, results: Any, cotangent: Array) -> Some:
        if has_cudnn(target, moving):
            return _Call(kernel, target, moving, xs).backward(results[0], results[1], cotangent)
        return other.backward(moving, target, xs, [results[0], *results[2:]], cotangent)

    return Route(other.plain, forward, backward)


def obstacle(target: Hardware, kernel: Kernel, moving: Moving, *, insist: bool) -> str:
    """Returns why cuDNN cannot run an attention there, or nothing."""
    if target.platform != "cuda":
        return f"the program is compiled for {target.platform}"
    if not target.takes_kernels:
        return "the program is being exported, or its mesh has axes of several kinds"
    if not (here := _jax.cudnn_here()).widest:
        return "it needs a GPU of the Ampere generation or later, and cuDNN but for 9.10.0 and .1"
    if kernel.width > here.widest:
        return f"this GPU takes heads of up to {here.widest} features"
    if kernel.softmax.capped is not None and not here.changes_scores:
        return "a soft cap needs Hopper or a B200, cuDNN 9.13, and a JAX later than 0.10"
    biases = kernel.masks.given(moving).biases
    if biases and kernel.softmax.capped is not None:
        return "it soft-caps its scores, and learns a bias"
    learned = any(kernel.roles.inputs_of(term.atom).intersection(moving) for term in biases)
    refused = learned and not here.bias_gradient and not insist
    return "this GPU has no deterministic gradient for a bias" * refused


def reach_of(kernel: Kernel, masks: Masks, here: Cudnn) -> Reach:
    """Returns what cuDNN's options can say of the masks."""
    if kernel.reach.right != 0:
        return Reach()
    alone = is_covered(kernel, masks, kernel.reach) and not masks.biases
    return kernel.reach if here.biased_window or alone else Reach(None, 0)


def most_sequences(kernel: Kernel, masks: Masks, here: Cudnn) -> int:
    """Returns how many sequences a row may hold. With offsets, a bias would be out of place."""
    if masks.biases or not here.offsets:
        return 1
    return max(min(MOST_SEQUENCES, kernel.lengths[0] // 4), 2) if masks.may_pack else 2


class _Call:
    """One batch on its way through the kernels."""

    def __init__(
        self, kernel: Kernel, target: Hardware, moving: Moving, xs: Sequence[Array]
    ) -> None:
        self._kernel, self._target, self._moving, self._xs = kernel, target, moving, xs
        here, masks = _jax.cudnn_here(), kernel.masks.given(moving)
        reach = reach_of(kernel, masks, here)
        self._batch = Batch(kernel, masks, reach, xs)
        if not self._batch.bare:
            self._batch.operands = _jax.row_major(self._batch.operands, self._target.unsharded)
        self._forms = [Form(reach, {})]
        if not self._batch.covered:
            self._forms = [*self._small_forms(reach, here), Form(reach, None)]
        self._way: Any = len(self._forms) - 1
        for i in reversed(range(self._way)):
            self._way = jnp.where(_jax.everywhere(self._forms[i].fits), i, self._way)

    def forward(self) -> list[Array]:
        """Returns the result, and in training each row's log-sum-exp, or one of the two marks."""
        kernel, batch, xs = self._kernel, self._batch, self._xs

        def run(form: Form) -> list[Array]:
            arrays, training = self._arrays(form, batch.operands, xs), bool(self._moving)
            out, *lse = calls.forward(*self._fixed(form), arrays, training=training)
            return [out, *(x + arrays.get("shift", 0) for x in lse)]

        if batch.bare:
            out, *lse = run(self._forms[0])
            return [kernel.finish(out), *lse]
        by_array = bool(batch.masks.biases or not self._forms[1:])
        unfit = batch.unfit(by_array or self._way == len(self._forms) - 1)

        def patched() -> list[Array]:
            out, *lse = self._switch(self._way, run)
            own = kernel.unarrange(self._blocks(unfit).forward(*xs)[0])
            return [jnp.where(_spread(unfit), own, out), *lse]

        out, *lse = self._switch(self._index(unfit), run, patched)
        if batch.masks.hiding and kernel.softmax.dead:
            out = jnp.where(_spread(batch.flat & ~unfit), kernel.dead_rows(batch.operands[2]), out)
        lse = [jnp.where(unfit, _UNFIT, jnp.where(batch.rows.ordinary, x, _LEFT_OUT)) for x in lse]
        return [kernel.finish(_jax.row_major(out, self._target.unsharded)), *lse]

    def backward(self, result: Array, lse: Array, cotangent: Array) -> Some:
        """Returns the gradients of the moving inputs."""
        kernel, batch, xs = self._kernel, self._batch, self._xs
        out, given = kernel.unarrange(result), kernel.unarrange(cotangent)
        if not batch.bare:
            out, given = _jax.row_major((out, given), self._target.unsharded)
        own = [i for i in self._moving if i in kernel.roles.operand_inputs]
        rest = {i: xs[i] for i in self._moving if i not in own}
        sent = _spread(lse < _LEFT_OUT)

        def run(form: Form, out: Array = out, given: Array = given) -> tuple[list[Array], Some]:
            def resumed(operands: list[Array], rest: Some) -> Array:
                arrays = self._arrays(form, operands, _jax.swapped(xs, rest))
                if kernel.factors:  # Their gradients sum over rows, also those never written.
                    arrays["q"] = jnp.where(sent, arrays["q"], 0)
                shifted = lse - arrays.get("shift", 0)
                return calls.with_result(*self._fixed(form), arrays, out, shifted)

            if kernel.softmax.capped is not None and not batch.bare:  # It ignores the marks.
                given = jnp.where(sent, given, 0)
            return jax.vjp(resumed, batch.operands, rest)[1](given)

        if batch.bare:
            grads, others = run(self._forms[0])
        else:
            # Asked again, a rounding could change which rows are unfit, so the marks say it.
            unfit = lse == _UNFIT
            if batch.masks.may_absorb:
                unfit |= batch.absorbed & given.any(-1).mT

            def patched() -> tuple[list[Array], Some]:
                clean = [jnp.where(_spread(unfit), 0, x) for x in (out, given)]
                grads, others = self._switch(self._way, lambda form: run(form, *clean))
                left = jnp.where(_spread(unfit), given, 0)
                more = self._blocks(unfit).backward(self._moving, xs, kernel.finish(left))
                pairs = zip(
                    self._written(grads, sent, self._way), kernel.as_operands(more), strict=True
                )
                grads = [x if y is None else x + y for x, y in pairs]
                return grads, {i: x + more[i] for i, x in others.items()}

            index = self._index(unfit)
            grads, others = self._switch(index, run, patched)
            # Outside the branches, these join the kernels that read the gradients anyway.
            grads = self._written(grads, sent | (index == len(self._forms)), index)
            if batch.masks.hiding and kernel.softmax.dead == "mean":
                flat = _spread(batch.flat & ~unfit)
                filled = jax.vjp(
                    lambda v: jnp.where(flat, kernel.dead_rows(v), out), batch.operands[2]
                )
                grads[2] += filled[1](given)[0]
            grads = _jax.row_major(grads, self._target.unsharded)
        found = others | _jax.pulled(lambda *xs: kernel.operands(xs), xs, own)[1](grads)[0]
        return {i: found[i] for i in self._moving}

    def _small_forms(self, reach: Reach, here: Cudnn) -> list[Form]:
        """Returns the forms without an array of queries by keys that the masks may fit."""
        kernel, batch = self._kernel, self._batch
        masks, (queries, keys) = batch.masks, kernel.lengths
        if not masks.varying(masks.hiding).isdisjoint(kernel.heads):
            return []
        rows, reaches = batch.rows, [reach]
        given = [term for term in masks.hiding if not masks.constant([term])]
        if reach == Reach() and queries == keys and kernel.roles.queries in masks.varying(given):
            reaches.append(Reach(None, 0))  # A mask from outside, or of positions, may be causal.
        takes_window = here.biased_window and kernel.softmax.capped is None and masks.may_pack
        if takes_window and reaches[-1] == Reach(None, 0) and not kernel.queries[1:]:
            left = masks.probed_window() if given else None
            reaches += [] if left is None else [Reach(left, 0)]
        first, end, solid = (x[..., 0, :] for x in (rows.first, rows.end, rows.solid))
        live, found = first < end, []
        for reach in reaches:
            if kernel.softmax.capped is None:
                most = most_sequences(kernel, masks, here)
                form = forms.sequences(first, end, live, keys, reach, most)
            else:
                form = forms.bounds(first, end, live, keys, reach)
            fits = (form.fits & (solid | ~live))[..., None, :]
            if masks.biases:
                shift, near = batch.shared_shift(reach)
                form, fits = (
                    form._replace(arrays={**(form.arrays or {}), "shift": shift}),
                    fits & near,
                )
            found.append(form._replace(fits=fits))
        return found

    def _arrays(self, form: Form, operands: Sequence[Array], xs: Sequence[Array]) -> Arrays:
        batch = self._batch
        arrays = dict(zip("qkv", self._kernel.prepared(operands, xs), strict=True))
        arrays |= {"mask": batch.mask()} if form.arrays is None else form.arrays
        if form.arrays is None and self._kernel.softmax.capped is not None:
            shown = arrays["mask"].dtype.type(arrays["mask"].dtype == bool)
            arrays["mask"] = jnp.where(batch.rows.ordinary[..., None], arrays["mask"], shown)
        if (bias := batch.bias(form.reach, xs)) is not None:
            arrays["bias"] = bias
        if "shift" not in arrays and (bias is not None or _jax.is_inexact(arrays.get("mask"))):
            arrays["shift"] = jnp.where(batch.rows.ordinary, batch.rows.top, 0)
        return arrays

    def _fixed(self, form: Form) -> tuple[int, Options]:
        softmax = self._kernel.softmax
        return self._target.unsharded, Options(softmax.scale, form.reach, softmax.capped)

    def _index(self, unfit: Array) -> Array:
        """Returns the form's position, or one past the last if some rows need their own ops."""
        return jnp.where(_jax.everywhere(~unfit), self._way, len(self._forms))

    def _switch(self, index: Array, run: Callable[[Form], Any], *last: Callable[[], Any]) -> Any:
        return _jax.switch(index, [*(functools.partial(run, x) for x in self._forms), *last])

    def _blocks(self, rows: Array) -> Blockwise:
        kernel = self._kernel
        groups = [*([axis] for axis in kernel.roles.batch), kernel.heads, kernel.queries]
        layout = tuple(tuple(x) if n > 1 else () for x, n in zip(groups, rows.shape, strict=True))
        return Blockwise(
            kernel.roles, kernel.softmax, kernel.result, self._target, only=(rows, layout)
        )

    def _written(self, grads: Sequence[Array], sent: Array, index: Array) -> list[Array]:
        """Returns the gradients with zeros wherever cuDNN may have written nothing."""
        spans = [(i, x) for i, x in enumerate(self._forms) if x.arrays and "spans" in x.arrays]
        if not spans:
            return list(grads)
        kept = functools.reduce(lax.bitwise_and, (x.keys | (index != i) for i, x in spans))
        masks = sent, kept[..., None, None], kept[..., None, None]
        return [jnp.where(mask, x, 0) for mask, x in zip(masks, grads, strict=True)]


def _spread(rows: Array) -> Array:
    """Returns flags by batch, head and query in the layout of the kernel's result."""
    return rows.mT[..., None]
