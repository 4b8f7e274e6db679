"""Reads the matmuls that are named on the command line, as 4096x4096x4096 or in a table."""

import csv
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator

from tilewright.arrays.dtypes import BY_NAME
from tilewright.base.errors import ArgumentError
from tilewright.bench.matmuls import GemmProblem
from tilewright.bench.results import inert
from tilewright.catalog.problems import TIMES, dtype_named
from tilewright.cli.files import read_text

_SEPARATORS = ",;\t| "
_COLUMNS = {name: name for name in ("m", "n", "k", "shape", "layout", "dtype", "name", "batches", "precision")} | {
    "mxnxk": "shape",
    "batch": "batches",
    "batchcount": "batches",
    "batchsize": "batches",
    "datatype": "dtype",
    "transa": "transA",
    "transb": "transB",
    "transposea": "transA",
    "transposeb": "transB",
}
_LETTERS = dict.fromkeys(("n", "no", "false", "0"), "n") | dict.fromkeys(("t", "yes", "true", "1"), "t")
_SIZES = ("m", "n", "k", "shape", "batches")
# This matches a comment or a total. A spreadsheet's errors start with # too, and stand where a size should be.
_REMARK = re.compile(r"#(?![0-9]|[A-Z/0]+[!?]$|N/A$)|(?i:(grand |sub)?totals?):?$")
# These may also be a matmul's name.
_NUMBERED, _SUMMARY = re.compile("#[0-9]"), re.compile("(?i:sum|average|mean):?$")
_MARKUP = re.compile(r"[-:]*|```\w*")  # A table that was copied from Markdown has rules and code fences.
_EXPECTED = "a header with the columns M, N and K, or rows of just those three sizes"

Rows = list[tuple[int, list[str]]]  # Each row comes with its line number.


def names_matmuls(word: str) -> bool:
    """Whether the word is meant as a shape or a file."""
    return bool(re.search("^[0-9]|[./]", word)) or os.path.exists(word)


def matmuls_named(words: Iterable[str], layout: str | None, dtype: str | None) -> list[GemmProblem]:
    """Returns each matmul once. `layout` and `dtype` serve where a table has none."""
    layout = "nt" if layout is None else _layout(layout, "--layout")
    defaults = GemmProblem(0, 0, 0, layout, dtype=None if dtype is None else _dtype(dtype, "--dtype"))
    found: list[GemmProblem] = []
    for word in words:
        if re.fullmatch(f"(?:[-0-9, ]|{TIMES})+", word):
            m, n, k = _shape(word if re.search(TIMES, word) else word.replace(",", "x"), "the shape")
            found.append(defaults._replace(m=m, n=n, k=k))
        else:
            found += _table(word, defaults)
    return list(dict.fromkeys(found))


def _table(path: str, defaults: GemmProblem) -> list[GemmProblem]:
    try:
        text = read_text(path)
        readings = [list(_rows(text, separator)) for separator in _SEPARATORS]
    except ArgumentError as error:
        raise ArgumentError(f"{error}; give a table, or a shape such as 64x64x64") from None
    except csv.Error as error:
        raise ArgumentError(f"{path} is not a table: {error}") from None
    for starts in (_columns, _is_bare):
        for rows in readings:
            if any(starts(cells) for _, cells in rows):
                if not (matmuls := _matmuls(path, rows, defaults)):
                    raise ArgumentError(f"{path} has a header and no shapes")
                return matmuls
    where = f" from line {readings[0][0][0]} on" if readings[0] else ""
    raise ArgumentError(f"{path} has no shapes{where}; it must be text with {_EXPECTED}")


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if not all(map(_MARKUP.fullmatch, cells)) and (not _REMARK.match(next(filter(None, cells))) or _columns(cells)):
            yield reader.line_num, cells


def _columns(cells: list[str]) -> list[str | None]:
    """What each cell names if the row is a header, and otherwise nothing."""
    names = [_COLUMNS.get(re.sub(r"\(.*\)|[\W_]", "", cell.lower())) for cell in cells]
    return names if {"m", "n", "k"} <= set(names) or "shape" in names else []


def _is_bare(cells: list[str]) -> bool:
    """Whether the row holds one shape and nothing else."""
    return bool(re.fullmatch(f"[0-9]+(?: *{TIMES} *[0-9]+){{2}}", "x".join(filter(None, cells))))


def _matmuls(path: str, rows: Rows, defaults: GemmProblem) -> list[GemmProblem]:
    columns: list[str | None] = []
    found: list[GemmProblem] = []
    first_rows: dict[GemmProblem, tuple[int, list[str]]] = {}
    headed, section = any(_columns(cells) for _, cells in rows), 0
    for line, cells in rows:
        where, filled = f"{path}, line {line}", [cell for cell in cells if cell]
        if header := _columns(cells):
            if twice := [x for x in header if x and header.count(x) + (x == "shape" and "m" in header) > 1]:
                raise ArgumentError(f"{where}: two columns give {twice[0]}; remove one")
            columns, section = header, len(found)
        elif _is_comment(cells, columns):
            continue
        elif _SUMMARY.match(filled[0]) and _is_summary(cells, columns, (found, found[section:])):
            section = len(found)
        elif columns:
            found.append(_matmul(_named(cells, columns, where), where, defaults))
            _tell_of_merging(where, cells, *first_rows.setdefault(found[-1], (line, cells)))
        elif _is_bare(cells) and not headed:
            found.append(_matmul({"shape": "x".join(filled)}, where, defaults))
        elif found or _is_bare(cells) or (not headed and (len(filled) > 1 or filled[0][0].isdigit())):
            raise ArgumentError(f"{where}: cannot tell what {', '.join(filled)!r} means; start with {_EXPECTED}")
    return found


