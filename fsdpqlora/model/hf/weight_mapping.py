"""Finds each of a model's weights among the tensors in its files, and refuses any that is missing or left over."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fsdpqlora.errors import UserError, short_list
from fsdpqlora.model.hf.modules import is_transposed
from fsdpqlora.weights.bnb_checkpoint import BnbTensor
from fsdpqlora.weights.lazy import Joined, LazyStateDict, LazyTensor, Transposed, chunk_ranges, numel, parts_of

FIX = "Check that config.json and the weights belong to the same model."
# Constants that older files hold and models now compute.
COMPUTED = (r"\.inv_freq$", r"\.masked_bias$", r"\.position_ids$")


class Part(NamedTuple):
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class FileLayout:
    """Records how a model's files hold it, so that it can be written in the same way."""

    parts: dict[str, list[list[Part]]]  # by a weight's first name: the tensors that make it up, for each stored copy
    others: LazyStateDict  # what the model that we build has no place for, such as a vision tower or a draft head

    @classmethod
    def of(cls, model: Any, stored: LazyStateDict | None) -> "FileLayout":
        """Without `stored` tensors, each weight goes under its own name."""
        state = model.state_dict(keep_vars=True)
        names: dict[int, list[str]] = defaultdict(list)
        for name, tensor in state.items():
            names[id(tensor)].append(name)
        if stored is None:
            return cls({first: [[Part(first, tuple(state[first].shape))]] for first, *_ in names.values()}, {})
        keys = {id(source): key for key, source in stored.items()}
        found = _by_model_names(model, state, stored)

        def stored_parts(source: LazyTensor) -> list[Part]:
            return [Part(keys[id(part)], part.shape) for part in parts_of(source)]

        parts = {
            aliases[0]: [stored_parts(found[name]) for name in aliases if name in found] for aliases in names.values()
        }
        used = {part.key for copies in parts.values() for copy in copies for part in copy}
        return cls(parts, {key: source for key, source in stored.items() if key not in used})


def map_weights(model: Any, stored: LazyStateDict, origin: str) -> LazyStateDict:
    """Returns a source for every name in the model's state, tied ones included."""
    state = model.state_dict(keep_vars=True)
    found = _by_model_names(model, state, stored)
    if unexpected := [name for name in found if name not in state and not _may_be_passed_over(model, name)]:
        raise UserError(
            f"The weights of {origin} hold {short_list(unexpected)}, for which the model has no place.", FIX
        )
    aliases = defaultdict(list)
    for name, tensor in state.items():
        aliases[id(tensor)].append(name)
    if missing := [names[0] for names in aliases.values() if not any(name in found for name in names)]:
        raise UserError(f"The weights of {origin} lack {short_list(missing)}.", FIX)
    sources: LazyStateDict = {}
    for names in aliases.values():
        name, *others = [name for name in names if name in found]
        source = found[name]
        shape = tuple(state[name].shape)
        if isinstance(source, BnbTensor) and is_transposed(model.get_submodule(name.rpartition(".")[0])):
            source = Transposed(source)  # bitsandbytes stores outputs by inputs
        if source.shape != shape:
            raise UserError(f"{name} in {origin} has the shape {source.shape}, not {shape}.", FIX)
        if differing := [other for other in others if not _are_equal(source, found[other])]:
            raise UserError(
                f"config.json ties {differing[0]} to {name}, but they differ in {origin}.",
                "Set tie_word_embeddings to false.",
            )
        sources |= dict.fromkeys(names, source)
    return sources


def _by_model_names(model: Any, state: dict[str, Any], stored: LazyStateDict) -> LazyStateDict:
    """Renames the tensors by transformers' own tables, and joins those that make up one weight."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    found: LazyStateDict = {}
    parts: dict[str, dict[str, list[LazyTensor]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name = key
            pattern = None
        if pattern is None or name not in state:
            found[name] = stored[key]
        else:
            parts[name][pattern].append(stored[key])
    for name, by_pattern in parts.items():
        converter = next(rule for rule in converters if by_pattern.keys() <= set(rule.source_patterns))
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        stack = ("MergeModulelist", 0)
        if steps not in ([stack], [stack, ("Concatenate", 1)], [("Concatenate", 0)]):
            raise UserError(f"The model_type {model.config.model_type} is not supported: its files rearrange {name}.")
        # Stacking each pattern's experts and then concatenating lays them out expert by expert.
        ordered = [
            part
            for expert in zip(*map(by_pattern.__getitem__, converter.source_patterns), strict=False)
            for part in expert
        ]
        if sum(map(numel, ordered)) != state[name].numel() or len(ordered) != sum(map(len, by_pattern.values())):
            raise UserError(f"The weights lack a part of {name}, or hold one too many.", FIX)
        found[name] = Joined(tuple(ordered), tuple(state[name].shape))
    return found


def _may_be_passed_over(model: Any, name: str) -> bool:
    if "_text" in model.config.model_type and re.match(r"(model\.)?(vision|visual|audio|multi_modal)", name):
        return True  # of some vision-language models, transformers builds only the text half for us
    if any(re.search(pattern, name) for pattern in (*COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ()))):
        return True
    return any(buffer == name or buffer.endswith(f".{name}") for buffer, _ in model.named_buffers())


def _are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    spans = chunk_ranges(range(numel(one)))
    return one.shape == other.shape and all(one.read(span).float().equal(other.read(span).float()) for span in spans)
