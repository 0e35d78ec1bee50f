"""Shortens a list of module paths: block_0/mlp to block_11/mlp become block_{0..11}/mlp."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping

_NUMBERED = re.compile(r"(.*?\D)(\d+)(/.*|)")
_SHORTEST_RUN = 3


def fold(contents: Mapping[str, object]) -> dict[str, list[str]]:
    """Returns titles and their paths. Consecutive layers share one if their contents are equal."""
    numbers: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for path, content in contents.items():
        is_line = re.search(r":\d+$", path)
        if not is_line and (parts := _NUMBERED.fullmatch(path)):
            numbers[parts[1], parts[3], repr(content)].append(parts[2])
    titles: dict[str, str] = {}
    for (before, after, _), found in numbers.items():
        ordered = enumerate(sorted(found, key=int))
        for _, pairs in itertools.groupby(ordered, lambda pair: int(pair[1]) - pair[0]):
            run = [number for _, number in pairs]
            if len(run) >= _SHORTEST_RUN:
                title = f"{before}{{{run[0]}..{run[-1]}}}{after}"
                titles.update((before + number + after, title) for number in run)
    folded = defaultdict(list)
    for path in contents:
        folded[titles.get(path, path)].append(path)
    return folded
