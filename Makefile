PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: demo test test-gpu benchmark benchmark-gpu

demo: $(VENV)/package.stamp
	$(BIN)/largerecon demo demo --overwrite

test: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-gpu: $(VENV)/test.stamp
	$(BIN)/pytest -m gpu

benchmark: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/speed.py

benchmark-gpu: $(VENV)/package.stamp
	$(BIN)/python benchmarks/gpu.py

$(VENV)/package.stamp: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/%.stamp: $(VENV)/package.stamp
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
