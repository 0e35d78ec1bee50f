"""Regenerates the tables at the end of safety-list.md from the safety list itself."""

import itertools
import pathlib

from autoprec._policy import safety, uses

PAGE = pathlib.Path(__file__).with_name("safety-list.md")
DIVIDER = "<!-- Generated from here on by docs/safety_list.py. -->"


def render() -> str:
    """Returns the page with up-to-date tables."""
    lines = [PAGE.read_text().partition(DIVIDER)[0] + DIVIDER]
    lines += ["", "| Rule | A matmul that | Gets | Why |", "|---|---|---|---|"]
    lines += [f"| `{use.name}` | {use.matmul} | {use.gets} | {use.why} |" for use in uses.USES]
    for rule in (rule for rule in safety.RULES if rule != safety.KEEP):
        lines += ["", f"## `{rule}`", "", "| Primitives | Why |", "|---|---|"]
        rows = [
            (name, entry.why) for name, entry in safety.SAFETY_LIST.items() if entry.rule == rule
        ]
        for why, group in itertools.groupby(rows, key=lambda row: row[1]):
            names = ", ".join(f"`{name}`" for name, _ in group)
            lines.append(f"| {names} | {why[0].upper()}{why[1:]}. |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
