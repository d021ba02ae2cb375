"""Write a release's model card."""

import re
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from reflectune.confidence.calibrator import Calibrator
from reflectune.inference.chat import Chat
from reflectune.publish.release import Release
from reflectune.publish.usage import code_block, how_to_use
from reflectune.report.tables import KIND_NAMES, markdown, markdown_text, result_tables
from reflectune.store.portable import public_name
from reflectune.store.results import Results

_IN_METADATA: dict[tuple[str, str | None], str] = {
    **{(kind, None): f"SelfReflect, {name} (lower is better)" for kind, name in KIND_NAMES.items()},
    **{(f"{kind}_gain", None): f"SelfReflect gain over greedy, {name}" for kind, name in KIND_NAMES.items()},
    ("share_score", None): "Share score of the stated shares",
    ("skill", None): "Skill (0 is a hedged greedy answer, 1 the teacher)",
    ("total_variation", None): "Total variation of stated shares (lower is better)",
    ("share_spearman", None): "Spearman of stated and true shares",
    ("accuracy", None): "Accuracy",
    ("auroc", "combined"): "AUROC of the combined confidence",
    ("auroc", "eagle"): "AUROC of EAGLE",
    ("ece", "eagle_calibrated"): "ECE of calibrated EAGLE (lower is better)",
    ("brier", "eagle_calibrated"): "Brier score of calibrated EAGLE (lower is better)",
}


def model_card(release: Release, chat: Chat, loader: str, calibrator: Calibrator | None) -> str:
    """Return the text of `README.md`. The verdict comes first, whatever it is. `loader` names the auto class."""
    usage, results = release.usage, release.evaluation
    what = "A model with a merged LoRA adapter" if release.merged else "A LoRA adapter"
    origin = "trained with reflectune" if release.trained_here else "trained elsewhere, which reflectune asks"
    verdict = results.verdict if results else "These weights have not been evaluated: nothing shows that they work."
    sections = [
        f"---\n{_metadata(release).to_yaml()}\n---",
        f"# {markdown_text(release.repo or release.name)}",
        f"{what} on {markdown_text(usage.base_model)}, {origin} to say in one pass which answers it "
        "would give to a question, and how often.",
        f"**{markdown_text(verdict)}**",
        "\n".join(f"- {markdown_text(warning)}" for warning in (results.warnings if results else ())),
        *how_to_use(release, chat, loader),
        *(_results(results, release) if results else ()),
        *_training(release),
        *_limits(release, calibrator),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _metadata(release: Release) -> ModelCardData:
    results, figures = release.evaluation, []
    for one in results.figures if results else ():
        title = _IN_METADATA.get((one.metric, one.method))
        if results and title and (one.system, one.split) == (release.name, results.split) and one.value is not None:
            figures.append(
                EvalResult(
                    task_type="question-answering",
                    dataset_type=re.sub(r"[^\w.-]+", "-", one.set, flags=re.ASCII),
                    dataset_name=one.set,
                    dataset_split=one.split,
                    metric_type="_".join(filter(None, (one.method, one.metric))),
                    metric_name=title,
                    metric_value=one.value,
                    metric_args={"low": one.low, "high": one.high, "n": one.n},
                )
            )
    base: dict[str, Any] = {}
    if release.base_on_hub:
        relation = "finetune" if release.merged else "adapter"
        base = {"base_model": release.usage.base_model, "base_model_relation": relation}
    return ModelCardData(
        model_name=release.repo or release.name,
        library_name="transformers" if release.merged else "peft",
        pipeline_tag="text-generation",
        tags=["reflectune", "uncertainty", "lora"],
        eval_results=figures or None,
        **base,
        **release.licence,
    )


def _results(results: Results, release: Release) -> list[str]:
    parts = ["## Results"]
    if judge := results.provenance.get("judge"):
        parts.append(
            f"The judge was {markdown_text(public_name(judge['model']))} (revision {judge['revision']}) at "
            f"temperature {judge['temperature']:g}. SelfReflect scores compare only under one judge and wording."
        )
    else:
        parts.append("This sweep used no judge, so it has no SelfReflect scores.")
    if results.figure(release.name, "share_score"):
        shuffled = any(one.kind == "control" and one.folder for one in results.systems)
        parts.append(
            "The share score and skill need no judge: they measure the stated shares against the true ones. Three "
            "controls have the style alone: `hedged_greedy` gives every greedy answer one share, `length` sets it by "
            "the answer's length, and a shuffled control is trained on other questions' shares."
            + " No shuffled control was in this sweep."
            * (not shuffled)
        )
    if release.merged:
        parts.append("These figures are the adapter's, before merging, which rounds the weights.")
    return [*parts, *map(markdown, result_tables(results))]


def _training(release: Release) -> list[str]:
    usage, training = release.usage, release.training
    revision = f"at revision `{usage.base_revision}`"
    if not release.pinned_revision:
        revision = f"from a local copy whose files have the digest `{usage.base_revision}`; no Hub revision is known"
    data = "not recorded" if training.questions is None else f"{training.questions} questions"
    if training.sets:
        data += f" of {markdown_text(', '.join(training.sets))}; the targets are made from the base model's own answers"
    licence = ", ".join(markdown_text(str(value)) for value in release.licence.values())
    step = "" if usage.step is None else f", after {usage.step} steps"
    facts = [
        f"- Checkpoint: {markdown_text(release.name)}{step}.",
        f"- Base model: {markdown_text(usage.base_model)}, {revision}.",
        f"- The base model's licence: {licence or 'none was found on its card, so look it up before you use this'}.",
        f"- Data: {data}.",
    ]
    parts = ["## Training", "\n".join(facts)]
    if training.recipe is not None:
        parts += ["The recipe, without defaults and with paths cut to their last part:", _yaml(training.recipe)]
    elif training.settings is not None:
        parts += ["The settings that the trainer recorded:", _yaml(training.settings)]
    return parts


def _limits(release: Release, calibrator: Calibrator | None) -> list[str]:
    confidence = "No calibration was fitted, so its confidence is no probability."
    if calibrator and calibrator.headline in calibrator.uninformative:
        confidence = "Its confidence is not calibrated: the fitted map was not shown to beat a constant."
    elif calibrator and calibrator.inputs:
        used = markdown_text(" and ".join(calibrator.inputs)) if calibrator.headline == "combined" else "EAGLE"
        confidence = (
            f"Its confidence, from {used}, was calibrated on {calibrator.fitted_on} development questions, "
            "and does not carry over to other kinds of question."
        )
    limits = [
        "A stated share is meant to say how often the model would give an answer, not how likely that answer is to be "
        "true. The model can be consistently wrong.",
        "The summary describes the base model's answers. Plain answers and confidences come from the base model, "
        "so accuracy and calibration are the base model's."
        if release.usage.summary.answering
        else "Training changes the answers that the summary describes. Reflectune trains on the base model's.",
        "Nothing is known of other prompts, languages or kinds of question than those named here.",
        "Small judges notice which answers a summary names far better than its percentages, and reward layout.",
        confidence,
    ]
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]


def _yaml(values: dict[str, Any]) -> str:
    return code_block("yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True).rstrip())
