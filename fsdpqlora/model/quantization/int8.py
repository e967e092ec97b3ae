"""Runs the frozen matmuls of training on 8-bit integers. `kernels/int8_reference.py` has the scheme."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.int8_reference import OUTLIERS, Int8Rows, Outliers, largest_inputs, weight_scales
from fsdpqlora.kernels.quantized_weight import QuantizedWeight


class LastInput:
    """Remembers the last input that was quantized, so that q, k and v, or gate and up, quantize it only once."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._storage: Callable[[], object] = lambda: None  # weak, so that the input does not outlive its layer
        self._view: tuple[Any, ...] = ()
        self._quantized: tuple[Int8Rows, Outliers] | None = None

    def quantize(self, x: Tensor, outliers: Outliers, kernels: Kernels) -> tuple[Int8Rows, Outliers]:
        """Returns the quantized rows and their outliers. The first layer to pass an input decides the outliers."""
        view = (x.shape, x.stride(), x.storage_offset(), x.dtype, x._version)
        if self._quantized is None or self._storage() is not x.untyped_storage() or self._view != view:
            self.forget()
            self._quantized = (kernels.int8_rows(x, outliers), outliers)
            self._storage = weakref.ref(x.untyped_storage(), lambda _: self.forget())
            self._view = view
        return self._quantized


class Int8Matmul(nn.Module):
    """Holds one quantized layer's INT8 scales and outliers. They are calibrated once, without training data."""

    forward_scales: Tensor
    backward_scales: Tensor
    outlier_indices: Tensor
    outlier_mask: Tensor

    def __init__(self, shape: tuple[int, int], last_input: LastInput) -> None:
        super().__init__()
        out_features, in_features = shape
        self.register_buffer("forward_scales", torch.ones(out_features), persistent=False)
        self.register_buffer("backward_scales", torch.ones(in_features), persistent=False)
        self.register_buffer("outlier_indices", torch.zeros(OUTLIERS, dtype=torch.int32), persistent=False)
        self.register_buffer("outlier_mask", torch.zeros(in_features, dtype=torch.bool), persistent=False)
        self.wants_calibration = False
        self.is_enabled = False  # `calibrate_int8` enables it, and `exact_matmuls` disables it for a while
        self._last_input = last_input

    def calibrate(self, x: Tensor, dense: Tensor) -> None:
        self.forward_scales, self.backward_scales = weight_scales(dense)
        self.outlier_indices, self.outlier_mask = largest_inputs(x)
        self.wants_calibration = False

    def forward(
        self, x: Tensor, weight: QuantizedWeight, kernels: Kernels, backward: bool, into: Tensor | None
    ) -> Tensor:
        """Does what `Kernels.matmul` does."""
        if backward:
            self._last_input.forget()
            rows = kernels.int8_rows(x, None)
            matrix = kernels.int8_weight(weight, self.backward_scales, None, x.dtype)
        else:
            rows, outliers = self._last_input.quantize(x, Outliers(self.outlier_indices, self.outlier_mask), kernels)
            matrix = kernels.int8_weight(weight, self.forward_scales, outliers, x.dtype)
        out = x.new_empty(len(x), len(matrix.values)) if into is None else into
        kernels.int8_matmul(rows, matrix, out, into is not None)
        return out


def int8_matmuls(root: nn.Module) -> list[Int8Matmul]:
    return [module for module in root.modules() if isinstance(module, Int8Matmul)]


@contextmanager
def exact_matmuls(root: nn.Module) -> Iterator[None]:
    enabled = [module for module in int8_matmuls(root) if module.is_enabled]
    for module in enabled:
        module.is_enabled = False
    try:
        yield
    finally:
        for module in enabled:
            module.is_enabled = True
