"""Takes a query's columns on the GPU with nanoarrow and CuPy, and checks them there.

usage: consume.py LIBRARY    where LIBRARY is built from lib.rs
"""

import ctypes
import sys
import tempfile
from typing import Any

import cupy
import nanoarrow.device
import numpy
import pyarrow
import pyarrow.parquet

ROWS = 100_000
SCHEMA_BYTES, DEVICE_ARRAY_BYTES = 72, 128


class Query:
    """A query's result, offered through the Arrow PyCapsule interface."""

    def __init__(self, library: str, sql: str) -> None:
        self.schema = ctypes.create_string_buffer(SCHEMA_BYTES)
        self.array = ctypes.create_string_buffer(DEVICE_ARRAY_BYTES)
        query = ctypes.CDLL(library).query
        query.restype = ctypes.c_bool
        if not query(sql.encode(), self.schema, self.array):
            sys.exit(1)

    def __arrow_c_device_array__(self, requested_schema: object = None) -> tuple[object, object]:
        capsule = ctypes.pythonapi.PyCapsule_New
        capsule.restype = ctypes.py_object
        return capsule(self.schema, b"arrow_schema", None), capsule(
            self.array, b"arrow_device_array", None
        )


def buffer(column: Any, index: int, dtype: str, count: int) -> Any:
    """One of a column's buffers as a CuPy array, without a copy."""
    size = count * numpy.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(column.buffers[index], size, column)
    return cupy.ndarray(count, dtype, cupy.cuda.MemoryPointer(memory, 0))


def is_valid(column: Any) -> Any:
    bits, rows = buffer(column, 0, "uint8", (len(column) + 7) // 8), cupy.arange(len(column))
    return (bits[rows // 8] >> rows % 8) & 1 == 1


def check(what: str, is_right: Any) -> None:
    if not is_right.all():
        sys.exit(f"Wrong: {what}")
    print(f"Right: {what}")


def main(library: str, folder: str) -> None:
    ids = range(ROWS)
    table = {
        "id": ids,
        "fare": [None if i % 3 == 0 else i / 2 for i in ids],
        "note": [None if i % 5 == 0 else chr(ord("a") + i % 26) * (i % 40) for i in ids],
        "stop": [None if i % 7 == 0 else {"x": -i} for i in ids],
    }
    pyarrow.parquet.write_table(pyarrow.table(table), f"{folder}/trips.parquet")
    columns = "id, fare, arrow_cast(note, 'Utf8'), stop"
    query = Query(library, f"select {columns} from '{folder}/trips.parquet' where id % 2 = 1")

    exported = nanoarrow.device.c_device_array(query)
    print(f"{len(exported.array)} rows on {exported.device_type} {exported.device_id}")
    id_, fare, note, stop = exported.array.children
    rows, i = ROWS // 2, cupy.arange(1, ROWS, 2)
    check("integers", buffer(id_, 1, "int64", rows) == i)
    check("nulls", is_valid(fare) == (i % 3 != 0))
    check("floats", (buffer(fare, 1, "float64", rows) == i / 2)[is_valid(fare)])

    offsets = buffer(note, 1, "int32", rows + 1)
    owners = cupy.searchsorted(offsets, cupy.arange(int(offsets[-1])), side="right") - 1
    check("null strings", is_valid(note) == (i % 5 != 0))
    check("string lengths", cupy.diff(offsets) == (i % 40) * is_valid(note))
    check("string bytes", buffer(note, 2, "uint8", len(owners)) == ord("a") + i[owners] % 26)

    check("null structs", is_valid(stop) == (i % 7 != 0))
    check("their fields", (buffer(stop.child(0), 1, "int64", rows) == -i)[is_valid(stop)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], temporary)
