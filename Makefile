# PYTHON is the first supported interpreter on the path. If there is none, uv fetches one.
CHECK_VERSION := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for candidate in python3 python3.13 python3.12 python3.11; do \
	$$candidate -c '$(CHECK_VERSION)' 2>/dev/null && echo $$candidate && break; done)
BIN := .venv/bin
INSTALLED := .venv/installed
SEEDS ?= 0,1,2,3,4
OUT ?= multirun/reproduce

.PHONY: run test lint typecheck pytest install reproduce bench

run: $(INSTALLED)  ## Train TAN on the bundled sample
	$(BIN)/python src/train.py

test: lint typecheck pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: $(INSTALLED)
	$(BIN)/mypy

# Idle OpenMP and BLAS threads would spin on the other test process's core. A file's tests share their fixtures.
pytest: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

install: $(INSTALLED)

reproduce: $(INSTALLED)  ## The paper's tables and figures. Run it again to resume.
	$(BIN)/stancelab train -m model=tan,lstme,lstm,nbow,svm,majority data=semeval,nlpcc seed=$(SEEDS) \
		cv.compare_refit=true hydra.sweep.dir=$(OUT) $(ARGS)
	$(BIN)/stancelab train -m experiment=paper data=semeval,nlpcc hydra.sweep.dir=$(OUT) $(ARGS)
	$(BIN)/stancelab report $(OUT) -o $(OUT)/report.html

bench: $(INSTALLED)  ## Time stancelab against its baselines
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
ifneq ($(PYTHON),)
	$(PYTHON) -m venv .venv
else
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv
	.uv/bin/uv venv --clear --seed --python '>=3.11,<3.14' .venv
	rm -r .uv
endif
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
