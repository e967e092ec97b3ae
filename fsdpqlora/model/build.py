"""The passes that build the model, in their order."""

from dataclasses import dataclass
from typing import Any

from ..config import Config, is_given
from ..console import log
from ..devices import Precision
from ..kernels.dispatch import Kernels
from ..world import World
from .adapters import AdapterSettings, Lora, adapt, initialize_adapters
from .kernel_choice import choose_kernels
from .load import load
from .loss import NextTokenLoss
from .match import Slot, list_slots, match
from .peft_format import SavedAdapter, peft_config, peft_tensors
from .pretrained import Pretrained
from .quantized import quantize
from .recompute import recompute
from .shard import shard
from .skeleton import build_skeleton
from .weights import StoredTensor, list_tensors


@dataclass(frozen=True)
class Model:
    loss: NextTokenLoss
    adapters: dict[str, Lora]
    adapter_config: dict[str, Any]
    kernels: Kernels
    weights: list[tuple[Slot, StoredTensor]]
    start: SavedAdapter | None


def assemble(config: Config, pretrained: Pretrained, precision: Precision, world: World) -> Model:
    """Everything that can refuse a run. The model holds no memory yet, and the download comes last."""
    start = SavedAdapter.open(config.init_adapter, config.lora_dropout) if config.init_adapter else None
    settings = _adapter_settings(config, start)
    model = build_skeleton(pretrained.architecture, precision.frozen, config.trust_remote_code)
    module_names = [name for name, _ in model.named_modules()]
    kernels = choose_kernels(config.kernels, model, precision.compute, world)
    quantize(model, config.double_quant, precision.compute, kernels)
    slots = list_slots(model)
    adapters = adapt(model, settings, precision.compute)
    if start:
        start.check_fits(peft_tensors(adapters))
    if config.use_gradient_checkpointing is not False:
        recompute(model, config.reentrant_checkpointing)
    stored = world.leaders_first(lambda: list_tensors(pretrained.files.fetch_weights()))
    weights = match(slots, stored, pretrained.files.name)
    adapter_config = peft_config(settings, list(adapters), module_names, pretrained.files.name)
    return Model(NextTokenLoss(model), adapters, adapter_config, kernels, weights, start)


def materialize(model: Model, config: Config, world: World) -> None:
    shard(model.loss, model.adapters, world.mesh, world.device, offload=config.use_cpu_offload is True)
    load(model.weights, world.device, 2 if config.loading_workers == -1 else config.loading_workers, config.low_memory)
    if model.start:
        model.start.fill(peft_tensors(model.adapters))
    else:
        initialize_adapters(model.adapters, config.seed)
    log.debug(str(model.loss.model))


def _adapter_settings(config: Config, start: SavedAdapter | None) -> AdapterSettings:
    if start is None:
        targets = tuple(str(config.lora_target_modules).split(","))
        return AdapterSettings(config.lora_rank, config.lora_alpha, config.lora_dropout, targets)
    saved = {"lora_rank": start.settings.rank, "lora_alpha": start.settings.alpha, "lora_target_modules": None}
    for flag, value in saved.items():
        if is_given(config, flag) and getattr(config, flag) != value:
            log.warning(f"--{flag} does not apply: --init_adapter sets the rank, alpha and targets.")
    return start.settings
