PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/.ready

.PHONY: demo dev test slow browser pooler proof chaos bench growth fleet soak oldest compat installs check format lock

demo: $(READY)  ## Run the demo on private servers
	$(BIN)/pgdurable demo

dev: $(READY)  ## Keep private servers and a worker running
	$(BIN)/pgdurable dev

# The tests mostly wait on other processes, so more of them than cores run at once. They start many
# workers, each of which would compile the package where Python is told not to keep bytecode.
COMPILE = $(BIN)/python -m compileall -q pgdurable_celery tests/support
PYTEST = $(COMPILE) && $(BIN)/pytest -n 3 --dist loadscope
PYTEST_THERE = bin/python -m pytest -n 3 --dist loadscope
PYTEST_HERE = $(VENV)/$(PYTEST_THERE)
# These need no worker, or share a few. Most of the others start workers of their own, which takes seconds each time.
QUICK = tests/unit tests/database tests/proof tests/repair \
	$(patsubst %,tests/e2e/test_%.py,nodes loops maps retries failure_handling canvas reporting cli one_ending sql_interface)

test: $(READY)  ## Run the quick tests on private servers
	$(PYTEST) $(QUICK) $(ARGS)

slow: $(READY)  ## Run the other tests that need only Python
	$(PYTEST) $(addprefix --ignore=,$(QUICK) tests/browser tests/pooler tests/installs) $(ARGS)

browser: $(READY)  ## Test the Flower pages (needs Chromium and nginx on the PATH)
	$(BIN)/pytest tests/browser $(ARGS)

pooler: $(READY)  ## Test what only a pooler shows (needs pgbouncer on the PATH)
	$(BIN)/pytest tests/pooler $(ARGS)

proof: $(READY)  ## Every interleaving of small graphs, and random ones of larger graphs
	TEST_SIZE=full $(BIN)/pytest -n 2 --timeout=3600 -rP --show-capture=stderr tests/proof $(ARGS)

chaos: $(READY)  ## Random workflows under random faults; ARGS="--until 100000"
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(READY)  ## Speed beside canvas, Absurd and DBOS; ARGS="--only sql"
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[bench]"
	$(BIN)/python -m bench $(ARGS)

growth: $(READY)  ## Cost at ten times the size, memory and fairness
	$(BIN)/python -m bench.growth

fleet: $(READY)  ## 16 workers beside one (needs pgbouncer on the PATH, and 10 GB of memory)
	$(BIN)/python -m bench.fleet $(ARGS)

soak: $(READY)  ## The fault tests and the random canvases at full size
	TEST_SIZE=full $(BIN)/pytest --timeout=1800 -rP --show-capture=stderr tests/faults tests/parity $(ARGS)

OLDEST = tests/unit tests/database/test_typed_values.py tests/adoption/test_calls.py tests/adoption/test_canvases.py \
	$(patsubst %,tests/e2e/test_%.py,internals nodes retries existing_tasks http cli)
ON_SQS = tests/adoption $(patsubst %,tests/e2e/test_%.py,nodes loops maps retries failure_handling canvas one_ending)

oldest: $(VENV)/with-floors/.ready  ## Some tests with the oldest dependencies allowed, and some on SQS
	$(VENV)/with-floors/$(PYTEST_THERE) $(OLDEST) $(ARGS)
	TEST_BROKER=sqs $(PYTEST_HERE) tests/e2e/test_retries.py tests/adoption/test_calls.py -m "not needs_control" $(ARGS)

OTHER_VERSIONS = $(addprefix compat-,floors celery-5.4 celery-5.5 celery-5.6)
OTHER_BROKERS = $(addprefix compat-,rabbitmq quorum sentinel)
OTHER_BACKENDS = $(addprefix compat-backend-,db django-db none)

# It takes hours, so each part is a target too.
compat: $(OTHER_VERSIONS) compat-postgres-15 compat-postgres-18 $(OTHER_BROKERS) compat-sqs compat-browser \
	$(OTHER_BACKENDS) compat-pgbouncer  ## Other versions and servers (needs what `browser` and `pooler` do)

$(OTHER_VERSIONS): compat-%: $(VENV)/with-%/.ready
	$(COMPILE) && $(<D)/$(PYTEST_THERE) tests/e2e tests/adoption tests/parity/test_adoption.py $(ARGS)

compat-postgres-%:
	TEST_POSTGRES_VERSION=$* $(MAKE) test slow

$(OTHER_BROKERS): compat-%: $(READY)
	TEST_BROKER=$* $(BIN)/pytest -n 2 --dist loadscope tests/e2e -m routed $(ARGS)

compat-sqs: $(READY)
	TEST_BROKER=sqs $(PYTEST_HERE) $(ON_SQS) -m "not needs_control" $(ARGS)

compat-browser:
	TEST_BROKER=rabbitmq $(MAKE) browser

$(OTHER_BACKENDS): compat-backend-%: $(READY)
	TEST_BACKEND=$* $(PYTEST_HERE) tests/e2e -m "routed and not redis_backend" $(ARGS)

# Two tests wait for server connections to close, which a pooler keeps open.
compat-pgbouncer: $(READY)
	TEST_POOLER=pgbouncer $(PYTEST_HERE) tests/e2e -m routed -k "not few_connections and not be_dropped" $(ARGS)

installs: $(READY)  ## Install outside the checkout, from a wheel and from git, and run the demo
	$(BIN)/pytest tests/installs $(ARGS)

check: $(READY)  ## Lint, and check types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	! grep -rnE '^.{131,}' sql --include='*.sql' --exclude-dir='000[123]_*'  # Python's line length. Released SQL is frozen.
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

lock:  ## Pin the dependencies anew (needs uv)
	uv pip compile --quiet --universal --python-version 3.11 --extra servers --extra test --extra check --generate-hashes \
		--no-annotate --custom-compile-command "make lock" pyproject.toml -o requirements.txt

$(READY): pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --require-hashes -r requirements.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@

FLOORS = $(shell sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([^,"]*\).*/"\1==\2"/p' pyproject.toml)

# An environment with other versions of some packages. It finds the rest in the pinned one.
$(VENV)/with-%/.ready: $(READY)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable . \
		$(if $(filter floors,$*),$(FLOORS),"celery[redis]==$(*:celery-%=%).*") $(if $(filter celery-5.4,$*),"kombu<5.7")
	$(BIN)/python -c "import site; print(*site.getsitepackages())" > $$(echo $(@D)/lib/*/site-packages)/pinned.pth
	touch $@
