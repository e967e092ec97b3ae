"""HQQ weights of 2, 3, 4 or 8 bits, quantized by the hqq library and packed to their true size."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..kernels.storage import BLOCK, QuantizedWeight, pack
from .quantized import WORD, Filler, QuantizedLinear, frozen_parameter
from .shards import fill_from_whole
from .sources import Source


class HqqLinear(QuantizedLinear):
    affine = True

    def __init__(self, linear: nn.Module, bits: int, dtype: torch.dtype) -> None:
        super().__init__(linear, bits, dtype)
        # Half precision saves half a bit a weight. It is fp16 even beside bf16, which cannot hold an 8-bit zero.
        stored = torch.float32 if dtype == torch.float32 else torch.float16
        self.scales = frozen_parameter(self.blocks, dtype=stored)
        self.zeros = frozen_parameter(self.blocks, dtype=stored)

    def quantized_weight(self) -> QuantizedWeight:
        return QuantizedWeight(self.shape, self.codes.view(torch.uint8), self.scales.float(), self.zeros.float(), True)

    def filler(self, source: Source, device: torch.device, turn: int) -> Filler:
        return _Quantizer(self, device, turn)


class _Quantizer:
    """The solver stops on the error of the whole tensor, so one rank solves each tensor and sends the others it."""

    def __init__(self, layer: HqqLinear, device: torch.device, turn: int) -> None:
        assert isinstance(layer.codes, DTensor)
        mesh = layer.codes.device_mesh
        self._layer, self._device, self._group = layer, device, mesh.get_group(mesh.ndim - 1)
        self._owner = turn % self._group.size()
        self.span = range(layer.out_features * layer.in_features if self._owner == self._group.rank() else 0)
        self._pieces: list[Tensor] = []
        self._solved: list[Tensor] = []

    def write(self, offset: int, values: Tensor) -> None:
        self._pieces.append(values.to(self._device))
        if offset + len(values) == len(self.span):
            self._solved = self._solve()

    def _solve(self) -> list[Tensor]:
        from hqq.core.quantize import BaseQuantizeConfig, Quantizer

        # Repeating the last value fills the last group without widening its range.
        values = torch.cat([*self._pieces, self._pieces[-1][-1:].expand(-len(self.span) % BLOCK)])
        self._pieces.clear()
        settings = BaseQuantizeConfig(nbits=self._layer.bits, group_size=BLOCK, axis=1)["weight_quant_params"]
        codes, meta = Quantizer.quantize(values.view(-1, BLOCK), **settings, bitpack=False, device=str(self._device))
        return [
            pack(codes.to(torch.uint8), self._layer.bits).view(WORD),
            meta["scale"].flatten(),
            meta["zero"].flatten(),
        ]

    def finish(self) -> None:
        for parameter in (self._layer.codes, self._layer.scales, self._layer.zeros):
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._device)
            if self._solved:
                whole.copy_(self._solved.pop(0))
            dist.broadcast(whole, group=self._group, group_src=self._owner)
            fill_from_whole(parameter, whole)
