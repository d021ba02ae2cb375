"""Write summaries: by the strategies, and by a checkpoint in one pass."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.data_gen.inputs import RunInputs
from reflectune.data_gen.plan import swept_strategies
from reflectune.errors import UserError
from reflectune.hashing import seed_of
from reflectune.inference.generation import Completion, Finish, Request
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table, write_output
from reflectune.store.records import Summaries, key_of
from reflectune.store.run import Run
from reflectune.store.table import Table
from reflectune.summaries.prompts import summary_messages
from reflectune.summaries.strategies import STRATEGIES, Summary, load_strategy, summary_of

Written = dict[Question, Summary]
_FINISHES: dict[str | None, Finish] = {"cut_off": "length", "too_long": "too_long"}


def apply_strategy(run: Run, name: str, inputs: RunInputs, questions: Sequence[Question]) -> Written:
    """Return a strategy's summaries, each under its name."""
    with STRATEGIES.calling(name):
        summaries = load_strategy(name, run.recipe.plugins).summarize(questions, inputs)
        if len(summaries) != len(questions) or not all(isinstance(one, Summary) for one in summaries):
            raise UserError(f"The strategy {name} must return one Summary for each question; fix it.")
    return {one: summary.model_copy(update={"name": name}) for one, summary in zip(questions, summaries, strict=True)}


def write_targets(run: Run, models: ModelManager, questions: Sequence[Question]) -> Written:
    """Return the teacher's summaries of training questions."""
    targets = apply_strategy(run, run.teacher, RunInputs(run, models, run.base, for_training=True), questions)
    write_output(run.written(run.teacher, training=True), (_record(one, [own]) for one, own in targets.items()))
    return targets


def write_baselines(
    run: Run, models: ModelManager, target: Checkpoint, questions: Sequence[Question], names: Sequence[str] = ()
) -> dict[str, Written]:
    """Return the summaries of evaluation questions by strategy: the named ones, or all that the sweep shows."""
    inputs = RunInputs(run, models, target)
    written = {name: apply_strategy(run, name, inputs, questions) for name in names or swept_strategies(run)}
    teachers = [
        name for name in written if name == run.teacher or load_strategy(name, run.recipe.plugins).role == "teacher"
    ]
    for name in teachers:
        write_output(run.written(name, target), (_record(one, [own]) for one, own in written[name].items()))
    others = [own for name, own in written.items() if name not in teachers]
    write_output(run.controls(target), (_record(one, [own[one] for own in others]) for one in questions))
    return written


def write_one_pass(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question], attempts: int = 1
) -> Table[Summaries]:
    """Ask a checkpoint for its own summaries, which see no samples, and store its replies."""
    prompt = run.prompt_of(checkpoint)

    def request(question: Question) -> Request:
        sampled = [seed_of(run.recipe.seed, question.key, "attempt", index) for index in range(1, attempts)]
        return Request(summary_messages(question, prompt), [None, *sampled], prompt.max_new_tokens)

    def summarize(batch: Sequence[Question]) -> list[Summaries]:
        replies = models.writer(checkpoint).generate([request(question) for question in batch])
        return [
            _record(question, [summary_of(reply, prompt.style).model_copy(update={"name": "basic"}) for reply in own])
            for question, own in zip(batch, replies, strict=True)
        ]

    table = run.one_pass("basic", checkpoint, attempts)
    return fill_table(f"summaries of {checkpoint.name}", table, questions, summarize, run.recipe.summarize.batch_size)


def own_summaries(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question], attempts: int = 1
) -> dict[Question, list[Summary]]:
    """Return a checkpoint's own summaries, parsed afresh from its stored replies."""
    table, style = write_one_pass(run, models, checkpoint, questions, attempts), run.prompt_of(checkpoint).style

    def reread(stored: Summary) -> Summary:
        reply = Completion(stored.text, _FINISHES.get(stored.problem, "stop"))
        return summary_of(reply, style).model_copy(update={"name": stored.name})

    return {question: [*map(reread, table[key_of(question)].summaries)] for question in questions}


def _record(question: Question, summaries: list[Summary]) -> Summaries:
    return Summaries(key=key_of(question), question=question.text, summaries=summaries)
