# Every target sets up what it needs, from Python 3 with pip.
UV_VERSION := 0.14.0
TOOLS := .tools/uv-$(UV_VERSION)
UV := $(TOOLS)/bin/uv
SPECULATORS := .tools/speculators
TEST_PYTHON := $(or $(UV_PYTHON),3.12)
RUN := $(UV) run --no-sync
EXPORT := $(UV) export --quiet --all-packages --all-extras --no-emit-workspace \
	--no-hashes --no-header --no-annotate

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUT := out/demo

.PHONY: demo install install-test lint peers pins quant-peers test test-fast test-gpu

demo: install
	$(RUN) paceline optimize $(DEMO_MODEL) --out $(DEMO_OUT) --budget 10m --overwrite
	$(RUN) paceline generate $(DEMO_OUT) "Explain in a few sentences why the sky is blue."

test: install-test lint
	$(RUN) pytest -m "not gpu" --durations=8

test-fast: install
	$(RUN) pytest -m "not gpu and not slow"

test-gpu: peers $(UV)
	$(UV) sync --inexact --extra vllm
	$(UV) pip install --quiet --python .venv --no-deps liger-kernel
	$(RUN) pytest -m gpu
	$(RUN) python benchmarks/shapes.py --model qwen3-8b
	$(RUN) python benchmarks/sft_step.py qwen3-8b --lora --steps 20 \
		--only paceline trainer-padded liger-padded liger-sorted
	$(RUN) python benchmarks/draft_step.py qwen3-8b --rows 4096 --methods eagle3 dflash dspark
	$(RUN) python benchmarks/distill_step.py qwen3-8b-8-layers --tokens 4096 --steps 10
	$(RUN) python benchmarks/diffusion_step.py speed --examples 2 --pairs 3
	$(RUN) python benchmarks/diffusion_step.py loss
	$(RUN) python benchmarks/diffusion_step.py recipe

lint: install
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports --no-cache
	$(EXPORT) | diff pins.txt - || { echo "pins.txt is stale: run make pins"; exit 1; }

# From scratch, as in a fresh clone: an existing lock would keep its older choices.
pins: $(UV)
	rm -f uv.lock
	$(EXPORT) > pins.txt

install: $(UV)
	$(UV) sync --inexact

# Megatron needs Python 3.12. uv downloads one if there is none.
install-test: $(UV) peers
	$(UV) sync --inexact --python '$(TEST_PYTHON)' --extra vllm --extra megatron

# speculators needs an older transformers, so it has an environment of its own.
peers: $(UV)
	$(UV) venv --quiet --allow-existing $(SPECULATORS)
	$(UV) pip install --quiet --no-compile-bytecode --python $(SPECULATORS) \
		speculators==0.9.0 $$(grep -o '^torch==[^ ]*' pins.txt)

quant-peers: $(UV)
	$(UV) venv --quiet --allow-existing .tools/llmcompressor
	$(UV) pip install --quiet --no-compile-bytecode --python .tools/llmcompressor \
		llmcompressor==0.15.0 $$(grep -o '^torch==[^ ]*' pins.txt)

# Debian's Python may lack venv, and an active uv environment lacks pip.
$(UV):
	python3 -m pip install --quiet --target $(TOOLS) uv==$(UV_VERSION) \
		|| { python3 -m venv $(TOOLS) && $(TOOLS)/bin/pip install --quiet uv==$(UV_VERSION); }
