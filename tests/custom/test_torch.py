"""Custom ops in torch's dispatcher, beyond what the examples show."""

import re

import pytest
import torch

from shims import CustomOp, DType, ShimsError, TensorType
from shims.torch import direct, register_op

X = torch.arange(6.0).reshape(2, 3)


def fails(message):
    return pytest.raises(ShimsError, match=re.escape(message))


def doubling(name="double"):
    return CustomOp(f"torch_test::{name}(Tensor x) -> Tensor", parts=lambda x: x + x)


def test_every_type_of_parameter_with_a_backward():
    op = CustomOp(
        "torch_test::mixed(float by, Tensor x, Tensor? shift=None, int[] axes=[1, 0], str mode='a', bool on=True)"
        " -> (Tensor, Tensor)",
        shape=lambda by, x, shift, axes, mode, on: (x, TensorType([x.shape[axis] for axis in axes], DType.BOOL)),
        meaning=lambda by, x, shift, axes, mode, on: (by * x + (0 if shift is None else shift), x.transpose(axes) > 2),
    )
    op.backward(lambda by, x, shift, axes, mode, on, grad, unused: (by * grad, grad))
    mixed, x = register_op("torch_test::mixed"), X.double().requires_grad_()
    torch.testing.assert_close(mixed(2, X, mode="b"), (2 * X, X.T > 2))
    for arguments in (2.0, x), (2.0, x, None, [0, 1]), (2.0, X.double(), x):
        assert torch.autograd.gradcheck(lambda *each: mixed(*each)[0], arguments)
    assert set(torch.library.opcheck(mixed, (2.0, x, x)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("x", [X.T, X[:0], X[0, 1], X[0].expand(2, 3), X.bfloat16(), X.long()])
def test_tensors_of_every_kind(x):
    op = doubling()
    op.kernel()(lambda x: x + x)
    for function in register_op(op), direct(op):
        torch.testing.assert_close(function(x), x + x)
        assert function(x).is_contiguous()
    assert register_op(op)(x.to("meta")).shape == x.shape


def test_a_kernel_that_returns_its_argument_gives_a_copy():
    op = doubling()
    op.kernel()(lambda x: x)
    assert register_op(op)(X).data_ptr() != X.data_ptr()


def test_a_new_definition_replaces_a_removed_one():
    op = doubling()
    assert register_op(op) is register_op(op)
    op.remove()
    register_op(CustomOp("torch_test::double(Tensor x, int k=3) -> Tensor", meaning=lambda x, k: k * x))
    torch.testing.assert_close(torch.ops.torch_test.double(X), 3 * X)


def test_an_op_of_someone_elses_is_left_alone():
    theirs = torch.library.custom_op("torch_test::theirs", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    with fails("torch.ops.torch_test.theirs exists already"):
        register_op(doubling("theirs"))
    torch.testing.assert_close(theirs(X), -X)


def test_no_gradient_is_lost_silently():
    op, x = doubling(), X.clone().requires_grad_()
    with fails("would lose a gradient"):
        direct(op)(x)
    with torch.no_grad():
        torch.testing.assert_close(direct(op)(x), 2 * X)
    with fails("torch_test::double has no backward"):
        register_op(op)(x).sum().backward()
    with fails("its backward disagrees with its schema: it takes (grad)"):
        op.backward(lambda grad: grad)
    op.backward(lambda x, grad: (grad, grad))
    with fails("it gave 2 gradients, not one for each of x"):
        register_op(op)(x).sum().backward()


def test_a_direct_call_takes_only_cpu_tensors():
    function = direct(doubling())
    with fails("takes tensors, not list"):
        function([1.0])
    with fails("move it to the CPU"):
        function(X.to("meta"))


def test_a_default_that_torch_cannot_read():
    with pytest.raises(ShimsError, match=r"torch does not take test::floored\(Tensor x, float least=-inf\)"):
        register_op(CustomOp("test::floored(Tensor x, float least=-inf) -> Tensor"))
