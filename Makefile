PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# Many tests wait for a kernel or a deadline, so three workers keep two cores busy.
PYTEST_ARGS ?= -n 3
# The shell's own spelling of this folder: make's has a colon on Windows, which would split PATH.
ACTIVATED := PATH="$$PWD/$(BIN):$$PATH"

.PHONY: run lab quick test test-pythons lint bench envs clean

run: .venv/.notebook
	$(ACTIVATED) python notebooks/kill_and_resume.py

lab: .venv/.notebook
	$(ACTIVATED) jupyter lab notebooks/quickstart.ipynb $(LAB_ARGS)

quick: .venv/.test
	$(BIN)/python -m pytest -m quick

test: .venv/.test envs
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# The quick tests and those that depend on the stack, on Python 3.10 and on Colab's 3.13.
test-pythons: OTHERS = (quick or stack) and not full and not own_python
test-pythons: envs
	.envs/oldest/$(notdir $(BIN))/python -m pytest -m "$(OTHERS)" $(PYTEST_ARGS)
	.envs/colab/$(notdir $(BIN))/python -m pytest -m "$(OTHERS)" $(PYTEST_ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.test .venv/.bench envs
	$(BIN)/python -m benchmarks.first_cell
	$(BIN)/python -m benchmarks.run_record
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.state
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.large_loops
	$(BIN)/python -m benchmarks.hints
	$(BIN)/python -m benchmarks.staging

# The other interpreters that tests run in. One that cannot be built here makes its tests skip.
envs: .venv/.base
	$(BIN)/python tests/rig/envs.py

clean:
	rm -rf .venv .envs build dist

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each dependency group in pyproject.toml.
.venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
