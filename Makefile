# Everything is installed inside this folder: uv in .tools, the project in .venv.
PYTHON ?= python3
BIN := .venv/bin
# uv cannot use pyenv's shims for versions that are not selected, so show it the real ones.
PYENV_BINS := $(subst $() ,:,$(wildcard $(shell pyenv root 2>/dev/null)/versions/3.1?.*/bin))
UV := PATH="$(PYENV_BINS):$$PATH" UV_PYTHON_INSTALL_DIR="$(CURDIR)/.tools/python" .tools/uv/bin/uv

.PHONY: setup demo test lint stubs test-pythons test-envpool test-install bench soak clean

setup: .venv/.ready

.tools/uv/bin/uv:
	$(PYTHON) -m venv .tools/uv && .tools/uv/bin/python -m pip install --quiet uv \
		|| $(PYTHON) -m pip install --quiet --upgrade --target .tools/uv uv

.venv/.ready: pyproject.toml constraints.txt | .tools/uv/bin/uv
	$(UV) venv --quiet --allow-existing --python 3.10 .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraints constraints.txt --group dev -e ".[all,sb3]"
	@# Stubs from a newer generator would demand the newest protobuf of every user.
	$(UV) venv --quiet --allow-existing --python 3.10 .tools/protoc
	$(UV) pip install --quiet --python .tools/protoc grpcio-tools==1.66.2
	touch $@

demo: setup
	rm -rf runs/demo
	$(BIN)/seedsched train examples/demo.yaml --out runs/demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	scripts/stubs --check

stubs: setup
	scripts/stubs

clean:
	rm -rf .venv .tools runs/demo
