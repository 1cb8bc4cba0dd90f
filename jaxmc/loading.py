"""Open whatever jaxmc has stored."""

import os
from dataclasses import replace
from typing import Any

from jaxmc.many.folder import holds_fits
from jaxmc.many.result import load_many
from jaxmc.run.result import Result
from jaxmc.storage import store
from jaxmc.storage.buffers import as_returned


def load(path: str | os.PathLike[str]) -> Any:
    """Open a saved or checkpointed result. No model is needed, and no stored code is run.

    The draws of one run stay on disk above 256 MB, as arrays that read whatever part is indexed.
    """
    if holds_fits(path):
        return load_many(path)
    (run, settings, layout), stored = store.read(path)
    run = replace(run, tuning=None) if run.warmup.is_done else run
    return Result.of(run, settings, layout, as_returned(stored))
