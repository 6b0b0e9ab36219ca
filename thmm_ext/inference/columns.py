"""The names of a table's columns, the coding of those that hold symbols, and the choice among inputs."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray


class SymbolColumn(NamedTuple):
    """A column of text or categories. Each symbol is coded as its position in `symbols`."""

    name: str  # empty for a series that has none
    symbols: tuple[Any, ...]

    def __str__(self) -> str:
        return self.name


Columns: TypeAlias = tuple[str | SymbolColumn, ...]
UNNAMED: Columns = ()  # those of a model that has seen no table: any names will do, but no symbol has a code

InputNames: TypeAlias = tuple[str, ...]  # the columns of inputs; those of an array are "0", "1" and so on
InputChoice: TypeAlias = tuple[str | int, ...] | Literal[True]  # those that one part of a model uses


def symbol_columns(columns: Columns | None) -> dict[int, SymbolColumn]:
    """Those that hold symbols, by their position."""
    return {i: column for i, column in enumerate(columns or ()) if isinstance(column, SymbolColumn)}


def in_order(symbols: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(sorted(set(symbols), key=lambda symbol: (isinstance(symbol, str), symbol)))


def positions(own: Columns, wanted: Columns, owner: str) -> list[int]:
    """Where each wanted column lies among `own`."""
    names, others = list(map(str, own)), list(map(str, wanted))
    if names == others or (len(names) == len(others) == 1 and "" in names + others):
        return list(range(len(names)))
    if sorted(names) != sorted(others) or len(set(names)) < len(names):
        raise ValueError(f"{owner} has the columns {names}, not {others}.")
    return list(map(names.index, others))


def merged(each: Iterable[Columns | None]) -> Columns | None:
    """The first table's columns, with the symbols of all. Where tables list other symbols, they are sorted."""
    distinct = [columns for columns in dict.fromkeys(each) if columns]
    if len(distinct) < 2:
        return distinct[0] if distinct else None
    listings: dict[str, set[tuple[Any, ...]]] = {}
    for columns in distinct:
        for column in symbol_columns(columns).values():
            listings.setdefault(column.name if len(columns) > 1 else "", set()).add(column.symbols)

    def joined(name: str) -> str | SymbolColumn:
        if not (found := listings.get(name if len(distinct[0]) > 1 else "")):
            return name
        return SymbolColumn(name, found.pop() if len(found) == 1 else in_order(sum(found, ())))

    return tuple(joined(str(column)) for column in distinct[0])


def recoded(
    frames: NDArray[Any], own: Columns, wanted: Columns, owner: str, place: Callable[[int], str]
) -> NDArray[Any]:
    """Frames with the columns `own`, in the order and the coding of `wanted`."""
    order = positions(own, wanted, owner)
    if order != sorted(order):
        frames = frames.take(order, axis=1)
    changed = [
        (i, own[k], new)
        for i, (k, new) in enumerate(zip(order, wanted, strict=True))
        if getattr(own[k], "symbols", None) != getattr(new, "symbols", None)
    ]
    frames = frames.astype(np.float64) if changed else frames
    for i, old, new in changed:
        rows = np.flatnonzero(~np.isnan(frames[:, i]))
        values, places = np.unique(frames[rows, i], return_inverse=True)
        symbols = [old.symbols[int(k)] for k in values] if isinstance(old, SymbolColumn) else values.tolist()
        if isinstance(new, SymbolColumn):
            codes = {symbol: code for code, symbol in enumerate(new.symbols)}
        else:
            codes = {symbol: symbol for symbol in symbols if not isinstance(symbol, str)}
        frames[rows, i] = np.array([codes.get(symbol, np.nan) for symbol in symbols], np.float64)[places]
        if len(unknown := np.flatnonzero(np.isnan(frames[rows, i]))):
            raise ValueError(_unknown(place(rows[unknown[0]]), symbols[places[unknown[0]]], new))
    return frames


def refuse_symbols(columns: Columns | None) -> None:
    """For whatever takes only numbers."""
    for column in symbol_columns(columns).values():
        raise ValueError(
            f"X has text or categories in {called(column)}, where this model takes numbers. Leave it out, group "
            "by it, convert it with astype(float), or use a model with a Categorical for it."
        )


def called(column: str | SymbolColumn) -> str:
    return f"the column {str(column)!r}" if str(column) else "the series"


def _unknown(place: str, symbol: Any, column: str | SymbolColumn) -> str:
    if isinstance(column, SymbolColumn):
        known = ", ".join(map(repr, column.symbols[:10])) + ", ..." * (len(column.symbols) > 10)
        return (
            f"{place} holds {symbol!r} in {called(column)}, but the symbols learned at fit are {known}. Mark it "
            "missing, or fit a new model on a categorical column that lists it."
        )
    return (
        f"{place} holds {symbol!r} in {called(column)}, where the model takes numbers. Codes for symbols are "
        "learned by fit: fit a new model on such a column, or give the codes."
    )


def numbered(width: int) -> InputNames:
    return tuple(map(str, range(width)))


def input_choice(name: str, value: Any) -> InputChoice | None:
    """An argument that picks columns of the inputs by name or number, or all by True. None if it picks none."""
    if value is None or isinstance(value, bool | np.bool_):
        return True if value else None
    listed = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    for one in listed:
        if not isinstance(one, str) and (
            isinstance(one, bool) or not isinstance(one, Integral) or int(one) < 0
        ):
            raise ValueError(
                f"{name} must list the names or numbers of columns, or be True for all, but holds a "
                f"{type(one).__name__}. The values themselves go to fit, as inputs=."
            )
    chosen = tuple(str(one) if isinstance(one, str) else int(one) for one in listed)
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{name} lists a column twice: {list(chosen)}.")
    return chosen or None


def input_indices(
    choice: InputChoice, names: InputNames, owner: Callable[[int], str] | None = None
) -> list[int]:
    """Where the chosen columns lie among `names`, a batch's or a record's `input_names`. `owner` names sequences.

    A number is a position, unless some column is labelled by a number: then it is a label, as in pandas.
    """
    if choice is True:
        return list(range(len(names)))
    found = []
    for one in choice:
        labelled = isinstance(one, str) or any(map(str.isdigit, names))
        if str(one) not in names if labelled else int(one) >= len(names):
            has = f"{len(names)} without names" if names == numbered(len(names)) else list(names)
            raise ValueError(
                f"The inputs{f' of {owner(0)}' if owner else ''} have no column {one!r}, which the model uses. "
                f"They have {has}."
            )
        found.append(names.index(str(one)) if labelled else int(one))
    return found


def by_name(inputs: NDArray[Any], own: InputNames, wanted: InputNames) -> NDArray[Any]:
    """Inputs with the columns `own` as ones with those `wanted`, of which any that is absent is NaN."""
    if own == wanted:
        return inputs
    out = np.full((len(inputs), len(wanted)), np.nan)
    for i, name in enumerate(wanted):
        if name in own:
            out[:, i] = inputs[:, own.index(name)]
    return out
