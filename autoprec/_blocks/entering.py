"""Puts code under a region, by the front end that suits the trace around it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from autoprec import _jax
from autoprec._blocks.capture import Capture
from autoprec._blocks.eager import OpByOp
from autoprec._cast import calls, marks
from autoprec._cast.caster import Caster
from autoprec._cast.region import CURRENT, Region, Site, change, inside
from autoprec._cast.values import Value
from autoprec._jax import dtype_of
from autoprec._passes import run_program
from autoprec._policy.dtypes import F32, NARROW


def here() -> Site:
    """Returns the site of the running code. The region is all that crosses a transformation."""
    trace, region = _jax.current_trace(), CURRENT.value
    if isinstance(trace, (Capture, OpByOp)) and region is not None:
        return trace.site()._replace(handled=None, surveyed=False)
    return Site(region or Region(), Site(Region()).descend(_jax.name_stack().stack).path)


def around() -> Capture | OpByOp | None:
    """Returns the open block that will cast the ops bound here, so that another need only label."""
    trace, region = _jax.current_trace(), CURRENT.value
    if region is None:
        return None
    if isinstance(trace, OpByOp):
        return None if trace.caster.staging else trace
    # Nothing enters a call under a disabled block.
    return _jax.reached_unchanged(Capture) if region.policy or isinstance(trace, Capture) else None


@contextlib.contextmanager
def labelled(region: Region) -> Iterator[None]:
    """Runs its body in a region of the block that is `around`."""
    with CURRENT(region), jax.named_scope(change("region", **inside(region))):
        yield


@contextlib.contextmanager
def opened(site: Site, *, rewrites: bool = True) -> Iterator[Capture | OpByOp]:
    """Runs its body under the site's policy, as a block of its own."""
    site, staging = site._replace(**inside(site.region)), _jax.is_staging(_jax.current_trace())
    caster = Caster(_reenter, run_program, staging)
    if staging and rewrites and not site.handled:
        with (capture := Capture(site)).recording(caster):
            yield capture
    else:
        with (trace := OpByOp(site, caster)).intercepting():
            yield trace


def returning(block: Capture | OpByOp, fn: Callable[[], Any]) -> Callable[[], Any]:
    """Calls a block's function. Returns what gives its result, once the block has ended."""
    result = fn()
    leaves, tree = jax.tree.flatten(result)
    if isinstance(block, Capture):
        block.results, latest = leaves, leaves
    else:
        with block.below():
            latest = list(map(block.latest, leaves))

    def final() -> Any:
        arrays = list(map(_jax.resolved, latest))
        if all(a is b for a, b in zip(arrays, leaves, strict=True)):
            return result
        # Rebuilding a module would make a copy of it, and a settled tracer passes for its array.
        return (
            jax.tree.unflatten(tree, arrays)
            if latest is not leaves or _is_plain(result)
            else result
        )

    return final


def _is_plain(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, lambda x: type(x) not in (tuple, list, dict))
    return jax.tree_util.all_leaves([x for x in leaves if x is not None])


def _reenter(
    fn: Callable[..., Any], site: Site, boundary: calls.Boundary | None, *, rewrites: bool
) -> Callable[..., Any]:
    """See `calls.Reenter`. A backward rule may run long after its block has closed."""

    def under_policy(*args: Any, **kwargs: Any) -> Any:
        with opened(site, rewrites=rewrites) as block:
            result = returning(block, lambda: fn(*args, **kwargs))
        return result()

    def with_wide_boundary(*args: Any) -> list[Any]:
        assert boundary is not None
        avals, declared = boundary
        with opened(site, rewrites=False) as trace:
            assert isinstance(trace, OpByOp)
            with trace.below():
                args = tuple(
                    trace.publish([Value(arg, jax.typeof(arg).update(dtype=aval.dtype))])[0]
                    if dtype_of(aval) in NARROW
                    else arg
                    for arg, aval in zip(args, [*avals, *avals], strict=False)  # And tangents.
                )
            results = [trace.table.find(result) for result in fn(*args)]
            if not declared:
                declared.extend(value.aval for value in results)
            with trace.below(), jax.named_scope(marks.RESTORE):
                return [v.read(F32) if v.dtype in NARROW else v.visible() for v in results]

    return under_policy if boundary is None else with_wide_boundary
