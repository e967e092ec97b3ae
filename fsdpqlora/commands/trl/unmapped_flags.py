"""Lists the flags of TRL and Trainer that have no equivalent in `train`."""

import re

from fsdpqlora.errors import UserError

# These flags affect only speed, memory or reporting, so they are ignored.
HARMLESS = re.compile(
    r"""attn_implementation | use_flash_attention_2 | tf32 | torch_compile.* | torch_empty_cache_steps | use_liger.*
    | liger_kernel_config | use_cache | padding_free | pad_to_multiple_of | pad_token | low_cpu_mem_usage | cache_dir
    | bnb_4bit_quant_storage | [bf]f?p?16_full_eval | fp16_(backend|opt_level) | half_precision_backend
    | activation_checkpointing_kwargs | ddp_.* | local_rank | ignore_bias_buffers | (accelerator|parallelism)_config
    | dataloader_(?!drop_last).* | dataset_(num_proc|batch_size) | preprocessing_num_workers | overwrite_cache
    | remove_unused_columns | label_names | length_column_name | use_fast_tokenizer | shuffle_dataset | eval_packing
    | log_.* | logging_.* | include_.* | disable_tqdm | debug | skip_memory_metrics | project | trackio_.*
    | per_device_eval_batch_size | prediction_loss_only | eval_(on_start|delay|do_concat_batches|use_gather_object)
    | eval_accumulation_steps | batch_eval_metrics | greater_is_better | save_(only_model|on_each_node|safetensors)
    | enable_jit_checkpoint | restore_callback_states_from_checkpoint | hub_(private_repo|strategy|always_push)
    | full_determinism | keep_linebreaks | overwrite_output_dir | gradient_checkpointing_use_reentrant
    | precompute_ref_(log_probs|batch_size) | use_logits_to_keep | discopop_tau | f_alpha_divergence_coef
    | ref_model_(mixup_alpha|sync_steps) | generate_during_eval
    | vllm_.* | use_transformers_.* | transformers_continuous_batching_config | cache_implementation
    | ds3_gather_for_generation | cast_lm_head_to_fp32 | num_completions_to_print | num_generations_eval
    | entropy_(coef_.*|target)
    | fsdp_(min_num_params|transformer_layer_cls_to_wrap|auto_wrap_policy)""",
    re.X,
)
# These flags change the result, so each is accepted only if it is unset or has one of the listed values.
ALLOWED_VALUES = {
    "do_train": ("true",),
    "bnb_4bit_quant_type": ("nf4",),
    "lora_task_type": ("causal_lm",),
    "label_smoothing_factor": ("0", "0.0"),
    "loss_type": ("nll", "chunked_nll"),
    "truncation_mode": ("keep_start",),
    "packing_strategy": ("bfd", "ffd"),
    "average_tokens_across_devices": ("true",),
    "metric_for_best_model": ("loss", "eval_loss"),
    "f_divergence_type": ("reverse_kl",),
    "alpha": ("0", "0.0"),  # from AlphaPO
    "hub_revision": ("main",),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "use_bias_correction_kl": ("true",),
    **dict.fromkeys(("num_iterations", "top_p", "repetition_penalty", "top_entropy_quantile"), ("1", "1.0")),
    **dict.fromkeys(("top_k", "min_p", "entropy_coef"), ("0", "0.0")),
    **dict.fromkeys(("mask_truncated_completions", "use_adaptive_entropy"), ("false",)),
    **dict.fromkeys(("generation_kwargs", "off_policy_mask_threshold", "max_tool_calling_iterations"), ()),
    **dict.fromkeys(("load_in_8bit", "dataloader_drop_last", "group_by_length", "ignore_data_skip"), ("false",)),
    **dict.fromkeys(("is_encoder_decoder", "use_weighting", "sync_ref_model"), ("false",)),
    **dict.fromkeys(("ld_alpha", "max_prompt_length", "max_completion_length"), ()),
    **dict.fromkeys(("neftune_noise_alpha", "optim_args", "optim_target_modules", "data_seed"), ()),
    **dict.fromkeys(("lora_modules_to_save", "model_init_kwargs", "dataset_kwargs"), ()),
    **dict.fromkeys(("datasets", "config_name", "config_overrides", "model_type"), ()),
}


def unsupported(flag: str, fix: str = "Remove it") -> UserError:
    return UserError(f"--{flag} would change the result, and is not supported.", f"{fix}.")
