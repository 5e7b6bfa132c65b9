"""One table of text as Markdown, CSV and LaTeX. The first row is the header, and cells stay text in each."""

import csv
import io
import re
from collections.abc import Sequence

Cells = Sequence[Sequence[str]]

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "\n": " "}
_LATEX |= {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}


def markdown(cells: Cells) -> str:
    """A pipe table."""
    header, *rows = (
        [re.sub(r"([\\|*`<\[&]|\b_|_\b)", r"\\\1", " ".join(cell.split())) for cell in row] for row in cells
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def spreadsheet(cells: Cells) -> str:
    """CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    text = io.StringIO()
    formula = re.compile(r"\s*[=+@]|\s*-(?![\d.e-]+$)")
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if formula.match(cell) else cell for cell in row] for row in cells
    )
    return text.getvalue()


def latex(cells: Cells) -> str:
    """A `tabular` for the booktabs package."""
    header, *rows = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in cells)
    lines = [rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])
