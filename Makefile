PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow lint

setup: .venv/installed

# DISABLE_CUDA keeps hqq from building an extension that we do not use.
.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	DISABLE_CUDA=1 $(BIN)/python -m pip install -e '.[dev]'
	touch $@

ASK = $(BIN)/fsdpqlora generate output/demo --max_new_tokens 24 $(if $(findstring cpu,$(FLAGS)),--device cpu) \
	--prompt "$$(printf 'Note: Yoga on Friday at 7am, at the gym.\nEntry:')"

demo: setup
	$(BIN)/python train.py --config examples/demo.yaml $(FLAGS)
	@echo; echo 'Note: Yoga on Friday at 7am, at the gym.'; echo '--- Before:'; $(ASK) --before
	@echo '--- After:'; $(ASK)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

test-slow: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -m 'slow and not whole_grid'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy train.py scripts
	shellcheck .ci/run scripts/*.sh examples/cluster/*
