"""Self-contained HTML pages, and CSV and Markdown tables that escape user-supplied strings."""

import base64
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sb3_paper_algos.evaluation.statistics import format_score
from sb3_paper_algos.serialization.atomic_files import write_text_atomically

# Based on the Okabe-Ito palette, which is distinguishable with the common types of color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
LINE_STYLES = ("solid", "dashed", "dotted")
_MATPLOTLIB_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.axisbelow": True,
}


def get_line_style(index: int) -> dict[str, str]:
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINE_STYLES[index // len(COLORS) % len(LINE_STYLES)]}


class Chart:
    """An SVG chart. ``data_url`` holds the image after the ``open_axes`` block exits."""

    def __init__(self, description: str) -> None:
        self.description, self.data_url = description, ""

    @contextmanager
    def open_axes(self, width: float = 4.4, height: float = 2.7) -> Iterator[Any]:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        with rc_context(_MATPLOTLIB_STYLE):  # type: ignore[arg-type]
            figure, svg_buffer = Figure((width, height), layout="constrained"), io.BytesIO()
            yield figure.subplots()
            figure.savefig(svg_buffer, format="svg", metadata={"Date": None})
        self.data_url = "data:image/svg+xml;base64," + base64.b64encode(svg_buffer.getvalue()).decode()


def write_page(path: Path, template: str, **values: Any) -> None:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = format_score
    write_text_atomically(path, environment.get_template(template).render(values))


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write ``rows``. A string that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    text, columns = io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    csv.writer(text).writerows(
        [map(escape_formula, columns), *([escape_formula(row.get(key)) for key in columns] for row in rows)]
    )
    write_text_atomically(path, text.getvalue())


def escape_markdown(text: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#!])", r"\\\1", " ".join(str(text).split()))


def format_markdown_table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [
        map(escape_markdown, rows[0]),
        ["---"] * len(rows[0]),
        *(map(escape_markdown, row.values()) for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
