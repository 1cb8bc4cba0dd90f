import jax
import pytest

# Sharding is tested on several CPU devices. Everything else runs on the first, as for any user.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def key():
    return jax.random.key(0)
