"""Start `reflectune run` again through accelerate, with one process on each visible GPU."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence

from reflectune.errors import UserError
from reflectune.inference.gpus import visible_gpus
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.settings.recipe import Recipe

log = logging.getLogger(__name__)
_LAUNCHED = ("WORLD_SIZE", "ACCELERATE_MIXED_PRECISION")  # for a lone process, accelerate sets only the second


def process_count(recipe: Recipe, asked: int | None = None) -> int:
    """Return how many processes to start. 1 means that this process does the work."""
    if asked is not None and asked < 1:
        raise UserError(f"--processes must be 1 or more (given {asked}).")
    if "WORLD_SIZE" in os.environ or asked == 1:
        return 1
    gpus = visible_gpus()
    if asked and 0 < gpus < asked:
        raise UserError(f"--processes is {asked}, but the visible GPUs number {gpus}; give at most that.")
    if asked or gpus < 2 or any(name in os.environ for name in _LAUNCHED):
        return asked or 1
    models = [recipe.policy, recipe.judge, recipe.grader, recipe.summarize.summarizer, recipe.explain.paraphraser]
    if any(map(_may_hold_other_gpus, models)):
        log.info("The recipe has a device_map or a server, so one process runs; --processes %d starts more.", gpus)
        return 1
    return gpus


def launch(processes: int, words: Sequence[str]) -> None:
    """Run `reflectune WORDS` on this many processes, and exit with the status of the first that fails."""
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    log.info("Starting %d processes, which multiplies each trainer's batch; --processes 1 starts none.", processes)
    with socket.socket() as listener:  # the usual port may be another run's
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    # Each is given, or the user's default config would decide it. The recipe sets the precision.
    options = {
        "num_processes": processes,
        "num_machines": 1,
        "machine_rank": 0,
        "gpu_ids": "all",
        "main_process_ip": "127.0.0.1",
        "main_process_port": port,
        "mixed_precision": "no",
        "dynamo_backend": "no",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # a failed process gives its own line
    try:
        launch_command(launch_command_parser().parse_args(["--multi_gpu", *flags, "--module", "reflectune", *words]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise UserError(
                f"Process {rank} was ended by {failure.signal_name()}; run the same command again to resume."
            ) from error
        sys.exit(failure.exitcode)
    except SignalException as stop:
        if stop.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        sys.exit(128 + stop.sigval)


def _may_hold_other_gpus(model: ModelSettings | None) -> bool:
    served = isinstance(model, GeneratorSettings) and model.server is not None
    return served or (model is not None and model.device_map is not None)
