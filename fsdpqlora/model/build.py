"""Builds the model in three stages, each a series of short passes.

1. `build_meta_model` makes transformers' model on the meta device, and finds a lazy source for each weight.
2. `assemble` replaces its modules: quantized layers, adapters, fused kernels and blocks.
3. `parallelize_and_load` shards it, gives it memory and streams the weights in.
"""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.model.adapters import trainable_tokens
from fsdpqlora.model.adapters.apply import apply_adapters, initialize_adapters
from fsdpqlora.model.adapters.experts import ExpertLora, apply_expert_adapters
from fsdpqlora.model.adapters.linear import AdaptedLinear
from fsdpqlora.model.adapters.llama_pro import LLAMA_PRO_KEY, Expansion
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.adapters.serialization import peft_tensors
from fsdpqlora.model.adapters.spec import AdapterSpec, resolve_adapters
from fsdpqlora.model.calibration import calibrate_int8
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.experts.balance import aux_loss_coef
from fsdpqlora.model.experts.exchange import TokenExchange
from fsdpqlora.model.experts.layer import Experts, replace_experts
from fsdpqlora.model.experts.quantize import quantize_experts
from fsdpqlora.model.hf.meta_model import init_on_meta
from fsdpqlora.model.hf.mixers import patch_mixers
from fsdpqlora.model.hf.modules import find_layers, text_modules, unfreeze
from fsdpqlora.model.hf.moe import ExpertsLayout, find_experts
from fsdpqlora.model.hf.patch import patch_modules
from fsdpqlora.model.hf.rope import patch_rope
from fsdpqlora.model.hf.weight_mapping import FileLayout, map_weights
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.load import LoadTarget, list_load_targets, load_weights, own_part
from fsdpqlora.model.parallel.activations import apply_checkpointing, offload_activations
from fsdpqlora.model.parallel.block import Block, make_blocks
from fsdpqlora.model.parallel.disk_reader import DiskReader
from fsdpqlora.model.parallel.fsdp import allocate, apply_fsdp
from fsdpqlora.model.parallel.host_embedding import HostEmbedding, movable_embedding
from fsdpqlora.model.parallel.host_memory import HOST, HostMemory
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.model.parallel.placement import Placement, Slot
from fsdpqlora.model.parallel.sliced_attention import SlicedAttention, can_slice_attention
from fsdpqlora.model.parallel.slices import SlicedMlp, can_slice
from fsdpqlora.model.parallel.weight_offload import WeightOffloader
from fsdpqlora.model.quantization.apply import apply_int8, quantize, warn_of_dense_weights
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import log
from fsdpqlora.weights.cache.converted import ConvertedTensor, cached_state
from fsdpqlora.weights.cache.file import CachedTensor
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, walk
from fsdpqlora.weights.random_init import random_sources


@dataclass(frozen=True)
class MetaModel:
    model: Any  # transformers' model, with any new layers and tokens, and with its trainable weights unfrozen
    hf_config: Any
    sources: LazyStateDict
    experts: dict[str, ExpertsLayout]
    adapter_spec: AdapterSpec | None
    aux_loss_coef: float
    token_rows: LazyStateDict = field(default_factory=dict)  # trained token rows that are not part of an adapter


