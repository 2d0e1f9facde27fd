# Every target sets up what it needs in .venv or, for the docs, in .venv-docs. Data sets are read from the folder NETINTERP_DATA.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Only the modules that are imported get compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard csrc/*.cpp csrc/*.hpp)

.PHONY: demo test lint sanitize docs tutorials release-check

demo: .venv/.core
	$(BIN)/netinterp demo

test: lint .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize:
	$(MAKE) -C csrc sanitize

docs: .venv-docs/.installed
	.venv-docs/bin/mkdocs build
	@echo "Open build/site/index.html in a browser."

tutorials: .venv/.test
	$(BIN)/python -m tutorials.run

release-check: .venv/.test
	$(BIN)/python tests/release_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# The site is built from the source text, so this installs the tools of the docs extra without the package or PyTorch.
.venv-docs/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --no-compile --constraint constraints.txt $$($(PYTHON) -c \
		"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['docs'])")
	touch $@

# timm needs torchvision, whose presence changes how transformers loads. So the one test of it has its own folder.
# So do the two autoencoder libraries, with only the packages that importing them takes.
.venv/.test: $(BUILD_INPUTS) tests/discovery/oracles.txt | $(BIN)/python
	$(INSTALL) --editable ".[test]"
	$(INSTALL) --no-deps --upgrade --target .venv/timm timm torchvision
	$(INSTALL) --no-deps --upgrade --target .venv/autoencoders --requirement tests/discovery/oracles.txt
	touch $@ .venv/.core
