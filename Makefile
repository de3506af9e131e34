PYTHON ?= python3
BIN := .venv/bin
# Two test processes, or `make test JOBS=8`.
JOBS ?= 2

.PHONY: demo test lint fuzz public-logs bench bench-cuda

demo: .venv/installed-core
	$(BIN)/python -m searchpolicy tune matmul

# Tests start many interpreters, and each would compile the source anew under PYTHONDONTWRITEBYTECODE.
test: .venv/installed-test
	$(BIN)/python -m compileall -q searchpolicy measure cost_models
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/installed-test
	$(BIN)/python tests/differential.py $(FLAGS)
	$(if $(FLAGS),,$(BIN)/python tests/varying_operators.py)

# SEARCHPOLICY_CORPUS names a folder that has published Ansor logs in public-logs/.
public-logs: .venv/installed-test
	$(BIN)/python tests/public_logs.py $(ONLY)

bench-cuda: .venv/installed-cuda
	$(BIN)/python -m pip install --quiet torch
	$(BIN)/python benchmarks/matmul_vs_cublas.py

bench: .venv/installed-bench
	$(BIN)/python benchmarks/libraries.py
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/models.py --strategies
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/versus_metaschedule.py
	$(BIN)/python benchmarks/quantised.py
	$(BIN)/python benchmarks/shipping.py
	$(BIN)/python benchmarks/ablation.py
	$(BIN)/python benchmarks/tuner_speed.py
	$(BIN)/python benchmarks/long_logs.py
	$(BIN)/python benchmarks/cuda_without_gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-core: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