@dataclass
class Model:
    spec: ModelSpec
    module: CausalLM
    blocks: list[Block]
    hf_config: Any
    sources: LazyStateDict
    load_targets: list[LoadTarget]
    adapter_spec: AdapterSpec | None
    adapters: dict[str, Lora | ExpertLora]
    experts: list[Experts]
    token_rows: dict[str, trainable_tokens.TrainableTokens]
    embedding: LazyTensor
    movable_embedding: nn.Embedding | None
    sliceable: list[SlicedMlp | SlicedAttention | Experts]
    unquantized_linears: list[str]  # routers and the like, by their names within a decoder layer
    stored: LazyStateDict | None = None  # the tensors in the base's files
    disk_reader: DiskReader | None = None
    offloader: WeightOffloader | None = None
    layers_on_host: set[int] = field(default_factory=set)
    image_feeder: ImageFeeder | None = None

    @property
    def weight_kinds(self) -> list[WeightKind]:
        modules = self.module.modules()
        return sorted({module.kind for module in modules if isinstance(module, QuantizedLinear | QuantizedExperts)})

    def trained_tensors(self) -> dict[str, Any]:
        """Returns all trainable weights, by their names in the saved result."""
        unfrozen = {target.name: target.tensor for target in self.load_targets if target.tensor.requires_grad}
        return unfrozen | self.added_tensors()

    def added_tensors(self) -> dict[str, Any]:
        """Returns the trainable weights that transformers' model has no place for, by PEFT's names."""
        return peft_tensors({**self.adapters, **self.token_rows})

    def check_init_adapter(self) -> None:
        if self.adapter_spec and self.adapter_spec.init_adapter:
            self.adapter_spec.init_adapter.check_fits(self.added_tensors())

    def load_init_adapter(self) -> None:
        if self.adapter_spec and self.adapter_spec.init_adapter:
            self.adapter_spec.init_adapter.fill(self.added_tensors())

    def use_kernels(self, kernels: Kernels) -> None:
        for module in self.module.modules():
            if "kernels" in vars(module):
                module.kernels = kernels  # type: ignore[assignment]

    def use_slices(self, slice_tokens: int) -> None:
        """Makes the layers process `slice_tokens` tokens at a time. 0 turns slicing off."""
        self.module.slice_tokens = slice_tokens
        for module in self.sliceable:
            module.use_slices(slice_tokens)

    def freeze(self) -> None:
        """Makes the trained layers frozen ones, for a model that only generates. Call it before it gets memory."""
        for target in self.load_targets:
            if target.tensor.requires_grad:
                weight = target.tensor.requires_grad_(False)
                weight.data = weight.data.to(self.spec.precision.frozen)
        for block in self.blocks:
            block.trains = False

    def keep_experts_in_place(self, exchange: TokenExchange) -> None:
        """Leaves this rank only its own part of the frozen experts. Call it before the model gets memory."""
        for experts in self.experts:
            if experts.is_frozen:
                experts.keep_own_experts(exchange)


def build_meta_model(spec: ModelSpec, stored: LazyStateDict | None = None, device: Any = HOST) -> MetaModel:
    """Runs stage 1. Without `stored` tensors, the weights are drawn at random for `device`.

    With --random_weights, `stored` has only the weights that are cached.
    """
    config = spec.config
    pretrained = spec.pretrained
    recipe = recipe_of(config)
    hf_config = pretrained.hf_config
    if config.llama_pro_path and not hasattr(hf_config, LLAMA_PRO_KEY):
        raise UserError(f"{config.llama_pro_path} has no new layers.", "Make it with scripts/block_expansion.py.")
    model = init_on_meta(hf_config, spec.precision.frozen, spec.probe.attention, config.trust_remote_code)
    if stored is None or config.random_weights:
        sources = random_sources(model, config.seed, device) | (stored or {})
    else:
        sources = map_weights(model, stored, pretrained.files.name)

    if recipe.adds_layers and not config.llama_pro_path:
        expansion = Expansion.of(hf_config, config.expansion_rate)
        hf_config = expansion.expand_config(hf_config)
        sources = expansion.expand_sources(sources, model)
    if pretrained.added_ids:
        hf_config = trainable_tokens.with_vocab_size(hf_config, pretrained.vocab_size)
    if hf_config is not pretrained.hf_config:
        model = init_on_meta(hf_config, spec.precision.frozen, spec.probe.attention, config.trust_remote_code)
        trainable_tokens.grow_sources(model, sources)

    experts = find_experts(model)
    adapter_spec = None
    if recipe.adapter:
        excluded = spec.probe.nonstandard_linears | spec.probe.unused_linears
        adapter_spec = resolve_adapters(model, experts, config, excluded, pretrained, spec.resumed_adapters)
    elif recipe.adds_layers:
        _, layers = find_layers(model)
        for index in getattr(hf_config, LLAMA_PRO_KEY):
            unfreeze(layers[index])
    else:
        unfreeze(text_modules(model))
    adapted = adapter_spec.targets if adapter_spec else []
    return MetaModel(model, hf_config, sources, experts, adapter_spec, aux_loss_coef(model, adapted, config))


