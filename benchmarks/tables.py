"""Prints Markdown tables a line at a time, since a whole one takes minutes to measure."""


def heading(*cells: str) -> None:
    """Starts a table whose first column holds names, and the others figures."""
    print()
    row(*cells)
    print("|---|" + "---:|" * (len(cells) - 1))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
