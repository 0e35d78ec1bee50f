"""`explain`: what runs in which precision, and why."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from autoprec import _jax
from autoprec._blocks import kernels
from autoprec._formats.fp8 import format_for
from autoprec._jax import Aval, Eqn, is_inexact
from autoprec._policy import late, safety, uses
from autoprec._policy.policy import Policy, PolicyLike, read_policy
from autoprec._reports.call import (
    NO_AUTOCAST,
    ArgNums,
    NotDifferentiable,
    Traced,
    UserCall,
    check_arguments,
)
from autoprec._reports.explain import costs
from autoprec._reports.explain.explanation import Explanation
from autoprec._reports.explain.hazards import find_hazards
from autoprec._reports.explain.hidden import find_hidden
from autoprec._reports.explain.records import Hazard, OpReport, Remark
from autoprec._reports.render import dtype_name
from autoprec._reports.visits import (
    Visit,
    find_notes,
    holds_matmul,
    is_arithmetic,
    is_matmul,
    is_short_float,
    unwrapped,
)

_TWICE = (
    "something else reads a value inside it, so its written-out copy stays alive, and runs too. "
    "Stop using that value, or turn this rewrite off in the policy"
)


def explain(
    fn: Callable[..., Any], policy: PolicyLike | None = None, *, argnums: ArgNums = 0
) -> Callable[..., Explanation]:
    """Returns a function that reports which of `fn`'s ops run in which dtype, and why.

    It traces `fn` and runs nothing, so any array may be a `jax.ShapeDtypeStruct`. The report
    prints a verdict and a short table, has every layer in `table()`, and shows as HTML in a
    notebook. Its data is in `ops`, `matmul_flops`, `narrow_share`, `wide_matmuls`, `fallbacks`,
    `hidden`, `hazards`, `rewrites`, `declined`, `duplicates`, `saved_bytes` and
    `plain_saved_bytes`. To see the backward pass in the table too, explain a gradient.

    Args:
        fn: Any function that JAX can trace, with or without autocast in it.
        policy: If given, `fn` runs under it, in place of a policy that it was wrapped with.
        argnums: The arguments that `saved_bytes` assumes a gradient for, as in `jax.grad`.

    >>> import autoprec, jax, jax.numpy as jnp
    >>> x = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)
    >>> report = autoprec.explain(lambda x: jax.nn.softmax(x @ x), "bf16")(x)
    >>> report.narrow_share, {op.dtype for op in report.ops if op.name == "exp"}
    (1.0, {'f32'})
    """
    check_arguments("explain", fn, argnums)
    read = None if policy is None else late.reader(read_policy, policy)

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        call, chosen = UserCall(fn, args, kwargs, argnums), read() if read else None
        program = call.forward(chosen)
        visits = program.visits
        whole, why_not = _with_backward(call, program, chosen)
        both = visits if whole is None or whole is program else [*visits, *whole.visits]
        main = _main_policy(visits)
        plain, why_no_plain = _plain(call, program) if whole and main else (None, "")
        notes = *_notes(visits), why_not * (argnums is not None), why_no_plain

        def noted(kind: str) -> tuple[Remark, ...]:
            return _remarks((v, note.name, note.reason) for v, note in find_notes(both, kind))

        twice = find_notes([v for v in visits if not v.place.backward], "duplicate")
        duplicates = _remarks((v, note.name, _TWICE) for v, note in twice)
        fused = {(r.name, r.module, r.source) for r in duplicates}  # So not declined after all.
        return Explanation(
            ops=tuple(_op(visit) for visit in visits if _is_listed(visit)),
            fallbacks=tuple(_op(visit) for visit in visits if _fell_back(visit)),
            hazards=tuple(dict.fromkeys(_hazards(visits))),
            hidden=_remarks((v, v.eqn.primitive.name, why) for v, why in find_hidden(visits)),
            rewrites=noted("fired"),
            declined=tuple(
                r for r in noted("declined") if (r.name, r.module, r.source) not in fused
            ),
            duplicates=duplicates,
            saved_bytes=costs.saved_bytes(whole.jaxpr.jaxpr) if whole else None,
            plain_saved_bytes=costs.saved_bytes(plain.jaxpr.jaxpr) if plain else None,
            plain_is_float32=not any(
                is_short_float(var.aval)
                for v in (plain.visits if plain else ())
                for var in v.eqn.invars
            ),
            policy=main,
            notes=tuple(filter(None, notes)),
        )

    return explained


def _with_backward(
    call: UserCall, forward: Traced, policy: Policy | None
) -> tuple[Traced | None, str]:
    """Returns the program with its backward pass, or None and the reason."""
    if forward.has_backward:
        return forward, ""
    if why := call.why_no_backward(forward):
        return None, f"Saved bytes are unknown, since {why}."
    try:
        return call.with_backward(policy), ""
    except NotDifferentiable as error:
        return None, f"Saved bytes are unknown. {error}"


def _plain(call: UserCall, forward: Traced) -> tuple[Traced | None, str]:
    """Returns both passes with every autocast block turned off, or None and the reason."""
    trace = call.forward if forward.has_backward else call.with_backward
    try:
        with kernels.UNCAST(True):
            return trace(NO_AUTOCAST), ""
    except Exception as error:  # Code may rely on its policy in any way, as FP8's state does.
        cause = textwrap.shorten(str(error), 100)
        return None, f"Saved bytes without autocast are unknown, since that raises: {cause}"


def _main_policy(visits: Sequence[Visit]) -> Policy | None:
    flops = Counter[Policy]()
    for visit in visits:
        if (mark := visit.place.mark) and mark.policy:
            flops[mark.policy] += costs.flops(visit.eqn) if is_matmul(visit.eqn) else 0
    return max(flops, key=flops.__getitem__, default=None)


def _remarks(found: Iterable[tuple[Visit, str, str]]) -> tuple[Remark, ...]:
    remarks = (Remark(name, v.place.module, v.place.source, why) for v, name, why in found)
    return tuple(dict.fromkeys(remarks))


def _hazards(visits: Sequence[Visit]) -> Iterator[Hazard]:
    for (eqn, _, place, _), kind, dtype, why in find_hazards(visits):
        yield Hazard(kind, eqn.primitive.name, dtype, place.module, place.source, why)


def _is_listed(visit: Visit) -> bool:
    """A rewrite's barriers and buffers are no ops of the user's. Its kernels are."""
    eqn, entry = visit.eqn, safety.lookup(visit.eqn.primitive.name)
    is_plumbing = (entry.rule, entry.kind) == (safety.KEEP, safety.OTHER) and not _jax.bodies(eqn)
    return is_arithmetic(eqn) and not (visit.place.is_replaced and is_plumbing)


def _fell_back(visit: Visit) -> bool:
    mark = visit.place.mark
    if not (is_matmul(visit.eqn) and mark and mark.policy) or mark.ran_in in ("", "f32"):
        return False
    return mark.ran_in != format_for(mark.policy.compute).name and mark.use != uses.SPECTRUM.name


def _op(visit: Visit) -> OpReport:
    eqn, place, mark = visit.eqn, visit.place, visit.place.mark
    avals: list[Aval] = [var.aval for var in eqn.invars if is_inexact(var.aval)]
    dtype = max((aval.dtype for aval in avals), key=lambda dtype: dtype.itemsize)
    name, narrow, flops = dtype_name(dtype), dtype.itemsize <= 2, costs.flops(eqn) * visit.count
    if is_matmul(eqn) and mark and mark.ran_in:
        name = mark.ran_in
    narrow = narrow or unwrapped(eqn) is not eqn
    return OpReport(
        name=unwrapped(eqn).primitive.name,
        module=place.module,
        source=place.source,
        dtype=name,
        flops=flops,
        rule=mark.rule if mark else "",
        reason=mark.reason if mark else "it is outside any autocast block",
        module_rule=mark.origin if mark else "",
        use=mark.use if mark and is_matmul(eqn) else "",
        backward=place.backward,
        is_matmul=is_matmul(eqn),
        is_narrow=narrow,
    )


def _notes(visits: Sequence[Visit]) -> Iterator[str]:
    own = (visit.eqn for visit in visits if not visit.place.is_replaced)
    loops = {eqn.primitive.name for eqn in own if _is_dynamic(eqn) and holds_matmul(eqn)}
    if "while" in loops:
        yield "A while loop's FLOPs count once, since its length depends on the data."
    if "cond" in loops:
        yield "Every branch of a cond counts, since which one runs depends on the data."


def _is_dynamic(eqn: Eqn) -> bool:
    return eqn.primitive.name in ("while", "cond") and not eqn.params.get("branches_platforms")
