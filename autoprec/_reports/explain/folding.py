"""Shortens a list of module paths: block_0/mlp to block_11/mlp become block_{0..11}/mlp."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

_NUMBER = re.compile(r"(\d+)")
_MOST_RUNS = 3


def fold(contents: Mapping[str, object]) -> list[tuple[str, list[str]]]:
    """Returns titles and their paths, joining those with equal contents and all but equal names."""
    groups: dict[object, list[str]] = defaultdict(list)
    for path, content in contents.items():
        is_line = re.search(r":\d+$", path)
        groups[path if is_line else (*_NUMBER.split(path)[::2], repr(content))].append(path)
    return [(_title(paths), paths) for paths in groups.values()]


def _title(paths: Sequence[str]) -> str:
    columns = zip(*map(_NUMBER.split, paths), strict=True)
    title = "".join(parts[0] if len(set(parts)) == 1 else _runs(parts) for parts in columns)
    return title.replace("/~/", "/")  # Haiku's marker, which a module rule may leave out too.


def _runs(numbers: Sequence[str]) -> str:
    ordered = enumerate(sorted(set(numbers), key=int))
    groups = itertools.groupby(ordered, lambda pair: int(pair[1]) - pair[0])
    runs = [[number for _, number in pairs] for _, pairs in groups]
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if len(texts) > _MOST_RUNS:
        texts = [*texts[: _MOST_RUNS - 1], "...", texts[-1]]
    return "{" + ",".join(texts) + "}"
