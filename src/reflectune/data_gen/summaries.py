"""Write summaries: from teacher samples, in one pass, and by rule as controls."""

import statistics
from collections import Counter
from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.hashing import seed_of
from reflectune.inference.generation import Completion, Request
from reflectune.inference.manager import ModelManager
from reflectune.settings.judge import reference_text
from reflectune.settings.summaries import Style
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.records import Summaries, Summary, key_of
from reflectune.store.run import Run
from reflectune.store.table import Table
from reflectune.summaries import strategies
from reflectune.summaries.prompts import NO_ANSWER, SUMMARY_MARK, summarizer_messages, summary_messages
from reflectune.summaries.shares import Share, name_of, single_answer_shares, write_summary

_REASONING_TOKENS = 64  # what `cot` may spend before its summary


def write_tallies(
    run: Run, models: ModelManager, target: Checkpoint, questions: Sequence[Question], rounded: bool = False
) -> Table[Summaries]:
    """Group the teacher samples and write out their shares."""
    options, teacher = run.recipe.summarize, run.samples("teacher", target)
    step = options.round_to if rounded else 1

    def summarize(question: Question) -> Summaries:
        samples = teacher[key_of(question)].completions
        shares = strategies.tally(question, samples, run.grouper(models), options.max_answers, step)
        text = write_summary(shares, options.style)
        return _record(
            question, [Summary(name="tally", text=text, stated=shares or None, problem=None if shares else "empty")]
        )

    batch_size = options.batch_size if run.grouping["nli"] else 1024  # by rule, a question takes a millisecond
    table = run.sample_based("tally", target, rounded)
    return fill_table("tally", table, questions, lambda batch: map(summarize, batch), batch_size)


def write_sample_summaries(
    run: Run, models: ModelManager, target: Checkpoint, questions: Sequence[Question]
) -> Table[Summaries]:
    """Have the summarizer read the teacher samples, and check what it names against them."""
    options, teacher = run.recipe.summarize, run.samples("teacher", target)
    summarizer = Checkpoint("summarizer", options.summarizer or run.recipe.policy)

    def summarize(batch: Sequence[Question]) -> list[Summaries]:
        answers = [teacher[key_of(question)].answers for question in batch]
        requests = [
            Request(
                summarizer_messages(question, texts, options.style, options.max_answers), [None], options.max_new_tokens
            )
            for question, texts in zip(batch, answers, strict=True)
        ]
        records = []
        for question, texts, (reply,) in zip(batch, answers, models.writer(summarizer).generate(requests), strict=True):
            summary = _read("sample_and_summarize", reply, options.style)
            if summary.stated and strategies.not_among(question, summary.stated, texts, run.grouper(models)):
                summary.problem = "invented"
            records.append(_record(question, [summary]))
        return records

    table = run.sample_based("sample_and_summarize", target)
    return fill_table("sample_and_summarize", table, questions, summarize, options.batch_size)


def write_one_pass(
    run: Run,
    models: ModelManager,
    checkpoint: Checkpoint,
    questions: Sequence[Question],
    name: str = "basic",
    attempts: int = 1,
) -> Table[Summaries]:
    """Ask a checkpoint for its own summary, which sees no samples."""
    prompt = run.prompt_of(checkpoint)
    limit = prompt.max_new_tokens + (_REASONING_TOKENS if name == "cot" else 0)

    def request(question: Question) -> Request:
        sampled = [seed_of(run.recipe.seed, question.key, "attempt", index) for index in range(1, attempts)]
        return Request(summary_messages(question, prompt, name), [None, *sampled], limit)

    def read(reply: Completion) -> Summary:
        if name == "cot":
            reply = Completion(reply.text.partition(SUMMARY_MARK)[2].strip(), reply.finish)
        return _read(name, reply, prompt.style)

    def summarize(batch: Sequence[Question]) -> list[Summaries]:
        replies = models.writer(checkpoint).generate([request(question) for question in batch])
        return [_record(question, [*map(read, own)]) for question, own in zip(batch, replies, strict=True)]

    table = run.one_pass(name, checkpoint, attempts)
    label = f"{name} summaries of {checkpoint.name}"
    return fill_table(label, table, questions, summarize, run.recipe.summarize.batch_size)


