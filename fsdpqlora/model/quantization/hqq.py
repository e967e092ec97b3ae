"""Stores HQQ weights of 2, 3, 4 or 8 bits, quantized by the hqq library and packed to their true size."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.distributed.dtensor import copy_local_shard
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.kernels.quantized_weight import BLOCK, QuantizedWeight, pack
from fsdpqlora.model.quantization.linear import WORD, QuantizedLinear, ShardWriter, frozen_parameter
from fsdpqlora.weights.lazy import LazyTensor

# The solver needs about 24 bytes per weight beside shards that nearly fill the GPU. An 8B model's tensors fit at once.
SOLVER_CHUNK_NUMEL = 2**26


class HqqLinear(QuantizedLinear):
    affine = True
    depends_on_device = True

    def __init__(self, linear: nn.Module, bits: int, dtype: torch.dtype) -> None:
        super().__init__(linear, bits, dtype)
        # Half precision saves half a bit per weight. It is fp16 even beside bf16, which cannot hold an 8-bit zero.
        stored = torch.float32 if dtype == torch.float32 else torch.float16
        self.scales = frozen_parameter(self.blocks, dtype=stored)
        self.zeros = frozen_parameter(self.blocks, dtype=stored)

    @classmethod
    def replacing(cls, linear: nn.Module, config: ModelConfig, dtype: torch.dtype) -> "HqqLinear":
        return cls(linear, config.n_bits, dtype)

    @staticmethod
    def check_library(device: torch.device) -> None:
        import_hqq()

    @staticmethod
    def loading_bytes(weights: int, on_a_gpu: bool) -> int:
        bytes_per_weight = 24 if on_a_gpu else 36  # on a GPU, the solver works in fp16
        return bytes_per_weight * min(weights, SOLVER_CHUNK_NUMEL) + 2 * weights

    def view_of(self, holder: Any, matrices: tuple[int, ...]) -> QuantizedWeight:
        codes = holder.codes.view(torch.uint8)
        return QuantizedWeight(self.shape, codes, holder.scales.float(), holder.zeros.float(), affine=True)

    def shard_writer(self, source: LazyTensor, device: torch.device, turn: int) -> ShardWriter:
        return _Quantizer(self, device, turn)


class _Quantizer:
    """Has one rank solve each tensor and broadcast it, because the solver stops on the full tensor's error."""

    def __init__(self, layer: HqqLinear, device: torch.device, turn: int) -> None:
        mesh = layer.codes.device_mesh if isinstance(layer.codes, DTensor) else None
        self._layer = layer
        self._device = device
        self._group = mesh.get_group(mesh.ndim - 1) if mesh else None
        rank, ranks = (self._group.rank(), self._group.size()) if self._group else (0, 1)
        self._owner = turn % ranks
        self.span = range(layer.out_features * layer.in_features if self._owner == rank else 0)
        self._pieces: list[Tensor] = []
        self._solved: list[tuple[Tensor, Tensor, Tensor]] = []

    def write(self, offset: int, values: Tensor) -> None:
        self._pieces.append(values.to(self._device))
        if (end := offset + len(values)) == len(self.span) or end % SOLVER_CHUNK_NUMEL == 0:
            self._solved.append(self._solve())

    def _solve(self) -> tuple[Tensor, Tensor, Tensor]:
        hqq = import_hqq()
        last = self._pieces[-1]
        # Repeating the last value fills the last group without widening its range.
        values = torch.cat([*self._pieces, last[-1:].expand(-len(last) % BLOCK)]).view(-1, BLOCK)
        self._pieces.clear()
        settings = hqq.BaseQuantizeConfig(nbits=self._layer.bits, group_size=BLOCK, axis=1)["weight_quant_params"]
        codes, meta = hqq.Quantizer.quantize(values, **settings, bitpack=False, device=str(self._device))
        packed = pack(codes.to(torch.uint8), self._layer.bits).view(WORD)
        return packed, meta["scale"].flatten(), meta["zero"].flatten()

    def finish(self) -> None:
        for kind, parameter in enumerate((self._layer.codes, self._layer.scales, self._layer.zeros)):
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._device)
            if self._solved:
                whole.copy_(torch.cat([parts[kind] for parts in self._solved]))
            if self._group:
                dist.broadcast(whole, group=self._group, group_src=self._owner)
            copy_local_shard(parameter, whole)
        self._solved.clear()


def import_hqq() -> Any:
    """Imports hqq on first use, because the import takes seconds."""
    try:
        return importlib.import_module("hqq.core.quantize")
    except ImportError as error:
        raise UserError(
            f"hqq cannot be imported ({first_line(error)}).", "Run DISABLE_CUDA=1 pip install hqq."
        ) from None
