"""Matrix products, sent to the fastest exact kernel that the device has."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

# Below this many multiplications, choosing a kernel costs more than it saves.
_LEAST_WORK = 2**24
# torch keeps smaller images away from oneDNN.
_LEAST_IMAGE = 20_481
# oneDNN first repacks the right matrix. Rows this many times longer than their number, such as a
# few examples' gradients, do not repay that.
_MOST_DEPTH = 1000
# With fewer elements than this, the casts and the slower start of bfloat16's kernels cost more.
_LEAST_BFLOAT16_ELEMENTS = 2**17
# The height of the strips in which one triangle of a symmetric product is made.
_STRIP = 128
# The floats in an AVX register, and the least width that pays for padding rows to a multiple.
_VECTOR = 8
_LEAST_ALIGNED = 200
# Elements in a chunk's largest temporary: near the cache's size on a CPU, and enough to
# fill an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**20, 2**26


def cpu_capabilities() -> dict[str, object]:
    """What torch knows of the processor. Older releases do not say."""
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
    """How large a temporary should be, where work can be cut up at will."""
    return _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for operands of two or more axes. The result may not be contiguous."""
    if left.ndim == 3 == right.ndim and (batch := left.shape[0]) == right.shape[0]:
        if batch != 1 or left.numel() * right.shape[2] < _LEAST_WORK:
            return torch.bmm(left, right)  # `@` would add several views, which small work feels
        # Batched kernels copy transposed operands, which plain ones read in place.
        return matmul(left[0], right[0]).unsqueeze(0)
    is_recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if is_recorded or not _is_plain_cpu_product(left, right) or torch.compiler.is_compiling():
        return left @ right
    if (
        _CONVOLUTION_IS_FASTER
        and left.numel() * right.shape[1] >= _LEAST_WORK
        and left.numel() >= _LEAST_IMAGE
        and (is_flipped(left) or left.shape[1] < _MOST_DEPTH * len(left))
    ):
        return _convolve(left, right)
    if _gains_from_alignment(left, right):
        columns = right.shape[1]
        padded = left.new_empty(len(left), columns + -columns % _VECTOR)
        return torch.mm(left, right, out=padded[:, :columns])
    return left @ right


def is_flipped(matrices: Tensor) -> bool:
    """Whether they are stored column by column. Mixing the two orders makes copies slow."""
    return matrices.stride(-2) == 1 != matrices.stride(-1)


def _is_plain_cpu_product(left: Tensor, right: Tensor) -> bool:
    return left.ndim == 2 == right.ndim and left.is_cpu and left.dtype == torch.float32


def _gains_from_alignment(left: Tensor, right: Tensor) -> bool:
    """MKL is a quarter slower if the result's rows are unaligned, as a bias column leaves them."""
    return (
        right.shape[1] % _VECTOR != 0
        and min(right.shape) >= _LEAST_ALIGNED
        and not any(t.requires_grad or torch.func.debug_unwrap(t) is not t for t in (left, right))
    )


def _convolve(left: Tensor, right: Tensor) -> Tensor:
    """Picks the convolution that suits the order in which the matrices are stored."""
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
    """(pixels, channels) as a channels-last image that is one pixel wide."""
    return matrix.contiguous().view(1, len(matrix), 1, -1).permute(0, 3, 1, 2)


def fastest_dtype(matrices: Tensor) -> torch.dtype:
    """bfloat16 if products with these float32 matrices would be quicker in it, or their own."""
    if matrices.dtype != torch.float32 or matrices.numel() < _LEAST_BFLOAT16_ELEMENTS:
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
    """The sum of the outer products of (..., row, feature), or only its diagonal."""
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
    """Whether `gram` is quicker if it makes one triangle, strip by strip, and mirrors it."""
    return (
        rows.shape[-1] >= 3 * _STRIP
        and rows.shape[:-2].numel() == 1
        and rows.is_cpu
        and rows.dtype.itemsize >= 4
        and not (_CONVOLUTION_IS_FASTER and rows.dtype == torch.float32)
    )
