"""What `explain` returns: its data, and the short and the full way to show them."""

from collections.abc import Iterator

from autoprec._reports import render
from autoprec._reports.explain import tables
from autoprec._reports.explain.records import Found
from autoprec._reports.explain.verdict import verdict
from autoprec._reports.render import QUIET, Phrase


class Explanation(Found, render.Shown):
    """Prints its verdict, then a table in which layers that are alike share a row."""

    __doc__ = f"{__doc__}\n\n{Found.__doc__}"  # So that help() lists the data.

    def table(self) -> render.Page:
        """Returns every layer and every finding, with nothing folded, to print or to display."""
        return render.Page([tables.sheet(self, full=True), *tables.findings(self, full=True)])

    def _blocks(self) -> Iterator[render.Block]:
        yield from verdict(self)
        yield tables.sheet(self, full=False)
        yield from tables.findings(self, full=False)
        yield from (Phrase(note, QUIET) for note in self.notes)
        yield Phrase("For every layer and finding, print this report's table().", QUIET)
