"""Writes the model card. Text from the user is always formatted as code, so that it cannot inject Markdown."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from fsdpqlora.config.defaults import optimizer_defaults
from fsdpqlora.config.flags import Flags, as_arguments, method_name, result_flags, score_names, step_size
from fsdpqlora.config.metric_names import FROM_PYTHON, REWARD, metric_specs
from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.config.recipes import RECIPES
from fsdpqlora.config.types import listed
from fsdpqlora.errors import counted
from fsdpqlora.export.redact import public_record, without_paths_in
from fsdpqlora.model.precision import precision_named
from fsdpqlora.runs.file_names import SIGNATURE
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.own_files import checksum_of, has_been_edited
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import log
from fsdpqlora.system.shell import shell_command, shell_word

CARD = "README.md"
TRUST = ", trust_remote_code=True"
NF4 = """\
nf4 = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant={double_quant},
    bnb_4bit_compute_dtype="{dtype}",{skipped}
)
"""
CHAT_SNIPPET = """\
messages = [{"role": "user", "content": "Your question"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
"""
IMAGE_SNIPPET = """\
processor = AutoProcessor.from_pretrained({folder!r}{trust})
content = [{{"type": "image", "path": "picture.jpg"}}, {{"type": "text", "text": "Your question"}}]
messages = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device, model.dtype)
"""
TEXT_SNIPPET = 'inputs = tokenizer("Your text", return_tensors="pt").to(model.device)\n'
ANSWER = """\
output = model.generate(**inputs, max_new_tokens={most}, eos_token_id={ends})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""
# A vision tower stays unquantized. These are the names that it and its projector have in transformers' models.
TOWER_MODULES = [
    f"model.{name}"
    for name in ("visual", "vision_tower", "vision_model", "multi_modal_projector", "connector", "embed_vision")
]
VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's --max-lora-rank, from its default up
ALWAYS_SHOWN = ("model_name", "train_type", "dataset", "lr", "rows_per_step", "context_length")
SCORE_ROWS = (("first_eval", "Evaluation", " before training"), ("eval", "Evaluation", ""), ("test", "Test", ""))
STEP_FLAGS = ("batch_size", "gradient_accumulation_steps", "rows_per_step", "num_epochs", "max_steps", "on_bad_rows")


def write_card(folder: RunFolder, record: RunRecord) -> None:
    """Writes the run's README.md, unless the file has been edited or was not written by this run."""
    path = folder.path / CARD
    if has_been_edited(path, record):
        whose = "may have been edited" if CARD in record.files else "is not this run's"
        log.warning(f"{path} {whose}, so it is left as it is, without this run's results.")
        return
    with suppress(OSError):
        text = model_card(record, str(folder.path)).encode()
        now = [checksum_of(path.read_bytes())] if path.exists() else []
        folder.update(card_checksums=[*now, checksum_of(text)])  # both, in case the process is killed before the write
        folder.write(CARD, text)


def public_card(folder: Path, record: RunRecord, name: str, is_on_the_hub: bool = False) -> str:
    """Returns the card to publish under `name`, without local paths. The user's edits to the card are kept."""
    if CARD in record.files and (folder / CARD).is_file() and has_been_edited(folder / CARD, record):
        text = without_paths_in(_renamed(folder, name), record, name)
    else:
        text = model_card(public_record(record), name)
    if is_on_the_hub:  # vLLM reads a chat template only from a file
        download = shell_command(["hf", "download", name, "--local-dir", name])
        text = re.sub(r"^(?=vllm serve .* --enable-lora)", lambda _: f"{download}\n", text, count=1, flags=re.MULTILINE)
    return text


def _renamed(folder: Path, name: str) -> str:
    """Returns the card in `folder`, with `name` wherever it names that folder."""
    text = (folder / CARD).read_text(encoding="utf-8", errors="replace")
    found = re.search("^fsdpqlora generate (.+) --prompt", text, re.MULTILINE)
    places = [str(folder.absolute()), str(folder)]
    with suppress(ValueError):
        places += [found[1], *shlex.split(found[1])[:1]] if found else []
    for place in places:
        for old, new in zip(_mentions(place), _mentions(name), strict=True):
            text = text.replace(old, new)
    return re.sub(rf"{re.escape(str(folder.absolute()))}(?![\w./-])", lambda _: name, text)


def merged_card(record: RunRecord, base: str) -> str:
    config = public_record(record).config
    method = method_name(config.train_type, config.objective)
    return (
        f"{SIGNATURE} from {_code(config.llama_pro_path or config.model_name)}, by {method} for "
        f"{counted(record.steps, 'step')} on {_datasets(config)}, and merged into the {base} base. "
        f"`{_auto_class(record)}.from_pretrained` loads this folder.\n"
    )


def model_card(record: RunRecord, name: str) -> str:
    """Returns a new card, whose commands load the result from `name`."""
    config = public_record(record).config
    method = method_name(config.train_type, config.objective)
    recipe = RECIPES[config.train_type]
    header: dict[str, Any] = {
        "library_name": "peft" if recipe.adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    header["tags"] = ["fsdpqlora", *method.split(" and ")]
    if record.model_commit:
        header["base_model"] = record.base_model
    losses = {
        "Last training loss": record.loss,
        "Evaluation loss before training": record.first_eval_loss,
        "Evaluation loss": record.eval_loss,
        "Test loss": record.test_loss,
    }
    results = {
        "Steps": f"{record.steps:,} of {step_size(record.rows_per_step, config.num_generations)}",
        "Stopped early": record.planned_steps and f"of {counted(record.planned_steps, 'planned step')}",
        **({"Last training reward": record.extra.get(REWARD)} if trains_on_prompts(config.objective) else losses),
        **{
            f"{title} reward {figure}": record.extra.get(f"{prefix}reward_{figure}")
            for prefix, title in (("", "Last training"), ("eval_", "Evaluation"), ("test_", "Test"))
            for figure in ("accuracy", "margin")
        },
        **{
            f"{title} {_code(metric)}{when}": record.extra.get(f"{prefix}_{metric}")
            for metric in score_names(record.config)
            for prefix, title, when in SCORE_ROWS
        },
        "Loss": record.custom_objective and f"{_code(record.custom_objective['name'])}, from Python",
        "Computed on": f"{record.world_size} x {record.device_name}, in {record.precision}",
        "Prompt format": ", ".join(record.prompt_formats),
    }
    shown = {key: f"{value:.5g}" if isinstance(value, float) else value for key, value in results.items()}
    table = "".join(f"| {key} | {value} |\n" for key, value in shown.items() if value is not None)
    settings = _block("sh", " \\\n  ".join(["fsdpqlora train", *map(shell_word, as_arguments(_settings(config)))]))
    if record.custom_objective:
        settings += (
            "\nThis command has the usual loss. The run's own loss is Python code, which is not stored with it.\n"
        )
    if any(spec.startswith(FROM_PYTHON) for spec in metric_specs(config.reward)):
        settings += "\nA reward was passed from Python. Its code is not stored with the run.\n"
    sections = [
        f"---\n{yaml.safe_dump(header)}---{_title(name)}",
        f"{SIGNATURE} from {_code(record.base_model)}, by {method} on {_datasets(config)}.\n",
        f"## Use\n\n{_usage(record, name)}",
        _serving(record, name),
        f"## Results\n\n| | |\n|-|-|\n{table}",
        f"## Settings\n\nAll other flags had their defaults. `run.json` lists every flag.\n\n{settings}",
    ]
    return "\n".join(sections)


def _settings(config: Flags) -> dict[str, Any]:
    defaults = vars(Flags(template_tokens="none", objective="sft", batch_size="auto")) | optimizer_defaults(Flags(), 1)
    values = vars(config)
    always = (*ALWAYS_SHOWN, *(("lora_rank", "lora_alpha") if RECIPES[config.train_type].adapter else ()))
    flags = (flag for flag in (*result_flags(config), *STEP_FLAGS) if values[flag] is not None)
    return {flag: values[flag] for flag in flags if flag in always or values[flag] != defaults[flag]}


def _usage(record: RunRecord, name: str) -> str:
    config = record.config
    recipe = RECIPES[record.config.train_type]
    trust, flag = (TRUST, " --trust_remote_code") if config.trust_remote_code else ("", "")
    run = shell_word(name)
    image = " --image picture.jpg" if record.image_tokens else ""
    commands = f'fsdpqlora generate {run} --prompt "..."{image}{flag}\nfsdpqlora merge {run} --output_dir merged{flag}'
    has_plain_base = record.base_quant_method in (None, "bitsandbytes") and not record.quantized_experts
    if recipe.adapter and recipe.quantizer in (None, "bnb") and has_plain_base:
        way, folder = "as it was trained", name
        code = _loading_an_adapter(record, name, trust)
    else:
        way, folder = ("as it is", name) if recipe.trains_all else ("once it is merged", "merged")
        code = f"from transformers import {_auto_class(record)}, AutoTokenizer\n\n"
        code += f"tokenizer = AutoTokenizer.from_pretrained({folder!r}{trust})\n"
        code += f"model = {_auto_class(record)}.from_pretrained({folder!r}{trust})\n"
    if record.image_tokens:
        code = code.replace("AutoTokenizer", "AutoProcessor, AutoTokenizer", 1)
        code += "\n" + IMAGE_SNIPPET.format(folder=folder, trust=trust)
    else:
        code += "\n" + (CHAT_SNIPPET if record.has_own_template else TEXT_SNIPPET)
    most = config.max_new_tokens if config.reward else min(256, (config.context_length or 512) // 2)
    code += ANSWER.format(most=most, ends=record.end_tokens or None)
    return f"{_block('sh', commands)}\nIn transformers, {way}:\n\n{_block('python', code.rstrip())}"


def _serving(record: RunRecord, name: str) -> str:
    """Returns the vLLM commands that serve every trained weight, with the prompt format of training."""
    config = record.config
    trust = ["--trust-remote-code"] if config.trust_remote_code else []
    way, folder = ("as it is", name) if RECIPES[config.train_type].trains_all else ("once it is merged", "merged")
    text = f"In vLLM, {way}:\n\n{_block('sh', shell_command(['vllm', 'serve', folder, *trust]))}"
    if _vllm_serves_the_adapter(record):
        command = ["vllm", "serve", record.base_model, *trust]
        command += ["--revision", record.model_commit] if record.model_commit else []
        command += ["--enable-lora", "--lora-modules", f"adapter={name}"]
        rank = next(rank for rank in VLLM_RANKS if rank >= config.lora_rank)
        command += ["--max-lora-rank", str(rank)] if rank != VLLM_RANKS[0] else []
        if record.has_own_template:  # vLLM reads no template from an adapter, and Mistral's tokenizer ignores any
            command += ["--chat-template", f"{name}/chat_template.jinja", "--tokenizer-mode", "hf"]
        ends = record.end_tokens
        stops = f', with `"stop_token_ids": {ends}`' if len(ends) > 1 else ""  # the base may not stop at them all
        text += f"\nOr as an adapter on the base's own weights. Ask for the model `adapter`{stops}:\n\n"
        text += _block("sh", shell_command(command))
    if not record.has_own_template:
        text += "\nThe run saved no chat template, so send each prompt to `/v1/completions` as it was trained.\n"
    return text


def _vllm_serves_the_adapter(record: RunRecord) -> bool:
    """vLLM refuses DoRA and token embeddings, reads expert adapters for few models, and uses the base's tokenizer."""
    config = record.config
    recipe = RECIPES[config.train_type]
    is_plain_lora = recipe.adapter == "lora" and config.lora_rank <= VLLM_RANKS[-1]
    has_more = _trains_token_rows(config) or config.expert_lora_rank or config.tokenizer_name
    # HQQ's weights are too far from the base's own, and a base in bitsandbytes' format needs a plugin.
    has_servable_base = recipe.quantizer in (None, "bnb") and record.base_quant_method != "bitsandbytes"
    # On the base model, images would also get the base's processor settings.
    return is_plain_lora and has_servable_base and not has_more and not record.image_tokens


def _trains_token_rows(config: Flags) -> bool:
    return bool(config.add_tokens) or config.template_tokens != "none"


def _loading_an_adapter(record: RunRecord, name: str, trust: str) -> str:
    config = record.config
    auto_class = _auto_class(record)
    dtype = str(precision_named(record.precision).compute).removeprefix("torch.")
    imports = [auto_class, "AutoTokenizer"]
    settings = ""
    arguments = [repr(record.base_model)]
    if record.model_commit:
        arguments.append(f"revision={record.model_commit!r}")
    if RECIPES[config.train_type].quantizer:
        imports.append("BitsAndBytesConfig")
        dense = [*record.unquantized_linears, *(TOWER_MODULES if record.image_tokens else ())]
        skipped = f"\n    llm_int8_skip_modules={['lm_head', *dense]!r}," if dense else ""
        settings = NF4.format(double_quant=config.double_quant, dtype=dtype, skipped=skipped)
        arguments.append("quantization_config=nf4")
    code = f"from peft import PeftModel\nfrom transformers import {', '.join(imports)}\n\n{settings}"
    code += f"tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})\n"
    code += f"base = {auto_class}.from_pretrained({', '.join(arguments)}, dtype={dtype!r}{trust})\n"
    if _trains_token_rows(config):
        code += "base.resize_token_embeddings(max(len(tokenizer), base.config.get_text_config().vocab_size))\n"
    return code + f"model = PeftModel.from_pretrained(base, {name!r})\n"


def _auto_class(record: RunRecord) -> str:
    return "AutoModelForImageTextToText" if record.sees_images else "AutoModelForCausalLM"


def _mentions(name: str) -> tuple[str, ...]:
    calls = f"({name!r})", f"({name!r}{TRUST})", f"(base, {name!r})"
    commands = (f"{command} {word} --" for command in ("generate", "merge") for word in (shell_word(name), name))
    served = (f"vllm serve {shell_word(name)}{end}" for end in ("\n", " --trust"))
    adapter = (f" {shell_word(word)}" for word in (f"adapter={name}", f"{name}/chat_template.jinja"))
    return _title(name), *commands, *calls, *served, *adapter


def _title(name: str) -> str:
    title = Path(name).name
    return f"\n\n# {title if re.fullmatch(r'[A-Za-z0-9][A-Za-z0-9_.-]*', title) else _code(title)}\n"


def _datasets(config: Flags) -> str:
    return " and ".join(map(_code, listed(config.dataset)))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    padding = " " if "`" in text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}\n"
