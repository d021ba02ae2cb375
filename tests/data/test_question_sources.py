"""The benchmarks' layouts, on model-written rows, and how sets are named, split and limited."""

import json
from collections import Counter

import pytest
from pydantic import ValidationError

from reflectune.common import UserError
from reflectune.data.read import as_json, load_questions, read_questions
from reflectune.settings.stages import QuestionSet, QuestionsSettings

ARC = (
    {"id": "a1", "question": "Q?", "choices": {"text": ["2", "1", "0"], "label": ["1", "2", "3"]}, "answerKey": "2"},
    {"answers": ["B"], "choices": ["2", "1", "0"], "id": "a1", "format": "choice"},
)
PASSAGES = {"answers": ["yes"], "context": "T: One. Two.\n\nU: Three."}
# Each preset's row on the Hub, and what it reads as beyond the question "Q?" in the short format.
ROWS = {
    "natural_questions": ({"question": "Q?", "answer": ["x", "y"]}, {"answers": ["x", "y"]}),
    "triviaqa": (
        {"question": "Q?", "question_id": "t1", "answer": {"aliases": ["y", "x"], "value": "x"}},
        {"answers": ["x", "y"], "id": "t1"},
    ),
    "simpleqa": (
        {"metadata": "{'topic': 'Art'}", "problem": "Q?", "answer": "x"},
        {"answers": ["x"], "grader": "model"},
    ),
    "mmlu": (
        {"question": "Q?", "subject": "s", "choices": ["B", "1", "A", "0"], "answer": 0},
        {"answers": ["A"], "choices": ["B", "1", "A", "0"], "format": "choice"},
    ),
    "hotpotqa": (
        {
            "question": "Q?",
            "answer": "yes",
            "context": {"title": ["T", "U"], "sentences": [["One.", " Two."], ["Three."]]},
        },
        PASSAGES,
    ),
    "gsm8k": ({"question": "Q?", "answer": "So <<1+1=2>>2.\n#### -1,200"}, {"answers": ["-1200"], "format": "number"}),
    "svamp": (
        {"ID": "c1", "Body": "A story.", "Question": "Q?", "Equation": "( 1.0 )", "Answer": "51"},
        {"question": "A story. Q?", "answers": ["51"], "id": "c1", "format": "number"},
    ),
    "strategyqa": (
        {"qid": "s1", "question": "Q?", "answer": False, "facts": "It is not so."},
        {"answers": ["no"], "id": "s1", "format": "yes_no"},
    ),
    "webquestions": ({"url": "u", "question": "Q?", "answers": ["x"]}, {"answers": ["x"]}),
    "arc_easy": ARC,
    "arc_challenge": ARC,
}
AUTHORS_FILES = {
    "hotpot.json": (
        json.dumps([{"question": "Q?", "answer": "yes", "context": [["T", ["One.", " Two."]], ["U", ["Three."]]]}]),
        PASSAGES,
    ),
    "web.json": ('[{"qId": "w1", "answers": ["x"], "qText": "Q?"}]', {"answers": ["x"], "id": "w1"}),
    "topics.txt": ('Q?\t"[\'x\', ""it\'s""]"\n', {"answers": ["x", "it's"]}),
    "mmlu.csv": ("Q?,B,None,A,0,A\n", {"answers": ["A"], "choices": ["B", "None", "A", "0"], "format": "choice"}),
    "unlabelled.json": ('{"question": "Q?", "answer": {"value": "<unk>", "aliases": []}}', {"answers": []}),
}


def read(source, **options):
    return [as_json(question) for question in read_questions(QuestionSet(source=str(source), name="s", **options))]


def expected(parts):
    return [{"question": "Q?", "format": "short", "set": "s", **parts}]


@pytest.fixture
def hub(monkeypatch):
    """Stand in for the download alone: `hub.splits` holds real datasets, and `hub.asked` the last request."""
    import datasets

    def load(hub_id, config, split):
        load.asked = hub_id, config, split
        if not load.splits:
            raise ConnectionError("no route\nand much more")
        return load.splits[split] if split else datasets.DatasetDict(load.splits)

    def serve(row, splits=("train", "validation", "test"), labels=None):
        rows = datasets.Dataset.from_list([row])
        rows = rows.cast_column("answer", datasets.ClassLabel(names=labels)) if labels else rows
        load.splits = dict.fromkeys(splits, rows)

    load.serve, load.splits = serve, {}
    monkeypatch.setattr(datasets, "load_dataset", load)
    return load


@pytest.mark.parametrize("preset", ROWS)
def test_a_hub_layout_is_read_by_preset_and_from_a_file(tmp_path, hub, preset):
    row, parts = ROWS[preset]
    hub.serve(row, labels=list("ABCD") if preset == "mmlu" else None)
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert read(preset) == read(tmp_path / "a.jsonl") == expected(parts)


@pytest.mark.parametrize("name", AUTHORS_FILES)
def test_an_authors_layout_is_read_with_no_option(tmp_path, name):
    content, parts = AUTHORS_FILES[name]
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == expected(parts)


def test_a_preset_takes_the_labelled_split_that_suits_its_use(hub):
    hub.serve(ROWS["triviaqa"][0])
    for source, use, split in ("TriviaQA", "train", "train"), ("mandarjoshi/trivia_qa", "test", "validation"):
        read(source, use=use)
        assert hub.asked == ("mandarjoshi/trivia_qa", "rc.nocontext", split)
    with pytest.raises(UserError, match="no training split"):
        read("mmlu", use="train")


