"""Declares the commands, and the options that they take beside the flags of `Config`."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from fsdpqlora.commands.parser import FLAGS, TYPES, Option
from fsdpqlora.config.flags import GENERATION_BATCH_SIZE, Device
from fsdpqlora.config.metric_names import BUILT_IN
from fsdpqlora.config.types import Count, Fraction, JsonObject, Natural, NonNegative, Port, Positive, Several, Share


class Command(NamedTuple):
    purpose: str
    options: dict[str, Option]  # keyword arguments for the command's `main`, which also gets `config` if it has `flags`
    flags: Collection[str] = FLAGS


JSON = {"json": Option(bool, False, "Print only one JSON object on standard output")}
RUN = {
    "run_dir": Option(str, ..., "A run's folder, its best/, one of its checkpoints or its hub id", is_positional=True),
    "model_name": Option(str | None, None, "The base model's location, if it has moved. Default: as in training"),
    "device": Option(Device, "auto", "The device to run on. auto is the GPUs, or the CPU if there are none"),
    "trust_remote_code": Option(bool, False, "Allow running Python code that comes with the model"),
    "weight_cache": Option(
        Literal["auto"] | bool | None, None, "See train's --weight_cache. Default: auto, or false if the run had false"
    ),
}
RANKS = {
    "world_size": Option(Count | Literal[-1], -1, "The number of ranks. -1 is one for each GPU, or one on a CPU"),
    "sharding_strategy": Option(
        Literal["auto", "full_shard", "ddp"],
        "auto",
        "With ddp, each rank holds the whole model and answers its own prompts. auto is ddp if the model fits one GPU",
    ),
    "gpu_memory": Option(Positive | None, None, "The GiB to use on each GPU. Default: all that is free"),
    "host_memory": Option(Positive | None, None, "The GiB of RAM to use. Default: all that is free"),
}
BATCH = {
    "batch_size": Option(Count, GENERATION_BATCH_SIZE, "The most answers that one copy of the model generates at once")
}
CONTEXT = {
    "context_length": Option(
        Count | None, None, "The tokens that the KV cache must have room for. Default: the run's, plus --max_new_tokens"
    )
}
PLAN = {
    "price": Option(Positive | None, None, "The whole machine's hourly price, in any currency. Default: no cost shown"),
    "pcie_lanes": Option(
        Literal[16, 8, 4] | None, None, "PCIe 4 lanes of the narrowest slot. Default: measured, or typical for the GPU"
    ),
}
MERGE = {
    "output_dir": Option(str | None, None, "The folder to write. Default: RUN-merged, -gguf, -lora-gguf or -nf4"),
    "gguf": Option(str | None, None, "Write a GGUF file of this type, such as q4_k_m, and a Modelfile. Default: none"),
    "adapter_only": Option(bool, False, "With --gguf, write only the adapter, to serve on a GGUF of the base model"),
    "quantize": Option(Literal["nf4"] | None, None, "Write a 4-bit bitsandbytes model. Default: no quantization"),
    "base": Option(
        Literal["dequantized", "original"] | None,
        None,
        "The weights to merge into. dequantized matches training. Default: dequantized, or original with --quantize",
    ),
    "dtype": Option(
        Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] | None,
        None,
        "The merged weights' dtype. Default: the run's compute dtype",
    ),
    "overwrite": Option(bool, False, "Replace a previously merged model in the output folder"),
}
TEMPLATE = {"chat_template_kwargs": Option(JsonObject | None, None, "Chat template variables. Default: as in training")}
CHAT = TEMPLATE | {
    "system": Option(str | None, None, "A system prompt. The Alpaca and sql formats use it as input. Default: none"),
    "max_new_tokens": Option(Count, 1024, "The maximum length of an answer, in tokens"),
    "temperature": Option(NonNegative, 0, "The sampling temperature. 0 decodes greedily"),
    "top_p": Option(Share, 1, "Sample from the likeliest tokens whose probabilities add up to this value"),
    "top_k": Option(Natural, 0, "Sample from this many of the likeliest tokens. 0 means all"),
    "min_p": Option(Fraction, 0, "Sample from tokens with at least this fraction of the top token's probability"),
    "repetition_penalty": Option(Positive, 1, "A value above 1 makes repeated tokens less likely"),
    "seed": Option(Natural | None, None, "The seed for sampling. Default: random"),
    "before": Option(bool, False, "Answer with the model as it was before the run"),
}
READING = ["text_column", "prompt_column", "completion_column", "prompt_template", "completion_template"]
READING += ["chosen_column", "rejected_column", "candidate_columns", "winner_column", "winner_values", "label_column"]
READING += ["reasoning_column", "options_column", "filter", "ignore_columns", "check_columns", "column_names"]
READING += ["prompt_format", "encoding", "fetch_images", "on_bad_rows"]
TABLE = {
    "dataset_split": Option(str | None, None, "The split to use. Default: validation, else test, else train"),
    "dataset_samples": Option(Count | None, None, "Use only the first N examples. Default: all"),
    **{flag: Option(TYPES[flag] | None, None, f"See train's --{flag}. Default: as in training") for flag in READING},
    "fetch_images": Option(bool | None, None, "Download the images that rows name by a URL. Default: false"),
}
GENERATE = {
    "prompt": Option(str | None, None, "One prompt, which is formatted as in training. Default: none"),
    "image": Option(Several | None, None, "Image files for --prompt to ask about, in order. Default: none"),
    "input": Option(str | None, None, "The value of the data's input column, or of sql's context. Default: none"),
    "dataset": Option(str | None, None, "A table of prompts to answer, in place of --prompt. Default: none"),
    "output": Option(str | None, None, "The new .jsonl or .csv file for --dataset's rows and answers. Default: none"),
    **TABLE,
    **CHAT,
    "max_new_tokens": CHAT["max_new_tokens"]._replace(default=256),
}
SERVE = {
    "port": Option(Port | Literal[0], 8000, "The port to listen on. 0 picks a free one"),
    "host": Option(str, "127.0.0.1", "The address to listen on. Any but this machine's own needs FSDPQLORA_API_KEY"),
    "max_new_tokens": Option(Count, 1024, "The maximum length of an answer, for a request that sets none"),
    "max_queue": Option(Natural, 256, "How many requests may wait for a place. Further ones get status 429"),
    **TEMPLATE,
    "before": CHAT["before"],
}
EVAL = {
    "run_dir": Option(Several | None, None, "Run folders, best/ folders, checkpoints or hub ids", is_positional=True),
    "dataset": Option(Several | None, None, "Prompts, with or without answers. Default: the run's evaluation data"),
    "endpoint": Option(str | None, None, "The URL of an OpenAI-compatible server to score. Default: none"),
    "endpoint_model": Option(str | None, None, "The model to ask --endpoint for. Default: the only one that it lists"),
    **TABLE,
    **TEMPLATE,
    "metric": Option(
        Several | None,
        None,
        f"More scores: {', '.join(BUILT_IN[2:])}, file.py:name or a dotted path. Default: the run's, and any that fits",
    ),
    "database": Option(str | None, None, "The SQLite file for sql, which is opened read-only. Default: the run's"),
    "match": Option(str | None, None, "Compare only this regex's last match, or its group. Default: the whole answer"),
    "before": Option(bool, False, "Also evaluate the model as it was before the run"),
    "max_new_tokens": Option(
        Count | None, None, "Token limit. Default: twice the longest expected answer, at least 64, more for reasoning"
    ),
    "output_dir": Option(str | None, None, "The folder for the answers and the report. Default: RUN/eval-1 and so on"),
}
DATA = {"show": Option(Natural | Literal[-1], 3, "The number of examples to show. -1 shows all")}
FILLING = ["model_name", "revision", "train_type", "n_bits", "double_quant", "precision", "trust_remote_code", "device"]
CACHE = {
    "action": Option(Several, "list", "list, fill, or remove followed by entries' names or all", is_positional=True),
    **{flag: Option(TYPES[flag] | None, None, f"For fill: see train's --{flag}") for flag in FILLING},
}
COMMANDS = {
    "train": Command("Fine-tune a model, or resume the run that the same flags started", {}),
    "plan": Command("Estimate a run's memory, time and cost from train's flags, without loading weights", JSON | PLAN),
    "data": Command("Show the examples that train's flags produce, with their target tokens marked", JSON | DATA),
    "doctor": Command(
        "Check this machine's GPUs, memory, disk, compiler and network",
        JSON | {"collective_seconds": Option(Positive, 30, "The timeout for the all-gather test, in seconds")},
        ("model_name", "revision", "random_weights", "world_size", "device", "output_dir"),
    ),
    "sft": Command("Train with the flags of TRL's SFT script or of transformers' Trainer", {}),
    "dpo": Command("Train with the flags of TRL's DPO script", {}),
    "kto": Command("Train with the flags of TRL's KTO script", {}),
    "grpo": Command("Train with the flags of TRL's GRPO script", {}),
    "eval": Command(
        "Score runs or a server on held-out examples, and write their answers and a report",
        RUN | EVAL | RANKS | BATCH | JSON,
        (),
    ),
    "chat": Command("Chat with a trained model", RUN | CHAT | RANKS | CONTEXT, ()),
    "generate": Command("Answer a prompt, or a table of prompts", RUN | GENERATE | RANKS | BATCH | JSON, ()),
    "serve": Command("Serve a trained model through OpenAI's API", RUN | SERVE | RANKS | BATCH | CONTEXT, ()),
    "merge": Command("Export a trained model as a transformers model or a GGUF file", RUN | MERGE, ()),
    "cache": Command(
        "List the cached models, tokens and image features, fill the weight cache ahead of a run, or remove entries",
        CACHE | JSON,
        (),
    ),
}
