"""Finds each of a model's weights among the tensors in its files, and refuses any that is missing or left over."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fsdpqlora.errors import UserError, short_list
from fsdpqlora.model.hf.modules import is_transposed
from fsdpqlora.model.hf.separate_experts import fused_keys, join_experts
from fsdpqlora.weights.lazy import Joined, LazyStateDict, LazyTensor, Transposed, chunk_ranges, numel, parts_of
from fsdpqlora.weights.quantized_files import stored_format

MISMATCH_FIX = "Check that config.json and the weights belong to the same model."
# Constants that older files hold and models now compute.
COMPUTED_BUFFERS = (r"\.inv_freq$", r"\.masked_bias$", r"\.position_ids$")


class Part(NamedTuple):
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class FileLayout:
    """Records how a model's files store its weights, so that an export can store them in the same way."""

    parts: dict[str, list[list[Part]]]  # by a weight's first name: the tensors that make it up, for each stored copy
    others: LazyStateDict  # stored tensors that our model does not use, such as a vision tower or a draft head

    @classmethod
    def of(cls, model: Any, stored: LazyStateDict | None) -> "FileLayout":
        """Without `stored` tensors, each weight goes under its own name."""
        state = model.state_dict(keep_vars=True)
        if stored is None:
            return cls({first: [[Part(first, tuple(state[first].shape))]] for first, *_ in weight_aliases(state)}, {})
        renamer = _Renamer(model, state)
        stored = renamer.with_experts_joined(stored)  # transformers can load these experts only when fused
        keys = {id(source): key for key, source in stored.items()}
        found = renamer.by_model_names(stored)

        def stored_parts(source: LazyTensor) -> list[Part]:
            parts = (source,) if id(source) in keys else parts_of(source)
            return [Part(keys[id(part)], part.shape) for part in parts]

        parts = {
            aliases[0]: [stored_parts(found[name]) for name in aliases if name in found]
            for aliases in weight_aliases(state)
        }
        used = {part.key for copies in parts.values() for copy in copies for part in copy}
        return cls(parts, {key: source for key, source in stored.items() if key not in used})


def check_names(model: Any, keys: list[str], origin: str) -> None:
    """Makes the name checks of `map_weights` before the download, from the keys in the files' index."""
    state = model.state_dict(keep_vars=True)
    renamer = _Renamer(model, state)
    names = {renamer.rename(renamer.fused_key(key) or key)[0] for key in keys}
    fix = (
        "If it is a converted copy, pass the model that it was made from. If only its index is out of date, fetch "
        "the files first with `hf download`."
    )
    _refuse_wrong_names(model, state, names, f"By their index, the weights of {origin}", fix)


def map_weights(model: Any, stored: LazyStateDict, origin: str, is_partial: bool = False) -> LazyStateDict:
    """Returns a source for every name in the model's state, tied ones included, or for those in a partial `stored`."""
    state = model.state_dict(keep_vars=True)
    renamer = _Renamer(model, state)
    found = renamer.by_model_names(renamer.with_experts_joined(stored))
    if is_partial:
        wanted = {id(state[name]) for name in found if name in state}
        state = {name: tensor for name, tensor in state.items() if id(tensor) in wanted}
    _refuse_wrong_names(model, state, found, f"The weights of {origin}", MISMATCH_FIX)
    sources: LazyStateDict = {}
    for names in weight_aliases(state):
        name, *others = [name for name in names if name in found]
        source = found[name]
        shape = tuple(state[name].shape)
        if "bnb" in stored_format(source) and is_transposed(model.get_submodule(name.rpartition(".")[0])):
            source = Transposed(source)  # bitsandbytes stores [out, in]
        if source.shape != shape:
            raise UserError(f"{name} in {origin} has the shape {source.shape}, not {shape}.", MISMATCH_FIX)
        if differing := [other for other in others if not _are_equal(source, found[other])]:
            raise UserError(
                f"config.json ties {differing[0]} to {name}, but they differ in {origin}.",
                "Set tie_word_embeddings to false.",
            )
        sources |= dict.fromkeys(names, source)
    return sources


