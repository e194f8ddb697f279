"""`why`, `check` and `conform` pass a right kernel and fail a wrong one, whether its bound is derived or declared."""

import numpy as np
import pytest

from registry.analysis.bounds import bounds
from registry.analysis.emulation import emulate
from registry.analysis.verdict import judge
from shims import CustomOp, DType, LaneShim, ShimsError, TensorType, check, conform, ops, why
from shims.cli import main
from tests.support.custom import graph_of
from tests.support.graphs import BASE, Scripted, normal
from tests.support.numerics import contract
from tests.tools.conform.honest import Honest

DOT = "test::dot(Tensor a, Tensor b) -> Tensor"
A, B = normal(2, 5, 37).astype(np.float32)
BOUNDS = {
    "derived": {"parts": lambda a, b: ops.Reduce(a * b, "sum", 1)},
    "declared": {
        "meaning": lambda a, b: (a * b).sum(1, keepdims=True),
        "error": lambda a, b: a.shape[1] * abs(a * b).sum(1, keepdims=True),
    },
}


def right(a, b):
    return (a * b).sum(1, keepdims=True)


WRONG = {
    "a lost term": lambda a, b: right(a[:, 1:], b[:, 1:]),
    "halves": lambda a, b: right(a.astype(np.float16).astype(np.float32), b),
}


def a_column(a, b):
    return TensorType((a.shape[0], 1), a.dtype)


def dot(kernel=None, **functions):
    op = CustomOp(DOT, shape=a_column, **functions)
    if kernel:
        op.kernel(dtypes="f32")(kernel)
    return op


def checked(op):
    graph, inputs = graph_of(op, A, B)
    return check(graph, LaneShim(), inputs=inputs)


@pytest.mark.parametrize("bound", BOUNDS)
def test_a_right_kernel_passes(bound):
    op = dot(right, **BOUNDS[bound])
    assert checked(op).ok and why(graph_of(op, A, B)[0], LaneShim(), measure=True).ok
    report = conform(LaneShim(), ops=[op])
    assert report.ok and list(report.classes) == ["custom"] and report.classes["custom"].kernel > 20, str(report)


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_fails_and_its_case_replays(bound, fault, tmp_path):
    op = dot(WRONG[fault], **BOUNDS[bound])
    assert not checked(op).ok
    report = conform(LaneShim(), parts=["custom"], max_cases=6, save=tmp_path)
    assert {(each.fault, each.case.partition("(")[0]) for each in report.failures} == {("bound", "test::dot")}
    assert not conform(LaneShim(), replay=list(tmp_path.iterdir())).ok
    op.remove()
    dot(right, **BOUNDS[bound])
    assert conform(LaneShim(), replay=list(tmp_path.iterdir())).ok


def test_conformance_finds_an_unwritten_output_and_a_swallowed_nan():
    op = dot(lambda a, b, out: None, **BOUNDS["derived"])
    assert {each.fault for each in conform(LaneShim(), ops=[op], max_cases=3).failures} == {"unwritten"}
    op.remove()
    op = dot(lambda a, b: np.nan_to_num(right(a, b)), **BOUNDS["declared"])
    assert any("which must come through" in each.reason for each in conform(LaneShim(), ops=[op]).failures)


def test_with_no_error_declared_a_kernel_may_round_only_once():
    op = dot(right, meaning=right)
    assert not (report := checked(op)).ok and "test::dot states no error=" in str(report)
    op.remove()
    assert checked(dot(lambda a, b: right(a.astype(float), b).astype(np.float32), meaning=right)).ok


def test_a_kernel_alone_never_passes():
    op = dot(right)
    with pytest.raises(ShimsError, match="test::dot has no meaning and no parts, so there is nothing to check"):
        checked(op)
    assert "nothing to check" in conform(LaneShim(), ops=[op], max_cases=1).failures[0].reason


