"""Many-chain MCMC for JAX."""


class SamplingWarning(UserWarning):
    """A run found a problem."""