def weight_aliases(state: dict[str, Any]) -> list[list[str]]:
    """Returns the names of each weight, of which a tied weight has several."""
    aliases = defaultdict(list)
    for name, tensor in state.items():
        aliases[id(tensor)].append(name)
    return list(aliases.values())


def _refuse_wrong_names(model: Any, state: dict[str, Any], found: Collection[str], subject: str, fix: str) -> None:
    if unexpected := [name for name in found if name not in state and not _can_ignore(model, name)]:
        raise UserError(f"{subject} hold {short_list(unexpected)}, for which the model has no place.", fix)
    if missing := [names[0] for names in weight_aliases(state) if not any(name in found for name in names)]:
        raise UserError(f"{subject} lack {short_list(missing)}.", fix)


class _Renamer:
    """Finds the model's names for the files' keys, with transformers' conversion rules."""

    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._model = model
        self._state = state

    def rename(self, key: str) -> tuple[str, str | None]:
        """Returns the model's name, and the converter's pattern if the tensor is only a part of that weight."""
        state = self._state
        prefix = self._model.base_model_prefix
        name, pattern = loading.rename_source_key(key, self._renamings, self._converters, prefix, state)
        if name in state:
            return name, pattern
        return key if key in state else name, None

    def fused_key(self, key: str) -> str | None:
        """Returns the key of the fused tensor that an expert's tensor belongs to, unless a rule already maps `key`."""
        candidates = fused_keys(key)
        if not candidates or self.rename(key)[0] in self._state:
            return None
        return next((fused for fused in candidates if self.rename(fused)[0] in self._state), None)

    def with_experts_joined(self, stored: LazyStateDict) -> LazyStateDict:
        joined: LazyStateDict = {}
        separate: dict[str, LazyStateDict] = defaultdict(dict)
        for key, source in stored.items():
            fused = self.fused_key(key)
            (separate[fused] if fused and fused not in stored else joined)[key] = source
        return joined | {key: join_experts(self._model, self.rename(key)[0], parts) for key, parts in separate.items()}

    def by_model_names(self, stored: LazyStateDict) -> LazyStateDict:
        """Renames the tensors, and joins any that the conversion rules combine into one weight."""
        found: LazyStateDict = {}
        parts: dict[str, dict[str, list[LazyTensor]]] = defaultdict(lambda: defaultdict(list))
        for key in sorted(stored, key=loading.dot_natural_key):
            name, pattern = self.rename(key)
            if pattern is None:
                found[name] = stored[key]
            else:
                parts[name][pattern].append(stored[key])
        for name, by_pattern in parts.items():
            converter = next(rule for rule in self._converters if by_pattern.keys() <= set(rule.source_patterns))
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            stack = ("MergeModulelist", 0)
            if steps not in ([stack], [stack, ("Concatenate", 1)], [("Concatenate", 0)]):
                model_type = self._model.config.model_type
                raise UserError(f"The model_type {model_type} is not supported: its files rearrange {name}.")
            # Stacking each pattern's experts and then concatenating lays them out expert by expert.
            by_expert = zip(*map(by_pattern.__getitem__, converter.source_patterns), strict=False)
            ordered = [part for expert in by_expert for part in expert]
            stored_count = sum(map(len, by_pattern.values()))
            if sum(map(numel, ordered)) != self._state[name].numel() or len(ordered) != stored_count:
                raise UserError(f"The weights lack a part of {name}, or hold one too many.", MISMATCH_FIX)
            found[name] = Joined(tuple(ordered), tuple(self._state[name].shape))
        return found


def _can_ignore(model: Any, name: str) -> bool:
    if "_text" in model.config.model_type and re.match(r"(model\.)?(vision|visual|audio|multi_modal)", name):
        return True  # transformers builds only the text half of some vision-language models
    if any(
        re.search(pattern, name) for pattern in (*COMPUTED_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ()))
    ):
        return True
    return any(buffer == name or buffer.endswith(f".{name}") for buffer, _ in model.named_buffers())


def _are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    spans = chunk_ranges(range(numel(one)))
    return one.shape == other.shape and all(one.read(span).float().equal(other.read(span).float()) for span in spans)