def _tell_of_merging(where: str, cells: list[str], first_line: int, first_cells: list[str]) -> None:
    """Two rows that give one matmul may differ in a column that is ignored, and that matters to their author."""
    pairs = itertools.zip_longest(cells, first_cells, fillvalue="")
    if differences := ", ".join(f"{x!r} for {first!r}" for x, first in pairs if x != first):
        note = f"note: {where} has {differences}, but gives the same matmul as line {first_line}, which is run once"
        print(inert(note), file=sys.stderr)


def _is_comment(cells: list[str], columns: list[str | None]) -> bool:
    """#1 is a label, unless it is alone or stands where a size should."""
    (position, first), *others = [pair for pair in enumerate(cells) if pair[1]]
    return bool(_NUMBERED.match(first)) and (not others or position >= len(columns) or columns[position] in _SIZES)


def _is_summary(cells: list[str], columns: list[str | None], groups: Iterable[list[GemmProblem]]) -> bool:
    """A row called sum or mean is a matmul, unless it lacks whole sizes or has those of a group's sum or mean."""
    try:
        sizes = _sizes(_named(cells, columns, ""), "")
    except ArgumentError:
        return True
    for group in groups:
        if len(shapes := [matmul[:3] for matmul in group]) > 1 and sizes not in shapes:
            sums = [sum(column) for column in zip(*shapes, strict=True)]
            for count in (1, len(shapes)):
                if all(abs(size - total / count) <= 0.5 for size, total in zip(sizes, sums, strict=True)):
                    return True
    return False


def _named(cells: list[str], columns: list[str | None], where: str) -> dict[str, str]:
    if any(cells[len(columns) :]):
        raise ArgumentError(f"{where}: there are more cells than columns; is there a separator in a number?")
    return {name: cell for name, cell in zip(columns, cells, strict=False) if name}


def _sizes(cells: dict[str, str], where: str) -> tuple[int, ...]:
    if "shape" in cells:
        return _shape(cells["shape"], f"{where}: the shape")
    return tuple(_size(cells.get(name, ""), f"{where}: {name.upper()}") for name in "mnk")


def _matmul(cells: dict[str, str], where: str, defaults: GemmProblem) -> GemmProblem:
    m, n, k = _sizes(cells, where)
    layout = _layout(cells.get("layout") or defaults.layout, f"{where}: the layout")
    letters = "".join(_letter(cells, x, usual, where) for x, usual in zip(("transA", "transB"), layout, strict=True))
    if cells.get("layout") and letters != layout:
        raise ArgumentError(f"{where}: the layout is {layout}, and transA and transB make it {letters}; remove one")
    column = "dtype" if cells.get("dtype") else "precision"
    dtype = _dtype(cells[column], f"{where}: the {column}") if cells.get(column) else defaults.dtype
    batches = _size(cells.get("batches") or "1", f"{where}: the number of batches")
    return GemmProblem(m, n, k, letters, " ".join(cells.get("name", "").split()), batches, dtype)


def _letter(cells: dict[str, str], column: str, usual: str, where: str) -> str:
    """An operand's letter of the layout, from the column that says whether it is transposed."""
    if (letter := _LETTERS.get((cells.get(column) or usual).lower())) is None:
        raise ArgumentError(f"{where}: {column} is {cells[column]!r}; it must be N or T, false or true, or 0 or 1")
    return letter


def _shape(text: str, what: str) -> tuple[int, int, int]:
    if len(parts := re.split(TIMES, text)) != 3:
        raise ArgumentError(f"{what} is {text!r}; it must be MxNxK, such as 4096x4096x4096")
    m, n, k = (_size(part.strip(), f"{what} is {text!r}, and its {x}") for x, part in zip("MNK", parts, strict=True))
    return m, n, k


def _size(text: str, what: str) -> int:
    """No size has a fraction, so 4,096 and 4.096 can only be 4096. 4,000 may be 4 with three decimals."""
    if re.fullmatch("[1-9][0-9]{0,2}[.,]000", text):
        raise ArgumentError(f"{what} is {text!r}, which may be {text[:-4]} or {text[:-4]}000; write only the digits")
    match = re.fullmatch(r"([1-9][0-9]{0,2}(?:[.,\s'_][0-9]{3}){1,3}|[1-9][0-9]{0,11})(?:[.,]0+)?", text)
    if match is None:
        raise ArgumentError(f"{what} is {text!r}; it must be a positive integer, in digits")
    return int(re.sub("[^0-9]", "", match[1]))


def _layout(text: str, what: str) -> str:
    if text.lower() not in ("nn", "nt", "tn", "tt"):
        raise ArgumentError(f"{what} is {text!r}; it must be one of nn, nt, tn, tt")
    return text.lower()


def _dtype(text: str, what: str) -> str:
    return dtype_named(text, what, [x.name for x in BY_NAME.values() if x.is_float or x.name == "int8"]).name
