"""pandas' tables as plain data. Scripts keep their histories in them, and shuffle their samples with them."""

import sys
from typing import Any

from resumable.objects.ownership import package_of
from resumable.objects.walk import Node
from resumable.storage.bundle.state_tree import digest, is_storable

# A longer table is probably data, so only so many of its rows are compared.
_ROWS_COMPARED = 10_000


def is_table(value: Any) -> bool:
    """Whether `value` is a DataFrame or a Series."""
    return type(value).__name__ in ("DataFrame", "Series") and package_of(type(value)) == "pandas"


def take_apart(table: Any) -> dict[str, Any] | None:
    """The contents of a `table`, or None if a checkpoint cannot hold them."""
    is_series = type(table).__name__ == "Series"
    columns = [table] if is_series else [column for _, column in table.items()]
    parts = {
        "name": table.name if is_series else None,
        "labels": None if is_series else _column(table.columns),
        "index": _column(table.index) | {"names": list(table.index.names)},
        "columns": [_column(column) for column in columns],
    }
    return parts if is_storable(parts) else None


def put_together(parts: dict[str, Any]) -> Any:
    """Make the table that has these `parts`."""
    pandas: Any = sys.modules["pandas"]

    def array(column: dict[str, Any]) -> Any:
        dtype = column["dtype"] if column["categories"] is None else pandas.CategoricalDtype(*column["categories"])
        return pandas.Series(column["values"], dtype=dtype)

    def index(column: dict[str, Any]) -> Any:
        return pandas.Index(column["values"], dtype=array(column).dtype, tupleize_cols=True)

    rows = index(parts["index"]).set_names(parts["index"]["names"])
    if parts["labels"] is None:
        return array(parts["columns"][0]).set_axis(rows).rename(parts["name"])
    table = pandas.DataFrame(dict(enumerate(map(array, parts["columns"]))), index=range(len(rows)))
    return table.set_axis(rows, axis=0).set_axis(index(parts["labels"]), axis=1)


def fill(table: Any, parts: dict[str, Any]) -> None:
    """Give a `table` the contents in `parts`, in place."""
    table._update_inplace(put_together(parts))


class TableHash:
    """A hash of what a table held.

    Args:
        node: The table.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self._hash = self._present_hash()

    def differs(self) -> bool:
        """Whether it holds something else."""
        return self._present_hash() != self._hash

    def _present_hash(self) -> str:
        table = self.node.value
        return digest([list(table.shape), take_apart(table.iloc[:: 1 + len(table) // _ROWS_COMPARED])])


def _column(column: Any) -> dict[str, Any]:
    dtype = column.dtype
    is_plain = package_of(type(dtype)) == "numpy" and dtype.kind != "O"
    values = column.to_numpy() if is_plain else column.to_numpy(dtype=object, na_value=None).tolist()
    categories = [dtype.categories.tolist(), dtype.ordered] if dtype.name == "category" else None
    return {"values": values, "dtype": str(dtype), "categories": categories}
