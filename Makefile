# Everything is installed inside this folder: uv in .tools, the project in .venv.
PYTHON ?= python3
BIN := .venv/bin
# uv cannot use pyenv's shims for versions that are not selected, so show it the real ones.
PYENV_BINS := $(subst $() ,:,$(wildcard $(shell pyenv root 2>/dev/null)/versions/3.1?.*/bin))
UV := PATH="$(PYENV_BINS):$$PATH" UV_PYTHON_INSTALL_DIR="$(CURDIR)/.tools/python" .tools/uv/bin/uv
INSTALL := $(UV) pip install --quiet --constraints constraints.txt
PARALLEL := --numprocesses 2 --dist loadgroup
PYTHONS ?= 3.11 3.12 3.13

# Tests start many processes, and each would otherwise compile torch and Ray anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo docs test test-all test-heavy test-old-gymnasium test-old-ray test-slow lint stubs schema test-pythons test-3.10 test-envpool test-install bench soak clean

setup: .venv/.ready

.tools/uv/bin/uv:
	$(PYTHON) -m venv .tools/uv && .tools/uv/bin/python -m pip install --quiet uv \
		|| $(PYTHON) -m pip install --quiet --upgrade --target .tools/uv uv

.venv/pyvenv.cfg: | .tools/uv/bin/uv
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("seedsched needs Python 3.10 or later: run make PYTHON=python3.12, for example")'
	$(UV) venv --quiet --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv

.venv/.ready: pyproject.toml constraints.txt | .tools/uv/bin/uv .venv/pyvenv.cfg
	$(INSTALL) --python .venv --compile-bytecode --group dev -e ".[all]"
ifeq ($(shell uname -m),x86_64)
	@# The tests of fetching serve this wheel from a package index of their own.
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps \
		--only-binary=:all: --python-version 3.10 --dest .tools/wheels procgen==0.10.7
	$(BIN)/seedsched install-procgen --in-env .tools/wheels/procgen-*.whl
endif
	@# Stubs from a newer generator would demand the newest protobuf of every user.
	@# This one has no wheel past Python 3.13.
	$(UV) venv --quiet --clear --python ">=3.10,<3.14" .tools/protoc
	$(UV) pip install --quiet --python .tools/protoc grpcio-tools==1.66.2 mypy-protobuf==3.6.0
	touch $@

demo: setup
	rm -rf runs/demo
	$(BIN)/seedsched train examples/demo.yaml --out runs/demo
	$(BIN)/seedsched report runs/demo -o runs/demo/report.html
	$(BIN)/seedsched replay runs/demo --level 193 -o runs/demo/replay.gif

docs: setup
	$(BIN)/mkdocs build --strict --site-dir build/docs

HEAVY := (ray or browser or training or install or stress)

# Many of these tests wait for a daemon or a timeout, so more processes than cores pay.
test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal \
		--ignore tests/rllib --ignore tests/sb3 --ignore tests/recipes -m "not slow and not $(HEAVY)" $(PYTEST_ARGS)

test-all: test test-heavy test-3.10 test-pythons test-old-gymnasium test-old-ray test-envpool

test-heavy: setup
	$(BIN)/pytest $(PARALLEL) -m "not slow and $(HEAVY)" $(PYTEST_ARGS)

# Jobs that each start Ray several times, or on several nodes. One needs 12 GB of memory.
test-slow: setup
	$(BIN)/pytest -m slow $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	scripts/stubs --check

stubs: setup
	scripts/stubs

schema: setup
	$(BIN)/python -c 'from seedsched.config.schema import *; print(end=schema_text())' > seedsched.schema.json

# The core, the daemon and the client, with no extras but JAX, on the newest Python. On 3.12,
# which lies between two that are tested in full, only what crosses a process or a file, beside the
# oldest gRPC that pyproject.toml allows.
test-pythons: setup
	for version in 3.12 3.13; do \
		if [ $$version = 3.12 ]; then \
			packages="grpcio==1.66.2" tests="tests/daemon/test_access.py tests/daemon/test_owner.py"; \
		else \
			packages=jax tests="tests/core tests/strategies tests/run tests/config"; \
		fi; \
		$(UV) venv --quiet --allow-existing --python $$version .tools/$$version && \
		$(UV) pip install --quiet --python .tools/$$version --group test $$packages -e . && \
		.tools/$$version/bin/pytest --quiet $(PARALLEL) $$tests \
			tests/daemon/test_handles.py tests/migrations/test_formats.py || exit 1; \
	done

# Python 3.10 alone has Procgen's own Python wrapper to test against, and it stops at Ray 2.60.
test-3.10: setup
	$(UV) venv --quiet --allow-existing --python 3.10 .tools/3.10
	$(INSTALL) --python .tools/3.10 --group test -e ".[all]"
	.tools/3.10/bin/pytest --quiet $(PARALLEL) tests/envs/test_procgen_wrapper.py \
		tests/compat/test_against_procgen.py tests/migrations/test_formats.py tests/test_files.py tests/rllib/test_settings.py tests/rllib/test_exactness.py \
		-k "not (reward_survives or evaluat)"

# The drop-in beside the Gymnasium that many scripts pin.
test-old-gymnasium: setup
	$(UV) venv --quiet --allow-existing --python 3.11 .tools/old-gymnasium
	$(UV) pip install --quiet --python .tools/old-gymnasium --group test gymnasium==0.29.1 -e ".[procgen]"
	.tools/old-gymnasium/bin/seedsched install-procgen --in-env .tools/wheels/procgen-*.whl
	.tools/old-gymnasium/bin/pytest --quiet tests/compat/test_old_gymnasium.py tests/compat/test_states.py

# The RLlib callback beside a Ray that with_curriculum refuses. That Ray's Tune imports Pillow.
test-old-ray: setup
	$(UV) venv --quiet --allow-existing --python 3.11 .tools/old-ray
	$(UV) pip install --quiet --python .tools/old-ray --group test -e ".[procgen]" \
		"ray[rllib]==2.49.2" pillow "$$(grep ^torch== constraints.txt)"
	.tools/old-ray/bin/seedsched install-procgen --in-env .tools/wheels/procgen-*.whl
	.tools/old-ray/bin/pytest --quiet $(PARALLEL) tests/rllib/test_callback.py

# EnvPool beside the official library. It needs the system's Qt 5.
test-envpool: setup
	$(UV) venv --quiet --allow-existing --python 3.11 .tools/envpool
	$(INSTALL) --python .tools/envpool --group test -e ".[all,envpool]"
	.tools/envpool/bin/pytest --quiet $(PARALLEL) tests/envs/test_envpool.py $(PYTEST_ARGS)

# The main job from a wheel and from a git URL, in new environments outside the checkout.
test-install: setup
	$(UV) run --quiet --no-project --python .venv scripts/try_install.py $(PYTHONS)

# The peers go in an environment of their own, so that they cannot change the tested one.
# It has Python 3.10, because native Procgen is measured through its own Python wrapper.
bench: setup
	$(UV) venv --quiet --allow-existing --python 3.10 .tools/bench
	$(INSTALL) --python .tools/bench --group bench -e ".[all]"
	for name in startup.py "scheduling.py $(PLOT)" scaling.py arrays.py serving.py stepping.py memory.py \
			interfaces.py training.py speedups.py training_memory.py study.py; do \
		.tools/bench/bin/python benchmarks/$$name || exit 1; \
	done

soak: setup
	$(BIN)/python scripts/soak.py --kills 100

clean:
	rm -rf .venv .tools runs/demo