@pytest.mark.parametrize("bound", BOUNDS)
def test_the_bound_follows_the_contract(bound):
    (op,) = graph_of(dot(**BOUNDS[bound]), A, B)[0].ops
    wide, narrow = contract(), contract(operands="bf16")
    rounded = emulate(op, [A, B], 1, narrow)
    assert judge(op, [A, B], rounded, 1, narrow).within and not judge(op, [A, B], rounded, 1, wide).within
    assert (bounds(op, [A, B], 1, wide)[0] < 40 * 2.0**-24 * right(abs(A), abs(B))).all()


@pytest.mark.parametrize("bound", BOUNDS)
def test_errors_are_carried_through_a_custom_part_only_if_it_has_parts(bound):
    inner = dot(**BOUNDS[bound])
    outer = CustomOp(DOT.replace("dot", "twice"), shape=a_column, parts=lambda a, b: 2 * inner(a, b))
    outer.kernel()(lambda a, b: 2 * right(a, b))
    if bound == "derived":
        assert checked(outer).ok
    else:
        with pytest.raises(ShimsError, match="cannot be carried through its part test::dot"):
            checked(outer)


def test_why_names_the_missing_kernel():
    graph, _ = graph_of(dot(**BOUNDS["declared"]), A, B)
    report = why(graph, LaneShim())
    assert not report.ok and "test::dot has no kernel for 'lane' or 'cpu'" in str(report)
    assert "test::dot has no parts" in str(why(graph, Scripted(BASE)))


def test_a_chip_that_only_decomposes_may_refuse_an_op_with_no_parts():
    report = conform(Honest(), ops=[dot(**BOUNDS["declared"])], max_cases=3)
    assert report.ok and report.classes["custom"].refused == 3, str(report)


def test_a_sample_gives_shapes_types_arrays_and_scalars():
    seen = []

    def shape(x, at, mask, k):
        seen.append((len(x.shape), at.shape, mask.dtype, k))
        return TensorType((x.shape[0] + 0, 2), x.dtype)  # so it cannot take a range of rows

    op = CustomOp(
        "test::pick(Tensor x, Tensor at, Tensor mask, int k) -> Tensor",
        shape=shape,
        meaning=lambda x, at, mask, k: x[:, at, k],
        sample=lambda rows, width: {"x": (rows, 3, 9), "at": np.array([2, 0]), "mask": TensorType((), "bool"), "k": 7},
    )
    op.kernel()(lambda x, at, mask, k: x[:, at, k])
    report = conform(LaneShim(), ops=["test::pick"])
    assert report.ok and report.classes["custom"].kernel > 20, str(report)
    assert set(seen) == {(3, (2,), DType.BOOL, 7)}


def test_an_op_that_takes_no_drawn_case_asks_for_a_sample():
    op = CustomOp("test::cubes(Tensor x) -> Tensor", shape=lambda x: x.shape[2] and x, meaning=lambda x: x)
    with pytest.raises(ShimsError, match=r"cannot make a case of test::cubes: .* with sample="):
        conform(LaneShim(), ops=[op])


def test_the_command_takes_ops_from_a_file(tmp_path, capsys):
    (tmp_path / "wrong_ops.py").write_text(
        "from shims import CustomOp\n"
        "op = CustomOp('test::neg(Tensor x) -> Tensor', parts=lambda x: -x)\n"
        "op.kernel()(lambda x: abs(x))\n"
    )
    words = ["conform", "lane", "--op", "test::neg", "--max-cases", "2", "--save", str(tmp_path)]
    for before, said in ([], "unknown custom op 'test::neg'"), (["--ops", str(tmp_path / "wrong_ops.py")], "neg(f32["):
        with pytest.raises(SystemExit, match="1"):
            main([*before, *words])
        assert said in "".join(capsys.readouterr())


def test_an_op_that_is_named_is_tested_beside_a_class():
    op = CustomOp("test::neg(Tensor x) -> Tensor", parts=lambda x: -x)
    op.kernel()(lambda x: x + 1)
    assert not conform(LaneShim(), parts=["softmax"], ops=[op], max_cases=2).ok