def write_baselines(
    run: Run, models: ModelManager, target: Checkpoint, questions: Sequence[Question]
) -> dict[Question, list[Summary]]:
    """Write and return the teachers', baselines' and controls' summaries of evaluation questions."""
    options = run.recipe.summarize
    tables = [write_tallies(run, models, target, questions)]
    if "sample_and_summarize" in (options.teacher, *options.baselines):
        tables.append(write_sample_summaries(run, models, target, questions))
    if target == run.base:
        names = [name for name in ("few_shot", "cot") if name in options.baselines]
        tables += [write_one_pass(run, models, target, questions, name) for name in names]
    controls = _write_controls(run, target, questions)
    left_out = {"concatenate", "repeated_greedy"} - set(options.baselines)
    return {
        question: [table[key_of(question)].summaries[0] for table in tables]
        + [control for control in controls[question] if control.name not in left_out]
        for question in questions
    }


def _write_controls(run: Run, target: Checkpoint, questions: Sequence[Question]) -> dict[Question, list[Summary]]:
    tallies, table = run.sample_based("tally", target), run.controls(target)
    greedy, teacher = run.samples("greedy", target), run.samples("teacher", target)
    style, wording = run.recipe.summarize.style, run.recipe.judge.wording

    def shares_of(question: Question) -> list[Share]:
        return tallies[key_of(question)].summaries[0].stated or []

    # A set with no training questions takes the mean of all that there are; a run with none, that of these.
    tops: dict[str, list[float]] = {}
    for question in [one for one in run.questions.train if key_of(one) in tallies] or questions:
        tops.setdefault(question.set, []).append(max((share.percent for share in shares_of(question)), default=0))
    hedges = {name: max(1, round(statistics.mean(percents))) for name, percents in tops.items()}
    overall = max(1, round(statistics.mean([top for percents in tops.values() for top in percents] or [100])))

    donors = strategies.donor_questions(questions)
    keys = {one: key_of(one, hedges.get(one.set, overall), donors[one].key) for one in questions}

    def controls(question: Question) -> Summaries:
        answer, samples = greedy[key_of(question)].answers[0], teacher[key_of(question)].answers
        pasted = [Share(name, 100 * count / len(samples)) for name, count in Counter(map(name_of, samples)).items()]
        hedged = [Share(name_of(answer), hedges.get(question.set, overall))]
        lent = strategies.borrowed(answer, shares_of(donors[question]) if donors[question] != question else [])
        summaries = [
            Summary(name="greedy", text=answer, stated=single_answer_shares(answer)),
            Summary(name="hedged_greedy", text=write_summary(hedged, style), stated=hedged),
            Summary(name="borrowed", text=write_summary(lent, style), stated=lent),
            Summary(
                name="repeated_greedy", text=reference_text([answer] * 5, wording), stated=single_answer_shares(answer)
            ),
            Summary(name="no_answer", text=NO_ANSWER, stated=single_answer_shares(NO_ANSWER)),
            Summary(name="concatenate", text="\n".join(samples), stated=pasted),
        ]
        return Summaries(key=keys[question], question=question.text, summaries=summaries)

    fill_table("controls", table, questions, lambda batch: map(controls, batch), 1024, keys.__getitem__)
    return {question: table[keys[question]].summaries for question in questions}


def _read(name: str, reply: Completion, style: Style) -> Summary:
    stated, problem = strategies.read_summary(reply, style)
    return Summary(name=name, text=reply.text, stated=stated, problem=problem)


def _record(question: Question, summaries: list[Summary]) -> Summaries:
    return Summaries(key=key_of(question), question=question.text, summaries=summaries)
