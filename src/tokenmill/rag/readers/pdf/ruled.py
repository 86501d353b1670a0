"""Finds the tables whose cells have lines around them."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tokenmill.rag.readers.pdf.words import Rule, Word, lines_of, main_word, text_of_line
from tokenmill.rag.readers.tables import is_figure

_TOLERANCE = 3.0  # Lines that are this many points apart still meet.
_MAX_RULES = 600  # A page with more is a drawing.

# A cell is its words. A merged cell stands in its rows once for each position that it covers, as the same list.
WordRows = list[list[list[Word]]]


def ruled_tables(words: Sequence[Word], horizontals: Sequence[Rule], verticals: Sequence[Rule]) -> Iterator[WordRows]:
    horizontals, verticals = _joined(horizontals), _joined(verticals)
    if len(horizontals) + len(verticals) > _MAX_RULES:
        return
    for across, down in _grids(horizontals, verticals):
        # The ends of the lines count too, since many tables have no frame.
        xs = _distinct([*(rule.position for rule in down), min(r.start for r in across), max(r.end for r in across)])
        ys = _distinct([*(rule.position for rule in across), min(r.start for r in down), max(r.end for r in down)])
        if len(xs) < 3 or len(ys) < 3:
            continue
        rows = _empty_cells(xs, ys, across, down)
        for word in words:
            if xs[0] < word.centre < xs[-1] and ys[0] < word.middle < ys[-1]:
                rows[bisect(ys, word.middle) - 1][bisect(xs, word.centre) - 1].append(word)
        if sum(len({id(cell) for cell in row if cell}) > 1 for row in rows) > 1:
            yield [part for row in rows for part in _split_by_line(row, rows)]


def _joined(rules: Sequence[Rule]) -> list[Rule]:
    """Joins the pieces of each line, which are often drawn cell by cell."""
    positions = _distinct([rule.position for rule in rules])
    joined: list[Rule] = []
    for rule in sorted(rule._replace(position=positions[bisect(positions, rule.position) - 1]) for rule in rules):
        if joined and joined[-1].position == rule.position and rule.start <= joined[-1].end + _TOLERANCE:
            joined[-1] = joined[-1]._replace(end=max(rule.end, joined[-1].end))
        else:
            joined.append(rule)
    return joined


def _distinct(positions: list[float]) -> list[float]:
    kept: list[float] = []
    for position in sorted(positions):
        if not kept or position - kept[-1] > _TOLERANCE:
            kept.append(position)
    return kept


def _grids(horizontals: list[Rule], verticals: list[Rule]) -> list[tuple[set[Rule], set[Rule]]]:
    """Groups the lines that cross each other."""
    grids: list[tuple[set[Rule], set[Rule]]] = []
    for vertical in verticals:
        across = {rule for rule in horizontals if _covers(rule, vertical.position) and _covers(vertical, rule.position)}
        if across:
            touched = [grid for grid in grids if not grid[0].isdisjoint(across)]
            grids = [grid for grid in grids if grid[0].isdisjoint(across)]
            grids.append((across.union(*(grid[0] for grid in touched)), {vertical}.union(*(g[1] for g in touched))))
    return grids


def _covers(rule: Rule, position: float) -> bool:
    return rule.start - _TOLERANCE <= position <= rule.end + _TOLERANCE


def _empty_cells(xs: list[float], ys: list[float], across: set[Rule], down: set[Rule]) -> WordRows:
    at_x = {x: [rule for rule in down if abs(rule.position - x) <= _TOLERANCE] for x in xs}
    rows: WordRows = []
    for top, bottom in pairwise(ys):
        above = [rule for rule in across if abs(rule.position - top) <= _TOLERANCE]
        row: list[list[Word]] = []
        for left, right in pairwise(xs):
            if row and not any(_covers(rule, (top + bottom) / 2) for rule in at_x[left]):
                row.append(row[-1])
            elif rows and not any(_covers(rule, (left + right) / 2) for rule in above):
                row.append(rows[-1][len(row)])
            else:
                row.append([])
        rows.append(row)
    return rows


def _split_by_line(row: list[list[Word]], rows: WordRows) -> WordRows:
    """Splits a row in which figures stand under each other, as in a statement that has no lines between its entries."""
    figures = [[line for line in lines_of(cell) if is_figure(text_of_line(line))] for cell in row]
    is_stacked = (
        len(lines) > 1 and len(lines) == len(lines_of(cell)) for lines, cell in zip(figures, row, strict=True)
    )
    tops = _distinct([main_word(line).baseline - 0.6 * main_word(line).size for lines in figures for line in lines])
    # Where most rows have lines of their own, two figures in a cell are just that.
    if not any(is_stacked) or len(tops) < len(rows) - 2:
        return [row]
    parts: dict[tuple[int, int], list[Word]] = defaultdict(list)
    for cell in {id(cell): cell for cell in row}.values():
        for word in cell:
            parts[max(bisect(tops, word.middle) - 1, 0), id(cell)].append(word)
    return [[parts[number, id(cell)] for cell in row] for number in range(len(tops))]
