"""The summary table, and how it looks in a terminal and a notebook."""

import dataclasses
import html
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmc.core.variables import require_known

MAX_ROWS = 30
_NOTE_WIDTH = 96


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Figures for each scalar variable, with notes, and the `rewrites` of a result's model.

    `summary["ess_bulk"]` is a column, as an array in the order of `names`. `summary["beta[0]"]`
    is a row, as a dict. A long table prints some rows of every variable and its worst rows, and
    leaves out constants; `to_pandas()` has them all.
    """

    names: Sequence[str]
    columns: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()
    most_rows: int = MAX_ROWS
    rewrites: tuple[str, ...] = ()

    def of(self, variables: str | Sequence[str]) -> "Summary":
        """The rows of some variables, or of single elements such as "beta[0]", in that order."""
        wanted = [variables] if isinstance(variables, str) else [*map(str, variables)]
        rows: dict[int, None] = {}
        for name in wanted:
            starts = (f"{name}[", f"{name}.")
            found = [i for i, row in enumerate(self.names) if row == name or row.startswith(starts)]
            require_known([name] * (not found), self._variables(), "variables")
            rows |= dict.fromkeys(found)
        columns = {title: np.asarray(x)[list(rows)] for title, x in self.columns.items()}
        names = tuple(self.names[i] for i in rows)
        return dataclasses.replace(self, names=names, columns=columns, most_rows=max(len(rows), 1))

    def _variables(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for row, name in enumerate(self.names):
            found.setdefault(name.rpartition("[")[0] if name[-1:] == "]" else name, []).append(row)
        return found

    def __getitem__(self, key: str) -> Any:
        return np.asarray(self.columns[key]) if key in self.columns else self.row(key)

    def __contains__(self, key: str) -> bool:
        return key in self.columns or key in self.names

    def row(self, name: str) -> dict[str, float]:
        """The figures of one variable, even if a column has the same name."""
        if name not in self.names:
            variables = ", ".join(self.names[:8]) + (", ..." if len(self.names) > 8 else "")
            raise KeyError(
                f"The summary has no {name!r}. Its columns are {', '.join(self.columns)}; "
                f"its rows are {variables}."
            )
        return self._figures(self.names.index(name))

    def to_pandas(self) -> Any:
        """Every row, as a DataFrame indexed by name."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("Summary.to_pandas needs pandas: pip install pandas") from error
        return pandas.DataFrame(self.columns, index=list(self.names))

    def __repr__(self) -> str:
        rows, footnotes = self._layout()
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        if footnotes:
            lines.append("")
        lines += [textwrap.fill(note, _NOTE_WIDTH, subsequent_indent="  ") for note in footnotes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        (header, *rows), footnotes = self._layout()

        def tagged(tag: str, texts: Sequence[str], style: str = "") -> str:
            return "".join(f"<{tag}{style}>{html.escape(text)}</{tag}>" for text in texts)

        left, right = (f' style="text-align: {side}"' for side in ("left", "right"))
        body = "".join(
            f"<tr>{tagged('th', row[:1], left)}{tagged('td', row[1:], right)}</tr>" for row in rows
        )
        return (
            f"<table><thead><tr>{tagged('th', header, right)}</tr></thead>"
            f"<tbody>{body}</tbody></table>{tagged('p', footnotes)}"
        )

    def _figures(self, row: int) -> dict[str, float]:
        return {title: float(column[row]) for title, column in self.columns.items()}

    def _layout(self) -> tuple[list[list[str]], list[str]]:
        """The cells to show, header first, and the lines to put under them."""
        shown = self._shown_rows()
        rows = [["", *self.columns]]
        rows += [[self.names[row], *_format_row(self._figures(row))] for row in shown]
        footnotes = [" ".join(self.rewrites)] if self.rewrites else []
        footnotes += self.notes
        if left_out := len(self.names) - len(shown):
            which = "the first and the worst" if self._worst_first() else "the first"
            footnotes.insert(
                0,
                f"{left_out:,} of {len(self.names):,} rows are left out; these are {which}. "
                "to_pandas() has them all.",
            )
        return rows, footnotes

    def _shown_rows(self) -> list[int]:
        if len(self.names) <= self.most_rows:
            return list(range(len(self.names)))
        is_constant = np.broadcast_to(np.equal(self.columns.get("sd", 1), 0), len(self.names))
        # A variable that is constant throughout may be stuck, so one row of it stays.
        groups = [[i for i in x if not is_constant[i]] or x[:1] for x in self._variables().values()]
        allowed, shown = set(itertools.chain(*groups)), {rows[0] for rows in groups}
        # Taking turns keeps one kind of trouble from crowding out the others.
        worst = itertools.chain.from_iterable(itertools.zip_longest(*self._worst_first()))
        shown.update(map(int, itertools.islice(filter(allowed.__contains__, worst), MAX_ROWS // 3)))
        for row in itertools.chain(*sorted(groups, key=len)):
            shown.update([row] * (len(shown) < self.most_rows))
        return sorted(shown)

    def _worst_first(self) -> list[np.ndarray]:
        """For each diagnostic, the rows in order of concern."""
        rankings = []
        for title in self.columns:
            values = np.asarray(self[title], float)
            if "rhat" in title:
                rankings += [np.argsort(-values), np.flatnonzero(np.isnan(values))]
            elif title.startswith("ess") or title == "ok":
                rankings.append(np.argsort(values))
        return rankings


def _format_row(figures: dict[str, float]) -> list[str]:
    # Heavy tails inflate the sd, so the quantiles may call for more digits than it does.
    spreads = (figures.get("sd", 0), figures.get("95%", 0) - figures.get("5%", 0))
    spread = min((value for value in spreads if 0 < value < math.inf), default=None)
    return [_format_cell(title, value, spread) for title, value in figures.items()]


def _format_cell(title: str, value: float, spread: float | None) -> str:
    if not math.isfinite(value):
        return str(value)
    if title == "ok":
        return "yes" if value else "no"
    if title.endswith((" mean", " sd")):
        return f"{value:.4g}"
    if "rhat" in title:
        return f"{value:.3f}" if value < 1000 else f"{value:.1e}"
    if title.startswith("ess"):
        return f"{value:,.0f}"
    if title.startswith("mcse"):
        return _to_precision_of(value, value, digits=2) if value else "0"
    if title == "sd" and value:
        return _to_precision_of(value, value, digits=3)
    if spread and (title == "mean" or title.endswith("%")):
        return _to_precision_of(value, spread, digits=3)
    return f"{value:.6g}"


def _to_precision_of(value: float, spread: float, digits: int) -> str:
    """`value`, down to the decimal place at which `spread` has `digits` significant digits."""
    decimals = digits - 1 - _exponent(spread, digits)
    size = _exponent(max(abs(value), abs(spread)), digits)
    if -5 < size < 7:
        return f"{value:z.{min(max(decimals, 0), 16 - size)}f}"
    return f"{value:z.{min(size + decimals, 16)}e}"


def _exponent(value: float, digits: int) -> int:
    """The power of ten of `value` once it is rounded, so that 0.9999 counts as 1.00."""
    return int(f"{value:.{digits - 1}e}".split("e")[1])
