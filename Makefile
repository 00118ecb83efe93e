PYTHON ?= python3.11
BIN := .venv/bin
# Not empty on a host that has CANN.
CANN ?= $(ASCEND_HOME_PATH)$(wildcard /usr/local/Ascend/cann /usr/local/Ascend/ascend-toolkit)
# Where the CPU build of torch comes from, on such a host.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
INSTALLED := .venv/installed-$(if $(CANN),npu,default)

.PHONY: install run compiled test test-showcase test-quick bench lint references docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt constraints-npu.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
ifeq ($(CANN),)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
else
	grep -v '^torch' constraints.txt | cat - constraints-npu.txt > .venv/constraints.txt
	$(BIN)/pip install --extra-index-url $(TORCH_INDEX) -c .venv/constraints.txt -e '.[dev,npu]'
endif
	rm -f .venv/installed-*
	touch $@

run: install
	$(BIN)/python jobs/pretrain.py $(ARGS)

# Two at a time, since most tests either wait or start processes of their own. A file's tests share their fixtures.
PYTEST := $(BIN)/pytest -n 2 --dist loadscope --no-loadscope-reorder

# The tests and benchmarks start hundreds of processes. Where Python may not write bytecode, each would compile it.
compiled: install
	$(BIN)/python -m compileall -q raynpu tests benchmarks

test: compiled
	$(PYTEST) -m 'not showcase' $(ARGS)

test-showcase: compiled
	$(PYTEST) -m showcase $(ARGS)

test-quick: compiled
	$(PYTEST) -m 'not slow' $(ARGS)

# Trainer needs accelerate. It stays out of the environment, where transformers would import it at every start.
.venv/peers: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ -c constraints.txt accelerate

bench: compiled .venv/peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Wheels and models that tests compare with. The tests that need them skip until this has run.
references: install
	$(BIN)/pip download --quiet --no-deps --dest .venv/wheels -c constraints-npu.txt torch_npu cityscapesscripts==2.3.0
	$(BIN)/python -m tests.download_models

docs: install
	$(BIN)/python -m tests.config_reference > docs/config.md
