"""Sweeps of made-up models whose quality is known, with real intervals over their per-question scores."""

import random
from dataclasses import asdict

from reflectune.report.conclusion import cautions, conclude
from reflectune.settings.recipe import Recipe
from reflectune.stats.calibration import calibration, reliability, risk_coverage
from reflectune.stats.intervals import Estimate, gap_closed, mean, mean_difference, proportion, spearman_within
from reflectune.store.records import Comparison, Curves, MetricValue, Outcome, QuestionResult, Results, Summary, System
from reflectune.summaries.shares import Share, ShareCheck, write_summary

CITIES = ["São Paulo", "Canberra", "Zürich", "Kraków", "Lima", "Ottawa", "Nairobi", "Hanoi", "Porto", "Tromsø"]
# How much of each question's own share a system knows: 0 is one constant for all, and 1 is the truth.
KNOWN = {"exact": 1, "hedged_greedy": 0, "length": 0.2}
WORKED = {"main/sft": 0.55, "main/dpo": 0.65}
SOUND_JUDGE = {"exact": 8, "greedy": 0, "hedged_greedy": 0, "length": 0, "borrowed": -3, "repeated_greedy": 1}


def synthetic(n=400, adapters=WORKED, *, noise=0.08, judge=SOUND_JUDGE, shares=True, confidence=True, **options):
    """Return results and questions. `judge` gives each system's mean gain x 1000, or is None for no judge.

    Options: `sets`, `split`, `prose`, `sizes` (of each adapter's training) and `recipe` (sections to change).
    """
    rng, split, sets = random.Random(1), options.get("split", "test"), options.get("sets", ["trivia"])
    kind = "as_written" if options.get("prose") else "neutral"
    known = ({"base": 0} | adapters | KNOWN) if shares or judge else {"base": 0} | adapters
    known |= dict.fromkeys(["greedy", "borrowed", "repeated_greedy"], 0) if judge else {}
    if not shares:
        known.pop("length", None)
    questions = []
    for number in range(n):
        top, names = 0.03 + 0.9 * rng.random() ** 2, rng.sample(CITIES, 2)
        truth, correct = [top, min(top, 0.9 * (1 - top)) * rng.random()], rng.random() < 0.2 + 0.7 * top
        rated = min(0.99, max(0.01, 0.2 + 0.7 * top + rng.gauss(0, 0.15)))
        outcomes = {}
        for name, knows in known.items():
            outcome = outcomes[name] = Outcome()
            blur = noise * (name in adapters) + 0.3 * (name == "base")
            stated = max(0.01, min(0.95, knows * top + (1 - knows) * 0.33 + rng.gauss(0, blur)))
            said = [Share(names[0], round(100 * stated))]
            said += [Share(names[1], round(100 * truth[1]) or 1)] * (name == "exact")
            if shares or judge:
                text = write_summary(said, "prose" if options.get("prose") else "shares")
                outcome.summary = Summary(name=name, text=text, stated=None if options.get("prose") else said)
            if shares and name not in ("greedy", "repeated_greedy"):
                pairs = zip((share.percent / 100 for share in said), truth, strict=False)
                outcome.share_score = sum(2 * s * p - s * s for s, p in pairs)
                outcome.runner_up_named = len(said) > 1 if truth[1] >= 0.05 else None
                outcome.check = ShareCheck(abs(stated - top), top, said[0].percent / 100, top)
            if judge:
                gain = 0 if name == "greedy" else (judge.get(name, 8 * knows) + rng.gauss(0, 8)) / 1000
                outcome.gain, outcome.scores = {kind: gain}, {kind: 0.1 - gain}
            if confidence and name in ("base", *adapters):
                outcome.answer, outcome.correct, outcome.confidence = names[0], correct, {"eagle": rated}
        questions.append(
            QuestionResult(
                key=str(number),
                set=sets[number % len(sets)],
                split=split,
                question=f"In which city was the treaty of {1500 + number} signed?",
                accepted=[names[not correct]],
                grader="alias",
                sampled=[Share(*one) for one in zip(names, (100 * p for p in truth), strict=True)] * (len(known) > 3),
                cut_off=(1 - sum(truth)) / 4 if len(known) > 3 else None,
                outcomes=outcomes,
            )
        )
    trained = sorted((name for name in adapters if "shuffled" not in name), key=lambda name: -adapters[name])
    recipe = Recipe.model_validate({"summarize": {"style": "prose"} if options.get("prose") else {}})
    results = Results(
        verdict="",
        warnings=[],
        skipped={},
        best=trained[0] if trained else None,
        runner_up=trained[1] if trained[1:] else None,
        split=split,
        overall="all" if sets[1:] else sets[0],
        kinds=[kind] if judge else [],
        teacher="exact",
        target="base",
        systems=[_system(name, adapters, options.get("sizes", {})) for name in known],
        figures=[],
        comparisons=[],
        curves=[],
        calibrators={},
        provenance={
            "recipe": recipe.model_dump(mode="json") | options.get("recipe", {}),
            "policy": {"model": recipe.policy.model},
            "questions": {name: {"train": 900, "dev": 0, "test": 0, split: n // len(sets)} for name in sets},
        },
    )
    for name in dict.fromkeys([results.overall, *sets]):
        _measure(results, name, [one for one in questions if name in (one.set, "all")])
    return results, questions


def concluded(results, questions):
    """Add the verdict and the warnings, as a sweep does."""
    results.verdict, results.warnings = conclude(results, questions).sentence, cautions(results, questions)
    return results, questions


def stored(folder, results, questions):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(results.model_dump_json(), encoding="utf-8")
    (folder / "questions.jsonl").write_bytes(b"".join(one.model_dump_json().encode() + b"\n" for one in questions))
    return folder


def _system(name, adapters, sizes):
    if name not in adapters:
        return System(name=name, kind={"base": "base", "exact": "teacher", "greedy": "baseline"}.get(name, "control"))
    place = {"folder": f"adapters/{name}/final", "identity": {"adapter": name}, "trained_on": sizes.get(name, 900)}
    if "shuffled" in name:
        return System(name=name, kind="control", **place)
    return System(name=name, kind="checkpoint", series=name, step=50, **place)


def _measure(results, place, questions):
    def add(system, metric, estimate, method=None, against=None):
        fields = {"set": place, "split": results.split, "system": system, "metric": metric, **asdict(estimate)}
        if against is None:
            results.figures.append(MetricValue(**fields, method=method))
        else:
            said = "better" if (estimate.low or 0) > 0 else "worse" if (estimate.high or 0) < 0 else None
            results.comparisons.append(Comparison(**fields, against=against, verdict=said or "cannot be told apart"))

    def apart(system, other, value):
        return [value(one.outcomes[system]) - value(one.outcomes[other]) for one in questions]

    def skill(system, other):
        return gap_closed(apart(system, other, by_shares), apart("exact", "hedged_greedy", by_shares))

    def by_shares(outcome):
        return outcome.share_score

    for system in results.systems:
        name, rows = system.name, [one.outcomes[system.name] for one in questions]
        rival = results.best and (system.kind == "control" or name in ("greedy", results.runner_up))
        if rows[0].share_score is not None:
            add(name, "share_score", mean([row.share_score for row in rows]))
            add(name, "skill", skill(name, "hedged_greedy"))
            stated, true = zip(*((row.check.stated_top, row.check.sampled_top) for row in rows), strict=True)
            add(name, "share_spearman", spearman_within(stated, true, [place] * len(rows)))
            add(name, "runner_up_named", proportion([row.runner_up_named for row in rows]))
            add(name, "unreadable", proportion([False] * len(rows)))
            if rival:
                add(results.best, "share_score", mean_difference(apart(results.best, name, by_shares)), against=name)
                add(results.best, "skill", skill(results.best, name), against=name)
        for kind in results.kinds:
            add(name, kind, mean([row.scores[kind] for row in rows]))
            add(name, f"{kind}_gain", mean_difference([row.gain[kind] for row in rows]))
            if rival:
                lead = apart(results.best, name, lambda outcome, kind=kind: outcome.gain[kind])
                add(results.best, kind, mean_difference(lead), against=name)
        if rows[0].confidence:
            rated, correct = [row.confidence["eagle"] for row in rows], [row.correct for row in rows]
            found = calibration(rated, correct)
            add(name, "accuracy", proportion(correct))
            for metric in ("ece", "auroc", "brier"):
                add(name, metric, getattr(found, metric), "eagle")
            add(name, "coverage", Estimate(1, None, None, len(rows)), "eagle")
            if name in ("base", results.best):
                plotted = {"reliability": {"eagle": reliability(rated, correct)}, "auroc_by_layer": []}
                results.curves.append(
                    Curves(set=place, system=name, risk={"eagle": risk_coverage(rated, correct)}, **plotted)
                )
