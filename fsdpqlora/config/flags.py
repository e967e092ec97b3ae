"""Every flag, declared once. The comment above a field is its help. Nothing here imports torch."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .errors import UserError
from .values import BelowOne, Count, Fraction, Names, Natural, NonNegative, Part, Port, Positive, Share, convert_flag

DEFAULT_CONTEXT_LENGTH, AUTO_ROWS_PER_STEP = 2048, 16


class Recipe(NamedTuple):
    """A quantizer or an adapter is named by its file in `model/`."""

    quantizer: str | None = None
    adapter: str | None = None
    adds_layers: bool = False

    @property
    def trains_all(self) -> bool:
        return not (self.adapter or self.adds_layers)


RECIPES = {
    "full": Recipe(),
    "lora": Recipe(None, "lora"),
    "qlora": Recipe("bnb", "lora"),
    "custom_lora": Recipe(None, "lora"),
    "custom_qlora": Recipe("bnb", "lora"),
    "hqq_lora": Recipe("hqq", "lora"),
    "hqq_dora": Recipe("hqq", "dora"),
    "bnb_dora": Recipe("bnb", "dora"),
    "bnb_llama_pro": Recipe("bnb", adds_layers=True),
    "hqq_llama_pro": Recipe("hqq", adds_layers=True),
}
if TYPE_CHECKING:
    TrainType = str
else:
    TrainType = Literal[*RECIPES]
Device = Literal["auto", "cuda", "xpu", "cpu"]


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """Model"""

    # A Hugging Face hub id, or a folder
    model_name: str = "meta-llama/Llama-2-7b-hf"
    # A branch, tag or commit of the model on the hub
    revision: str | None = None
    # A hub id or folder to take the tokenizer from. Unset: the model's
    tokenizer_name: str | None = None
    # Tokens to add to the tokenizer. Their rows of the embedding and the head are trained
    add_tokens: Names | None = None
    # How the frozen weights are stored, and what is trained. The custom_ names are synonyms
    train_type: TrainType = "qlora"
    # HQQ's bits a weight
    n_bits: Literal[2, 3, 4, 8] = 4
    # LLaMA-Pro: new layers as a share of the model's, at least one
    expansion_rate: Share = 0.1
    # LLaMA-Pro: a folder from scripts/block_expansion.py, to train in place of expanding while loading
    llama_pro_path: str | None = None
    # bitsandbytes: quantize the blocks' scales too, which saves 0.37 bits a weight
    double_quant: bool = True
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
    lora_rank: Count = 64
    # An adapter's output is scaled by lora_alpha / lora_rank
    lora_alpha: Positive = 16
    # Dropout on the adapters' input
    lora_dropout: BelowOne = 0.1
    # all (every linear layer of a block), default (PEFT's choice for the family), or module names
    lora_target_modules: Names = "all"
    # A PEFT adapter folder to start from. Its rank, alpha and targets apply
    init_adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """Data"""

    # A file, folder, glob or hub id, or a preset: alpaca, alpaca_sample, dummy, guanaco, sql or orca_math
    dataset: str = "alpaca_sample"
    # Which of a hub dataset's configs, or of a folder's subfolders
    dataset_config: str | None = None
    # Unset: train
    dataset_split: str | None = None
    # Use the first N rows. Unset: 512 for alpaca_sample, dummy and orca_math, else all
    dataset_samples: Count | None = None
    # The column that holds the text, or the whole chat. Unset: found by its name
    text_column: str | None = None
    # Unset: found by its name
    prompt_column: str | None = None
    # Unset: found by its name
    completion_column: str | None = None
    # For rows that fit several shapes. trl takes tokens, then prompt and completion, then a chat, then the text column
    column_order: Literal["auto", "trl"] = "auto"
    # How a pair is written: joined as it is, by the chat template, or under plain headings. auto: by its columns
    prompt_format: Literal["auto", "raw", "chat", "plain"] = "auto"
    # A Jinja file, or a model to borrow the template from. Unset: the tokenizer's
    chat_template: str | None = None
    # In plain text, the targets start after this marker
    response_template: str | None = None
    # auto is the completion or every assistant turn, and all of a plain text. all_but_prompts is TRL's default
    train_on: Literal["auto", "all", "completion", "last_turn", "all_but_prompts"] = "auto"
    # Longer rows are cut, and plain text is made into windows. Unset: 2048, or the model's own limit if shorter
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
class EvaluationFlags:
    """Evaluation"""

    # Data to evaluate on, before the first step and after the last
    eval_dataset: str | None = None
    # A split of eval_dataset, or else of dataset. Unset: eval_dataset's validation, test or train
    eval_split: str | None = None
    # Hold this share of the training rows out, to evaluate on
    eval_fraction: Part | None = None
    # Evaluate on the first N rows
    eval_samples: Count | None = None
    # Also evaluate every N steps, or after each epoch
    eval_steps: Count | Literal["epoch"] | None = None
    # A split of dataset to evaluate on once, at the very end
    test_split: str | None = None


@dataclass(frozen=True, kw_only=True)
class StepFlags:
    """Steps"""

    # Rows per device and micro-step. auto splits rows_per_step in the fastest way that fits
    batch_size: Count | Literal["auto"] = 1
    # Micro-steps per optimizer step
    gradient_accumulation_steps: Count = 1
    # Rows per optimizer step, over all devices. Unset: what the two flags above imply, or 16 with batch_size auto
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
    # Peak learning rate. Unset: 1e-4 for adapters, else 1e-5
    lr: NonNegative | None = None
    # Weight decay. Unset: 0.1 for adamw, else 0
    wd: NonNegative | None = None
    # Unset: 0.9
    adam_beta1: BelowOne | None = None
    # Unset: 0.95 for adamw, 0.999 for adam
    adam_beta2: BelowOne | None = None
    # Unset: 1e-5 for adamw, 1e-8 for adam
    adam_epsilon: Positive | None = None
    # What the learning rate does after the warm-up
    lr_scheduler: Literal["constant", "linear", "cosine"] = "constant"
    # The share of the steps that warm up. Unset: 0 for constant, else 0.1
    warmup_ratio: Fraction | None = None
    # The warm-up as a number of steps, in place of warmup_ratio
    lr_warmup_steps: Natural | None = None
    # Where the decay ends, as a share of lr. Unset: 0 for linear, 0.1 for cosine
    min_lr_ratio: Fraction | None = None
    # Clip the gradient's norm. Unset: on if grad_norm is given
    apply_gradient_clipping: bool | None = None
    # The norm to clip at. Unset: 0.3
    grad_norm: Positive | None = None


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
    # shard_grad_op keeps layers gathered between the passes, ddp shards nothing, hybrid_ shards within a machine
    sharding_strategy: Literal["full_shard", "shard_grad_op", "ddp", "hybrid_full_shard", "hybrid_shard_grad_op"] = (
        "full_shard"
    )
    # Reduce gradients only on a step's last micro-step, and hold them unsharded until then
    no_sync: bool = False
    # false lets the loading threads read further ahead
    low_memory: bool = True
    # Threads per rank that read weights. -1: two
    loading_workers: Count | Literal[-1] = -1


@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    """Machine"""

    # The number of processes, one a GPU. -1: all GPUs, or 1 on a CPU
    world_size: Count | Literal[-1] = -1
    # auto is the GPU, or the CPU on a machine that has none
    device: Device = "auto"
    # auto is triton on a GPU, and torch with some C on a CPU. triton never falls back, and is interpreted on a CPU
    kernels: Literal["auto", "triton", "torch"] = "auto"
    # GiB of each GPU to plan for and to stay within. Unset: what is free
    gpu_memory: Positive | None = None
    # GiB of RAM on each machine to plan for. Unset: what is free, within the container's limit
    host_memory: Positive | None = None
    # A card to plan for, such as 4090, 3090, A100 or H100. It sets gpu_memory, and the projected speed
    gpu: str | None = None
    # End the run, with stack traces, if a micro-step or a checkpoint takes this long. 0: never
    stall_seconds: NonNegative = 1800
    # Where the ranks meet. Unset: localhost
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
    # Older ones are deleted, once a new one is whole
    keep_checkpoints: Count = 2
    # Go on with the run that the folder holds. false refuses such a folder
    resume: bool = True
    # Start afresh in a folder that already holds a run, and delete that
    overwrite: bool = False
    # Push the result to this private repository on the hub, with the token of HF_TOKEN or `hf auth login`
    hub_model_id: str | None = None
    # Where progress goes. Without a terminal, tqdm prints plain lines
    log_to: Literal["tqdm", "stdout", "wandb"] = "tqdm"
    # Report every N steps on the screen and to wandb. metrics.jsonl gets every step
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


RESULT_GROUPS = (ModelFlags, AdapterFlags, DataFlags, EvaluationFlags, StepFlags, OptimizerFlags)
GROUPS = (*RESULT_GROUPS, MemoryFlags, MachineFlags, OutputFlags, ProfileFlags)
MAY_CHANGE = {"max_steps", "num_epochs", "batch_size", "gradient_accumulation_steps", "rows_per_step", "on_bad_rows"}
MAY_CHANGE |= {"eval_dataset", "eval_split", "eval_samples", "eval_steps", "test_split"}
# The flags that make a run what it is, as opposed to how long it goes on and how and where it is computed.
RESULT_FLAGS = [field.name for group in RESULT_GROUPS for field in fields(group) if field.name not in MAY_CHANGE]


@dataclass(frozen=True, kw_only=True)
class Config(
    ProfileFlags,
    OutputFlags,
    MachineFlags,
    MemoryFlags,
    OptimizerFlags,
    StepFlags,
    EvaluationFlags,
    DataFlags,
    AdapterFlags,
    ModelFlags,
):
    """A run's settings, with the flags' names as keywords. A bad value raises `UserError`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, convert_flag(field.name, getattr(self, field.name), field.type))
        _refuse_flags_without_effect(self)


