#!/usr/bin/env bash
# Checks fsdpqlora on this machine's GPUs and writes one report to paste into a bug report.
#
#   scripts/gpu_check.sh [--toy] [REPORT]
#
# Needs no network, and ends within ten minutes: the steps' time limits add up to less. Run `make setup` first.
# --toy runs every step at a small size, on the CPU if there is no GPU. PYTHON names another interpreter.
set -uo pipefail

toy=false
if [[ ${1:-} == --toy ]]; then
  toy=true
  shift
fi
if [[ $# -gt 1 || ${1:-} == -* ]]; then
  echo "usage: $0 [--toy] [REPORT]" >&2
  exit 2
fi
report=${1:-gpu_check_report.txt}
[[ $report == /* ]] || report=$PWD/$report
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["torch", "xdist", "peft", "trl"])))'; then
  echo "error: $python lacks torch, pytest-xdist, peft or trl. Run \`make setup\` first." >&2
  exit 2
fi
if ! $toy && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: torch can use no GPU here. Check nvidia-smi, or give --toy to try this script on the CPU." >&2
  exit 2
fi

summary=()
failed=0
output=$(mktemp)
trap 'rm -f "$output"' EXIT
trap 'kill "${running:-}" 2>/dev/null; exit 130' INT TERM # `timeout` has its own process group, which Ctrl-C misses
step() { # name, seconds, command...
  local name=$1 limit=$2 started=$SECONDS verdict=ok
  shift 2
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
}

pytest=("$python" -m pytest -q --tb=short -rfEs -p no:cacheprovider)
if $toy; then
  kernels=(tests/kernels/test_kernels.py -k "exact or no_dense")
  parity=(tests/test_parity.py -k "bf16-0.05-1")
  shapes=(--shapes toy --tokens 8)
  peer=(--shape examples/shapes/toy --lengths 8 16 --steps 1 --cases ours-default peer-default)
  large=(examples/shapes/toy --context_length 8 --kernels triton)
else
  kernels=(-n 4 tests/kernels --ignore tests/kernels/test_compile.py)
  parity=(-n 3 tests/test_parity.py tests/test_methods.py tests/test_fit.py tests/model/test_loading.py -m gpu_check)
  shapes=()
  peer=(--shape examples/shapes/llama-3.1-8b --layers 8 --cases ours-recompute peer-default ours-default peer-keep)
  large=(examples/shapes/llama-2-70b --context_length 512 --batch_size 2 --lora_rank 16)
  # A larger card is held to what a 24 GB one has.
  "$python" -c 'import sys, torch; sys.exit(torch.cuda.mem_get_info()[1] < 25 * 2**30)' && large+=(--gpu_memory 23.5)
fi

echo "fsdpqlora GPU check, $(date -u +%F), commit $(git rev-parse --short HEAD 2>/dev/null || echo unknown)" >"$report" || exit 2
step machine 15 "$python" scripts/describe_machine.py
step kernels 80 "${pytest[@]}" "${kernels[@]}"
step "parity in fp32 and bf16" 150 "${pytest[@]}" "${parity[@]}"
step "kernel timings" 60 "$python" scripts/bench_kernels.py "${shapes[@]}"
step "beside TRL" 110 "$python" scripts/bench_peer.py --rounds 1 "${peer[@]}"
step "70B, planned and measured" 170 "$python" scripts/check_plan.py "${large[@]}"
printf '%s\n' "== summary" "${summary[@]}" | tee -a "$report"
echo "The report is in $report"
exit $failed
