"""Declares every flag. The comment above a field is its help text. Nothing here imports torch."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from fsdpqlora.config.metric_names import REWARD, check_metrics, metric_names, metric_specs
from fsdpqlora.config.objectives import objective_class, trains_on_prompts
from fsdpqlora.config.recipes import RECIPES, Recipe
from fsdpqlora.config.types import (
    BelowHalf,
    BelowOne,
    Count,
    Datasets,
    Encoding,
    Fraction,
    GroupSize,
    JsonObject,
    Names,
    Natural,
    NonNegative,
    Numbers,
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
DEFAULT_IMAGE_TOKENS = 1280  # a page at about 110 dpi for Qwen, and all of SmolVLM's tiles
GENERATION_BATCH_SIZE = 64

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

    # The model's Hugging Face hub id or folder. With --init_adapter, it defaults to the adapter's base model
    model_name: str = "meta-llama/Llama-2-7b-hf"
    # The model's branch, tag or commit on the hub. Default: the main branch
    revision: str | None = None
    # A hub id or folder to load the tokenizer from. Default: the model's tokenizer
    tokenizer_name: str | None = None
    # Tokens to add to the tokenizer. Their rows of the embedding and the LM head are trained. Default: none
    add_tokens: TokenNames | None = None
    # Chat template tokens whose embeddings are trained: a list, none, or auto for those that look untrained
    template_tokens: Several = "auto"
    # The token that ends a text or a completion. Default: the tokenizer's EOS token
    eos_token: str | None = None
    # The most tokens that an image may take. A larger image is scaled down. Default: 1280
    max_image_tokens: Count | None = None
    # The method: how the frozen weights are stored and what is trained. custom_lora is lora, custom_qlora is qlora
    train_type: TrainType = "qlora"
    # Bits per weight for HQQ quantization
    n_bits: Literal[2, 3, 4, 8] = 4
    # The number of layers that LLaMA-Pro adds, as a fraction of the model's layers. At least one is added
    expansion_rate: Share = 0.1
    # A model that scripts/block_expansion.py expanded for LLaMA-Pro. Default: expand --model_name while loading
    llama_pro_path: str | None = None
    # With bitsandbytes, also quantize the quantization scales, which saves 0.37 bits per weight
    double_quant: bool = True
    # Run the frozen matmuls on INT8 tensor cores. This is projected to be faster, and changes the result slightly
    int8_matmul: bool = False
    # Weight of an MoE's load-balancing loss. Default: the model's value if its routers are trained, otherwise 0
    router_aux_loss_coef: NonNegative | None = None
    # The compute precision. auto is bf16 on a GPU that supports it, fp16_autocast on other GPUs, and fp32 on a CPU
    precision: Literal["auto", "fp32", "bf16", "fp16_autocast", "bf16_autocast", "bf16_buffers_autocast"] = "auto"
    # Allow running Python code that comes with the model
    trust_remote_code: bool = False
    # Use random weights, to test a run's speed and memory without downloading the model. Needs only config.json
    random_weights: bool = False


@dataclass(frozen=True, kw_only=True)
class AdapterFlags:
    """Adapters"""

    # The LoRA rank
    lora_rank: Count = 16
    # LoRA's alpha. An adapter's output is scaled by lora_alpha / lora_rank
    lora_alpha: Positive = 32
    # Dropout probability for the adapters' input
    lora_dropout: BelowOne = 0
    # Names of modules or expert projections, default (PEFT's), or all (each block's linears except Mamba's out_proj)
    lora_target_modules: Names = "all"
    # The LoRA rank for an MoE's experts, or 0 for no expert adapters. Default: --lora_rank / experts per token
    expert_lora_rank: Natural | None = None
    # A run or PEFT adapter to continue, with its base model, rank, alpha, targets and template. Default: none
    init_adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """Data"""

    # Training data: files, folders, globs, hub ids or presets (alpaca, alpaca_sample, dummy, guanaco, sql, orca_math)
    dataset: Datasets = "alpaca_sample"
    # Each dataset's share of an epoch. Smaller datasets repeat to fill their share. Default: every example once
    dataset_weights: Weights | None = None
    # A hub dataset's config or a subfolder, once or per dataset (write default to skip a dataset). Default: none
    dataset_config: Several | None = None
    # The split, or a workbook's sheet, to train on. Give one for all datasets or one per dataset. Default: train
    dataset_split: Several | None = None
    # The encoding of text files, such as cp1252. Default: detect UTF-8, UTF-16 or UTF-32
    encoding: Encoding | None = None
    # Column names, in order, for a table that has no header. Default: read the header
    column_names: Several | None = None
    # Use the first N examples of each dataset. Default: all, or 512 for alpaca_sample, dummy and orca_math
    dataset_samples: Count | None = None
    # The column that holds the plain text or the whole chat. Default: detected from the column names
    text_column: str | None = None
    # The column that holds the prompt. Default: detected from the column names
    prompt_column: str | None = None
    # The column that holds the answer. Default: detected from the column names
    completion_column: str | None = None
    # A Jinja template that builds the prompt from columns, such as 'Tide at {{ port }}?'. Default: none
    prompt_template: str | None = None
    # A Jinja template that builds the answer from columns, such as 'High at {{ time }}.'. Default: none
    completion_template: str | None = None
    # The column that holds a preference pair's chosen answer. Default: detected from the column names
    chosen_column: str | None = None
    # The column that holds a preference pair's rejected answer. Default: detected from the column names
    rejected_column: str | None = None
    # A Jinja template that builds a preference pair's chosen answer from columns. Default: none
    chosen_template: str | None = None
    # A Jinja template that builds a preference pair's rejected answer from columns. Default: none
    rejected_template: str | None = None
    # Two columns of competing answers, of which --winner_column picks the better. Default: detected from the data
    candidate_columns: Several | None = None
    # The column that names the better candidate, such as A for response_a. Ties are skipped. Default: detected
    winner_column: str | None = None
    # The --winner_column values that mean: first wins, second wins, then any ties. Default: match the column names
    winner_values: Several | None = None
    # The true/false column that says whether an answer is good. Default: a true/false column with a name like label
    label_column: str | None = None
    # The column of reasoning to train. any also accepts names like explanation. Default: reasoning, thinking or cot
    reasoning_column: str | None = None
    # Multiple-choice options, as one list column or one column per option. Default: options, choices, or A, B, C
    options_column: Several | None = None
    # Keep only the examples for which this Jinja expression is true, such as 'score > 3'. Default: keep all
    filter: str | None = None
    # Columns to ignore, even if their names or values suggest that they affect the answer. Default: none
    ignore_columns: Several | None = None
    # Stop if an unused column's values suggest that it affects the answers. false checks only the column names
    check_columns: bool = True
    # The loss. auto is grpo with --reward, dpo for pairs, kto for true/false labels, else sft. sft skips bad answers
    objective: Literal["auto", "sft", "dpo", "orpo", "simpo", "kto", "grpo"] = "auto"
    # Which columns win if several formats fit. trl prefers input_ids, then prompt and completion, a chat, and text
    column_order: Literal["auto", "trl"] = "auto"
    # How prompts are formatted. auto uses the chat template, if any. trl concatenates string columns, as TRL does
    prompt_format: Literal["auto", "raw", "chat", "plain", "alpaca", "trl"] = "auto"
    # A Jinja file, or a model whose chat template to use. Default: the tokenizer's template
    chat_template: str | None = None
    # Template variables, such as '{"reasoning_effort": "low"}'. A column of the same name wins. Default: none
    chat_template_kwargs: JsonObject | None = None
    # In plain text, train only on the tokens after this marker. Default: train on the whole text
    response_template: str | None = None
    # The target tokens. auto is completions, assistant turns and all plain text. all_but_prompts is TRL's default
    train_on: Literal["auto", "all", "completion", "last_turn", "all_but_prompts"] = "auto"
    # Token limit of an example, or for grpo of a prompt. Plain text is split. Default: 2048, or what the data needs
    context_length: Count | None = None
    # Pack several examples into each sequence of --context_length tokens. Examples do not attend to each other
    packing: bool = False
    # Shuffle the examples in each epoch
    shuffle: bool = True
    # Read and tokenize during training, without a copy on disk. Shuffling then mixes only nearby examples
    streaming: bool = False
    # Download the images that rows name by a URL
    fetch_images: bool = False
    # What to do with an invalid example: stop with an error, or skip it and report the counts by reason
    on_bad_rows: Literal["error", "skip"] = "error"


@dataclass(frozen=True, kw_only=True)
class PreferenceFlags:
    """Preference tuning"""

    # The reward scale, orpo's odds-ratio weight, or grpo's KL weight. Default: 0.1, 2 for simpo, and 0 for grpo
    beta: NonNegative | None = None
    # The variant of the DPO loss. Default: sigmoid
    dpo_loss: Literal["sigmoid", "ipo", "hinge", "robust"] | None = None
    # The fraction of pairs assumed to be mislabelled, for --dpo_loss robust and for simpo. Default: 0
    label_smoothing: BelowHalf | None = None
    # SimPO's target reward margin. Default: 0.5
    simpo_gamma: NonNegative | None = None
    # Weight of the supervised loss on the chosen answers. Default: 0, or 1 for orpo
    sft_weight: NonNegative | None = None
    # KTO loss weight for desirable examples. Default: 1
    desirable_weight: NonNegative | None = None
    # KTO loss weight for undesirable examples. Default: 1
    undesirable_weight: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class RewardFlags:
    """Training on a reward"""

    # What grpo trains on: one or more of eval's metrics, file.py:name or a dotted path. Default: none
    reward: Several | None = None
    # The weight of each --reward in their sum. Default: 1 for each
    reward_weights: Numbers | None = None
    # The answers that are sampled for each prompt. Default: 8
    num_generations: GroupSize | None = None
    # The sampling temperature. Default: 1
    temperature: Positive | None = None
    # Divide by the step's answer tokens (dapo), each answer's (grpo) or --max_new_tokens (dr_grpo). Default: dapo
    grpo_loss: Literal["dapo", "grpo", "dr_grpo"] | None = None
    # Divide rewards by their deviation in the group or in the step's batch. Default: group, or none for dr_grpo
    scale_rewards: Literal["group", "batch", "none"] | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluationFlags:
    """Evaluation"""

    # Data to evaluate on before, during and after training. Default: none
    eval_dataset: Datasets | None = None
    # The split of --eval_dataset (or --dataset) to evaluate on. Default: --eval_dataset's validation, test or train
    eval_split: str | None = None
    # Hold out this fraction of the training examples for evaluation. Default: none
    eval_fraction: Part | None = None
    # What --eval_fraction keeps together: all examples with the same prompt, or only identical examples
    eval_grouping: Literal["prompts", "examples"] = "prompts"
    # Evaluate on only the first N examples. Default: all
    eval_samples: Count | None = None
    # Evaluate every N steps or each epoch. never evaluates only before and after training. Default: about ten times
    eval_steps: Count | Literal["epoch", "never"] | None = None
    # A split of --dataset to evaluate on once, after training. Default: none
    test_split: str | None = None


@dataclass(frozen=True, kw_only=True)
class ScoringFlags:
    """Scores and early stopping"""

    # Score generated answers at each evaluation: a metric of eval's, or file.py:name. The first chooses best/
    metric: Several | None = None
    # The SQLite file that the sql metric queries. It is opened read-only. Default: none
    database: str | None = None
    # The token limit of the answers that --metric scores or grpo samples. Default: as in eval, or 512 for grpo
    max_new_tokens: Count | None = None
    # Finish after N evaluations without a better reward, first --metric or loss. 0 never stops early
    early_stopping: Natural = 0


@dataclass(frozen=True, kw_only=True)
class StepFlags:
    """Steps"""

    # Examples per device per micro-step. Default: auto (the fastest that fits), or 1 with gradient accumulation
    batch_size: Count | Literal["auto"] | None = None
    # Micro-steps per optimizer step. Above 1, --batch_size defaults to 1
    gradient_accumulation_steps: Count = 1
    # Examples (grpo: prompts) per optimizer step, over all devices. Default: implied by --batch_size, or by the data
    rows_per_step: Count | None = None
    # The number of passes over the training data
    num_epochs: Count = 1
    # Total optimizer steps, over as many epochs as needed. -1 lets --num_epochs decide
    max_steps: Count | Literal[-1] = -1
    # The random seed for the data order, the adapters' initialization and dropout
    seed: Natural = 42


@dataclass(frozen=True, kw_only=True)
class OptimizerFlags:
    """Optimizer"""

    # The optimizer. The fused_ names are synonyms, because a GPU always uses the fused implementation
    optimizer: Literal["adamw", "adam", "sgd", "adadelta", "fused_adam", "fused_adamw"] = "adamw"
    # Peak learning rate. Default: set by the objective (sft: 2e-4 for adapters, else 1e-5), and raised in short runs
    lr: NonNegative | None = None
    # Weight decay. Default: 0
    wd: NonNegative | None = None
    # In full fine-tuning and LLaMA-Pro, also apply weight decay to norm weights and biases
    decay_norms_and_biases: bool = False
    # Adam's beta1. Default: 0.9
    adam_beta1: BelowOne | None = None
    # Adam's beta2. Default: 0.95 for adamw, 0.999 for adam
    adam_beta2: BelowOne | None = None
    # Adam's epsilon. Default: 1e-8
    adam_epsilon: Positive | None = None
    # The learning rate schedule after the warm-up
    lr_scheduler: Literal["constant", "linear", "cosine"] = "linear"
    # The fraction of steps that warm up the learning rate. Default: 0.1, or 0 with --lr_scheduler constant
    warmup_ratio: Fraction | None = None
    # The number of steps that warm up the learning rate. Default: set by --warmup_ratio
    lr_warmup_steps: Natural | None = None
    # The final learning rate, as a fraction of --lr. Default: 0 for linear, 0.1 for cosine
    min_lr_ratio: Fraction | None = None
    # Clip the gradient norm to --grad_norm. Default: true
    apply_gradient_clipping: bool | None = None
    # The maximum gradient norm for clipping. Default: 1
    grad_norm: Positive | None = None
    # Before each save, stop the run if its loss or reward on a fixed sample is much worse than at the start
    check_divergence: bool = True


@dataclass(frozen=True, kw_only=True)
class MemoryFlags:
    """Memory"""

    # Recompute activations in the backward pass to save memory. auto checkpoints as few layers as memory allows
    use_gradient_checkpointing: Literal["auto"] | bool = "auto"
    # Use torch's reentrant gradient checkpointing, which recomputes one more matmul per layer
    reentrant_checkpointing: bool = False
    # Keep frozen layers in RAM (in full fine-tuning, all weights and optimizer state). auto offloads only as needed
    use_cpu_offload: Literal["auto"] | bool = "auto"
    # Offload exactly this many layers to RAM, evenly spaced. Default: --use_cpu_offload decides
    offload_layers: Natural | None = None
    # Stream this many more layers from the weight cache in every pass. auto streams only what RAM cannot hold
    disk_layers: Natural | Literal["auto"] = "auto"
    # Keep the activations saved for the backward pass in RAM. auto offloads as few layers as needed
    use_activation_cpu_offload: Literal["auto"] | bool = "auto"
    # Tokens that an MLP processes at a time, to limit its memory. 0 means all. Default: all, if that fits
    slice_tokens: Natural | None = None
    # auto is the fastest that fits. shard_grad_op all-gathers once, ddp replicates, `hybrid_*` shards per machine
    sharding_strategy: Strategy = "auto"
    # Keep an MoE's frozen experts in their shards, and send the tokens to them. auto does so if that is faster
    expert_parallel: Literal["auto"] | bool = "auto"
    # Reduce gradients only in a step's last micro-step, and keep them unsharded until then
    no_sync: bool = False
    # Keep the quantized model on disk for later starts. auto does so for a large model, if the disk has room
    weight_cache: Literal["auto"] | bool = "auto"
    # Compute each image's features once, and keep them on disk. auto does so for a whole epoch, if the disk has room
    image_cache: Literal["auto"] | bool = "auto"
    # Limit the RAM used while loading weights. false lets the loading threads read further ahead
    low_memory: bool = True
    # The number of threads per rank that read weights. -1 means 2
    loading_workers: Count | Literal[-1] = -1


@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    """Machine"""

    # The number of processes, one per GPU. -1 uses every GPU, or one process on a CPU
    world_size: Count | Literal[-1] = -1
    # The device to train on. auto is the GPU, or the CPU if the machine has no GPU
    device: Device = "auto"
    # auto is Triton on a GPU, and torch plus C on a CPU. triton never falls back, and runs interpreted on a CPU
    kernels: Literal["auto", "triton", "torch"] = "auto"
    # The memory budget per GPU in GiB, which the run plans for and stays within. Default: the free GPU memory
    gpu_memory: Positive | None = None
    # The RAM per machine to plan for, in GiB. Default: the free RAM, within the container's limit
    host_memory: Positive | None = None
    # A GPU whose memory and speed to plan for, such as 4090, 3090, A100 or H100. Default: this machine's GPU
    gpu: str | None = None
    # End the run with stack traces if a micro-step or a checkpoint takes this many seconds. 0 disables the limit
    stall_seconds: NonNegative = 1800
    # The rendezvous address. Default: localhost
    master_addr: str | None = None
    # The rendezvous port. Default: a free port
    master_port: Port | None = None


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    """Output"""

    # The run's folder. Default: output/<model>-<hash of the settings>
    output_dir: str | None = None
    # Save the trained model or adapter, and the tokenizer, at the end
    save_model: bool = True
    # Save a checkpoint every N steps, or after each epoch. Default: save by --save_minutes
    save_steps: Count | Literal["epoch"] | None = None
    # Save a checkpoint when the last one is this many minutes old. 0 disables timed checkpoints
    save_minutes: NonNegative = 15
    # Recent checkpoints to keep. The saved result's checkpoint, and the last before a skipped step, may also stay
    keep_checkpoints: Count = 2
    # Resume the run in the output folder. With false, a folder that already holds a run is an error
    resume: bool = True
    # Delete the run in the output folder and start over
    overwrite: bool = False
    # Push the result to this private hub repository, using HF_TOKEN or `hf auth login`. Default: no push
    hub_model_id: str | None = None
    # Any of tqdm, stdout, wandb and tensorboard. With stdout or without a terminal, plain lines replace the bar
    log_to: Names = "tqdm"
    # Log every N steps to the screen, wandb and TensorBoard. metrics.jsonl always gets every step
    logging_steps: Count = 1
    # The wandb project. Default: WANDB_PROJECT, or else fsdp_qlora
    project_name: str | None = None
    # The wandb run name. Default: WANDB_NAME
    name: str | None = None
    # The wandb group. Default: WANDB_RUN_GROUP
    group: str | None = None
    # The wandb entity. Default: WANDB_ENTITY
    entity: str | None = None
    # Upload the result to wandb as an artifact
    wandb_log_model: bool = False
    # Also print the settings, the model's structure and the libraries' warnings
    verbose: bool = False


@dataclass(frozen=True, kw_only=True)
class ProfileFlags:
    """Profiling"""

    # Profile some steps with torch.profiler, and write a table of where the time went
    profile: bool = False
    # The folder for the profiler's output
    profiling_output: str = "profiles"
    # When profiling, also write a trace for ui.perfetto.dev
    export_trace: bool = True
    # When profiling, record memory allocations
    profile_memory: bool = False
    # When profiling, record the Python stack of each operator
    with_stack: bool = False
    # When profiling, record the input shapes of each operator
    with_shapes: bool = False
    # When profiling, plot memory over time. Turns on --profile_memory, --with_stack and --with_shapes
    export_memory_timeline: bool = False
    # Steps to skip before the first profiling cycle
    wait_steps: Natural = 0
    # The profiler's warm-up steps in each cycle. For the learning rate, use --lr_warmup_steps. Default: 1
    warmup_steps: Natural | None = None
    # Steps to record in each profiling cycle
    active_steps: Count = 2
    # The number of profiling cycles. 0 repeats until the run ends
    repeat: Natural = 0
    # Steps from the start of one profiling cycle to the next. 0 leaves --wait_steps steps between cycles
    profiling_frequency: Natural = 10


OBJECTIVE_GROUPS = (PreferenceFlags, RewardFlags)
RESULT_GROUPS = (ModelFlags, AdapterFlags, DataFlags, *OBJECTIVE_GROUPS, EvaluationFlags, StepFlags, OptimizerFlags)
GROUPS = (*RESULT_GROUPS, ScoringFlags, MemoryFlags, MachineFlags, OutputFlags, ProfileFlags)
MAY_CHANGE = {"max_steps", "num_epochs", "batch_size", "gradient_accumulation_steps", "rows_per_step", "on_bad_rows"}
MAY_CHANGE |= {"eval_dataset", "eval_split", "eval_samples", "eval_steps", "test_split", "check_divergence"}
MAY_CHANGE |= {"check_columns", "fetch_images"}
# These flags identify a run. The other flags only say how long it trains, and how and where it is computed.
RESULT_FLAGS = [field.name for group in RESULT_GROUPS for field in fields(group) if field.name not in MAY_CHANGE]


@dataclass(frozen=True, kw_only=True)
class Flags(
    ProfileFlags,
    OutputFlags,
    MachineFlags,
    MemoryFlags,
    OptimizerFlags,
    StepFlags,
    ScoringFlags,
    EvaluationFlags,
    RewardFlags,
    PreferenceFlags,
    DataFlags,
    AdapterFlags,
    ModelFlags,
):
    """Holds a value for every flag without validating it, such as the values in a `run.json`."""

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
        if self.reward and self.objective == "auto":
            vars(self)["objective"] = "grpo"
        if logs_to(self, "tqdm") and logs_to(self, "stdout"):
            raise UserError("--log_to tqdm and stdout both write to the screen.", "Pass only one of them.")
        for flag, requirement in flags_without_effect(vars(self)).items():
            raise UserError(f"--{flag} {requirement}.", "Remove it, or change the other flag.")


def result_flags(config: Flags) -> list[str]:
    """Returns the flags that identify this run. Under a reward, scoring flags may change the training too."""
    return [*RESULT_FLAGS, *_read_by_rewards(config)]


def _read_by_rewards(config: Flags) -> list[str]:
    flags = ["max_new_tokens", "database"] if "sql" in metric_specs(config.reward) else ["max_new_tokens"]
    return flags if trains_on_prompts(config.objective) else []


def score_names(config: Flags) -> list[str]:
    """Returns the names of an evaluation's scores. The first one decides which evaluation is the best."""
    return [REWARD] * trains_on_prompts(config.objective) + metric_names(config.metric)


