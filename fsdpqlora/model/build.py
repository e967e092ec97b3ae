"""The passes that build the model, in their order: outline, assemble, place."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..config import Config, recipe_of
from ..console import log
from ..devices import Precision
from ..errors import UserError
from ..kernels.dispatch import Kernels
from ..world import World
from .activations import offload_activations, recompute
from .adapter_plan import AdapterPlan, plan_adapters
from .adapters import Adapted, adapt, initialize_adapters
from .blocks import Block, make_blocks, movable_layers
from .expand import MARK, Expansion
from .experts import split_experts
from .fuse import fuse
from .load import Slot, list_slots, load
from .lora import AdapterSettings, Lora
from .loss import NextTokenLoss
from .match import match
from .packed import gather_packed
from .peft_format import peft_tensors
from .placement import Placement
from .pretrained import Pretrained
from .probe import Layout
from .quantize import quantize
from .random_weights import random_sources
from .shard import shard
from .skeleton import build_skeleton, find_layers, text_modules, unfreeze
from .sources import Source, Sources, fingerprint
from .stream import LayerStream
from .tokens import TokenRows, grow_sources, train_token_rows, with_vocabulary
from .transfer import HOST, HostMemory
from .weights import list_tensors


@dataclass(frozen=True)
class Blueprint:
    """All that decides a model's structure."""

    config: Config
    pretrained: Pretrained
    layout: Layout
    precision: Precision
    kept_adapters: AdapterSettings | None = None  # a continued run's, in the place of its --init_adapter's


@dataclass(frozen=True)
class Outline:
    model: Any  # transformers' own, with any new layers and tokens, and what is to train unfrozen
    architecture: Any
    sources: Sources
    plan: AdapterPlan | None
    token_rows: Sources = field(default_factory=dict)  # trained ones, where no adapter brings them


@dataclass(frozen=True)
class Model:
    loss: NextTokenLoss
    blocks: list[Block]
    architecture: Any
    sources: Sources
    slots: list[Slot]
    plan: AdapterPlan | None
    adapters: dict[str, Lora]
    token_rows: dict[str, TokenRows]
    embedding: Source
    stored: Sources | None = None  # the tensors in the base's files

    @cached_property
    def fingerprint(self) -> str | None:
        return fingerprint(self.stored) if self.stored else None

    def trained_tensors(self) -> dict[str, Any]:
        """By their names in the saved result."""
        return {slot.name: slot.tensor for slot in self.slots if slot.tensor.requires_grad} | self.added_tensors()

    def added_tensors(self) -> dict[str, Any]:
        """The trainable weights that transformers' model has no place for, by PEFT's names."""
        return peft_tensors({**self.adapters, **self.token_rows})

    def check_its_start_fits(self) -> None:
        if self.plan and self.plan.start:
            self.plan.start.check_fits(self.added_tensors())

    def use(self, kernels: Kernels) -> None:
        use_kernels(self.loss, kernels)


def use_kernels(root: nn.Module, kernels: Kernels) -> None:
    for module in root.modules():
        if "kernels" in vars(module):
            module.kernels = kernels  # type: ignore[assignment]


def stored_tensors(blueprint: Blueprint) -> Sources:
    return gather_packed(list_tensors(blueprint.pretrained.files.fetch_weights()))


def outline(blueprint: Blueprint, stored: Sources | None = None, device: Any = HOST) -> Outline:
    """Without the tensors that the files have `stored`, the weights are random ones, drawn for `device`."""
    config, pretrained, layout = blueprint.config, blueprint.pretrained, blueprint.layout

    def skeleton(architecture: Any) -> Any:
        return build_skeleton(architecture, blueprint.precision.frozen, layout.attention, config.trust_remote_code)

    recipe, architecture = recipe_of(config), pretrained.architecture
    model, unfit = skeleton(architecture), layout.odd | layout.bypassed
    plan = plan_adapters(model, config, unfit, pretrained, blueprint.kept_adapters) if recipe.adapter else None
    if config.llama_pro_path and not hasattr(architecture, MARK):
        raise UserError(f"{config.llama_pro_path} has no new layers. Make it with scripts/block_expansion.py.")
    sources = (
        random_sources(model, config.seed, device) if stored is None else match(model, stored, pretrained.files.name)
    )

    if recipe.adds_layers and not config.llama_pro_path:
        expansion = Expansion.plan(architecture, config.expansion_rate)
        architecture, sources = expansion.architecture(architecture), expansion.sources(sources, model)
    if pretrained.added_ids:
        architecture = with_vocabulary(architecture, pretrained.vocabulary)
    if architecture is not pretrained.architecture:
        model = skeleton(architecture)
        grow_sources(model, sources)
    if recipe.trains_all:
        unfreeze(text_modules(model))
    for index in getattr(architecture, MARK) if recipe.adds_layers else []:
        unfreeze(find_layers(model)[1][index])
    return Outline(model, architecture, sources, plan)


