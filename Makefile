PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed

# DISABLE_CUDA keeps hqq from building an extension that we do not use.
.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	DISABLE_CUDA=1 $(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/python train.py --config examples/demo.yaml $(FLAGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy train.py scripts
