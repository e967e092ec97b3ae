#!/usr/bin/env bash
# Runs the slow tests of real launchers, SLURM, two nodes, bootstrap.sh and installing. Other arguments go to pytest.
# It needs root and `make setup`, and on Debian: apt-get install openmpi-bin mpich slurm-wlm munge iproute2
set -euo pipefail
cd "$(dirname "$0")/.."
pytest=("${PYTHON:-.venv/bin/python}" -m pytest -q -m launchers --timeout 1500)
export OMP_NUM_THREADS=1
# SLURM listens on every interface, so these get a network of their own.
unshare -n sh -c 'ip link set lo up && exec "$@"' sh "${pytest[@]}" tests/launcher/test_launchers.py "$@"
"${pytest[@]}" tests/scripts/test_deploying.py "$@"
