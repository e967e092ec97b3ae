PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow lint

setup: .venv/installed

# DISABLE_CUDA keeps hqq from building an extension that we do not use.
.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	DISABLE_CUDA=1 $(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/python train.py --config examples/demo.yaml $(FLAGS)
	$(BIN)/fsdpqlora eval output/demo --before $(if $(findstring cpu,$(FLAGS)),--device cpu)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-slow: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'slow and not whole_grid'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases train.py scripts
	shellcheck .ci/run scripts/*.sh examples/cluster/*
