#!/usr/bin/env bash
# Checks fsdpqlora on this machine's GPUs and writes one report to paste into a bug report.
#
#   scripts/gpu_check.sh [--toy] [--all] [--only PATTERN] [REPORT]
#
# Needs no network, and ends within ten minutes. A first run, the timings and the 70B model always have their time.
# A later step starts only if its whole limit is left, and the report ends with what was not exercised.
# A step that needs a missing package is skipped; `make setup` installs them all.
# --all runs every step, however long that takes. --toy does so at a small size, on the CPU if there is no GPU.
# --only runs the steps whose names match.
# PYTHON names another interpreter.
set -uo pipefail

usage() {
  echo "usage: $0 [--toy] [--all] [--only PATTERN] [REPORT]" >&2
  exit 2
}
toy=false
deadline=590
only=.
while [[ ${1:-} == -* ]]; do
  case $1 in
  --toy) toy=true deadline= ;;
  --all) deadline= ;;
  --only)
    [[ $# -gt 1 ]] || usage
    only=$2
    shift
    ;;
  *) usage ;;
  esac
  shift
done
[[ $# -le 1 ]] || usage
report=${1:-gpu_check_report.txt}
[[ $report == /* ]] || report=$PWD/$report
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

missing() { # prints those of the modules that are not installed
  "$python" -c 'import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))' "$@"
}
if [[ -n $(missing torch) ]]; then
  echo "error: $python lacks torch. Run \`make setup\` first." >&2
  exit 2
fi
read -r gpus gib card < <("$python" -c '
import torch
card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(*((torch.cuda.device_count(), card.total_memory // 2**30, card.name) if card else (0, 0, "CPU")))')
if ! $toy && ((${gpus:=0} == 0)); then
  echo "error: torch can use no GPU here. Check nvidia-smi, or pass --toy to try this script on the CPU." >&2
  exit 2
fi

summary=()
not_exercised=()
failed=0
output=$(mktemp)
trap 'rm -f "$output"' EXIT
trap 'kill "${running:-}" 2>/dev/null; exit 130' INT TERM # `timeout` has its own process group, which Ctrl-C misses
step() { # name, seconds, the modules that it needs, command... Succeeds if the step ran and passed.
  local name=$1 limit=$2 started=$SECONDS verdict=ok modules lacking
  read -ra modules <<<"$3"
  shift 3
  $toy && limit=$((4 * limit))
  if [[ ! $name =~ $only ]]; then
    not_exercised+=("The step '$name': --only left it out")
    return 1
  fi
  if lacking=$(missing "${modules[@]}") && [[ -n $lacking ]]; then
    not_exercised+=("The step '$name': it needs $lacking")
    return 1
  fi
  if [[ -n $deadline ]] && ((SECONDS + limit > deadline)); then
    not_exercised+=("The step '$name': no time was left. Run it with --only, or pass --all")
    return 1
  fi
  echo "== $name" | tee -a "$report"
  # An interrupt rather than a kill, so that pytest still prints the failures that it has met.
  timeout --signal INT --kill-after 5 "$limit" "$@" </dev/null >"$output" 2>&1 &
  running=$!
  wait "$running"
  case $? in
  0) ;;
  124 | 137) verdict="TIMED OUT" failed=1 ;;
  *) verdict=FAILED failed=1 ;;
  esac
  tail -n 80 "$output" | sed "s|${HOME:-/nowhere}|~|g" | tee -a "$report"
  summary+=("$name: $verdict ($((SECONDS - started)) s)")
  [[ $verdict == ok ]]
}

engine="transformers bitsandbytes fastcore"
tests="$engine pytest peft hqq"
pytest=("$python" -m pytest -q --tb=short -rfEs -p no:cacheprovider)
if $toy; then
  defaults=(--width 64 --layers 2)
  ranks=(-k "full_shard or auto")
  large=(examples/shapes/toy --context_length 8 --batch_size 1 --kernels triton)
  kernels=(tests/kernels/test_kernels.py -k "exact or no_dense")
  parity=(tests/parity/test_parity.py -k "bf16-0.05-1")
  options=(tests/parity/test_int8_runs.py tests/model/test_host_memory.py -m "gpu_check and not slow")
  moe=(examples/shapes/toy-moe --layers 1 --context_length 8 --batch_size 1)
  experts=(tests/parity/test_moe.py -k "its_merge and torch and gpt_oss")
  exchange=(--hidden_size 64 --expert_bytes 100000 --tokens 8)
  streaming=(examples/shapes/toy --layers 4 --disk_layers 4 --context_length 8)
  full_size=(-m "gpu_check and not slow" -k "not cache")
  preferences=(-k "dpo-1")
  rollouts=(-k "kl-2")
  images=(-k "no_image and qwen3_vl")
  answers=(-k "llama-1-offloaded")
  generation=(examples/shapes/toy --context_length 32 --sharding_strategy full_shard)
  matmuls=(--shapes toy --tokens 8)
  others=(--shapes toy --tokens 8 --parts others)
  peer=(--shape examples/shapes/toy --lengths 8 16 --steps 1 --cases ours-default peer-default)
else
  workers=()
  [[ -z $(missing xdist) ]] && workers=(-n 3)
  defaults=()
  ranks=(tests/model/test_loading.py::test_codes_that_spell_a_nan_survive_fsdp)
  large=(examples/shapes/llama-2-70b --context_length 512 --rows_per_step $((2 * gpus)))
  ((gib >= 25)) && large+=(--gpu_memory 23.5) # a larger card is held to what a 24 GB one has
  kernels=("${workers[@]}" tests/kernels --ignore tests/kernels/test_compile.py)
  parity=("${workers[@]}" tests/parity/test_parity.py tests/parity/test_methods.py tests/training/test_preflight.py tests/model/test_loading.py -m gpu_check)
  options=("${workers[@]}" tests/parity/test_int8_runs.py tests/parity/test_slices.py tests/model/test_host_memory.py -m gpu_check)
  moe=(examples/shapes/gpt-oss-120b --layers 4 --context_length 2048 --rows_per_step $((2 * gpus)))
  experts=("${workers[@]}" tests/parity/test_moe.py tests/weights/test_quantized_files.py tests/model/test_mixers.py -k "(its_merge and triton) or flash")
  exchange=()
  streaming=(examples/shapes/llama-2-70b --layers 12 --disk_layers 12 --context_length 2048 --rows_per_step "$gpus")
  full_size=("${workers[@]}" -m gpu_check)
  preferences=("${workers[@]}" -k "dpo-1 or kto-1 or orpo-1 or simpo-1 or 16_bits")
  rollouts=("${workers[@]}" -k "not (-3 or sapo or cispo or vespo)")
  images=("${workers[@]}" -k "qwen3_vl or gemma")
  answers=("${workers[@]}" -k "not 3-")
  generation=(examples/shapes/llama-3.1-70b --context_length 8192)
  ((gib >= 25)) && generation+=(--gpu_memory 23.5)
  matmuls=(--shapes 70B --tokens 256 4096)
  others=(--parts matmuls others)
  peer=(--shape examples/shapes/llama-3.1-8b --layers 8 --cases ours-recompute peer-default ours-default peer-keep)
fi

echo "fsdpqlora GPU check, $(date -u +%F), commit $(git rev-parse --short HEAD 2>/dev/null || echo unknown)" >"$report" || exit 2
# The limits up to the 70B model's add up to less than the deadline.
step machine 30 torch "$python" -m scripts.checks.describe_machine
step "train.py with no flags" 150 "$engine" "$python" -m scripts.checks.check_defaults "${defaults[@]}"
step "timings of the INT8, fused and grouped matmuls" 120 "$engine peft" \
  "$python" -m scripts.benchmarks.bench_kernels --parts matmuls experts "${matmuls[@]}"
step "timings of the links" 50 "$engine" \
  "$python" -m torch.distributed.run --standalone --nproc_per_node $((gpus ? gpus : 2)) -m scripts.benchmarks.bench_links
step "70B, planned and measured" 200 "$engine" "$python" -m scripts.checks.check_plan "${large[@]}"

step "70B generating, planned and measured" 240 "$engine" \
  "$python" -m torch.distributed.run --standalone --nproc_per_node $((gpus ? gpus : 2)) -m scripts.checks.check_generation "${generation[@]}"
step "timings of the exchange of tokens" 40 "$engine" \
  "$python" -m torch.distributed.run --standalone --nproc_per_node $((gpus ? gpus : 2)) -m scripts.benchmarks.bench_exchange "${exchange[@]}"
step "timings of layers from the disk" 150 "$engine" \
  "$python" -m scripts.benchmarks.bench_full_size "${streaming[@]}" --max_steps 3

backend=nccl
if ((gpus < 2)); then
  backend=
  step "two ranks: the backend" 120 torch "$python" -m scripts.checks.find_shared_backend && backend=$(sed -n 's/^BACKEND //p' "$output")
fi
if [[ -z $backend ]] || ! SHARE_GPU=$backend step "two ranks: FSDP's gathers, through $backend" 150 "$tests" \
  "${pytest[@]}" -m "" tests/distributed/test_two_ranks.py "${ranks[@]}"; then
  not_exercised+=("A whole run on two ranks, with FSDP's gathers")
fi

step "evaluations, best/, early stopping and the divergence check, in a full fine-tune" 120 "$engine" \
  "$python" -m scripts.checks.check_defaults "${defaults[@]}" --train_type full --lr 1e-3 --wd 0.1 --decay_norms_and_biases \
  --eval_fraction 0.1 --eval_grouping examples --check_divergence true --metric token_f1 --max_new_tokens 4 --early_stopping 4
step "kernels, with the 4090's tiles" 120 "$tests" "${pytest[@]}" "${kernels[@]}"
step "parity in fp32 and bf16" 180 "$tests" "${pytest[@]}" "${parity[@]}"
step "a template's new tokens, and divergence" 120 "$tests trl" \
  "${pytest[@]}" -m gpu_check tests/data/test_chat_runs.py tests/runs/test_good_results.py
step "column flags, from plan to merge" 120 "$tests" "${pytest[@]}" -m gpu_check tests/data/test_column_runs.py
step "INT8, slices and the host's embedding" 150 "$tests" "${pytest[@]}" "${options[@]}"
step "an MoE, planned and measured" 150 "$engine" "$python" -m scripts.checks.check_plan "${moe[@]}"
step "adapters on experts, FP8 and MXFP4" 150 "$tests" "${pytest[@]}" -m gpu_check "${experts[@]}"
SHARE_GPU=$backend step "experts in place, the weight cache, DeepSeek and a common prefix" 180 "$tests trl datasets" \
  "${pytest[@]}" "${full_size[@]}" tests/parity/test_{experts_in_place,deepseek,common_prefix}.py \
  tests/model/test_streaming.py tests/weights/test_cache.py
step "preference tuning, against TRL" 120 "$tests trl datasets" \
  "${pytest[@]}" -m gpu_check tests/objectives/test_against_trl.py "${preferences[@]}"
SHARE_GPU=$backend step "generating against PEFT, eval, serve and NF4" 180 "$tests trl openai" \
  "${pytest[@]}" -m gpu_check tests/generation tests/evaluation tests/serving tests/export/test_nf4.py "${answers[@]}"
SHARE_GPU=$backend step "scores while training, and a loss from Python" 180 "$tests" \
  "${pytest[@]}" -m gpu_check tests/training/test_scores.py tests/api
SHARE_GPU=$backend step "GRPO steps, against PEFT and TRL" 180 "$tests trl datasets" \
  "${pytest[@]}" -m gpu_check tests/grpo "${rollouts[@]}"
SHARE_GPU=$backend step "steps and answers with images" 180 "$tests torchvision openai" \
  "${pytest[@]}" -m gpu_check tests/images "${images[@]}"
step "timings of the other kernels and sizes" 120 "$engine peft" "$python" -m scripts.benchmarks.bench_kernels "${others[@]}"
step "beside TRL" 150 "$engine peft trl datasets" "$python" -m scripts.benchmarks.bench_peer --rounds 1 "${peer[@]}"

((gpus == 0)) && not_exercised+=("Any GPU: compiled kernels, pinned memory, copy streams, the dry run and the GPU's allowances")
[[ $backend == nccl ]] || not_exercised+=("NCCL")
((gpus < 2)) && not_exercised+=("Traffic between two GPUs: peer-to-peer, its speed, the exchange of tokens, and NCCL's buffers for it")
[[ $card == *4090* ]] || not_exercised+=("The speed of the 4090's tiles on a 4090")
not_exercised+=("Several machines, downloads, wandb, doctor, and the tests that are marked SKIPPED above")
printf '%s\n' "== summary" "${summary[@]}" "== not exercised" "${not_exercised[@]}" | tee -a "$report"
echo "The report is in $report"
exit $failed
