"""How many GPUs this process sees, and a word about those that it leaves idle."""

import logging
import os
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def visible_gpus() -> int:
    """Count the GPUs without taking memory on any. A machine with no driver is spared the import of torch."""
    if not any(Path(driver).exists() for driver in _DRIVERS):
        return 0
    import torch

    return int(torch.cuda.device_count())


@cache
def log_idle_gpus() -> None:
    """Say, once, how many GPUs have no process. Call it where a whole model goes onto one device."""
    gpus, processes = visible_gpus(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus > processes:
        log.info(
            "%d of %d GPUs are idle. `reflectune run` uses all, as does a stage under `accelerate launch`.",
            *(gpus - processes, gpus),
        )
