"""Convolutions that are computed once for each distinct tile in a batch of frames.

Atari frames are mostly background, so a batch has few distinct tiles of ``stride`` by ``stride`` pixels. A kernel whose
size is a multiple of the stride is a grid of tile-sized blocks. Each output is therefore a sum of entries from one
table: the products of the distinct tiles with those blocks. A tile of the next layer's input depends on one patch of
these tiles, so it too is computed and differentiated once per distinct patch. The result equals that of the dense
convolution, up to the order of summation.
"""

import weakref
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch as th
from numpy import ndarray
from torch import Tensor, nn

from sb3_paper_algos.kernels.matmul import plan_matmul
from sb3_paper_algos.kernels.numba_kernels import divide_bytes, jit_kernel, mask_nonpositive, relu, sum_rows
from sb3_paper_algos.kernels.operands import KernelCalls
from sb3_paper_algos.kernels.torch_internals import copy_tensors, has_unstable_storage
from sb3_paper_algos.tracing.tile_deduplication import MAX_TILE_WORDS, PatchDeduplicator, TileDeduplicator
from sb3_paper_algos.tracing.tracer import OpTracer

# For each layer, the fraction of distinct tiles above which the dense convolution is faster.
MAX_DISTINCT_FRACTIONS = (0.5, 1.0, 0.4)
MIN_THIRD_LAYER_BATCH_SIZE = 16  # a smaller batch has too few duplicate tiles at the third layer


@jit_kernel
def _sum_entries(
    out: ndarray, table: ndarray, ids: ndarray, bias: ndarray, blocks: tuple[int, ...], filters: tuple[int, ...]
) -> None:
    """``out`` is (batch, rows, columns, filters), ``table`` (distinct, blocks, blocks, filters)."""
    for batch_index in range(out.shape[0]):
        for row in range(out.shape[1]):
            for column in range(out.shape[2]):
                target = out[batch_index, row, column]
                for i in range(len(filters)):
                    target[i] = bias[i]
                for block_row in range(len(blocks)):
                    for block_column in range(len(blocks)):
                        entry = table[ids[batch_index, row + block_row, column + block_column], block_row, block_column]
                        for i in range(len(filters)):
                            target[i] += entry[i]


@jit_kernel
def _scatter_gradients(
    table: ndarray, grad: ndarray, ids: ndarray, blocks: tuple[int, ...], filters: tuple[int, ...]
) -> None:
    """The backward pass of ``_sum_entries``."""
    table.reshape(-1)[:] = 0
    for batch_index in range(grad.shape[0]):
        for row in range(grad.shape[1]):
            for column in range(grad.shape[2]):
                source = grad[batch_index, row, column]
                for block_row in range(len(blocks)):
                    for block_column in range(len(blocks)):
                        entry = table[ids[batch_index, row + block_row, column + block_column], block_row, block_column]
                        for i in range(len(filters)):
                            entry[i] += source[i]


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.detach().permute(0, 2, 3, 1)


