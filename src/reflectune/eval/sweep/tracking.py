"""Send a sweep's figures, by training step, to the trackers that the recipe names."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from reflectune.errors import UserError
from reflectune.store.results import Results
from reflectune.store.run import Run

Series = dict[str, list[tuple[int, dict[str, float]]]]  # by training: each step with its figures


def track(run: Run, results: Results) -> None:
    """Log one tracker run for each training, such as `sweep-main-dpo`."""
    wanted = run.recipe.report_to
    trackers = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name != "none"]
    series: Series = {}
    for system in results.systems if trackers else ():
        if system.series and system.step is not None:
            values = {
                "/".join(filter(None, (one.split, one.set, one.method, one.metric))): one.value
                for one in results.figures
                if one.system == system.name and one.value is not None
            }
            series.setdefault(f"sweep-{system.series.strip('/').replace('/', '-')}", []).append((system.step, values))
    if series:
        # accelerate's trackers need its process state, which here would wait for the launch's other processes.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            apart.submit(_log, trackers, series, str(run.folder / "logs")).result()


def _log(trackers: list[str], series: Series, folder: str) -> None:
    for name in [name for name in os.environ if name.startswith("ACCELERATE_") or name.endswith(("RANK", "_SIZE"))]:
        del os.environ[name]
    from accelerate import Accelerator
    from accelerate.tracking import get_available_trackers

    if missing := set(trackers) - set(map(str, get_available_trackers())):
        raise UserError(f"The results are saved, but {min(missing)} is not installed; install it, or change report_to.")
    for title, steps in series.items():
        accelerator = Accelerator(cpu=True, log_with=trackers, project_dir=folder)
        accelerator.init_trackers(title)
        for step, values in sorted(steps, key=lambda logged: logged[0]):
            accelerator.log(values, step=step)
        accelerator.end_training()
