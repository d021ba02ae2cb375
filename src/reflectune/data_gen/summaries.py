"""Write summaries: by the strategies, and by a checkpoint in one pass."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import draw_samples
from reflectune.data_gen.inputs import RunInputs
from reflectune.data_gen.plan import swept_strategies
from reflectune.errors import UserError
from reflectune.hashing import seed_of
from reflectune.inference.generation import Request
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table, write_output
from reflectune.store.records import Summaries, key_of
from reflectune.store.run import Run
from reflectune.summaries.one_pass import as_read, summary_request, write_summaries
from reflectune.summaries.strategies import STRATEGIES, Summary, load_strategy

Written = dict[Question, Summary]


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


def own_summaries(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question], attempts: int = 1
) -> dict[Question, list[Summary]]:
    """Return a checkpoint's own summaries: the greedy one, then sampled ones. They are stored as it wrote them."""
    prompt, answers = run.prompt_of(checkpoint), {}
    if prompt.reflects:
        draw_samples(run, models, checkpoint.answerer, questions, lambda _: ["greedy"])
        greedy = run.samples("greedy", checkpoint.answerer)
        answers = {question: greedy[key_of(question)].completions[0] for question in questions}

    def key(question: Question) -> str:
        return key_of(question, answers[question].text) if answers else key_of(question)

    def request(question: Question) -> Request:
        sampled = [seed_of(run.recipe.seed, question.key, "attempt", index) for index in range(1, attempts)]
        return summary_request(question, prompt, answers.get(question), [None, *sampled])

    def summarize(batch: Sequence[Question]) -> list[Summaries]:
        written = write_summaries(
            models.backend(checkpoint, ["states"] if prompt.reflects else ()), prompt, [*map(request, batch)]
        )
        return [
            Summaries(key=key(one), question=one.text, summaries=own) for one, own in zip(batch, written, strict=True)
        ]

    table, size = run.one_pass("basic", checkpoint, attempts), run.recipe.summarize.batch_size
    fill_table(f"summaries of {checkpoint.name}", table, questions, summarize, size, key)
    return {
        question: [
            as_read(one, prompt.style).model_copy(update={"name": "basic"}) for one in table[key(question)].summaries
        ]
        for question in questions
    }


def _record(question: Question, summaries: list[Summary]) -> Summaries:
    return Summaries(key=key_of(question), question=question.text, summaries=summaries)
