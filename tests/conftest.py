import os

import jax
import pytest
from hypothesis import settings

# Most of the tests' time is compiling. These are the options that jaxmc gives its own programs.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
)
# The workers already fill the cores, so the threads of a factorisation would only wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Sharding is tested on several CPU devices. Everything else runs on the first, as for any user.
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def key():
    return jax.random.key(0)
