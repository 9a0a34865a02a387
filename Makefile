PYTHON ?= python3

FAULTS ?= 150
CASES ?= 150
DRAWS ?= 500
KILLS ?= 50
FORTUNES ?= /usr/share/games/fortunes

.PHONY: demo check test test-all test-interop test-oldest-keras test-wheel test-gpu benchmark-gpu test-slurm lint kills sweep differential divergence chaos bench fine-tune docs test-buckets bench-buckets

demo: .venv/.examples
	.venv/bin/python examples/quickstart.py
	@echo "(That command is in .venv/bin; \`source .venv/bin/activate\` puts it on your path.)"

check: lint
	.venv/bin/python -m pytest tests -n 2 --dist loadfile --quick

test: .venv/.test
	.venv/bin/python -m pytest tests -n 2 --dist loadfile --sample

test-all: .venv/.test .venv-interop/.orbit
	.venv/bin/python -m pytest -n 2 --dist loadfile
	.venv-interop/bin/python -m pytest tests/interop

test-buckets: .venv/.test .venv-minio/bin/minio
	.venv/bin/python -m pytest tests/storage/test_buckets.py -rs

# Model Garden pins an older TensorFlow, so it gets an environment of its own.
test-interop: .venv-interop/.orbit
	.venv-interop/bin/python -m pytest tests/interop --sample

# Only that older TensorFlow accepts it.
test-oldest-keras: .venv-interop/.oldest-keras
	PYTHONPATH=.venv-interop/oldest-keras .venv-interop/bin/python -m pytest -k keras3 \
		tests/trainers/keras_fit/test_drawn_scripts.py tests/trainers/keras_fit/test_data.py tests/compat/test_patches.py \
		tests/trainers/keras_fit/test_hooks.py

test-wheel: .venv/.test
	.ci/try-wheel .venv/bin/python

# TensorFlow falls back to the CPU in silence, so both check first that it has found a GPU.
FIND_A_GPU = .venv/bin/python -c 'import sys, tensorflow as tf; sys.exit(None if tf.config.list_physical_devices("GPU") else "TensorFlow finds no GPU.")'

test-gpu: .venv/.gpu
	$(FIND_A_GPU)
	TF_FORCE_GPU_ALLOW_GROWTH=true .venv/bin/python -m pytest tests/gpu -n 6

benchmark-gpu: .venv/.gpu
	$(FIND_A_GPU)
	.venv/bin/python -m benchmarks.gpu

# It starts Slurm's daemons in a network namespace, so it needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: .venv/.test
	.venv/bin/python -m pytest tests/supervisor/under_slurm.py

kills: .venv/.test
	KILLS=$(KILLS) .venv/bin/python -m pytest -n 2 tests/supervisor/test_kills.py

sweep: .venv/.test
	CASES=$(CASES) .venv/bin/python -m pytest -n 2 tests -k same_as_fit

differential: .venv/.test
	DRAWS=$(DRAWS) .venv/bin/python -m pytest -n 2 tests/trainers/keras_fit/test_drawn_scripts.py

divergence: .venv/.test .venv-interop/.orbit
	.venv/bin/python -m benchmarks.divergence
	.venv-interop/bin/python -m benchmarks.divergence_real

chaos: .venv/.examples
	.venv/bin/python benchmarks/chaos.py --faults $(FAULTS)

bench: .venv-interop/.orbit
	.venv-interop/bin/python -m benchmarks.speed

bench-buckets: .venv/.test .venv-minio/bin/minio
	unshare -rn .venv/bin/python -m benchmarks.bucket_stall

# It downloads a pretrained model, so it is no part of `make test`.
fine-tune: .venv-hub/.hub
	.venv-hub/bin/python benchmarks/fine_tune_kills.py --data $(FORTUNES)

# Open build/site/index.html. A warning, such as for a broken link, fails the build.
docs: .venv/.docs
	.venv/bin/mkdocs build

lint: .venv/.test
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy stationkeep
	.venv/bin/lint-imports

.venv/bin/python .venv-interop/bin/python .venv-hub/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv-minio/bin/minio:
	micromamba create -qy -p $(CURDIR)/.venv-minio -c conda-forge minio-server

.venv/.examples: setup.cfg | .venv/bin/python
	.venv/bin/python -m pip install -q -e '.[examples,report]'
	touch $@

.venv/.test: setup.cfg | .venv/bin/python
	.venv/bin/python -m pip install -q -e '.[examples,report,tfmot,test,lint,docs]'
	touch $@

.venv/.docs: setup.cfg | .venv/bin/python
	.venv/bin/python -m pip install -q -e '.[docs]'
	touch $@

.venv/.gpu: .venv/.test
	.venv/bin/python -m pip install -q 'tensorflow[and-cuda]'
	touch $@

.venv-hub/.hub: setup.cfg | .venv-hub/bin/python
	.venv-hub/bin/python -m pip install -q -e '.[hub]'
	touch $@

.venv-interop/.orbit: setup.cfg | .venv-interop/bin/python
	.venv-interop/bin/python -m pip install -q -e '.[orbit]' pytest
	touch $@

.venv-interop/.oldest-keras: .venv-interop/.orbit
	.venv-interop/bin/python -m pip install -q --upgrade --no-deps --target .venv-interop/oldest-keras 'keras==3.10.*'
	touch $@
