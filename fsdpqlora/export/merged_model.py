"""Writes a run's result as a whole transformers model."""

from pathlib import Path

import torch
from torch import Tensor

from fsdpqlora.export.hf_model import config_changes, write_image_settings, write_model
from fsdpqlora.export.hf_tokenizer import write_models_tokenizer
from fsdpqlora.export.merge import MergedWeights
from fsdpqlora.export.model_card import CARD, merged_card
from fsdpqlora.export.nf4 import Nf4Packer
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.model.build import file_layout_of
from fsdpqlora.model.cache.describe import ModelSizes, base_on_meta
from fsdpqlora.model.hf.meta_model import init_on_meta
from fsdpqlora.model.quantization.apply import check_quantizer, quantizer_of
from fsdpqlora.system.logging import Progress, log
from fsdpqlora.system.process import tune_heap
from fsdpqlora.weights.cache.storage import DiskNeed
from fsdpqlora.weights.lazy import numel

MIN_KEPT_SHARE = 0.9  # of the adapter's update. A merge that rounds away more gets a warning


class Merge:
    def __init__(
        self, run: TrainedRun, base: str, dtype: torch.dtype, in_nf4: bool, device: torch.device, target: Path
    ) -> None:
        """Fetches the base model, and runs every check that needs no weight to be read."""
        spec = run.spec
        if base == "dequantized":
            check_quantizer(spec.config, device)
            quantizer = quantizer_of(spec.config)
            if quantizer and quantizer.depends_on_device and device.type != run.record.device:
                log.warning(f"The quantizer finds slightly different codes on a {device.type} than it did in the run.")
        tune_heap(spec.pretrained.hidden_size)
        stored = run.base_tensors(device, DiskNeed(target, ModelSizes.of(spec, base_on_meta(spec)).merged))
        meta_model = run.build_meta_model(stored)
        hf_model = init_on_meta(meta_model.hf_config, dtype, "eager", spec.config.trust_remote_code)
        self._run = run
        self._base = base
        self._dtype = dtype
        self._changes = config_changes(spec.pretrained.hf_config, meta_model.hf_config)
        self._weights = dict(hf_model.named_parameters())
        self._layout = file_layout_of(spec, stored)
        self._merged = MergedWeights(spec, meta_model, base == "dequantized", device)
        self._total = sum(weight.nbytes for weight in self._weights.values())
        self.disk_bytes = self._total + sum(map(numel, self._layout.others.values())) * dtype.itemsize
        self._packer = None
        if in_nf4:
            self._packer = Nf4Packer(hf_model, self._layout, spec.probe.nonstandard_linears, dtype, device)
            self._merged.keeps_updates = True
            self.disk_bytes -= self._packer.bytes_saved()

    def write(self, folder: Path) -> None:
        run = self._run
        pretrained = run.spec.pretrained
        packer = self._packer
        with Progress("Merging", self._total) as progress:

            def read(name: str) -> Tensor | dict[str, Tensor]:
                like = self._weights.get(name)
                progress.advance(0 if like is None else like.nbytes)
                weight = self._merged.read(name, None if like is None else like.dtype)
                return packer.pack(name, weight, self._merged.update) if packer and name in packer.linears else weight

            quantization = packer.quantization_config() if packer else None
            write_model(
                folder, self._layout, read, pretrained.files, self._changes, self._dtype, run.end_tokens, quantization
            )
        trust_remote_code = run.spec.config.trust_remote_code
        write_models_tokenizer(folder, pretrained, run.tokenizer_origin, run.end_tokens, trust_remote_code)
        write_image_settings(folder, pretrained, run.record)
        card = merged_card(run.record, self._base)
        if packer:
            card += f"\nIt is stored in bitsandbytes' NF4, for which vLLM needs `vllm-bnb-plugin`. {packer.cost()}\n"
            log.info(packer.cost())
            if (kept := packer.kept_share()) is not None and kept < MIN_KEPT_SHARE and self._base == "dequantized":
                log.warning(
                    "Much of the training is rounded away, because dequantized weights round back to their NF4 values. "
                    "Pass --base original, or serve the adapter on its base."
                )
        (folder / CARD).write_text(card, encoding="utf-8")
