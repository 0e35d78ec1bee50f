"""Finds a few layers whose widening makes a policy pass a check, and writes them as rules."""

import dataclasses
import glob
from collections.abc import Callable, Collection, Mapping, Sequence

from autoprec._frameworks.calls import Path
from autoprec._policy.dtypes import F32
from autoprec._policy.matching import matching_rules
from autoprec._policy.policy import Policy

Choice = Mapping[Path, str]  # The new format of each widened layer.


def fewest_layers(
    layers: Sequence[Path], passes: Callable[[Choice], bool], *, try_bf16: bool
) -> Choice | None:
    """Returns layers to widen so that `passes` holds, or None if even all of them fail.

    It takes about k log(n / k) checks to find k layers among n, and fewer if they come early.

    Args:
        layers: The candidates, the likeliest culprit first.
        passes: Runs one choice. Whatever is returned has passed it.
        try_bf16: Whether bf16 is wider than what the layers run in now.
    """
    wide = _smallest(layers, lambda paths: passes(dict.fromkeys(paths, "f32")))
    if wide is None:
        return None
    if not try_bf16:
        return dict.fromkeys(wide, "f32")

    def mixed(widest: Sequence[Path]) -> Choice:
        return {path: "f32" if path in widest else "bf16" for path in wide}

    widest = _smallest(wide, lambda paths: passes(mixed(paths)))
    return mixed(wide if widest is None else widest)


def _smallest(items: Sequence[Path], enough: Callable[[Sequence[Path]], bool]) -> list[Path] | None:
    """Returns a subset that is enough and has nothing to spare, preferring early items."""

    def needed(kept: list[Path], suspects: list[Path]) -> list[Path]:
        """Junker's QuickXplain. `kept` is enough together with all of `suspects`."""
        if enough(kept):
            return []
        if len(suspects) == 1:
            return suspects
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        later = needed(kept + first, second)
        return needed(kept + later, first) + later

    size = 0
    while not enough(items[:size]):
        if size >= len(items):
            return None
        size = 2 * size or 1
    return needed([], list(items[:size]))


def with_rules(
    policy: Policy, choice: Choice, layers: Collection[Path], ruled: Collection[Path]
) -> Policy:
    """Returns `policy` with rules that change the layers in `choice` and no others.

    A rule reaches the modules inside the one that it names, and others whose paths end alike, so
    those get rules that put them back.

    Args:
        policy: The policy to start from.
        choice: The layers to widen.
        layers: All layers.
        ruled: The layers that one of `policy`'s own module rules decides.
    """
    added: dict[str, str | None] = {}  # None stands for the format that `policy` gives.
    compute = None
    queue: list[tuple[Path, str | None]] = [((), None)]
    for prefix, inherited in queue:
        mine = Policy("f32", modules=dict.fromkeys(added, "f32"))
        current = next((added[str(key)] for key in matching_rules(mine, prefix)), inherited)
        below = [path for path in layers if path[: len(prefix)] == prefix]
        wanted = {choice.get(path) for path in below}
        if prefix in layers:
            target = choice.get(prefix)
        elif len(wanted) == 1 and (len(below) > 1 or wanted == {None}):
            (target,) = wanted
        else:
            target = current
        overruled = prefix in ruled and target is not None
        untouched = target is None and all(path in ruled for path in below)
        if overruled or (target != current and not untouched):
            if prefix:
                added[_as_rule(prefix)] = target
            else:
                compute = target
            current = target
        children = dict.fromkeys(path[: len(prefix) + 1] for path in below if path != prefix)
        queue.extend((child, current) for child in children)

    rules = {key: value or policy.compute for key, value in added.items()}
    policy = dataclasses.replace(policy, modules=(*policy.modules, *rules.items()))
    if compute == "f32":
        policy = dataclasses.replace(policy, activation_dtype=F32)
    return dataclasses.replace(policy, compute=compute or policy.compute)


def _as_rule(path: Path) -> str:
    """A bare `*` stands for a module whose name could not be found."""
    return "/".join(part if part == "*" else glob.escape(part) for part in path)
