"""Matrix products, sent to the fastest exact kernel that the device has.

On an accelerator these are plain products. On a CPU, three rewritings pay for large ones: a 1x1
convolution on AMD processors, padding the result's rows for alignment, and computing only one
triangle of a Gram matrix.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

# Below this many multiplications, choosing a kernel costs more than it saves.
_MIN_WORK = 2**24
# torch does not use oneDNN for an image with fewer elements than this.
_MIN_IMAGE = 20_481
# oneDNN first repacks the right-hand matrix. That does not pay if the left one's rows are this many
# times longer than their number, as with the gradients of a few examples.
_MAX_DEPTH = 1000
# With fewer elements than this, the casts and the slower start of bfloat16's kernels cost more.
_MIN_BFLOAT16_ELEMENTS = 2**17
# `gram` computes one triangle in strips of this height.
_STRIP = 128
# An AVX register holds this many floats.
_VECTOR = 8
# From this width on, it pays to pad rows to a multiple of that.
_MIN_ALIGNED = 200
# A chunk's largest temporary has this many elements. That is about the size of a CPU's cache, and
# enough to fill an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**20, 2**26


def cpu_capabilities() -> dict[str, object]:
    """Returns what torch knows about the processor. Older releases give an empty dict."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


# MKL keeps its AVX-512 kernels for Intel processors and oneDNN does not, so on AMD's a
# product is about twice as fast when it is phrased as a 1x1 convolution. The choice is
# a rule and not a timing trial, because a resumed run must round the same way.
_CONVOLUTION_IS_FASTER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(cpu_capabilities().get("cpu_name"))
)


def chunk_elements(device: torch.device) -> int:
    """Returns the best size for a temporary, for work that can be split into chunks of any size."""
    return _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` for operands of two or more axes. It may not be contiguous."""
    if left.ndim == 3 == right.ndim and (batch := left.shape[0]) == right.shape[0]:
        if batch != 1 or left.numel() * right.shape[2] < _MIN_WORK:
            return torch.bmm(left, right)  # `@` would add several views, which slow small products.
        # Batched kernels copy transposed operands, which plain ones read in place.
        return matmul(left[0], right[0]).unsqueeze(0)
    is_recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if is_recorded or not _is_plain_cpu_product(left, right) or torch.compiler.is_compiling():
        return left @ right
    if (
        _CONVOLUTION_IS_FASTER
        and left.numel() * right.shape[1] >= _MIN_WORK
        and left.numel() >= _MIN_IMAGE
        and (is_column_major(left) or left.shape[1] < _MAX_DEPTH * len(left))
    ):
        return _convolve(left, right)
    if _gains_from_alignment(left, right):
        columns = right.shape[1]
        padded = left.new_empty(len(left), columns + -columns % _VECTOR)
        return torch.mm(left, right, out=padded[:, :columns])
    return left @ right


def is_column_major(matrices: Tensor) -> bool:
    """Returns whether the matrices are stored column by column."""
    return matrices.stride(-2) == 1 != matrices.stride(-1)


def _is_plain_cpu_product(left: Tensor, right: Tensor) -> bool:
    return left.ndim == 2 == right.ndim and left.is_cpu and left.dtype == torch.float32


def _gains_from_alignment(left: Tensor, right: Tensor) -> bool:
    """Returns whether to pad the result's rows.

    MKL is a quarter slower if they are unaligned, as they are when a bias adds one column.
    """
    return (
        right.shape[1] % _VECTOR != 0
        and min(right.shape) >= _MIN_ALIGNED
        and not any(t.requires_grad or torch.func.debug_unwrap(t) is not t for t in (left, right))
    )


def _convolve(left: Tensor, right: Tensor) -> Tensor:
    """Computes the product as whichever 1x1 convolution suits the operands' memory layout."""
    (rows, inner), columns = left.shape, right.shape[1]
    # Dilation does nothing to a 1x1 kernel, but keeps one-thread runs on oneDNN.
    if left.stride(0) == 1 and inner >= 2 * max(rows, columns):
        # A weight gradient is quick only over many pixels. Otherwise `left` is copied.
        shape = (rows, columns, 1, 1)
        kernel = conv2d_weight(_image(right), shape, _image(left.T), dilation=2)
        return kernel.flatten(1)
    if right.stride(0) == 1:
        image = F.conv2d(_image(left), right.T[:, :, None, None], dilation=2)
    else:
        image = F.conv_transpose2d(_image(left), right[:, :, None, None], dilation=2)
    return image[0, :, :, 0].T


def _image(matrix: Tensor) -> Tensor:
    """Views (pixels, channels) as a channels-last image that is one pixel wide."""
    return matrix.contiguous().view(1, len(matrix), 1, -1).permute(0, 3, 1, 2)


def fastest_dtype(matrices: Tensor) -> torch.dtype:
    """Returns bfloat16 if these are float32 matrices that multiply faster in it.

    Otherwise it returns their own dtype.
    """
    if matrices.dtype != torch.float32 or matrices.numel() < _MIN_BFLOAT16_ELEMENTS:
        return matrices.dtype
    return torch.bfloat16 if has_bfloat16(matrices.device) else matrices.dtype


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Tells whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = cpu_capabilities() if device.type == "cpu" else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def gram(rows: Tensor, diagonal: bool = False) -> Tensor:
    """Returns Xᵀ X for rows X of shape (..., row, feature), or only its diagonal."""
    if diagonal:
        return rows.square().sum(-2)
    if not has_strips(rows):
        return matmul(rows.mT, rows).contiguous()
    width = rows.shape[-1]
    matrix, result = rows.reshape(-1, width), rows.new_empty(width, width)
    for start in range(0, width, _STRIP):
        stop = start + _STRIP
        torch.mm(matrix[:, start:stop].T, matrix[:, start:], out=result[start:stop, start:])
        result[stop:, start:stop] = result[start:stop, stop:].T
    return result.view(*rows.shape[:-2], width, width)


def has_strips(rows: Tensor) -> bool:
    """Returns whether `gram` is faster if it computes one triangle and mirrors it."""
    return (
        rows.shape[-1] >= 3 * _STRIP
        and rows.shape[:-2].numel() == 1
        and rows.is_cpu
        and rows.dtype.itemsize >= 4
        and not (_CONVOLUTION_IS_FASTER and rows.dtype == torch.float32)
    )
