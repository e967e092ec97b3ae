"""The passes that build the model, in their order."""

from dataclasses import dataclass
from typing import Any

from ..config import Config, recipe_of
from ..console import log
from ..devices import Precision
from ..errors import UserError
from ..world import World
from .activations import offload_activations, recompute
from .adapter_plan import AdapterPlan, plan_adapters
from .adapters import Adapted, Lora, adapt, initialize_adapters
from .blocks import Block, make_blocks
from .expand import MARK, Expansion
from .experts import split_experts
from .kernel_choice import install_kernels
from .load import Slot, list_slots, load
from .loss import NextTokenLoss
from .match import match
from .packed import gather_packed
from .peft_format import peft_tensors
from .pretrained import Pretrained
from .probe import Layout
from .quantize import check_quantizer, quantize
from .shard import shard
from .skeleton import build_skeleton, find_layers, text_modules, unfreeze
from .sources import Sources
from .tokens import TokenRows, grow_sources, train_token_rows, with_vocabulary
from .weights import list_tensors


@dataclass(frozen=True)
class Model:
    loss: NextTokenLoss
    blocks: list[Block]
    architecture: Any  # with any new layers and tokens
    sources: Sources
    slots: list[Slot]
    plan: AdapterPlan | None
    adapters: dict[str, Lora]
    token_rows: dict[str, TokenRows]
    kernels: str

    def added_tensors(self) -> dict[str, Any]:
        """The trainable weights that transformers' model has no place for, by PEFT's names."""
        return peft_tensors({**self.adapters, **self.token_rows})


def assemble(config: Config, pretrained: Pretrained, layout: Layout, precision: Precision, world: World) -> Model:
    """Everything that can refuse a run. The model holds no memory yet."""

    def skeleton(architecture: Any) -> Any:
        return build_skeleton(architecture, precision.frozen, layout.attention, config.trust_remote_code)

    recipe, architecture = recipe_of(config), pretrained.architecture
    model = skeleton(architecture)
    plan = (
        plan_adapters(model, config, layout.odd | layout.bypassed, pretrained.added_ids)
        if recipe.uses_adapters
        else None
    )
    if config.llama_pro_path and not hasattr(architecture, MARK):
        raise UserError(f"{config.llama_pro_path} has no new layers. Make it with scripts/block_expansion.py.")
    with world.together():
        check_quantizer(config, world.device)
    stored = world.leaders_first(lambda: gather_packed(list_tensors(pretrained.files.fetch_weights())))
    sources = match(model, stored, pretrained.files.name)

    if recipe.method == "llama_pro" and not config.llama_pro_path:
        expansion = Expansion.plan(architecture, config.expansion_rate)
        architecture, sources = expansion.architecture(architecture), expansion.sources(sources, model)
    if pretrained.added_ids:
        architecture = with_vocabulary(architecture, pretrained.vocabulary)
    if architecture is not pretrained.architecture:
        model = skeleton(architecture)
        grow_sources(model, sources)

    if recipe.method == "full":
        unfreeze(text_modules(model))
    for index in getattr(architecture, MARK) if recipe.method == "llama_pro" else []:
        unfreeze(find_layers(model)[1][index])
    if recipe.quantizer:
        split_experts(model, sources)
        quantize(model, sources, config, precision.compute, layout.odd)
    kernels = install_kernels(model, config.kernels, precision.compute, world)
    slots = list_slots(model, sources)
    adapters = adapt(model, plan.targets, plan.settings, precision.compute) if plan else {}
    adds_rows = pretrained.added_ids and recipe.method != "full"
    token_rows = train_token_rows(model, pretrained.added_ids, sources) if adds_rows else {}
    if config.use_gradient_checkpointing is not False:
        recompute(model, config.reentrant_checkpointing)
    if config.use_activation_cpu_offload is True:
        offload_activations(model)
    blocks = make_blocks(model)

    built = Model(NextTokenLoss(model), blocks, architecture, sources, slots, plan, adapters, token_rows, kernels)
    if plan and plan.start:
        plan.start.check_fits(built.added_tensors())
    return built


def materialize(model: Model, config: Config, precision: Precision, world: World) -> None:
    shard(model.loss, model.blocks, config, precision, world)
    workers = 2 if config.loading_workers == -1 else config.loading_workers
    load(model.slots, world.device, world.mesh.size(-1), workers, config.low_memory)
    world.wait_for_all()  # for a rank with a slower disk
    if model.plan and model.plan.settings.dora:
        _measure_frozen_weights(model.blocks)
    initialize_adapters(model.adapters, config.seed)
    for rows in model.token_rows.values():
        rows.initialize()
    if model.plan and model.plan.start:
        model.plan.start.fill(model.added_tensors())
    log.debug(str(model.loss))


def _measure_frozen_weights(blocks: list[Block]) -> None:
    for block in blocks:
        block.layer.unshard()
        for module in block.layer.modules():
            if isinstance(module, Adapted):
                module.adapter.measure(module.base)
        block.layer.reshard()
