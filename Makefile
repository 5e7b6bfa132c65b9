PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STAMP := $(VENV)/.installed

.PHONY: demo test lint acceptance bench reproduce gpu

demo: $(STAMP)
	run=runs/demo_$$(date +%Y-%m-%d_%H-%M-%S) && \
	$(BIN)/python train.py detector=gfl head=ceasc run_dir=$$run && \
	$(BIN)/python -m drone_ood benchmark ckpt=$$run batch=8 seconds=3 run_dir=$$run

test: $(STAMP)
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

acceptance: $(STAMP)
	$(BIN)/pytest -q -m acceptance

bench: $(STAMP)
	$(BIN)/python -m drone_ood benchmark run_dir=runs/bench
	$(BIN)/python -m benchmarks --folder runs/bench

# The full-size runs. Run it again to carry on. ARGS="--help" lists its options.
reproduce: $(STAMP)
	$(BIN)/python -m benchmarks.reproduce $(ARGS)

# Everything that needs a GPU, with whatever Python is active.
gpu:
	$(PYTHON) -m pytest -q -n 8
	$(PYTHON) -m drone_ood benchmark run_dir=runs/bench
	$(PYTHON) -m benchmarks inference training ratio detectors nas scaling --folder runs/bench

$(STAMP): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,onnx,openvino,maps,supervision]"
	touch $@
