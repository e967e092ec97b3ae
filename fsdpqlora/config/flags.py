"""Declares every flag, once. The comment above a field is its help. Nothing here imports torch."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from fsdpqlora.config.objectives import objective_class
from fsdpqlora.config.recipes import RECIPES, Recipe
from fsdpqlora.config.types import (
    BelowHalf,
    BelowOne,
    Count,
    Datasets,
    Encoding,
    Fraction,
    JsonObject,
    Names,
    Natural,
    NonNegative,
    Part,
    Port,
    Positive,
    Several,
    Share,
    TokenNames,
    Weights,
    convert_flag,
)
from fsdpqlora.errors import UserError, counted

DEFAULT_CONTEXT_LENGTH = 2048


if TYPE_CHECKING:
    TrainType = str
else:
    TrainType = Literal[*RECIPES]
Device = Literal["auto", "cuda", "xpu", "cpu"]
Destination = Literal["tqdm", "stdout", "wandb", "tensorboard"]
Strategy = Literal["auto", "full_shard", "shard_grad_op", "ddp", "hybrid_full_shard", "hybrid_shard_grad_op"]


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """Model"""

    # A Hugging Face hub id, or a folder. With init_adapter, the default is that adapter's base
    model_name: str = "meta-llama/Llama-2-7b-hf"
    # A branch, tag or commit of the model on the hub
    revision: str | None = None
    # A hub id or folder to take the tokenizer from. Unset: the model's
    tokenizer_name: str | None = None
    # Tokens to add to the tokenizer. Their rows of the embedding and the head are trained
    add_tokens: TokenNames | None = None
    # The chat template's tokens whose rows are trained too. auto: those that the model has never seen. none: no token
    template_tokens: Several = "auto"
    # The token that ends a text or a completion. Unset: the tokenizer's
    eos_token: str | None = None
    # How the frozen weights are stored, and what is trained. The custom_ names are synonyms
    train_type: TrainType = "qlora"
    # HQQ's bits per weight
    n_bits: Literal[2, 3, 4, 8] = 4
    # LLaMA-Pro: new layers as a share of the model's, at least one
    expansion_rate: Share = 0.1
    # LLaMA-Pro: a folder from scripts/block_expansion.py, to train in place of expanding while loading
    llama_pro_path: str | None = None
    # bitsandbytes: quantize the blocks' scales too, which saves 0.37 bits per weight
    double_quant: bool = True
    # Train with the frozen matmuls on INT8 tensor cores. It is projected to be faster, and changes the result slightly
    int8_matmul: bool = False
    # The weight of a mixture's balancing loss. Unset: the model's own if its routers train, and else 0
    router_aux_loss_coef: NonNegative | None = None
    # auto is bf16 on a GPU that has it, else fp16_autocast, and fp32 on a CPU
    precision: Literal["auto", "fp32", "bf16", "fp16_autocast", "bf16_autocast", "bf16_buffers_autocast"] = "auto"
    # Run Python code that comes with the model
    trust_remote_code: bool = False
    # Make the weights up, to try a run's speed and memory without a download. Needs only config.json
    random_weights: bool = False


@dataclass(frozen=True, kw_only=True)
class AdapterFlags:
    """Adapters"""

    # The adapters' inner width
    lora_rank: Count = 16
    # An adapter's output is scaled by lora_alpha / lora_rank
    lora_alpha: Positive = 32
    # Dropout on the adapters' input
    lora_dropout: BelowOne = 0
    # all (every linear layer of a block), default (PEFT's choice), or names of modules or experts' projections
    lora_target_modules: Names = "all"
    # The rank of the adapters on a mixture's experts, or 0 for none. Unset: lora_rank / the experts per token
    expert_lora_rank: Natural | None = None
    # A run's folder or a PEFT adapter to start from. Its base, rank, alpha, targets and chat template apply
    init_adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """Data"""

    # Files, folders, globs, hub ids or presets: alpaca, alpaca_sample, dummy, guanaco, sql or orca_math
    dataset: Datasets = "alpaca_sample"
    # Each dataset's share of an epoch's rows. Smaller sets repeat to fill theirs. Unset: every row once
    dataset_weights: Weights | None = None
    # Which of a hub dataset's configs, or of a folder's subfolders. One for all datasets, or one each: default is none
    dataset_config: Several | None = None
    # A split, or a workbook's sheet. One for all datasets, or one each. Unset: train
    dataset_split: Several | None = None
    # The encoding of text files, such as cp1252. Unset: UTF-8, UTF-16 or UTF-32
    encoding: Encoding | None = None
    # Names for the columns of a table that has no header, in their order
    column_names: Several | None = None
    # Use the first N rows of each dataset. Unset: 512 for alpaca_sample, dummy and orca_math, else all
    dataset_samples: Count | None = None
    # The column that holds the text, or the whole chat. Unset: found by its name
    text_column: str | None = None
    # Unset: found by its name
    prompt_column: str | None = None
    # Unset: found by its name
    completion_column: str | None = None
    # The prompt, as Jinja over a row's columns, such as 'Tide at {{ port }}?'
    prompt_template: str | None = None
    # The answer, in the same way
    completion_template: str | None = None
    # The better answer of a pair. Unset: found by its name
    chosen_column: str | None = None
    # The worse one. Unset: found by its name
    rejected_column: str | None = None
    # The better answer, as Jinja over a row's columns
    chosen_template: str | None = None
    # The worse one, in the same way
    rejected_template: str | None = None
    # Two answers to one prompt, of which winner_column names the better. Unset: found by their names and values
    candidate_columns: Several | None = None
    # Its values are a candidate's name or the end of it, such as A for response_a. Ties are left out
    winner_column: str | None = None
    # For a winner_column with other values: that for the first candidate, that for the second, and any for a tie
    winner_values: Several | None = None
    # Whether the answer is good, as true or false in any usual spelling. Unset: label or the like, if it holds that
    label_column: str | None = None
    # Reasoning to train before the answer. any takes explanation and its like too. Unset: reasoning, thinking or cot
    reasoning_column: str | None = None
    # A question's options, as one list or as a column for each. Unset: options, choices, or A, B, C
    options_column: Several | None = None
    # Keep the rows for which this Jinja expression holds, such as 'score > 3'
    filter: str | None = None
    # Columns to leave out, although their names or their values say that they bear on the answer
    ignore_columns: Several | None = None
    # Look at the columns' values, and stop if an unused one bears on the answers. false goes by names alone
    check_columns: bool = True
    # auto is dpo for pairs, kto for answers with a true or false label, and else sft, which trains only good answers
    objective: Literal["auto", "sft", "dpo", "orpo", "simpo", "kto"] = "auto"
    # For rows that fit several shapes. trl takes tokens, then prompt and completion, then a chat, then the text column
    column_order: Literal["auto", "trl"] = "auto"
    # How a prompt and its answer are written. auto uses the model's template. trl leaves TRL's string columns raw
    prompt_format: Literal["auto", "raw", "chat", "plain", "alpaca", "trl"] = "auto"
    # A Jinja file, or a model to borrow the template from. Unset: the tokenizer's
    chat_template: str | None = None
    # Variables for the chat template, such as '{"reasoning_effort": "low"}'. A column of this name wins over them
    chat_template_kwargs: JsonObject | None = None
    # In plain text, the targets start after this marker
    response_template: str | None = None
    # auto is the completion or every assistant turn, and all of a plain text. all_but_prompts is TRL's default
    train_on: Literal["auto", "all", "completion", "last_turn", "all_but_prompts"] = "auto"
    # Longer rows are cut, and plain text is made into windows. Unset: 2048, or as much more as the rows need
    context_length: Count | None = None
    # Fill rows of context_length with several documents, none of which sees another
    packing: bool = False
    # Draw a new order of rows for each epoch
    shuffle: bool = True
    # Read and tokenize while training, with no copy on disk. Rows are shuffled only among their neighbours
    streaming: bool = False
    # skip leaves them out, and counts them by reason
    on_bad_rows: Literal["error", "skip"] = "error"


@dataclass(frozen=True, kw_only=True)
class PreferenceFlags:
    """Preference tuning"""

    # The scale of the rewards. For orpo, the weight of the odds ratio. Unset: 0.1, and 2 for simpo
    beta: Positive | None = None
    # Unset: sigmoid
    dpo_loss: Literal["sigmoid", "ipo", "hinge", "robust"] | None = None
    # The share of pairs that are taken to be the wrong way round, for --dpo_loss robust and simpo. Unset: 0
    label_smoothing: BelowHalf | None = None
    # The margin that simpo asks for. Unset: 0.5
    simpo_gamma: NonNegative | None = None
    # The weight of the supervised loss on the chosen answers. Unset: 0, and 1 for orpo
    sft_weight: NonNegative | None = None
    # kto's weight for a good answer. Unset: 1
    desirable_weight: NonNegative | None = None
    # And for a bad one. Unset: 1
    undesirable_weight: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluationFlags:
    """Evaluation"""

    # Data to evaluate on: before the first step, during training and after the last step
    eval_dataset: Datasets | None = None
    # A split of eval_dataset, or else of dataset. Unset: eval_dataset's validation, test or untrained train
    eval_split: str | None = None
    # Hold this share of the training rows out, to evaluate on
    eval_fraction: Part | None = None
    # What eval_fraction keeps on one side: all examples of a prompt, or only examples that are equal
    eval_grouping: Literal["prompts", "examples"] = "prompts"
    # Evaluate on the first N rows
    eval_samples: Count | None = None
    # Evaluate every N steps or after each epoch. never: only before and after training. Unset: about ten times
    eval_steps: Count | Literal["epoch", "never"] | None = None
    # A split of dataset to evaluate on once, at the very end
    test_split: str | None = None


@dataclass(frozen=True, kw_only=True)
class StepFlags:
    """Steps"""

    # Examples per device and micro-step. auto is the fastest that fits. Default: auto, or 1 with gradient accumulation
    batch_size: Count | Literal["auto"] | None = None
    # Micro-steps per optimizer step. Without batch_size, each has one row per device
    gradient_accumulation_steps: Count = 1
    # Rows per optimizer step, over all devices. Unset: what the two flags above imply, or else the data decides
    rows_per_step: Count | None = None
    # Passes over the data
    num_epochs: Count = 1
    # Optimizer steps in the whole run, over as many epochs as they take. -1: num_epochs decides
    max_steps: Count | Literal[-1] = -1
    # Fixes the order of rows, the adapters' start and dropout
    seed: Natural = 42


@dataclass(frozen=True, kw_only=True)
class OptimizerFlags:
    """Optimizer"""

    # The fused_ names are synonyms: a GPU always gets the fused form
    optimizer: Literal["adamw", "adam", "sgd", "adadelta", "fused_adam", "fused_adamw"] = "adamw"
    # Peak learning rate. Unset: the objective's (sft: 2e-4 for adapters, else 1e-5), and more in a short run
    lr: NonNegative | None = None
    # Weight decay. Unset: 0
    wd: NonNegative | None = None
    # With full and LLaMA-Pro, apply the weight decay to norms' gains and to biases too
    decay_norms_and_biases: bool = False
    # Unset: 0.9
    adam_beta1: BelowOne | None = None
    # Unset: 0.95 for adamw, 0.999 for adam
    adam_beta2: BelowOne | None = None
    # Unset: 1e-8
    adam_epsilon: Positive | None = None
    # What the learning rate does after the warm-up
    lr_scheduler: Literal["constant", "linear", "cosine"] = "linear"
    # The share of the steps that warm up. Unset: 0 for constant, else 0.1
    warmup_ratio: Fraction | None = None
    # The warm-up as a number of steps, in place of warmup_ratio
    lr_warmup_steps: Natural | None = None
    # Where the decay ends, as a share of lr. Unset: 0 for linear, 0.1 for cosine
    min_lr_ratio: Fraction | None = None
    # Clip the gradient's norm. Unset: true
    apply_gradient_clipping: bool | None = None
    # The norm to clip at. Unset: 1
    grad_norm: Positive | None = None
    # Before saving, stop the run if its loss on a fixed sample is much worse than at the start
    check_divergence: bool = True


@dataclass(frozen=True, kw_only=True)
class MemoryFlags:
    """Memory"""

    # Recompute layers in the backward pass instead of keeping their activations. auto: as few as memory allows
    use_gradient_checkpointing: Literal["auto"] | bool = "auto"
    # Use torch's reentrant checkpointing, which recomputes one more matmul a layer
    reentrant_checkpointing: bool = False
    # Keep the frozen layers in host memory; with full, every weight and its optimizer state. auto: as few as needed
    use_cpu_offload: Literal["auto"] | bool = "auto"
    # Offload exactly this many layers, evenly spread. Unset: use_cpu_offload decides
    offload_layers: Natural | None = None
    # Keep what the layers save for the backward pass in host memory. auto: as few layers as needed
    use_activation_cpu_offload: Literal["auto"] | bool = "auto"
    # Tokens that a layer's MLP works through at a time, which bounds its memory. 0: all. Unset: all, if that fits
    slice_tokens: Natural | None = None
    # auto is the fastest that fits. shard_grad_op gathers once, ddp shards nothing, hybrid_ shards within a machine
    sharding_strategy: Strategy = "auto"
    # Reduce gradients only on a step's last micro-step, and hold them unsharded until then
    no_sync: bool = False
    # false lets the loading threads read further ahead
    low_memory: bool = True
    # Threads per rank that read weights. -1: two
    loading_workers: Count | Literal[-1] = -1


@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    """Machine"""

    # The number of processes, one per GPU. -1: all GPUs, or 1 on a CPU
    world_size: Count | Literal[-1] = -1
    # auto is the GPU, or the CPU on a machine that has none
    device: Device = "auto"
    # auto is triton on a GPU, and torch with some C on a CPU. triton never falls back, and is interpreted on a CPU
    kernels: Literal["auto", "triton", "torch"] = "auto"
    # GiB of each GPU to plan for and to stay within. Unset: what is free
    gpu_memory: Positive | None = None
    # GiB of RAM on each machine to plan for. Unset: what is free, within the container's limit
    host_memory: Positive | None = None
    # A GPU to plan for, such as 4090, 3090, A100 or H100. It sets gpu_memory, and the projected speed
    gpu: str | None = None
    # End the run, with stack traces, if a micro-step or a checkpoint takes this long. 0: never
    stall_seconds: NonNegative = 1800
    # The rendezvous address. Unset: localhost
    master_addr: str | None = None
    # Unset: a free port
    master_port: Port | None = None


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    """Output"""

    # The run's folder. Unset: output/<model>-<hash of the settings>
    output_dir: str | None = None
    # Write the result and the tokenizer at the end
    save_model: bool = True
    # Write a checkpoint every N steps, or after each epoch
    save_steps: Count | Literal["epoch"] | None = None
    # Write one when the last is this old. 0: never by the clock
    save_minutes: NonNegative = 15
    # Older ones are deleted once a new one is complete, but for the result's and one from before skipped steps
    keep_checkpoints: Count = 2
    # Resume the run that the folder holds. false refuses such a folder
    resume: bool = True
    # Start over in a folder that already holds a run, and delete that
    overwrite: bool = False
    # Push the result to this private repository on the hub, with the token of HF_TOKEN or `hf auth login`
    hub_model_id: str | None = None
    # Any of tqdm, stdout, wandb and tensorboard. The screen gets a bar, or with stdout or no terminal plain lines
    log_to: Names = "tqdm"
    # Report every N steps on the screen, to wandb and to TensorBoard. metrics.jsonl gets every step
    logging_steps: Count = 1
    # wandb project. Unset: WANDB_PROJECT, then fsdp_qlora
    project_name: str | None = None
    # wandb run name. Unset: WANDB_NAME
    name: str | None = None
    # wandb group. Unset: WANDB_RUN_GROUP
    group: str | None = None
    # wandb entity. Unset: WANDB_ENTITY
    entity: str | None = None
    # Upload the result to wandb as an artifact
    wandb_log_model: bool = False
    # Also print the settings, the model's structure and the libraries' notices
    verbose: bool = False


@dataclass(frozen=True, kw_only=True)
class ProfileFlags:
    """Profiling"""

    # Record some steps with torch.profiler, and write a table of where their time went
    profile: bool = False
    # The folder for that
    profiling_output: str = "profiles"
    # Write a trace too, for ui.perfetto.dev
    export_trace: bool = True
    # Record allocations
    profile_memory: bool = False
    # Record Python's stack for each operator
    with_stack: bool = False
    # Record the shapes of each operator's inputs
    with_shapes: bool = False
    # Plot memory over time. Turns on the three flags above
    export_memory_timeline: bool = False
    # Steps before the first cycle
    wait_steps: Natural = 0
    # Steps of each cycle that warm the profiler up. For the learning rate, see warmup_ratio. Unset: 1
    warmup_steps: Natural | None = None
    # Steps of each cycle that are recorded
    active_steps: Count = 2
    # Cycles. 0: until the run ends
    repeat: Natural = 0
    # Steps from one cycle's start to the next. 0: wait_steps lie between them
    profiling_frequency: Natural = 10


RESULT_GROUPS = (ModelFlags, AdapterFlags, DataFlags, PreferenceFlags, EvaluationFlags, StepFlags, OptimizerFlags)
GROUPS = (*RESULT_GROUPS, MemoryFlags, MachineFlags, OutputFlags, ProfileFlags)
MAY_CHANGE = {"max_steps", "num_epochs", "batch_size", "gradient_accumulation_steps", "rows_per_step", "on_bad_rows"}
MAY_CHANGE |= {"eval_dataset", "eval_split", "eval_samples", "eval_steps", "test_split", "check_divergence"}
MAY_CHANGE |= {"check_columns"}
# The flags that make a run what it is, as opposed to how long it trains and how and where it is computed.
RESULT_FLAGS = [field.name for group in RESULT_GROUPS for field in fields(group) if field.name not in MAY_CHANGE]


@dataclass(frozen=True, kw_only=True)
class Flags(
    ProfileFlags,
    OutputFlags,
    MachineFlags,
    MemoryFlags,
    OptimizerFlags,
    StepFlags,
    EvaluationFlags,
    PreferenceFlags,
    DataFlags,
    AdapterFlags,
    ModelFlags,
):
    """Holds a value for every flag, unchecked, as a run's record does."""

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Flags":
        return Flags(**{field.name: values[field.name] for field in fields(Flags) if field.name in values})