def _round_up_size(count: int) -> int:
    """Round ``count`` up to one of a few bucket sizes, for each of which the matrix products are planned once."""
    step = max(1 << count.bit_length() >> 5, 8)
    return -(-count // step) * step


class _TiledLayer:
    """One convolution, on up to ``capacity`` distinct ``tiles``, which the caller fills."""

    def __init__(self, convolution: Any, capacity: int) -> None:
        self.stride, self.blocks = convolution.stride[0], convolution.kernel_size[0] // convolution.stride[0]
        self._unrolled = (0,) * self.blocks, (0,) * convolution.out_channels
        self._bias, self._weight = convolution.bias.detach().numpy(), self._split_weight(convolution.weight)
        self._matrix, self._matrix_grad = np.zeros((2, *self._weight.shape), np.float32)
        self._table = np.zeros((_round_up_size(capacity), *self._weight.shape[:3]), np.float32)
        self.tiles, self._tiles_grad = np.zeros((2, len(self._table), *self._weight.shape[3:]), np.float32)
        self._products: dict[tuple[str, int], KernelCalls] = {}

    def _split_weight(self, weight: Tensor) -> ndarray:
        """A view with the shape (blocks, blocks, filters, stride, stride, channels)."""
        side = self.blocks, self.stride
        return _to_channels_last(weight).view(len(weight), *side, *side, -1).permute(1, 3, 0, 2, 4, 5).numpy()

    def _compute_product(self, result: str) -> None:
        if (result, self._rows) not in self._products:
            table, tiles, tiles_grad = (
                th.from_numpy(array[: self._rows]).flatten(1) for array in (self._table, self.tiles, self._tiles_grad)
            )
            matrix, matrix_grad = (th.from_numpy(a).view(table.shape[1], -1) for a in (self._matrix, self._matrix_grad))
            operands = {
                "table": (table, tiles, matrix.t()),
                "matrix_grad": (matrix_grad, table.t(), tiles),
                "tiles_grad": (tiles_grad, table, matrix),
            }
            self._products[result, self._rows] = plan_matmul(*operands[result]) or []
        for step in self._products[result, self._rows]:
            step()

    def forward(self, out: ndarray, ids: ndarray, count: int) -> None:
        self._ids, self._count, self._rows = ids, count, _round_up_size(count)
        np.copyto(self._matrix, self._weight)
        self._compute_product("table")
        _sum_entries(out, self._table, ids, self._bias, *self._unrolled)

    def backward(self, grad: ndarray, weight_grad: Tensor, bias_grad: Tensor) -> None:
        _scatter_gradients(self._table[: self._rows], grad, self._ids, *self._unrolled)  # the padding rows get zeros
        self._compute_product("matrix_grad")
        np.copyto(self._split_weight(weight_grad), self._matrix_grad)
        sum_rows(bias_grad.numpy(), grad.reshape(-1, len(bias_grad)))

    def compute_pre_activation_grad(self) -> ndarray:
        """The gradient of the tiles before their ReLU. Call it after ``backward``."""
        self._compute_product("tiles_grad")
        mask_nonpositive(self._tiles_grad[: self._count].ravel(), self.tiles[: self._count].ravel())
        return self._tiles_grad[: self._count]


class _TiledConvolutions:
    """Convolutions of ``pixels / 255`` with ReLUs between them: tiled while few tiles are distinct, then dense."""

    def __init__(self, pixels: Tensor, modules: Any) -> None:
        self._pixels, self._modules, self._parameters = pixels, modules, list(modules.parameters())
        (batch, _, height, width), side = pixels.shape, modules[0].stride[0]
        image = _to_channels_last(pixels).numpy().reshape(batch * height // side, side, width // side, -1)
        self._deduplicators: list[Any] = [TileDeduplicator(image.view(np.uint64), batch, MAX_DISTINCT_FRACTIONS[0])]
        self._layers: list[_TiledLayer] = []
        self._maps: list[Tensor] = []  # each layer's dense output, which only the last tiled layer fills
        for convolution, max_fraction in zip(modules[::2], MAX_DISTINCT_FRACTIONS, strict=False):
            if self._layers:
                stride, ids = convolution.stride[0], self._deduplicators[-1].ids
                self._deduplicators.append(
                    PatchDeduplicator(ids, stride + self._layers[-1].blocks - 1, stride, max_fraction)
                )
            self._layers.append(_TiledLayer(convolution, len(self._deduplicators[-1].content)))
            sides = (length - self._layers[-1].blocks + 1 for length in self._deduplicators[-1].ids.shape[1:])
            self._maps.append(th.empty(batch, *sides, convolution.out_channels).permute(0, 3, 1, 2))
        self.out = self._maps[-1]

    def forward(self, keeps_graph: bool) -> None:
        counts = list(
            takewhile(lambda count: count >= 0, (deduplicator.find_distinct() for deduplicator in self._deduplicators))
        )
        self._depth = len(counts)
        if counts:
            self._forward_tiled(counts)
        if self._depth < len(self._layers):
            self._dense_input = self._maps[self._depth - 1].detach().requires_grad_() if counts else self._pixels
            with th.set_grad_enabled(keeps_graph):
                self._dense_output = self._modules[2 * self._depth :](
                    self._dense_input.relu() if counts else self._dense_input / 255
                )
            self.out.copy_(self._dense_output.detach())

    def _forward_tiled(self, counts: list[int]) -> None:
        layers, deduplicators, last = self._layers, self._deduplicators, len(counts) - 1
        pixels = deduplicators[0].content[: counts[0]].view(np.uint8)
        divide_bytes(layers[0].tiles[: counts[0]].ravel(), pixels.ravel(), 255.0)
        for index in range(last):
            hidden = layers[index + 1].tiles[: counts[index + 1]]
            layers[index].forward(hidden, deduplicators[index + 1].patches[: len(hidden)], counts[index])
            relu(hidden.ravel())
        layers[last].forward(_to_channels_last(self._maps[last]).numpy(), deduplicators[last].ids, counts[last])

    def backward(self, grad: Tensor, grads: list[Tensor]) -> None:
        tiled_count = 2 * self._depth
        if self._depth < len(self._layers):
            dense_grads = th.autograd.grad(
                self._dense_output, self._parameters[tiled_count:] + [self._dense_input] * bool(tiled_count), grad
            )
            copy_tensors(grads[tiled_count:], dense_grads[: len(grads) - tiled_count])
            grad = dense_grads[-1]
        for index in reversed(range(self._depth)):
            is_last = index == self._depth - 1
            output_grad = (
                _to_channels_last(grad).contiguous().numpy()
                if is_last
                else self._layers[index + 1].compute_pre_activation_grad()
            )
            self._layers[index].backward(output_grad, *grads[2 * index : 2 * index + 2])


class _TiledFunction(th.autograd.Function):
    """The sizes depend on the images, so the forward and backward passes run eagerly inside the trace."""

    @staticmethod
    def forward(context: Any, tracer: OpTracer, pixels: Tensor, layers: nn.Module, *parameters: Tensor) -> Tensor:
        with tracer.pause_tracing():
            convolutions = _TiledConvolutions(pixels, layers)
            out = convolutions.out.detach()
        # A cycle through autograd's graph would never be collected, and would hold the model with its replay.
        context.tracer, context.convolutions, context.parameters = weakref.proxy(tracer), convolutions, parameters
        tracer.run_eagerly(partial(convolutions.forward, any(context.needs_input_grad)))
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [th.empty_like(parameter) for parameter in context.parameters]
        context.tracer.run_eagerly(
            partial(context.convolutions.backward, grad.detach(), [tensor.detach() for tensor in grads])
        )
        return None, None, None, *grads


def _is_tileable(layer: Any, sides: list[int]) -> bool:
    """Whether ``layer`` is an unpadded convolution of 2 or 3 strides whose stride divides the input's ``sides``."""
    if type(layer) is not nn.Conv2d or layer.bias is None:
        return False
    if th.is_grad_enabled() and not all(parameter.requires_grad for parameter in layer.parameters()):
        return False
    stride, kernel = layer.stride[0], layer.kernel_size[0]
    options = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.weight.dtype
    is_supported = options == ((kernel,) * 2, (stride,) * 2, (0, 0), (1, 1), 1, th.float32)
    fits = kernel in (2 * stride, 3 * stride) and stride <= 8 and not any(side % stride for side in sides)
    return is_supported and fits and layer.out_channels <= 256 and _to_channels_last(layer.weight).is_contiguous()


def compute_tiled_feature_maps(convolutions: nn.Sequential, pixels: Tensor) -> Tensor | None:
    """``convolutions(pixels / 255)``, or None unless a tracer is active and at least two layers are tileable."""
    tracer = OpTracer.get_current()
    if (
        tracer is None
        or pixels.dtype != th.uint8
        or has_unstable_storage(pixels)
        or not _to_channels_last(pixels).is_contiguous()
    ):
        return None
    modules: list[Any] = list(convolutions)
    depth, sides = 0, list(pixels.shape[2:])
    for layer in modules[: 6 if len(pixels) >= MIN_THIRD_LAYER_BATCH_SIZE else 4 : 2]:
        if not _is_tileable(layer, sides) or (depth and type(modules[2 * depth - 1]) is not nn.ReLU):
            break
        if depth < 2 and layer.stride[0] == 1:  # with a tile for each pixel, the tables would outgrow the maps
            break
        depth, sides = depth + 1, [(side - layer.kernel_size[0]) // layer.stride[0] + 1 for side in sides]
    if depth < 2:
        return None
    line_bytes = modules[0].stride[0] * pixels.shape[1]
    if line_bytes % 8 or modules[0].stride[0] * line_bytes > 8 * MAX_TILE_WORDS:
        return None
    layers = convolutions[: 2 * depth - 1]
    return convolutions[2 * depth - 1 :](_TiledFunction.apply(tracer, pixels, layers, *layers.parameters()))
