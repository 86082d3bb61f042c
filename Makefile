PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench e2e generate predictor install

demo: .venv/.torch
	$(BIN)/tailcut demo

test: lint .venv/.torch
	$(BIN)/pytest

lint: .venv/.dev .venv/.torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PROMPTS is a prompt file with output_tokens; TRACES is a folder with the Azure and Mooncake traces.
bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY) $(if $(PROMPTS),--prompts "$(PROMPTS)") $(if $(TRACES),--traces "$(TRACES)")

# The cluster is named explicitly: see docs/development.md.
e2e: .venv/.dev
	$(BIN)/pytest e2e --kubeconfig "$(E2E_KUBECONFIG)" --image "$(E2E_IMAGE)"

generate: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -Icore --python_out=core --pyi_out=core --grpc_python_out=core \
		core/tailcut/v1/inference.proto
	$(BIN)/tailcut generate .

predictor: .venv/.dev
	$(BIN)/tailcut predictor train $(DATA)/prompts/train.jsonl.gz --out router/tailcut/router/predict/shipped

install: .venv/.dev .venv/.torch

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tailcut needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# One stamp for each extra.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	touch $@
