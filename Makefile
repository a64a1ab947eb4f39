# Everything is installed inside this folder: uv in .tools, the project in .venv.
PYTHON ?= python3
BIN := .venv/bin
# uv cannot use pyenv's shims for versions that are not selected, so show it the real ones.
PYENV_BINS := $(subst $() ,:,$(wildcard $(shell pyenv root 2>/dev/null)/versions/3.1?.*/bin))
UV := PATH="$(PYENV_BINS):$$PATH" UV_PYTHON_INSTALL_DIR="$(CURDIR)/.tools/python" .tools/uv/bin/uv

# Tests start many processes, and each would otherwise compile torch and Ray anew.
unexport PYTHONDONTWRITEBYTECODE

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

# The core, the daemon and the client, with no extras, on the other supported Pythons.
test-pythons: setup
	for version in 3.11 3.12 3.13; do \
		$(UV) venv --quiet --allow-existing --python $$version .tools/$$version && \
		$(UV) pip install --quiet --python .tools/$$version --group test -e . && \
		.tools/$$version/bin/pytest --quiet --numprocesses 2 tests/core tests/runs tests/config \
			tests/daemon/test_handles.py tests/test_formats.py || exit 1; \
	done

# The main job on Python 3.11, with EnvPool and the newest Ray.
test-envpool: setup
	$(UV) venv --quiet --allow-existing --python 3.11 .tools/envpool
	$(UV) pip install --quiet --upgrade --python .tools/envpool --group test -e ".[all]"
	PROCGEN_PYTHON="$(CURDIR)/$(BIN)/python" .tools/envpool/bin/pytest --quiet tests/envs/test_envpool.py

# The main job from a wheel and from a git URL, each in a new environment outside the checkout.
test-install: setup
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m hatchling build -t wheel -d "$$scratch"; \
	for source in "file://$$(ls "$$scratch"/*.whl)" "git+file://$(CURDIR)"; do \
		$(UV) venv --quiet --clear --python 3.10 "$$scratch/env"; \
		$(UV) pip install --quiet --python "$$scratch/env" "seedsched[all] @ $$source"; \
		(cd "$$scratch" && rm -rf run* && env/bin/seedsched init && \
			env/bin/seedsched train run.yaml --out run --iterations 2); \
	done

# The peers go in an environment of their own, so that they cannot change the tested one.
bench: setup
	$(UV) venv --quiet --allow-existing --python 3.10 .tools/bench
	$(UV) pip install --quiet --compile-bytecode --python .tools/bench --constraints constraints.txt --group bench -e ".[all]"
	for name in startup.py "scheduling.py $(PLOT)" serving.py stepping.py memory.py training.py; do \
		.tools/bench/bin/python benchmarks/$$name || exit 1; \
	done

soak: setup
	$(BIN)/python scripts/soak.py --kills 100

clean:
	rm -rf .venv .tools runs/demo
