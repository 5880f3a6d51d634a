# Every target but gpu sets up what it needs in .venv first.

PYTHON ?= python3
VENV ?= .venv
GIN ?= ac_cartpole.gin
WORKERS ?= 2
# More flags for both runs of the demo: FLAGS="--gin_param TrainerConfig.num_env_steps=1e6"
FLAGS ?=
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
# Both runs use GPUs if there is one for each worker, and otherwise the CPU.
DEVICE ?= $(shell $(VENV)/bin/python -c \
	"import torch; print('cuda' if torch.cuda.device_count() >= $(WORKERS) else 'cpu')")
TRAIN = $(VENV)/bin/python -m alf_ddp.train --gin_file "$(GIN)" --device $(DEVICE) $(FLAGS)

# Python compiles each module once, when it is first used. Compiling all takes minutes longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-all lint docs gpu

demo: $(VENV)/.installed
	$(TRAIN) --root_dir $(DEMO)/single
	$(TRAIN) --root_dir $(DEMO)/ddp --num_workers $(WORKERS)
	$(VENV)/bin/python -m alf_ddp.compare $(DEMO)/single $(DEMO)/ddp --output $(DEMO)/comparison.png

# The tests that do not train, and one short run of each algorithm.
QUICK := $(addprefix tests/, algorithms common comparison networks optim recording/test_stage.py \
	data/test_priorities.py data/test_replay.py data/test_returns.py data/test_samplers.py \
	distributed/test_blocks.py distributed/test_hardware.py engine/test_on_policy.py \
	environments/test_boundary.py environments/test_environment.py environments/test_masks.py \
	recording/native/test_kernels.py releases/test_public_interface.py \
	test_benchmarks.py test_text_table.py)

check: lint
	$(VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile $(QUICK)

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile

test-all: $(VENV)/.installed
	$(VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile --all

# A machine with a GPU may have no network. So this installs nothing, and takes the Python that is
# there: that of .venv if another target has made it, unless you give PYTHON.
gpu:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.installed)),$(VENV)/bin/python,$(PYTHON)) benchmarks/gpu.py

lint: $(VENV)/.installed
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy

# The manual, as site/index.html. A link that leads nowhere fails it.
docs: $(VENV)/.installed
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/python -m mkdocs build

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt -e .
	touch $@
