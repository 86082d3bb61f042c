PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
# A dot for each package, and pip's own line when it begins to install them.
DOTS := while read -r line; do case $$line in Collecting*) printf .;; 'Installing collected'*) printf ' unpacking';; esac; done; echo
# Runs a command where it can reach nothing but itself, and leaves no process behind.
ISOLATED := unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c 'ip link set lo up && "$$@"' sh
FETCH_MODEL := $(BIN)/python -c 'import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]); \
	t.AutoModelForCausalLM.from_pretrained(sys.argv[1])' HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: model dist lowest demo test test-slow lint bench bench-ray bench-vllm chaos e2e releases generate predictor install

# Torch and the model download during the first part.
demo: .venv/.plot
	@rm -f .venv/model.done
	@(nice $(MAKE) --no-print-directory model >.venv/model.log 2>&1; echo $$? >.venv/model.done) & \
	$(BIN)/tailcut demo race || exit; \
	printf 'Waiting for torch and the model (see .venv/model.log) '; \
	while [ ! -e .venv/model.done ]; do printf .; sleep 2; done; echo; \
	[ "$$(cat .venv/model.done)" = 0 ] || { cat .venv/model.log; exit 1; }
	@$(BIN)/tailcut demo model

model: .venv/.torch
	$(FETCH_MODEL)

test: lint .venv/.torch
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 -m slow

lint: .venv/.dev .venv/.torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PROMPTS is a prompt file with output_tokens; TRACES is a folder with the Azure and Mooncake traces.
bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY) $(if $(PROMPTS),--prompts "$(PROMPTS)") $(if $(TRACES),--traces "$(TRACES)")

bench-ray: .venv/.bench .venv/.ray
	$(ISOLATED) $(BIN)/python -m benchmarks.live.onray

bench-vllm: .venv/.bench .venv/.torch
	$(FETCH_MODEL)
	HF_HUB_OFFLINE=1 $(ISOLATED) $(BIN)/python -m benchmarks.live.onvllm "$(PROMPTS)"
	HF_HUB_OFFLINE=1 $(ISOLATED) $(BIN)/python -m benchmarks.live.gaps

chaos: .venv/.dev
	$(BIN)/python -m benchmarks.live.chaos $(if $(REQUESTS),--requests $(REQUESTS))
	$(BIN)/python -m benchmarks.live.chaos_legs

# Today's code against each release, which is taken from git history.
releases: .venv/.dev
	$(BIN)/pytest -n 2 e2e/releases

# The cluster is named explicitly: see docs/development.md.
e2e: .venv/.dev
	$(BIN)/pytest e2e/kubernetes --kubeconfig "$(E2E_KUBECONFIG)" --image "$(E2E_IMAGE)" $(PYTEST)

# e2e-agents, e2e-differential, e2e-manual, e2e-monitoring, e2e-nixl, e2e-ray, e2e-usage and e2e-vllm.
e2e-agents e2e-differential: .venv/.clients
e2e-ray: .venv/.ray
e2e-%: .venv/.dev .venv/.torch
	$(FETCH_MODEL)
	HF_HUB_OFFLINE=1 $(ISOLATED) $(BIN)/pytest e2e/test_$*.py $(PYTEST)

# The wheel, and the chart if there is a `helm`.
dist: .venv/.dev
	rm -rf dist
	$(BIN)/python -m build --wheel --no-isolation --outdir dist
	if command -v helm; then helm package charts/tailcut --destination dist; fi

# The wheel alone, outside the checkout, on the lowest version that each dependency is allowed.
lowest: dist
	$(BIN)/pytest e2e/test_wheel.py

generate: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -Icore --python_out=core --pyi_out=core --grpc_python_out=core \
		core/tailcut/v1/inference.proto
	$(BIN)/tailcut generate .

predictor: .venv/.dev
	$(BIN)/tailcut ship-predictor $(DATA)/prompts/train.jsonl.gz

install: .venv/.dev .venv/.torch

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tailcut needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# One stamp for each extra.
.PRECIOUS: .venv/.%
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing tailcut[$*] in .venv'
	@{ $(INSTALL) -e '.[$*]' && touch $@; } 2>&1 | tee $@.log | $(DOTS)
	@[ $@ -nt pyproject.toml ] && [ $@ -nt constraints.txt ] || { tail -30 $@.log; exit 1; }
