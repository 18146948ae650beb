PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
CONSTRAINTS ?=
PROFILE ?= laptop
DEVICE ?= auto
OPTIONS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))

# A CUDA build of torch pins its own Triton, so this pin cannot go into the constraints file.
TRITON ?= $(if $(CONSTRAINTS),triton==3.9.0,triton)
# gpu-check installs nothing. READY is set if PYTHON was not given and the venv exists, and then
# gpu-check runs in the venv. Otherwise it runs with PYTHON.
READY := $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.installed))

.PHONY: book test lab lint sync benchmark gpu-check setup

book: setup  ## Execute every chapter and build the site into _build/html
	$(BIN)/torchdiet build --profile $(PROFILE) --device $(DEVICE) $(OPTIONS)

test: setup  ## Run the tests, and the notebooks at the smoke profile
	$(BIN)/pytest $(OPTIONS)

lab: setup  ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab $(OPTIONS) notebooks

lint: setup  ## Check style, types and which part imports which
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

sync: setup  ## Update the older file of each notebook pair from the newer
	$(BIN)/jupytext --sync notebooks/*.py

benchmark: setup  ## Compare the library with its peers, and rewrite the benchmarks page
	$(BIN)/python -m benchmarks $(OPTIONS)

gpu-check:  ## Test and time the library on this machine's CUDA device, and record the results
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(READY),$(BIN)/python,$(PYTHON)) \
		-m benchmarks.gpu_check $(OPTIONS)

setup: $(VENV)/.installed

# torch is installed first, so that TORCH decides which build is used. The tests need only the losses of
# nnU-Net and segmentation_models_pytorch, and nnU-Net's network, so their many dependencies are left
# out. Triton is added if torch did not bring it. Triton has wheels only for Linux, so its absence is
# an error only on Linux with CONSTRAINTS.
$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps nnunetv2 dynamic-network-architectures segmentation-models-pytorch
	$(BIN)/python -c "import triton" 2>/dev/null \
		|| $(INSTALL) --no-deps --only-binary :all: "$(TRITON)" \
		|| { echo "Triton was not installed, so its tests cannot run."; \
		     test -z "$(CONSTRAINTS)" -o "$$(uname)" != Linux; }
	touch $@