def file_layout_of(spec: ModelSpec, stored: LazyStateDict | None) -> FileLayout:
    """Returns the layout with which this model's saved files look like its base model's files."""
    config = spec.config
    hf_config = spec.pretrained.hf_config
    model = init_on_meta(hf_config, spec.precision.frozen, "eager", config.trust_remote_code)
    layout = FileLayout.of(model, stored)
    if recipe_of(config).adds_layers and not config.llama_pro_path:
        return Expansion.of(hf_config, config.expansion_rate).expand_layout(layout, model)
    return layout


def assemble(spec: ModelSpec, meta_model: MetaModel) -> Model:
    """Runs stage 2. The model holds no memory yet, and uses the PyTorch kernels."""
    model = meta_model.model
    sources = meta_model.sources
    adapter_spec = meta_model.adapter_spec
    recipe = recipe_of(spec.config)
    dtype = spec.precision.compute
    patch_mixers(model)
    patch_rope(model)
    replace_experts(model, meta_model.experts, dtype)
    experts = {name: model.get_submodule(name) for name in meta_model.experts}
    unquantized_linears = []
    if recipe.quantizer:
        nonstandard = spec.probe.nonstandard_linears
        unquantized_linears = quantize(model, sources, spec.config, dtype, nonstandard, spec.pretrained.bnb_settings)
        if spec.config.quantized_experts:
            quantize_experts(experts, sources, spec.config, spec.pretrained.has_mxfp4_experts)
        warn_of_dense_weights(model)
    if spec.config.int8_matmul:
        apply_int8(model)
    load_targets = list_load_targets(model, sources)
    embedding = next(target.source for target in load_targets if target.tensor is model.get_input_embeddings().weight)

    adapters: dict[str, Lora | ExpertLora] = {}
    dropout_keys = None
    if adapter_spec:
        on_linears, dropout_keys = apply_adapters(model, adapter_spec.targets, adapter_spec.settings, dtype)
        adapters = {**on_linears, **apply_expert_adapters(model, adapter_spec.expert_targets, dtype)}
    token_rows = {}
    if spec.pretrained.added_ids and not recipe.trains_all:
        token_rows = trainable_tokens.train_token_rows(model, spec.pretrained.added_ids, sources)
    patch_modules(model)
    blocks = make_blocks(model)
    module = CausalLM(model, dtype, dropout_keys, meta_model.aux_loss_coef)
    mlps = [SlicedMlp(block.layer, spec.precision) for block in blocks if can_slice(block.layer)]
    attentions = [SlicedAttention(block.layer, spec.precision) for block in blocks if can_slice_attention(block.layer)]
    return Model(
        spec=spec,
        module=module,
        blocks=blocks,
        hf_config=meta_model.hf_config,
        sources=sources,
        load_targets=load_targets,
        adapter_spec=adapter_spec,
        adapters=adapters,
        experts=list(experts.values()),
        token_rows=token_rows,
        embedding=embedding,
        movable_embedding=movable_embedding(model.get_input_embeddings(), module),
        sliceable=[*mlps, *attentions, *experts.values()],
        unquantized_linears=unquantized_linears,
    )


