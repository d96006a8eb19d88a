"""Hash tables, against LiteRT."""

import numpy as np
import pytest

import nnjit
from tests.litert import litert
from tests.tflite_writer import Writer, options, schema

WORDS, NUMBERS = np.array(["the", "", "über", "the"], object), np.array([7, -1, 2**40, 9])


def vocabulary(keys, items, default, *, at_start=True):
    """Looks its input up, and gives the table's size too. A second import changes nothing."""

    def handle(subgraph):
        kinds = (
            schema.TensorType.STRING if x.dtype.hasobject else schema.TensorType.INT64 for x in (keys, items)
        )
        o = options("Hashtable", tableId=3, **dict(zip(["keyDtype", "valueDtype"], kinds, strict=True)))
        return subgraph.op("HASHTABLE", options=o, dtype="resource", shape=(1,))

    writer = Writer()
    filler = writer.subgraph() if at_start else writer
    for count in (len(keys), 1):
        filler.op("HASHTABLE_IMPORT", handle(filler), keys[:count], items[:count], outputs=[])
    if at_start:
        writer.op("CALL_ONCE", options=options("CallOnce", initSubgraphIndex=1), outputs=[])
    table, x = handle(writer), writer.input("x", (None, 2), keys.dtype)
    writer.output(writer.op("HASHTABLE_FIND", table, x, np.array([default], items.dtype), dtype=items.dtype))
    writer.output(writer.op("HASHTABLE_SIZE", table, dtype="int64"))
    return writer


@pytest.mark.parametrize(
    ("writer", "x"),
    [
        (vocabulary(WORDS, NUMBERS, -5), np.array([["über", "The"], [b"the", ""]], object)),
        (vocabulary(NUMBERS, WORDS, "?", at_start=False), np.array([[2**40, 0], [9, -1], [7, 8]])),
    ],
    ids=["words", "numbers"],
)
def test_a_lookup_matches_litert(load, writer, x):
    for actual, expected in zip(load(writer).run(x).values(), litert(writer.to_bytes())([x]), strict=True):
        assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


def test_a_table_that_nothing_fills_is_named():
    writer = vocabulary(WORDS, NUMBERS, 0)
    del writer.graph.operators[0]
    with pytest.raises(nnjit.ModelError, match=r"HASHTABLE_FIND_1.*nothing fills hash table 3"):
        nnjit.load(writer.to_bytes()).run(np.array([["a", "b"]], object))
