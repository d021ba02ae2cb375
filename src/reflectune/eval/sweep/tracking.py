"""Send a sweep's figures, by training step, to the trackers that the recipe names."""

from reflectune.errors import UserError
from reflectune.runs.results import Results
from reflectune.runs.run import Run


def track(run: Run, results: Results) -> None:
    """Log one tracker run for each training, such as `sweep-main-dpo`."""
    wanted = run.recipe.report_to
    names = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name != "none"]
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    stepped = sorted((one for one in results.systems if one.step is not None), key=lambda one: one.step or 0)
    for name in names:
        if name not in map(str, get_available_trackers()):
            raise UserError(
                f"The results are saved, but the tracker {name} is not installed; install it, or change report_to."
            )
        # Left on, main_process_only would start a process group that the other processes never join.
        kind = type(name, (LOGGER_TYPE_TO_CLASS[name],), {"main_process_only": False})
        place = (
            {"logging_dir": str(run.folder / "logs")} if LOGGER_TYPE_TO_CLASS[name].requires_logging_directory else {}
        )
        for series in dict.fromkeys(str(system.series) for system in stepped):
            tracker = kind(f"sweep-{series.strip('/').replace('/', '-')}", **place)
            tracker.start()
            for system in (one for one in stepped if one.series == series):
                values = {
                    "/".join(filter(None, (one.split, one.set, one.method, one.metric))): one.value
                    for one in results.figures
                    if one.system == system.name and one.value is not None
                }
                tracker.log(values, step=system.step)
            tracker.finish()
