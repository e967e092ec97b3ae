#!/usr/bin/env bash
# Takes a bare vast.ai or RunPod instance to a running job. Run it again at every start of the container.
#
#   bootstrap.sh [--stay] [--stop] [--retry] [flags of train.py ...]
#
#   --stay   show the log and never return, for a container's own command
#   --stop   stop the instance once the result is safe
#   --retry  try again after a mistake or repeated crashes, with the same flags and tokens
#
# FSDPQLORA_VOLUME  the disk that lasts. Default: /workspace or /runpod-volume, else the current folder
# FSDPQLORA_SOURCE  what pip installs: a folder, a wheel or git+URL. Default: the checkout that holds this script
# PYTHON            the interpreter to start from
set -uo pipefail # never -x: the environment holds tokens

stay=false stop=false retry=false worker=false
while :; do
  case ${1:-} in
  --stay) stay=true ;;
  --stop) stop=true ;;
  --retry) retry=true ;;
  --worker) worker=true ;;
  --) ;;
  -h | --help) exec sed -n '2,12s/^# \{0,1\}//p' "$0" ;;
  *) break ;;
  esac
  shift
done
flags=("$@")
script=$(realpath "$0")

say() { echo "[bootstrap $(date -u '+%F %T')] $*"; }
has() { command -v "$1" >/dev/null; }

find_volume() {
  local folder
  for folder in /workspace /runpod-volume; do mountpoint -q $folder 2>/dev/null && echo $folder && return; done
  if [[ -d /workspace ]]; then echo /workspace; else pwd; fi
}

home=$(realpath -m "${FSDPQLORA_VOLUME:-$(find_volume)}")/fsdpqlora-state
job=$home/jobs/$(printf '%s\0' "${flags[@]}" | sha256sum | cut -c1-12)
log=$job/log venv=$home/venv
# `hf auth login` keeps its token under HF_HOME, which is about to move.
login=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
[[ -f $login ]] && export HF_TOKEN_PATH=$login
export FSDPQLORA_OUTPUT=$home/output HF_HOME=$home/huggingface XDG_CACHE_HOME=$home/cache
export TRITON_CACHE_DIR=$home/cache/triton PYTHONUNBUFFERED=1 DISABLE_CUDA=1