def assemble(blueprint: Blueprint, outline: Outline) -> Model:
    """The model holds no memory yet, and uses the PyTorch kernels."""
    config, added_ids, dtype = blueprint.config, blueprint.pretrained.added_ids, blueprint.precision.compute
    model, sources, plan, recipe = outline.model, outline.sources, outline.plan, recipe_of(config)
    if recipe.quantizer:
        split_experts(model, sources)
        quantize(model, sources, config, dtype, blueprint.layout.odd, blueprint.pretrained.packing)
    slots = list_slots(model, sources)
    embedding = next(slot.source for slot in slots if slot.tensor is model.get_input_embeddings().weight)
    adapters, dropout_keys = adapt(model, plan.targets, plan.settings, dtype) if plan else ({}, None)
    token_rows = train_token_rows(model, added_ids, sources) if added_ids and not recipe.trains_all else {}
    fuse(model)
    blocks = make_blocks(model)
    loss = NextTokenLoss(model, dtype, dropout_keys)
    return Model(loss, blocks, outline.architecture, sources, slots, plan, adapters, token_rows, embedding)


def assemble_from_files(blueprint: Blueprint, kernels: Kernels, world: World) -> Model:
    """Downloads the weights, once on each machine, and refuses any that do not fit the model."""
    stored = None
    if not blueprint.config.random_weights:
        stored = world.leaders_first(lambda: stored_tensors(blueprint))
    model = assemble(blueprint, outline(blueprint, stored, world.device))
    model.use(kernels)
    model.check_its_start_fits()
    return replace(model, stored=stored)


def place(model: Model, blueprint: Blueprint, placement: Placement, world: World, filled: bool = True) -> None:
    """Gives the model its memory, and then its weights unless it is only to be tried."""
    config, blocks, host = blueprint.config, model.blocks, HostMemory(world.device)
    offloaded = placement.offloaded_layers(movable_layers([block.trains for block in blocks]))
    recompute((blocks[index] for index in placement.recomputed_layers()), config.reentrant_checkpointing)
    offload_activations(blocks, placement.activation_layers(len(blocks)), placement.most_tokens, host, world.device)
    shard(model.loss, blocks, offloaded, host, config, blueprint.precision, world)
    if filled:
        workers = 2 if config.loading_workers == -1 else config.loading_workers
        load(model.slots, world.device, world.mesh.size(-1), workers, config.low_memory)
        world.wait_for_all()  # for a rank with a slower disk
    streamed = [index for index in offloaded if not isinstance(blocks[index].layer, FSDPModule)]
    stream = LayerStream(blocks, streamed, world.device) if streamed else None
    if filled:
        initialize_added_weights(model, stream, config.seed)
        log.debug(str(model.loss))


def initialize_added_weights(model: Model, stream: LayerStream | None, seed: int) -> None:
    for index, block in enumerate(model.blocks if model.plan and model.plan.settings.kind.measures else ()):
        _measure_frozen_weights(block.layer, index, stream)
    initialize_adapters(model.adapters, seed)
    for rows in model.token_rows.values():
        rows.initialize()
    if model.plan and model.plan.start:
        model.plan.start.fill(model.added_tensors())


def _measure_frozen_weights(layer: Any, index: int, stream: LayerStream | None) -> None:
    if stream:
        stream.enter(index)
    if sharded := isinstance(layer, FSDPModule):
        layer.unshard()
    for module in layer.modules():
        if isinstance(module, Adapted):
            module.adapter.measure(module.base)
    if sharded:
        layer.reshard()
