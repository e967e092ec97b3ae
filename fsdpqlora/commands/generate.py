"""`fsdpqlora generate`: an answer from a run's result, asked as the run's rows were."""

import json
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from ..console import console, log
from ..data.prompts import encode_prompt
from ..devices import choose_device_type
from ..errors import UserError
from ..kernels.dispatch import TORCH_KERNELS
from ..model.build import assemble
from ..model.kernel_choice import kernels_for_one_process
from ..model.model_format import stop_tokens
from ..model.quantize import check_quantizer
from ..model.quantized import QuantizedLinear
from ..model.sources import read_whole
from ..model.spread import spread
from ..model.transfer import HOST
from ..saved import Saved


def main(
    run_dir: str,
    prompt: str,
    system: str | None,
    max_new_tokens: int,
    temperature: float,
    before: bool,
    as_json: bool,
    model_name: str | None,
    device: str,
    trust_remote_code: bool,
) -> None:
    with console(speaks=True, verbose=False, keep_stdout_clean=True):
        kind, saved = choose_device_type(device), Saved.open(run_dir, model_name, trust_remote_code, trained=not before)
        pretrained = saved.blueprint.pretrained
        ids = encode_prompt(
            prompt, system, saved.record["prompt_formats"], saved.blueprint.config, pretrained.tokenizer
        )
        if (room := (pretrained.position_limit or 2**31) - len(ids)) <= 0:
            raise UserError(
                f"The prompt has {len(ids):,} tokens, which leaves the model no room to answer. Shorten it."
            )
        gpus = [
            torch.device(kind, index) for index in range(torch.get_device_module(kind).device_count() * (kind != "cpu"))
        ]
        model, home = _load(saved, gpus)
        ends = stop_tokens(saved.end_tokens, pretrained.files, pretrained.architecture)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        model.generation_config = GenerationConfig(
            max_new_tokens=min(max_new_tokens, room),
            eos_token_id=ends,
            pad_token_id=ends[0],
            disable_compile=True,
            **sampling,
        )
        inputs, streamer = torch.tensor([ids], device=home), None if as_json else _Streamer(pretrained.tokenizer, ends)
        precision = saved.blueprint.precision
        with precision.casting(home), precision.casting(HOST):  # where layers run that fit no GPU
            (whole,) = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), streamer=streamer)
        new = whole[len(ids) :].tolist()
        stopped = new[-1] in ends
        if as_json:
            text = _continuation(pretrained.tokenizer, ids, new[: len(new) - stopped])
            print(json.dumps({"text": text, "stopped": stopped}))
        elif not stopped:
            log.warning(f"The answer is cut off after {len(new):,} tokens.")


@torch.no_grad()
def _load(saved: Saved, gpus: list[torch.device]) -> tuple[Any, torch.device]:
    """The base is stored as it was in the run. Attention is transformers' own, which can use a cache."""
    blueprint = saved.blueprint
    check_quantizer(blueprint.config, gpus[0] if gpus else HOST)
    if blueprint.layout.flat:
        blueprint = replace(blueprint, layout=replace(blueprint.layout, attention="eager"))
    outline = replace(saved, blueprint=blueprint).outline()
    for weight in outline.model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(blueprint.precision.frozen)
    model = assemble(blueprint, outline)
    model.check_its_start_fits()
    kinds = list({module.kind for module in model.loss.modules() if isinstance(module, QuantizedLinear)})
    kernels = kernels_for_one_process(kinds, blueprint.precision.compute, gpus[0]) if gpus and kinds else TORCH_KERNELS
    home = spread(model, outline.model, gpus, kernels, blueprint.config.seed)
    for name, source in outline.token_rows.items():
        model.added_tensors()[name].copy_(read_whole(source))
    return outline.model.eval(), home


def _continuation(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """Decoded behind the prompt, as some tokenizers drop the space that a text begins with."""
    before, whole = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (prompt, prompt + new))
    return whole[len(before) :]


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, ends: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._ends = ends

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._ends:
            super().put(value)