named_files() { # the start of each is enough for a file of flags, and quick for one of data
  local word
  for word in "${flags[@]}"; do
    [[ -f ${word#--*=} ]] && stat -c %s "${word#--*=}" && head -c 1M "${word#--*=}"
  done | sha256sum
}
files=$(named_files) # as this start found them, whatever is edited meanwhile

# A fixed token or file is another attempt. Only a hash of them is kept.
attempt() { echo "${HF_TOKEN:-}$(cat "$login" 2>/dev/null) ${WANDB_API_KEY:-} $files" | sha256sum; }
is_done() { [[ $(cat "$job/done" 2>/dev/null) == "$files" ]]; }
network_failed() { "$venv/bin/python" -c 'import json, sys; sys.exit(not json.load(open(sys.argv[1]))["is_transient"])' "$job/error.json" 2>/dev/null; }

fail() {
  say "$2 The instance keeps running, and is still billed."
  exit "$1"
}

give_up() {
  network_failed && fail 1 "$1 That may be the network, so the next start tries again."
  attempt >"$job/refused"
  fail 2 "$1 It is not tried again until the flags, their files or the tokens change, or you pass --retry."
}

install_system_packages() { # these are on the container's own disk, which may have been wiped
  local missing=()
  has gcc || missing+=(gcc libc6-dev)
  has git || missing+=(git)
  python3 -c 'import ensurepip, os, sysconfig; assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
    missing+=(python3 python3-venv python3-dev)
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

make_environment() {
  local python
  for python in ${PYTHON:-} python3 python3.13 python3.12 python3.11; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
    # The image's torch is used if it suits. If not, its torchvision would break beside another one.
    local sharing=()
    "$python" -c 'import torch; assert "2.11" <= torch.__version__ < "2.15"' 2>/dev/null &&
      torch_computes "$python" && sharing=(--system-site-packages)
    "$python" -m venv --clear "${sharing[@]}" "$venv" && return
  done
  say "Fetching Python 3.12"
  python3 -m venv "$home/uv" && "$home/uv/bin/pip" install -q uv &&
    UV_PYTHON_INSTALL_DIR=$home/python "$home/uv/bin/uv" venv --clear --seed --python 3.12 "$venv"
}

driver() { nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n1 | grep -Eo '^[0-9]+'; }

torch_computes() {
  [[ -z $(driver) ]] || "${1:-$venv/bin/python}" -c 'import torch; torch.ones(1, device="cuda").add(1).item()' 2>/dev/null
}

capability() { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | head -n1 | tr -dc 0-9; }

install_torch() { # PyPI's build needs driver 580 and has no kernels before Turing. cu126 has none for Blackwell.
  local index=() version card build=
  version=$(driver) card=$(capability)
  ((version >= 525)) || give_up "Driver $version is too old for any supported torch. Rent a machine with 525 or later."
  if ((${card:-80} >= 100)); then
    ((version >= 570)) || give_up "This card needs driver 570 or later, and has $version. Rent another machine."
    ((version >= 580)) || build=cu128
  elif ((version < 580 || ${card:-80} < 75)); then
    build=cu126
  fi
  [[ -z $build ]] || index=(--index-url "https://download.pytorch.org/whl/$build")
  say "Installing torch for driver $version"
  "$venv/bin/pip" install -q --no-cache-dir --force-reinstall "${index[@]}" 'torch>=2.11,<2.15' torchvision
}

install() {
  install_system_packages || say "Some system packages could not be installed. doctor will say if that matters."
  [[ -e $venv/installed ]] && "$venv/bin/python" -c 'import fsdpqlora' 2>/dev/null && torch_computes && return
  say "Installing into $venv"
  "$venv/bin/pip" --version >/dev/null 2>&1 || make_environment || return
  local source=${FSDPQLORA_SOURCE:-$(dirname "$script")/..}
  torch_computes || install_torch || return
  "$venv/bin/pip" install -q --no-cache-dir "$source" || return
  torch_computes || install_torch || return # pip may have replaced one that was too old
  touch "$venv/installed"
}

ask() { # a Python expression about `config`, `folder` and `pushed_to`
  "$venv/bin/python" -P - "$1" "${flags[@]}" <<'PYTHON'
import os, sys
from fsdpqlora import UserError
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.runs.first_stage import with_first_stage
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of

try:
    config = with_first_stage(parse_options(sys.argv[2:], "train", "", {})[0])
except UserError as error:
    sys.exit(f"error: {error}")
folder = RunFolder(folder_of(config))
pushed_to = getattr(folder.read(), "pushed_to", None)
print(eval(sys.argv[1]))
PYTHON
}

check() {
  local overwrites about
  overwrites=$(ask config.overwrite) || give_up "The flags have a mistake."
  [[ $overwrites == False ]] || give_up "--overwrite would delete the run at every restart. Remove it."
  [[ $(ask 'bool(folder.checkpoints())') == True && $(cat "$job/checked" 2>/dev/null) == "gpus $(nvidia-smi -L 2>/dev/null)" ]] && return
  mapfile -t about < <(ask '"\n".join(f"--{name}={value}" for name in ("model_name", "revision", "random_weights", "device") if (value := getattr(config, name))) + f"\n--output_dir={folder.path}"')
  "$venv/bin/fsdpqlora" doctor "${about[@]}" || give_up "This machine has a problem."
  # If it does not fit, `train` refuses it before the download.
  "$venv/bin/fsdpqlora" plan "${flags[@]}" || give_up "The run cannot be planned."
  echo "gpus $(nvidia-smi -L 2>/dev/null)" >"$job/checked"
}

train() {
  local tries status
  for tries in 1 2 3; do
    rm -f "$job/error.json"
    "$venv/bin/fsdpqlora" train "${flags[@]}" &
    trap 'kill -TERM $! 2>/dev/null' TERM INT
    while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done # a signal ends `wait` early
    trap - TERM INT
    case $status in
    0) return ;;
    2) if network_failed; then sleep $((tries * 30)); else give_up "The run was refused, for the reason above."; fi ;;
    75 | 143) say "Stopped. It resumes at the next start." && exit 75 ;;
    esac
    say "Try $tries ended with status $status."
  done
  give_up "The run has failed three times."
}

find_instance() { # an SSH login lacks the variables that the container was started with
  local name value
  for name in RUNPOD_POD_ID RUNPOD_API_KEY CONTAINER_ID CONTAINER_API_KEY; do
    [[ -n ${!name:-} ]] && continue
    value=$({ tr '\0' '\n' </proc/1/environ; cat /etc/environment; } 2>/dev/null | sed -n "s/^\(export \)\?$name=//p" | tail -n1)
    [[ -z $value ]] || export "$name=${value//\"/}"
  done
  [[ -n ${RUNPOD_POD_ID:-} || (-n ${CONTAINER_ID:-} && -n ${CONTAINER_API_KEY:-}) ]]
}

stop_instance() { # once only, so that the owner can start it again to fetch the result
  $stop && [[ ! -e $job/stopped ]] || return 0
  sync
  # RunPod wipes a container's own disk when it stops.
  local lasts='os.stat(folder.path).st_dev != os.stat("/").st_dev or "RUNPOD_POD_ID" not in os.environ'
  if [[ $(ask "bool(pushed_to if config.hub_model_id else config.save_model and ($lasts))") != True ]]; then
    fail 1 "The result is neither pushed nor on a disk that lasts."
  fi
  say "Stopping the instance"
  touch "$job/stopped" && sync
  if [[ -n ${RUNPOD_POD_ID:-} ]]; then
    runpodctl pod stop "$RUNPOD_POD_ID" || runpodctl stop pod "$RUNPOD_POD_ID"
  elif [[ -n ${CONTAINER_ID:-} ]]; then
    has vastai || { python3 -m venv "$home/vastai" && "$home/vastai/bin/pip" install -q vastai; }
    # It exits 0 after a failure too, and its errors may hold the key.
    PATH=$PATH:$home/vastai/bin vastai stop instance "$CONTAINER_ID" --api-key "${CONTAINER_API_KEY:-}" 2>&1 |
      grep -i '^stopping instance'
  else
    false
  fi || { rm "$job/stopped" && say "That failed. STOP THE INSTANCE YOURSELF: it is still billed."; }
}

work() {
  echo $$ >"$job/pid"
  export FSDPQLORA_ERROR_FILE=$job/error.json
  rm -f "$FSDPQLORA_ERROR_FILE"
  if ! is_done; then
    rm -f "$job/stopped"
    install || fail 1 "Installing failed. The next start tries again."
    check
    train
    [[ $(ask 'config.hub_model_id in (None, pushed_to)') == True ]] && echo "$files" >"$job/done"
    say "The result is in $(ask 'folder.path.absolute()')"
  fi
  stop_instance
}

start() {
  $retry && rm -f "$job/refused"
  if is_done && { ! $stop || [[ -e $job/stopped ]]; }; then
    say "This job has finished, and nothing is trained. Its log is $log"
  elif [[ $(cat "$job/refused" 2>/dev/null) == "$(attempt)" ]]; then
    tail -n 5 "$log"
    return 2
  elif ! flock -n 9; then
    say "A job is running already. Its log is under $home/jobs"
  else
    local options=(--worker)
    $stop && options+=(--stop)
    setsid nohup bash "$script" "${options[@]}" -- "${flags[@]}" </dev/null >>"$log" 2>&1 & # it inherits the lock
    say "Started. Follow it with: tail -f $log"
  fi
}

if $worker; then
  work
  exit
fi
((${#flags[@]})) || { echo "error: pass the flags of train.py. See --help." >&2 && exit 2; }
if $stop && ! find_instance; then
  echo "error: --stop needs RUNPOD_POD_ID, or vast.ai's CONTAINER_ID and CONTAINER_API_KEY. Export them, or leave it out." >&2
  $stay && sleep infinity # or the container would start again and again
  exit 2
fi
mkdir -p "$job" && touch "$log" || exit 2
if [[ -n ${RUNPOD_POD_ID:-} && $(stat -c %d "$home") == "$(stat -c %d /)" ]]; then
  say "WARNING: this pod has no volume, so a restart loses everything."
fi
start 9>"$home/lock"
status=$?
$stay || exit $status

# A container whose command ends is started again, so this one does not end.
leave() {
  flock -n "$home/lock" true || kill -TERM "$(cat "$job/pid")" 2>/dev/null
  flock "$home/lock" true
  kill "$follower"
  exit 0
}
tail -F "$log" &
follower=$!
trap leave TERM INT
wait
