import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from relvqa.data.parquet import read_embedded_photos, read_parquet_rows


def test_cells_have_the_values_that_json_would_give():
    columns = {
        "float32": pa.array([0.1, None], pa.float32()),
        "float16": pa.array(np.array([0.1, 2], np.float16)),
        "float64": [0.10000000149011612, 1.0],
        "binary": ["sí".encode(), None],
        "category": pa.array([b"yes", b"no"]).dictionary_encode(),
        "list": pa.array([[0.3, None], None], pa.large_list(pa.float32())),
        "struct": pa.array([{"a": 0.6}, None], pa.struct({"a": pa.float32()})),
        "map": pa.array([[(b"cat", 0.9)], None], pa.map_(pa.binary(), pa.float32())),
    }
    parquet.write_table(pa.table(columns), "q.parquet")
    (location, first), (_, second) = read_parquet_rows(Path("q.parquet"))
    assert location == "q.parquet, row 1"
    assert list(first.values()) == [0.1, 0.1, 0.10000000149011612, "sí", "yes", [0.3, None], {"a": 0.6}, {"cat": 0.9}]
    assert list(second.values()) == [None, 2, 1, None, "no", None, None, None]


def test_class_labels_are_read_as_their_names():
    label = {"_type": "ClassLabel", "names": ["no", "yes"]}
    features = {"answer": label, "votes": {"_type": "List", "feature": label}, "id": {"_type": "Value"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    columns = {"answer": [1, -1], "votes": [[0, 1], None], "id": [0, 1]}
    parquet.write_table(pa.table(columns, metadata=metadata), "q.parquet")
    rows = [list(row.values()) for _, row in read_parquet_rows(Path("q.parquet"))]
    assert rows == [["yes", ["no", "yes"], 0], [None, None, 1]]


def test_embedded_photos_are_streamed_from_any_row_in_bounded_memory():
    generator = np.random.default_rng(0)
    contents = [generator.bytes(10_000) for _ in range(2000)]
    rows = [{"image": {"bytes": content, "path": f"{index}.jpg"}} for index, content in enumerate(contents)]
    parquet.write_table(pa.Table.from_pylist(rows), "q.parquet", row_group_size=1800, write_batch_size=16)
    baseline = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in read_embedded_photos(Path("q.parquet")))
    assert peak - baseline < 9_000_000  # half of the first row group
    for start in (0, 70, 1800, 1999):
        assert next(read_embedded_photos(Path("q.parquet"), start)) == (start, f"{start}.jpg", contents[start])