def assemble_from_files(spec: ModelSpec, stored: LazyStateDict | None, kernels: Kernels, world: World) -> Model:
    """Runs stages 1 and 2 on the tensors of a `WeightSupply`, and checks them against the model."""
    meta_model = build_meta_model(spec, stored, world.device)
    stored = None if spec.config.random_weights else stored
    if stored:
        trainable_tokens.mean_init_untrained_rows(meta_model.model, meta_model.sources, spec.pretrained)
    model = assemble(spec, meta_model)
    model.use_kernels(kernels)
    model.check_init_adapter()
    # LLaMA-Pro's new layers start from unquantized weights, whose files the weight cache may have replaced.
    dense = (walk(target.source) for target in model.load_targets if target.attribute != "codes")
    if originals := [each.original for each in chain(*dense) if isinstance(each, ConvertedTensor)]:
        world.local_main_first(lambda: [fetch() for fetch in originals])
    return replace(model, stored=stored)


def parallelize_and_load(model: Model, policy: MemoryPolicy, world: World, load: bool = True) -> None:
    """Runs stage 3. Without `load`, as for the dry run, the memory stays uninitialized."""
    spec = model.spec
    config = spec.config
    blocks = model.blocks
    host = HostMemory(world.device)
    shards = world.mesh.size(-1)
    if policy.experts_in_place:
        group = world.mesh.get_group(world.mesh.ndim - 1)
        # Without weights, this rank takes the worst case: every rank's tokens choose its experts.
        model.keep_experts_in_place(TokenExchange(group, group.rank(), shards, assumed_load=None if load else shards))
    placement = Placement(blocks, policy, shards)
    apply_checkpointing(blocks[: policy.recomputed], config.reentrant_checkpointing)
    offload_activations(blocks, policy.activation_layers(len(blocks)), policy.max_tokens, host, world.device)
    if policy.embedding_on_host:
        assert model.movable_embedding
        allocate(model.movable_embedding, lambda weight: torch.empty_like(weight, device=HOST), recurse=False)
        model.movable_embedding.forward = HostEmbedding(model.movable_embedding, world.device)  # type: ignore
    trains_all = recipe_of(config).trains_all
    with placement.allocating(host, world.device):
        apply_fsdp(model.module, blocks, placement.layers_on_host, host, trains_all, spec.precision, world)
    if load:
        load_weights(model.load_targets, world.device, shards, config.loading_workers, config.read_ahead)
        world.barrier()  # another rank may have a slower disk
    if load and placement.on_disk:
        model.disk_reader = DiskReader(_cached_weights(model, placement), world.device, policy.prefetches)
    model.layers_on_host = placement.layers_on_host
    if placement.fetched:
        model.offloader = WeightOffloader(blocks, placement.fetched, world.device, model.disk_reader, policy.prefetches)
    if load:
        _initialize_added_weights(model, config.seed)
    if config.int8_matmul:
        calibrate_int8(model.module, spec, world.device)
    model.use_slices(policy.slice_tokens)  # after the calibration, which must see its whole text at once
    if load:
        model.load_init_adapter()
        log.debug(str(model.module))


def _cached_weights(model: Model, placement: Placement) -> dict[int, dict[Slot, CachedTensor]]:
    states = {
        target.module: cached_state(target.source) for target in model.load_targets if target.attribute == "codes"
    }
    layers = placement.on_disk.items()
    return {index: {slot: own_part(*slot, states[slot.module] or {}) for slot in slots} for index, slots in layers}


def _initialize_added_weights(model: Model, seed: int) -> None:
    adapter_spec = model.adapter_spec
    if adapter_spec and adapter_spec.settings.kind.needs_frozen_weight:
        for index, block in enumerate(model.blocks):
            if model.offloader:
                model.offloader.enter(index)
            _init_dora_norms(block.layer)
    initialize_adapters(model.adapters, seed)
    for rows in model.token_rows.values():
        rows.initialize()


def _init_dora_norms(layer: Any) -> None:
    is_sharded = isinstance(layer, FSDPModule)
    if is_sharded:
        layer.unshard()
    for module in layer.modules():
        if isinstance(module, AdaptedLinear):
            module.adapter.read_frozen_weight(module.base)
    if is_sharded:
        layer.reshard()
