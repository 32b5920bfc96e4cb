# Every target builds the environment that it needs under .venv/. STACK names a file in requirements/.
PYTHON ?= python3
STACK ?= current
ENV := .venv/$(STACK)
UV := .tools/bin/uv
# Without cached bytecode, each of the many test processes spends most of its time importing torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench bench-gpu check wheel env clean

demo: env
	$(ENV)/bin/domainloss demo $(ARGS)

test: env
	$(ENV)/bin/python -m pytest -n 2 $(ARGS)

bench: env
	$(ENV)/bin/python -m benchmarks.speed $(ARGS)

# Builds no environment: a GPU machine has the torch that suits its driver. Only the tests need pytest and hypothesis.
bench-gpu:
	$(PYTHON) -m benchmarks.speed --device cuda --output bench-gpu.md $(ARGS); status=$$?; \
	$(PYTHON) -m pytest -m gpu tests/kernels && exit $$status

check: env
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy

wheel: $(UV)
	PYTHON=$(PYTHON) .ci/wheel

env: $(ENV)/.installed

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv

$(ENV)/.installed: pyproject.toml requirements/$(STACK).txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(ENV)
	$(UV) pip install --python $(ENV) -r requirements/$(STACK).txt -e ".[cpu,cli,test]"
	touch $@

clean:
	rm -rf .venv .tools dist
