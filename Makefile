PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CRD := crds/deepspeedjobs.yaml
SCHEMA := trainer/deepspeed_trainer/config/deepspeed/schema.json

.PHONY: demo test test-cluster test-all lint generate cluster-demo cluster-down bench bench-gpu images

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dsjob needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[trainer,dev]'
	touch $@

demo: $(INSTALLED)
	rm -rf runs/demo
	mkdir -p runs
	$(BIN)/python examples/corpus.py >runs/corpus.txt
	$(BIN)/dsjob run examples/demo.yaml --storage runs

# PYTEST_ARGS chooses other tests, slow ones too: make test PYTEST_ARGS='tests/local -k zero3'
test: $(INSTALLED)
	$(BIN)/pytest $(or $(PYTEST_ARGS),-m 'not slow' tests/unit tests/local)

test-cluster: $(INSTALLED)
	$(BIN)/pytest -m 'not slow' tests/cluster

# Two runs, so that the cluster is not up, and its images are not built, beside the other tests.
test-all: $(INSTALLED)
	@failed=0; $(BIN)/pytest tests/unit tests/local || failed=1; \
	$(BIN)/pytest tests/cluster || failed=1; exit $$failed

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(INSTALLED)
	$(BIN)/python -m deepspeed_operator.api.crd >$(CRD)
	cp $(CRD) charts/dsjob/files/
	$(BIN)/python -m deepspeed_operator.dashboards charts/dsjob/files/dashboards
	$(BIN)/python -m deepspeed_operator.cli.manual docs
	$(BIN)/python -m deepspeed_trainer.engines.deepspeed.schema >$(SCHEMA).new
	mv $(SCHEMA).new $(SCHEMA)

# make images REGISTRY=registry.example.com/ml. The script lists the other variables.
images:
	@docker/images.sh

cluster-demo: $(INSTALLED)
	$(BIN)/python -m tests.cluster.demo

cluster-down: $(INSTALLED)
	$(BIN)/python -m tests.cluster.demo --down

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.dpo
	$(BIN)/python -m benchmarks.utilization
	$(BIN)/python -m benchmarks.simulated
	$(BIN)/python -m benchmarks.tokenization
	$(BIN)/python -m benchmarks.image_loading
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.preflight
	$(BIN)/python -m benchmarks.checkpoint_stall
	$(BIN)/python -m benchmarks.bucket_transfer
	$(BIN)/python -m benchmarks.export_scale
	$(BIN)/python -m benchmarks.snapshots
	$(BIN)/python -m benchmarks.watching
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.estimates
	$(BIN)/python -m benchmarks.larger_than_memory
	$(BIN)/python -m benchmarks.operator_speed
	$(BIN)/python -m benchmarks.backlog
	$(BIN)/python -m benchmarks.launcher_scale
	$(BIN)/python -m benchmarks.chaos

# All that needs a GPU, and no cluster, root or network. It installs nothing, so PYTHON must have
# dsjob: make bench-gpu PYTHON=.venv/bin/python PARTS='mfu lora-8b'. PARTS=--help lists them.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(PARTS)
