"""The text form of graphs."""

from textwrap import dedent

from shims import GraphBuilder, Rows, ops
from tests.support.graphs import normal


def test_every_kind_of_line():
    b = GraphBuilder()
    x, total = b.input("x", (Rows(1, 4), 32)), b.state("total", (1, 2))
    with b.scope("block"):
        both, norm = ops.AddNorm(x, x, b.constant(normal(32)), 1e-5).results
        y = b.linear(norm, b.constant(normal(2, 32), "q8_0")) * 0.5
    b.update(total, total + b.reduce(y, "sum", 0))
    assert str(b.build({"both": both})) == dedent("""\
        graph, rows 1 to 4
          input $x : f32[rows, 32]
          state $total : f32[1, 2]
          %0 = add_norm($x, $x, f32[32], eps=1e-05) : f32[rows, 32], f32[rows, 32]  # block
          %1 = linear(%0.1, q8_0[2, 32]) : f32[rows, 2]  # block
          %2 = mul(%1, 0.5) : f32[rows, 2]  # block
          %3 = reduce(%2, kind=sum, axis=0) : f32[1, 2]
          %4 = add($total, %3) : f32[1, 2]
          next $total = %4
          output both = %0.0""")


def test_only_layers_that_repeat_are_folded():
    b = GraphBuilder()
    x = b.input("x", (2,))
    for layer, op in enumerate([ops.Exp] * 4 + [ops.Log]):
        with b.scope(f"layers.{layer}"):
            x = op(x)
    graph = b.build({"y": x})
    assert graph.text(fold=True).splitlines()[2:-1] == [
        "  %0 = exp($x) : f32[2]  # layers.0",
        "  %1 = exp(%0) : f32[2]  # layers.1",
        "  ... and the same for layers.2 to layers.3",
        "  %4 = log(%3) : f32[2]  # layers.4",
    ]
    assert graph.text().count("exp(") == 4


def test_control_characters_in_names_are_spelled_out():
    b = GraphBuilder()
    with b.scope("a\x1b[2J"):
        text = str(b.build({"y\n": -b.input("x\r", (2,))}))
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"neg($x\r) : f32[2]  # a\x1b[2J" in text
