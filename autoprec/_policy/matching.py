"""Which module rule applies to a module, and the policy that holds inside it."""

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence

from autoprec._policy.dtypes import F32
from autoprec._policy.policy import Compute, Pattern, Policy


def matching_rules(policy: Policy, path: Sequence[str], cls: type | None = None) -> list[Pattern]:
    """Returns the keys of the rules that match one module, the winner first.

    A path beats a class, a more specific path a vaguer one, and a subclass its base.
    """
    keys = [key for key, _ in policy.modules]
    paths = [key for key in keys if isinstance(key, str) and glob_matches(key, tuple(path))]
    bases = () if cls is None else cls.__mro__
    return [*sorted(paths, key=_specificity, reverse=True), *(b for b in bases if b in keys)]


@functools.lru_cache(maxsize=1024)
def nested_policy(outer: Policy, rule: Compute | Policy) -> Policy:
    """Returns the policy inside a module that `rule` selects. Outer module rules still apply."""
    if isinstance(rule, Policy):
        return dataclasses.replace(
            rule,
            modules=(*outer.modules, *rule.modules),
            param_dtype=outer.param_dtype if rule.param_dtype is None else rule.param_dtype,
        )
    inner = dataclasses.replace(outer, compute=rule, output_dtype=None)
    # Whoever asks for float32 accuracy wants it between the matmuls too.
    return dataclasses.replace(inner, activation_dtype=F32) if inner.compute_dtype == F32 else inner


@functools.lru_cache(maxsize=4096)
def glob_matches(glob: str, path: tuple[str, ...]) -> bool:
    """Matches whole trailing components. `**` stands for any number; Haiku's `~` is optional."""
    rest, _, last = glob.rpartition("/")
    if last == "**":
        return not rest or any(glob_matches(rest, path[:n]) for n in range(len(path) + 1))
    if path[-1:] == ("~",) and glob_matches(glob, path[:-1]):
        return True
    if not path or not (path[-1] == last or fnmatch.fnmatchcase(path[-1], last)):
        return False
    return not rest or glob_matches(rest, path[:-1])


def _specificity(glob: str) -> tuple[int, int]:
    literal = [part for part in glob.split("/") if not set(part) & set("*?[")]
    return len(literal), len(glob.replace("*", "").replace("?", ""))