def unused_scoring_flags(metric: str | list[str] | None, config: Flags) -> set[str]:
    """Returns the flags that have no effect with these metrics and the config's rewards."""
    specs = metric_specs(metric)
    unused = {name for name, is_used in (("database", "sql" in specs), ("max_new_tokens", specs)) if not is_used}
    return unused.difference(_read_by_rewards(config))


def explicit_flags(config: Config) -> dict[str, Any]:
    """Returns the keywords that were passed to `Config`. `dataclasses.replace` makes every flag explicit."""
    return {flag: value for flag, value in vars(config).items() if flag in vars(config)["_explicit"]}


def with_flags(config: Config, **flags: Any) -> Config:
    """Returns a copy in which these flags are explicit too, and no others."""
    return Config(**explicit_flags(config) | flags)


def as_arguments(flags: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        items = value if isinstance(value, list) else [value]
        arguments += [f"--{name}={str(item).lower() if isinstance(item, bool) else item}" for item in items]
    return arguments


def shown_value(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_non_default(config: object, flag: str) -> bool:
    return getattr(config, flag) != getattr(Flags, flag)


def recipe_of(config: ModelFlags) -> Recipe:
    return RECIPES[config.train_type]


def method_name(train_type: str, objective: str) -> str:
    return train_type if objective in ("auto", "sft") else f"{train_type} and {objective}"


def step_size(rows: int, answers: int | None) -> str:
    """Returns `16 examples`, or `4 prompts x 8 answers` for an objective that samples."""
    return f"{counted(rows, 'prompt')} x {answers} answers" if answers else counted(rows, "example")


def logs_to(config: OutputFlags, destination: Destination) -> bool:
    return destination in str(config.log_to).split(",")


def evaluates(config: EvaluationFlags) -> bool:
    return any((config.eval_dataset, config.eval_split, config.eval_fraction))


def check_scoring_flags(config: Flags, trains: bool = True) -> None:
    """Takes flags that include a resumed run's own, because such a run may be given nothing but `--metric`."""
    specs = metric_specs(config.metric)
    check_metrics(specs, config.database)
    rewards = metric_specs(config.reward)
    check_metrics(rewards, config.database, "reward")
    samples = trains_on_prompts(config.objective)
    if samples and trains and not rewards:
        raise UserError(
            "--objective grpo needs a --reward.", "Pass a metric, such as --reward number, or file.py:name."
        )
    if samples and REWARD in metric_names(config.metric):
        raise UserError(f"A --metric is reported under its name, and {REWARD} is taken.", "Rename the function.")
    if config.reward_weights and len(config.reward_weights) != len(rewards):
        found = f"{counted(len(config.reward_weights), 'number')} for {counted(len(rewards), 'reward')}"
        raise UserError(f"--reward_weights has {found}.", "Pass one for each --reward.")
    needs_data = "needs --eval_dataset, --eval_split or --eval_fraction"
    requirements = [
        *((field.name, samples, "needs --objective grpo") for field in fields(RewardFlags)),
        ("reward_weights", any(config.reward_weights or ()), "is 0 for every reward"),
        ("metric", not specs or evaluates(config) or config.test_split, needs_data),
        ("early_stopping", evaluates(config), needs_data),
        ("early_stopping", config.eval_steps != "never", "contradicts --eval_steps never"),
        ("database", "sql" in (*specs, *rewards), "needs --metric sql or --reward sql"),
        ("max_new_tokens", specs or samples, "needs a --metric or --objective grpo"),
    ]
    for flag, is_met, requirement in requirements:
        if is_non_default(config, flag) and not is_met:
            raise UserError(f"--{flag} {requirement}.", "Remove it, or change the other flag.")


def batch_size_of(config: StepFlags) -> int | Literal["auto"]:
    """Resolves `--batch_size`. With gradient accumulation the default is 1, because auto would not enlarge the step."""
    return config.batch_size or (1 if config.gradient_accumulation_steps > 1 else "auto")


def explicit_rows_per_step(config: StepFlags, ranks: int) -> int | None:
    """Returns the examples per step that the flags ask for, or None if the data decides."""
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
    """Returns each flag that another flag makes meaningless, with the reason. `values` must already be converted."""
    config = Flags.from_dict(values)
    recipe = recipe_of(config)
    objective = objective_class(config.objective)
    is_auto = config.objective == "auto"
    wrong_method = f"has no meaning with --train_type {config.train_type}"
    wrong_objective = f"has no meaning with the objective {config.objective}"
    needs_evaluation_data = "needs --eval_dataset, --eval_split or --eval_fraction"
    other_objectives = tuple(
        field.name for group in OBJECTIVE_GROUPS for field in fields(group) if field.name not in objective.defaults
    )
    samples = trains_on_prompts(config.objective)
    completions = ("completion_column", "completion_template")
    answers = ("chosen_column", "rejected_column", "chosen_template", "rejected_template")
    candidates = (config.candidate_columns, config.winner_column)
    candidate_flags = "--candidate_columns and --winner_column"
    allows_smoothing = is_auto or config.objective == "simpo" or config.dpo_loss == "robust"
    allows_train_on = not objective.examples or (config.train_on in ("completion", "last_turn") and not samples)
    has_chosen = config.chosen_column or config.chosen_template
    uses_chat_template = config.prompt_format in ("auto", "chat", "trl")
    offload_agrees = config.use_cpu_offload in ("auto", bool(config.offload_layers))
    shards_weights = config.sharding_strategy != "ddp"
    # Each entry has the flags, the condition under which they have an effect, and the message for when it is false.
    requirements = [
        (other_objectives, is_auto, wrong_objective),
        (("beta",), config.beta != 0 or is_auto or samples, f"0 {wrong_objective}"),
        (
            ("beta",),
            not (samples and config.beta and recipe.trains_all),
            "needs adapters, or a second copy of the model",
        ),
        (("packing", "lora_dropout"), not samples, wrong_objective),
        (("label_smoothing",), allows_smoothing or not config.label_smoothing, "needs --dpo_loss robust"),
        (("train_on",), allows_train_on, f"{config.train_on} {wrong_objective}"),
        ((*answers, "candidate_columns", "winner_column"), not config.text_column, "contradicts --text_column"),
        ((*completions, "label_column", *answers), not any(candidates), f"contradicts {candidate_flags}"),
        (("winner_values",), all(candidates), f"needs {candidate_flags}"),
        (("label_column",), objective.examples != "pairs", wrong_objective),
        (("options_column",), not config.prompt_template, "contradicts --prompt_template, which has as_options"),
        (("chosen_column",), not config.chosen_template, "contradicts --chosen_template"),
        (("rejected_column",), not config.rejected_template, "contradicts --rejected_template"),
        (completions, not has_chosen, "contradicts --chosen_column and --chosen_template"),
        (tuple(field.name for field in fields(AdapterFlags)), bool(recipe.adapter), wrong_method),
        (("n_bits",), recipe.quantizer == "hqq", wrong_method),
        (("int8_matmul",), bool(recipe.quantizer), wrong_method),
        (("double_quant",), recipe.quantizer == "bnb", wrong_method),
        (("expansion_rate", "llama_pro_path"), recipe.adds_layers, wrong_method),
        (("expansion_rate", "revision"), config.llama_pro_path is None, "has no effect with --llama_pro_path"),
        (("adam_beta1", "adam_beta2", "adam_epsilon"), "adam" in config.optimizer, "needs --optimizer adamw or adam"),
        (("min_lr_ratio",), config.lr_scheduler != "constant", "needs --lr_scheduler linear or cosine"),
        (("warmup_ratio",), config.lr_warmup_steps is None, "says the same thing as --lr_warmup_steps"),
        (("grad_norm",), config.apply_gradient_clipping is not False, "contradicts --apply_gradient_clipping false"),
        (("decay_norms_and_biases",), not recipe.adapter, wrong_method),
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
        (("chat_template", "chat_template_kwargs"), uses_chat_template, "contradicts --prompt_format"),
        (("hub_model_id", "wandb_log_model"), config.save_model, "has nothing to push with --save_model false"),
        (("response_template",), config.train_on != "all", "contradicts --train_on all"),
        (("offload_layers",), offload_agrees, "contradicts --use_cpu_offload"),
        (("weight_cache",), bool(recipe.quantizer) or not config.weight_cache, wrong_method),
        (("disk_layers",), bool(recipe.quantizer) or not config.disk_layers, wrong_method),
        (("disk_layers",), bool(config.weight_cache) or not config.disk_layers, "contradicts --weight_cache false"),
        (("expert_parallel",), not (recipe.trains_all and config.expert_parallel), wrong_method),
        (("expert_parallel",), shards_weights or not config.expert_parallel, "contradicts --sharding_strategy ddp"),
        (("image_cache",), not (config.streaming and config.image_cache), "contradicts --streaming"),
        (("warmup_steps",), config.profile, "needs --profile; for the learning rate, use --warmup_ratio"),
    ]
    unmet = [(flag, requirement) for flags, met, requirement in requirements if not met for flag in flags]
    return {flag: requirement for flag, requirement in unmet if is_non_default(config, flag)}