@dataclass(frozen=True, kw_only=True)
class Config(Flags):
    """Holds a run's settings, with the flags' names as keywords. A bad value raises `UserError`."""

    def __new__(cls, **flags: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["_explicit"] = frozenset(flags)  # a resumed run inherits only the flags that are not explicit
        return config

    def __post_init__(self) -> None:
        for field in fields(self):
            vars(self)[field.name] = convert_flag(field.name, getattr(self, field.name), field.type)
        vars(self)["log_to"] = ",".join(convert_flag("log_to", to, Destination) for to in str(self.log_to).split(","))
        if logs_to(self, "tqdm") and logs_to(self, "stdout"):
            raise UserError("--log_to tqdm and stdout are two ways to use the screen.", "Pass one.")
        for flag, requirement in flags_without_effect(vars(self)).items():
            raise UserError(f"--{flag} {requirement}.", "Remove it, or change the other flag.")


def explicit_flags(config: Config) -> dict[str, Any]:
    """Returns the keywords that the config was made with. `dataclasses.replace` makes every flag explicit."""
    return {flag: value for flag, value in vars(config).items() if flag in vars(config)["_explicit"]}


def as_arguments(flags: dict[str, Any]) -> list[str]:
    """Returns the flags as the words of a command line."""
    arguments = []
    for name, value in flags.items():
        items = value if isinstance(value, list) else [value]
        arguments += [f"--{name}={str(item).lower() if isinstance(item, bool) else item}" for item in items]
    return arguments


def is_non_default(config: object, flag: str) -> bool:
    return getattr(config, flag) != getattr(Flags, flag)


def recipe_of(config: ModelFlags) -> Recipe:
    return RECIPES[config.train_type]


def logs_to(config: OutputFlags, destination: Destination) -> bool:
    return destination in str(config.log_to).split(",")


def evaluates(config: EvaluationFlags) -> bool:
    return any((config.eval_dataset, config.eval_split, config.eval_fraction))


def batch_size_of(config: StepFlags) -> int | Literal["auto"]:
    """Resolves `--batch_size`. People accumulate gradients to get a larger step, and auto would only split the step."""
    return config.batch_size or (1 if config.gradient_accumulation_steps > 1 else "auto")


def explicit_rows_per_step(config: StepFlags, ranks: int) -> int | None:
    """Returns the examples per step that the flags ask for, or None if they leave that to the data."""
    if (batch_size := batch_size_of(config)) == "auto":
        return config.rows_per_step
    implied = batch_size * config.gradient_accumulation_steps * ranks
    if is_non_default(config, "gradient_accumulation_steps") and config.rows_per_step not in (None, implied):
        raise UserError(
            f"--rows_per_step is {config.rows_per_step}, but --batch_size and --gradient_accumulation_steps make "
            f"{implied} on {counted(ranks, 'rank')}.",
            "Leave out --gradient_accumulation_steps.",
        )
    return config.rows_per_step or implied


def flags_without_effect(values: dict[str, Any]) -> dict[str, str]:
    """Returns the flags among the converted `values` that the others make meaningless, each with the reason."""
    config = Flags.from_dict(values)
    recipe = recipe_of(config)
    not_here = f"has no meaning with --train_type {config.train_type}"
    needs_evaluation_data = "needs --eval_dataset, --eval_split or --eval_fraction"
    objective = objective_class(config.objective)
    is_open = config.objective == "auto"
    answers = ("chosen_column", "rejected_column", "chosen_template", "rejected_template")
    candidates = ("candidate_columns", "winner_column")
    requirements = [
        (
            tuple(field.name for field in fields(PreferenceFlags) if field.name not in objective.defaults),
            is_open,
            f"has no meaning with the objective {config.objective}",
        ),
        (
            ("label_smoothing",),
            is_open or config.objective == "simpo" or config.dpo_loss == "robust" or not config.label_smoothing,
            "needs --dpo_loss robust",
        ),
        (
            ("train_on",),
            not objective.examples or config.train_on in ("completion", "last_turn"),
            f"{config.train_on} has no meaning with the objective {config.objective}",
        ),
        (answers + candidates, not config.text_column, "contradicts --text_column"),
        (
            ("completion_column", "completion_template", "label_column", *answers),
            not (config.candidate_columns or config.winner_column),
            "contradicts --candidate_columns and --winner_column",
        ),
        (
            ("winner_values",),
            bool(config.candidate_columns and config.winner_column),
            "needs --candidate_columns and --winner_column",
        ),
        (("label_column",), objective.examples != "pairs", f"has no meaning with the objective {config.objective}"),
        (("options_column",), not config.prompt_template, "contradicts --prompt_template, which has as_options"),
        (("chosen_column",), not config.chosen_template, "contradicts --chosen_template"),
        (("rejected_column",), not config.rejected_template, "contradicts --rejected_template"),
        (
            ("completion_column", "completion_template"),
            not (config.chosen_column or config.chosen_template),
            "contradicts --chosen_column and --chosen_template",
        ),
        (tuple(field.name for field in fields(AdapterFlags)), bool(recipe.adapter), not_here),
        (("n_bits",), recipe.quantizer == "hqq", not_here),
        (("int8_matmul",), bool(recipe.quantizer), not_here),
        (("double_quant",), recipe.quantizer == "bnb", not_here),
        (("expansion_rate", "llama_pro_path"), recipe.adds_layers, not_here),
        (("expansion_rate", "revision"), config.llama_pro_path is None, "was settled when --llama_pro_path was made"),
        (("adam_beta1", "adam_beta2", "adam_epsilon"), "adam" in config.optimizer, "needs --optimizer adamw or adam"),
        (("min_lr_ratio",), config.lr_scheduler != "constant", "needs --lr_scheduler linear or cosine"),
        (("warmup_ratio",), config.lr_warmup_steps is None, "says the same thing as --lr_warmup_steps"),
        (("grad_norm",), config.apply_gradient_clipping is not False, "contradicts --apply_gradient_clipping false"),
        (("decay_norms_and_biases",), not recipe.adapter, not_here),
        (("decay_norms_and_biases",), bool(config.wd), "needs a --wd above 0"),
        (("eval_samples",), evaluates(config), needs_evaluation_data),
        (("eval_steps",), evaluates(config) or config.eval_steps == "never", needs_evaluation_data),
        (("eval_grouping",), bool(config.eval_fraction), "needs --eval_fraction"),
        (("eval_dataset", "eval_split"), not config.eval_fraction, "and --eval_fraction both name evaluation data"),
        (("prompt_column", "completion_column"), not config.text_column, "contradicts --text_column"),
        (("prompt_template", "completion_template"), not config.text_column, "contradicts --text_column"),
        (("prompt_column",), not config.prompt_template, "contradicts --prompt_template"),
        (("completion_column",), not config.completion_template, "contradicts --completion_template"),
        (("dataset_weights",), isinstance(config.dataset, list), "needs --dataset more than once"),
        (
            ("chat_template", "chat_template_kwargs"),
            config.prompt_format in ("auto", "chat", "trl"),
            "contradicts --prompt_format",
        ),
        (("hub_model_id", "wandb_log_model"), config.save_model, "has nothing to push with --save_model false"),
        (("response_template",), config.train_on != "all", "contradicts --train_on all"),
        (
            ("offload_layers",),
            config.use_cpu_offload in ("auto", bool(config.offload_layers)),
            "contradicts --use_cpu_offload",
        ),
        (
            ("warmup_steps",),
            config.profile,
            "is the profiler's, and needs --profile; the learning rate has --warmup_ratio",
        ),
    ]
    unmet = [(flag, requirement) for flags, met, requirement in requirements if not met for flag in flags]
    return {flag: requirement for flag, requirement in unmet if is_non_default(config, flag)}
