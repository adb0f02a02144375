"""Tensors and scratch memory, in the form that kernels take them."""

from torch import Tensor

from moe_layer.jit.queues import Queue
from moe_layer.torch_internals import current_stream

_ALIGNMENT = 256

# Rows in memory: their address, their number, and their stride in bytes.
Matrix = tuple[int, int, int]


def matrix(x: Tensor) -> Matrix:
    return x.data_ptr(), x.shape[0], 2 * x.stride(0)


def current_queue(device: int) -> Queue:
    return Queue(device, current_stream(device))


def held_address(tensor: Tensor, usable: Tensor, copies: list[Tensor]) -> int:
    """The address of `usable`, which is `tensor`, or a copy of it that lives as long as `copies`."""
    if usable is not tensor:
        copies.append(usable)
    return usable.data_ptr()


def dense_address(tensor: Tensor | None, copies: list[Tensor]) -> int:
    """Of `tensor`, or of a copy if it has gaps or cannot be read in 16-byte vectors."""
    if tensor is None:
        return 0
    usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return held_address(tensor, tensor if usable else tensor.new_empty(tensor.shape).copy_(tensor), copies)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dense(tensor: Tensor | None) -> Tensor | None:
    """The caller must hold the result until it has launched its kernel."""
    return None if tensor is None else tensor.contiguous()


def vector_rows(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy if its rows cannot be read in 16-byte vectors."""
    row_stride, column_stride = matrix.stride()
    if column_stride == 1 and row_stride % 8 == 0 and 0 < row_stride < 2**29 and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def lay_out(*sizes: int) -> tuple[int, ...]:
    """Where each of several buffers starts in one allocation, and last the size of that."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + ceil_div(size, _ALIGNMENT) * _ALIGNMENT)
    return tuple(starts)