def test_another_hub_dataset_gives_class_names_and_never_evaluates_on_a_guessed_split(hub):
    with pytest.raises(UserError, match=r"some/set is no file here.*\(no route\)"):
        read("some/set")
    hub.serve({"question": "Q?", "answer": 1}, labels=["cat", "dog"])
    assert read("some/set") == expected({"answers": ["dog"]})
    with pytest.raises(UserError, match="train, validation, test; name one"):
        read("some/set", use="test")


def test_home_and_variables_expand_and_an_unset_one_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("Q?")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("QUIZ", raising=False)
    assert read("~/a.txt") == read("${HOME}/a.txt") == expected({"answers": []})
    with pytest.raises(UserError, match="variable QUIZ"):
        read("${QUIZ}/a.txt")
    with pytest.raises(UserError, match=r"no question file at data/none\.csv"):
        read("data/none.csv")


def test_sets_are_named_after_their_sources_and_names_are_unique():
    settings = QuestionsSettings(source="my/quiz.csv", sets=["gsm8k/test.jsonl", "mmlu/test/*.csv", "triviaqa"])
    assert [one.name for one in settings.all_sets] == ["quiz", "gsm8k-test", "mmlu-test", "triviaqa"]
    with pytest.raises(ValidationError, match="two question sets are called 'quiz'"):
        QuestionsSettings(sets=["a/quiz.csv", "b/quiz.json"])
    with pytest.raises(ValidationError, match="inside each set"):
        QuestionsSettings(sets=["quiz.csv"], format="long")


def lines(path, numbers):
    path.write_text("\n".join(f"What follows {number}?" for number in numbers))
    return str(path)


def placed(**settings):
    pool = load_questions(QuestionsSettings(**settings))
    assert all(q.split == split for split in ("train", "dev", "test") for q in getattr(pool, split))
    return {q.question: (q.set, q.split) for q in pool.train + pool.dev + pool.test}


def test_the_default_is_the_quickstart_with_answers_in_every_split():
    pool = load_questions(QuestionsSettings())
    assert sum(bool(q.answers) for q in pool.train + pool.dev + pool.test) == 120
    assert min(len(pool.dev), len(pool.test)) >= 10


def test_the_split_follows_the_text_alone_in_the_shares_asked_for(tmp_path):
    source = lines(tmp_path / "a.txt", range(2000))
    whole = placed(source=source, dev_share=0.2, test_share=0.3)
    counts = Counter(split for _, split in whole.values())
    assert counts == pytest.approx({"train": 1000, "dev": 400, "test": 600}, abs=70)  # three standard deviations
    counts = Counter(split for _, split in placed(sets=[{"source": source, "use": "eval"}], dev_share=0.3).values())
    assert counts == pytest.approx({"dev": 1500, "test": 500}, abs=70)
    (tmp_path / "a.txt").write_text("\n".join(f"WHAT follows {number}" for number in range(99, 0, -1)))
    for text, place in placed(source=source, dev_share=0.2, test_share=0.3).items():
        assert place == whole[f"{text.capitalize()}?"]


def test_repeats_and_overlap_are_removed_and_counted(tmp_path):
    rows = ["A?,,train", "A?,,train", "A?,other,train", "B?,,train", "b,,dev", "C?,,dev", "c!,passage,test"]
    (tmp_path / "a.csv").write_text("\n".join(["question,context,split", *rows]))
    pool = load_questions(QuestionsSettings(source=str(tmp_path / "a.csv")))
    assert [[q.question for q in split] for split in (pool.train, pool.dev, pool.test)] == [["A?", "A?"], ["b"], ["c!"]]
    assert (pool.repeats, pool.overlap) == (1, 2)


def test_a_limit_draws_from_the_whole_file_and_favours_no_split(tmp_path):
    chosen = placed(source=lines(tmp_path / "a.txt", range(2000)), limit=400)
    assert len(chosen) == 400
    assert sum(int(text[13:-1]) >= 1000 for text in chosen) == pytest.approx(200, abs=30)
    assert sum(split == "train" for _, split in chosen.values()) == pytest.approx(320, abs=25)


def test_raising_a_limit_keeps_each_question_in_its_set_and_split(tmp_path):
    sets = [
        lines(tmp_path / "a.txt", range(100)),
        {"source": lines(tmp_path / "b.txt", range(50, 150)), "use": "train"},
        {"source": lines(tmp_path / "c.txt", range(0, 150, 3)), "use": "eval"},
    ]
    small, medium, whole = (placed(sets=sets, limit=limit).items() for limit in (5, 30, None))
    assert len(small) == 15
    assert small < medium < whole


def test_skip_leaves_out_just_what_that_limit_takes(tmp_path):
    source = lines(tmp_path / "a.txt", range(50))
    first, second, rest = (
        placed(sets=[{"source": source, **one}]) for one in ({"limit": 20}, {"skip": 20, "limit": 10}, {"skip": 20})
    )
    assert (len(first), len(second), len(rest)) == (20, 10, 30)
    assert first | second == placed(source=source, limit=30) and first | rest == placed(source=source)
    with pytest.raises(UserError, match="has 50 questions, and skip"):
        placed(sets=[{"source": source, "skip": 50}])


def test_a_set_with_nothing_left_is_an_error(tmp_path):
    source = lines(tmp_path / "a.txt", range(5))
    with pytest.raises(UserError, match="every question of the set 'a'"):
        placed(sets=[{"source": source, "use": "train"}, {"source": source, "name": "b", "use": "test"}])
