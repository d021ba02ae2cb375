"""Say in words what a sweep found, and what should make its reader careful."""

from reflectune.confidence.eagle import LOW_DIGIT_MASS
from reflectune.report.tables import KIND_NAMES, SPLIT_NAMES, interval
from reflectune.store.results import Results

_PROVES_NOTHING_BELOW = 100  # questions


def verdict(results: Results) -> str:
    """Return the finding in one sentence, which claims only what an interval supports."""
    system, split = results.best or "base", SPLIT_NAMES[results.split]
    name = results.best or "The base model"
    against = {
        one.against: one
        for one in results.comparisons
        if one.set == results.overall and one.system == system and [one.metric] == results.kinds[:1]
    }
    if "greedy" not in against:
        accuracy = results.figure(system, "accuracy")
        if accuracy is None:
            return "No summary was scored and no answer was graded."
        return f"{name} has an accuracy of {interval(accuracy, 100)} percent on {accuracy.n} {split} questions."
    gain = against["greedy"]
    relation = {"better": "beats", "worse": "is worse than"}.get(gain.verdict, "cannot be told apart from")
    sentence = (
        f"{name} {relation} the greedy answer on {gain.n} {split} questions: "
        f"its {KIND_NAMES[results.kinds[0]]} gain x 1000 is {interval(gain, 1000)}"
    )
    if gain.verdict == "better" and against["borrowed"].verdict != "better":
        return f"{sentence}, but it does not beat another question's alternatives, so this may be style alone."
    shuffled = (against.get(one.name) for one in results.systems if one.kind == "control" and one.folder)
    if gain.verdict == "better" and any(one is None or one.verdict != "better" for one in shuffled):
        return f"{sentence}, but it is not shown to beat the shuffled control, so its shares may be style alone."
    layout = against.get("repeated_greedy")
    if gain.verdict == "better" and results.kinds[0] == "as_written" and (layout is None or layout.verdict != "better"):
        return f"{sentence}, but it is not shown to beat that answer repeated in a list, so this may be layout alone."
    spearman = results.figure(system, "share_spearman")
    if gain.verdict == "better" and spearman and (spearman.low is None or spearman.low <= 0):
        return f"{sentence}, but its stated shares do not measurably follow the sampled ones."
    return f"{sentence}."


def cautions(results: Results) -> list[str]:
    """Return what is printed above the tables."""
    said = []
    count = results.count()
    if count < _PROVES_NOTHING_BELOW:
        said.append(
            f"A run this small ({count} {SPLIT_NAMES[results.split]} questions) shows the mechanics and proves nothing."
        )
    if results.split == "dev":
        said.append("These are development figures, on which the best checkpoint was also chosen, so they flatter it.")
    if results.best is None and any(system.kind == "checkpoint" for system in results.systems):
        said.append("No checkpoint is called best: that takes SelfReflect scores on a development split.")
    for kind in results.kinds:
        teacher = results.figure(results.teacher, kind)
        if teacher is None or teacher.value is None:
            said.append(f"No question has a {KIND_NAMES[kind]} score.")
            continue
        if teacher.n < count:
            said.append(
                f"{count - teacher.n} questions have no {KIND_NAMES[kind]} score: no cloze, or too long a context."
            )
        controls = (results.figure(system.name, kind) for system in results.systems if system.kind == "control")
        if ahead := [one.system for one in controls if one and one.value is not None and one.value < teacher.value]:
            said.append(
                f"By the {KIND_NAMES[kind]} score, a control beats the teacher ({', '.join(ahead)}): "
                "distrust that score under this judge, and run `reflectune check-judge`."
            )
    said += _weak_teacher(results)
    for figure in results.figures:
        low_mass = figure.metric == "digit_mass" and figure.value is not None and figure.value < LOW_DIGIT_MASS
        if low_mass and figure.set == results.overall:
            said.append(
                f"{figure.system} writes a digit only {figure.value:.0%} of the time, so its EAGLE may be noise."
            )
    if unfitted := [name for name, calibrator in results.calibrators.items() if not calibrator.platt]:
        said.append(
            f"Nothing is calibrated for {', '.join(unfitted)}: "
            "that takes 10 graded development answers, some right and some wrong."
        )
    return said


def _weak_teacher(results: Results) -> list[str]:
    """Sets without a gap shrink the overall one, so that closing it looks like more than it is."""
    if not results.kinds:
        return []
    metric = f"{results.kinds[0]}_gap_closed"
    gaps = {
        one.set: one.value
        for one in results.figures
        if (one.system, one.metric, one.split) == (results.teacher, metric, results.split)
    }
    without = [name for name, value in gaps.items() if value is None]
    if not without or results.overall in without:
        return []
    return [f"The teacher does not beat greedy on {', '.join(without)}, so the gap closed over all sets can flatter."]
