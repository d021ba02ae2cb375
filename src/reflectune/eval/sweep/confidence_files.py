"""Save a sweep's calibrations beside the run's adapters, where `ask` finds them."""

from collections.abc import Sequence

from reflectune.store.atomic import write_json
from reflectune.store.checkpoints import CALIBRATION_FILE, Checkpoint
from reflectune.store.results import Results
from reflectune.store.run import Run


def save_calibrations(run: Run, results: Results, checkpoints: Sequence[Checkpoint]) -> None:
    """Write each adapter's calibration. Where this sweep could have fitted one and did not, an older one is stale."""
    settings = run.recipe.sweep
    if "confidence" not in settings.columns or "dev" not in settings.splits:
        return
    for checkpoint in checkpoints:
        folder, calibrator = checkpoint.adapter, results.calibrators.get(checkpoint.name)
        if not folder or not folder.resolve().is_relative_to(run.folder.resolve()) or asked_otherwise(run, checkpoint):
            continue
        if calibrator and calibrator.platt:
            write_json(folder / CALIBRATION_FILE, calibrator.model_dump(mode="json"))
        else:
            (folder / CALIBRATION_FILE).unlink(missing_ok=True)


def asked_otherwise(run: Run, checkpoint: Checkpoint) -> bool:
    """Tell whether `ask` would get this checkpoint's answers under another prompt than the sweep did."""
    usage = checkpoint.usage
    return usage is not None and (usage.answer, usage.thinking) != (run.answer_prompt, run.recipe.policy.thinking)
