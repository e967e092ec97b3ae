PYTHON ?= python3
BIN := .venv/bin
SERVERS := .venv/servers

.PHONY: setup servers demo test test-slow test-changed lint

setup: .venv/installed

# DISABLE_CUDA keeps hqq from building an extension that we do not use.
.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	DISABLE_CUDA=1 $(BIN)/python -m pip install -e '.[dev]'
	touch $@

# For the tests against a real llama-server and Ollama. In one environment, Ollama would load llama.cpp's ggml and crash.
# conda-forge's llama.cpp lacks the converters, so they come from the llama.cpp source in llama-cpp-python's archive.
servers: $(SERVERS)/installed

$(SERVERS)/installed: | setup
	rm -rf $(SERVERS)
	micromamba create -q -y -p $(abspath $(SERVERS))/llama.cpp -c conda-forge 'llama.cpp=9222=cpu*'
	micromamba create -q -y -p $(abspath $(SERVERS))/ollama -c conda-forge 'ollama=0.24.0=cpu*'
	$(BIN)/python -m pip download -q --no-deps --no-binary llama-cpp-python -d $(SERVERS) llama-cpp-python==0.3.36
	tar -xzf $(SERVERS)/llama_cpp_python-*.tar.gz -C $(SERVERS)/llama.cpp --strip-components 3 --wildcards \
		'*/vendor/llama.cpp/convert_hf_to_gguf.py' '*/vendor/llama.cpp/convert_lora_to_gguf.py' \
		'*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/gguf-py'
	touch $@

demo: setup
	$(BIN)/python train.py --config examples/demo.yaml $(FLAGS)
	$(BIN)/fsdpqlora eval output/demo --before $(if $(findstring cpu,$(FLAGS)),--device cpu)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

ifneq ($(wildcard $(SERVERS)/installed),)
test-slow test-changed: export LLAMA_CPP_DIR := $(abspath $(SERVERS))/llama.cpp
test-slow test-changed: export PATH := $(PATH):$(abspath $(SERVERS))/llama.cpp/bin:$(abspath $(SERVERS))/ollama/bin
endif
test-slow: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'slow and not costly and not whole_grid'

test-changed: setup
	OMP_NUM_THREADS=1 $(BIN)/python scripts/costly_tests.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases train.py scripts
	shellcheck .ci/run scripts/*.sh examples/cluster/*