def is_given(config: Config, flag: str) -> bool:
    return getattr(config, flag) != getattr(Config, flag)


def recipe_of(config: Config) -> Recipe:
    return RECIPES[config.train_type]


def evaluates(config: Config) -> bool:
    return any((config.eval_dataset, config.eval_split, config.eval_fraction))


def count_rows_per_step(config: Config, ranks: int) -> int:
    if config.batch_size == "auto":
        return config.rows_per_step or AUTO_ROWS_PER_STEP
    implied = config.batch_size * config.gradient_accumulation_steps * ranks
    if is_given(config, "gradient_accumulation_steps") and config.rows_per_step not in (None, implied):
        raise UserError(
            f"--rows_per_step is {config.rows_per_step}, but --batch_size and --gradient_accumulation_steps make "
            f"{implied} on {ranks} rank(s). Leave out --gradient_accumulation_steps."
        )
    return config.rows_per_step or implied


def _refuse_flags_without_effect(config: Config) -> None:
    recipe, not_here = recipe_of(config), f"has no meaning with --train_type {config.train_type}"
    requirements = [
        (tuple(field.name for field in fields(AdapterFlags)), bool(recipe.adapter), not_here),
        (("n_bits",), recipe.quantizer == "hqq", not_here),
        (("double_quant",), recipe.quantizer == "bnb", not_here),
        (("expansion_rate", "llama_pro_path"), recipe.adds_layers, not_here),
        (("expansion_rate", "revision"), config.llama_pro_path is None, "was settled when --llama_pro_path was made"),
        (("adam_beta1", "adam_beta2", "adam_epsilon"), "adam" in config.optimizer, "needs --optimizer adamw or adam"),
        (("min_lr_ratio",), config.lr_scheduler != "constant", "needs --lr_scheduler linear or cosine"),
        (("warmup_ratio",), config.lr_warmup_steps is None, "says the same thing as --lr_warmup_steps"),
        (("eval_samples", "eval_steps"), evaluates(config), "needs --eval_dataset, --eval_split or --eval_fraction"),
        (("eval_dataset", "eval_split"), not config.eval_fraction, "and --eval_fraction both name evaluation data"),
        (("prompt_column", "completion_column"), not config.text_column, "contradicts --text_column"),
        (("chat_template",), config.prompt_format in ("auto", "chat"), "contradicts --prompt_format"),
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
    for flags, met, requirement in requirements:
        for flag in flags:
            if is_given(config, flag) and not met:
                raise UserError(f"--{flag} {requirement}. Remove it, or change the other flag.")


def result_settings(config: Config) -> dict[str, Any]:
    # Leaving out the defaults keeps a run's identity when a later release adds a flag.
    return {name: getattr(config, name) for name in RESULT_FLAGS if is_given(config, name)}
