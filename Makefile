PYTHON ?= python3
# On PostgreSQL many tests wait on other processes, so more workers than cores pays.
WORKERS ?= 4
PYTEST = .venv/bin/pytest --dist worksteal
QUICK = not slow and not browser
# The tests start hundreds of processes, which must not each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint matrix demo serve bench chaos

test: .venv/.installed
	.venv/bin/python -m compileall -q task_coordinator tests example_project
	$(PYTEST) -n $(WORKERS) --database postgres -m "$(QUICK)" $(ARGS)
	$(PYTEST) -n 2 --database sqlite -m "$(QUICK) and (sqlite or not processes)" $(ARGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python -m django makemigrations --check --dry-run --settings tests.settings
	.venv/bin/python example_project/manage.py makemigrations --check --dry-run

matrix: .venv/.installed
	.venv/bin/python -m tests.support.matrix $(ARGS)

demo serve: .venv-demo/.installed
	@.venv-demo/bin/python example_project/manage.py $@ $(ARGS)

bench: .venv-bench/.installed
	.venv-bench/bin/python -m tests.tools.benchmarks $(ARGS)

chaos: .venv/.installed
	.venv/bin/python -m tests.tools.chaos $(ARGS)

.venv/.installed: EXTRA = dev
.venv-demo/.installed: EXTRA = demo
.venv-bench/.installed: EXTRA = bench
%/.installed: pyproject.toml
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable ".[$(EXTRA)]"
	touch $@
