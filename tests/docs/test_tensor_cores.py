"""The page on tensor cores says what the code does."""

from shims.chips.tensor_core import ADDERS
from tests.docs.pages import DOCS, blocks


def test_the_example():
    (example,) = (block for language, block in blocks("tensor-cores.md") if language == "python")
    exec(example, {})


def test_the_table_of_gpus():
    paragraphs = (DOCS / "tensor-cores.md").read_text("utf-8").split("\n\n")
    (table,) = (each for each in paragraphs if each.startswith("| GPU |"))
    rows = [line.lower().strip("| ").split(" | ") for line in table.splitlines()[2:]]
    stated = {
        (gpu, operands): tuple(map(int, figures))
        for gpus, types, *figures in rows
        for gpu in gpus.split(", ")
        for operands in types.split(", ")
    }
    assert stated == {
        (gpu, operands): (adder.terms, adder.fraction_bits, adder.result_bits or 23)
        for gpu, adders in ADDERS.items()
        for operands, adder in adders.items()
    }
