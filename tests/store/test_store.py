"""Tables of records, and the identity of models."""

import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.common import UserError
from reflectune.inference import identity
from reflectune.settings.models import ModelSettings
from reflectune.store.checkpoints import scrubbed
from reflectune.store.manifest import read_manifest
from reflectune.store.records import fill_table, write_output
from reflectune.store.table import Record, Table


class Note(Record):
    text: str


def table(folder, size=1):
    return Table(folder / "notes" / "mine", Note, {"sample": {"teacher": size}}, "sample")


@given(texts=st.lists(st.text(), min_size=1, max_size=5))
def test_any_text_is_stored_unchanged_and_opens_in_pandas(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("store")
    for index, text in enumerate(texts):
        written = table(folder)
        written.add([Note(key=f"k{index}", text=f"\u2028{text}")])
        if index % 2 == 0 or index == len(texts) - 1:
            written.merge()
    assert [note.text[1:] for note in table(folder)] == texts
    assert len(pd.read_json(table(folder).path, lines=True)) == len(texts)


def test_a_merge_that_was_killed_before_its_clean_up_doubles_nothing(tmp_path):
    notes = table(tmp_path)
    notes.add([Note(key="a", text="1")])
    (pending,) = notes.folder.glob("pending/*")
    content = pending.read_bytes()
    notes.merge()
    pending.parent.mkdir()
    pending.write_bytes(content)
    table(tmp_path).merge()
    assert notes.path.read_bytes() == content


def test_other_settings_are_neither_served_nor_overwritten(tmp_path):
    table(tmp_path, 1).write_whole([Note(key="a", text="one")])
    with pytest.raises(UserError, match=r"sample.teacher was 1, is now 2.*reflectune sample"):
        table(tmp_path, 2).require(["a"])
    table(tmp_path, 2).write_whole([Note(key="a", text="two")])
    assert [table(tmp_path, size)["a"].text for size in (1, 2)] == ["one", "two"]


def test_a_damaged_line_is_named(tmp_path):
    notes = table(tmp_path)
    notes.write_whole([Note(key="a", text="1")])
    notes.path.write_bytes(notes.path.read_bytes() + b'{"key": "b", "te')
    with pytest.raises(UserError, match="Line 2"):
        len(table(tmp_path))


def test_a_run_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99, "variants": {}}))
    with pytest.raises(UserError, match="upgrade"):
        read_manifest(tmp_path)


def test_a_local_model_is_known_by_its_content_and_not_its_path(tmp_path):
    def revision(name, weights):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "model.safetensors").write_bytes(weights)
        return identity.model_revision(ModelSettings(model=str(tmp_path / name)))

    assert revision("a", b"1") == revision("b", b"1") != revision("a", b"2")


def test_a_table_that_an_editor_saved_without_its_last_newline_is_added_to(tmp_path):
    notes = table(tmp_path)
    notes.write_whole([Note(key="a", text="1")])
    notes.path.write_bytes(notes.path.read_bytes().rstrip())
    notes.add([Note(key="b", text="2")])
    notes.merge()
    assert [note.text for note in table(tmp_path)] == ["1", "2"]


def notes_of(**texts):
    return [Note(key=key, text=text) for key, text in texts.items()]


@pytest.mark.parametrize("line_end", [b"\n\n", b"\r\n", b"\n \t\r\n"])
def test_blank_lines_and_other_line_ends_change_nothing(tmp_path, line_end):
    notes = table(tmp_path)
    notes.write_whole(notes_of(a="1", b="2"))
    notes.path.write_bytes(notes.path.read_bytes().replace(b"\n", line_end))
    table(tmp_path).require()
    assert list(table(tmp_path)) == notes_of(a="1", b="2")


def test_a_record_that_lacks_a_field_is_named(tmp_path):
    notes = table(tmp_path)
    notes.write_whole(notes_of(a="1", b="2"))
    notes.path.write_text(notes.path.read_text().replace(',"text":"2"', ""))
    with pytest.raises(UserError, match=r"^Line 2 of .*records.jsonl is damaged \(text: field required\)"):
        table(tmp_path)["b"]


@pytest.mark.parametrize(
    "damage", [lambda text: text.splitlines()[0], lambda text: text[:-5], lambda text: text.replace("2", "3")]
)
def test_a_whole_table_that_was_cut_or_edited_is_refused_until_it_is_written_again(tmp_path, damage):
    notes = table(tmp_path)
    notes.write_whole(notes_of(a="1", b="2"))
    written = notes.content_digest()
    notes.path.write_text(damage(notes.path.read_text()))
    with pytest.raises(UserError, match=r"records.jsonl was cut or edited.*reflectune sample"):
        notes.require()
    assert notes.content_digest() != written
    notes.write_whole(notes_of(a="1", b="2"))
    notes.require()
    (notes.folder / "digest.json").unlink()  # as in a folder of format 1
    notes.require()
    assert notes.content_digest() == written


@pytest.mark.parametrize("write", [Table.write_whole, write_output])
def test_the_same_content_is_not_written_again(tmp_path, write):
    def files():
        return {path: path.stat().st_ino for path in tmp_path.rglob("*.json*")}

    write(table(tmp_path), notes_of(b="1", a="2"))
    before = files()
    write(table(tmp_path), notes_of(b="1", a="2"))
    assert files() == before


def test_an_output_replaces_its_keys_keeps_the_others_and_mends_damage(tmp_path):
    reader = table(tmp_path)
    write_output(table(tmp_path), notes_of(b="old", c="3"))
    assert reader["c"].text == "3"
    reader.path.write_text(reader.path.read_text() + '{"key": "d", "te')
    write_output(table(tmp_path), notes_of(b="new", a="one"))
    assert reader["b"].text == "new"  # another record lies at its old offset now
    assert list(table(tmp_path)) == notes_of(a="one", b="new", c="3")


def test_outputs_written_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: write_output(table(tmp_path), [Note(key=key, text=key)]), "abcdefghijklmnop"))
    assert "".join(note.text for note in table(tmp_path)) == "abcdefghijklmnop"


def test_each_missing_key_is_made_once(tmp_path):
    made = []

    def make(batch):
        made.extend(batch)
        return [Note(key=text.lower(), text=text) for text in batch]

    fill_table("", table(tmp_path), ["a", "B", "A"], make, 2, str.lower)
    fill_table("", table(tmp_path), ["b", "c"], make, 2, str.lower)
    assert made == ["a", "B", "c"]


def test_settings_that_travel_hold_no_password():
    options = {"plugins": {"Mine": {"password": "PASS", "address": "http://bob:PASS@127.0.0.1/v1", "depth": 2}}}
    assert scrubbed(options) == {"plugins": {"Mine": {"address": "http://127.0.0.1/v1", "depth": 2}}}


@pytest.mark.parametrize("key", ["hf_token", "api_token", "bearer_token", "apiKey", "OPENAI_API_KEY", "Password"])
def test_settings_that_travel_hold_no_key_under_a_usual_name_or_in_a_query(key):
    options = {key: "KEY", "address": "http://127.0.0.1/v1?key=KEY", "eos_token": "</s>", "ask": "Why? Say so."}
    assert scrubbed(options) == {"address": "http://127.0.0.1/v1", "eos_token": "</s>", "ask": "Why? Say so."}


@pytest.mark.parametrize("folder", ["secret/", "a/secret/", "secret\\"])
def test_settings_that_travel_hold_no_folder_of_a_plugin(folder):
    assert scrubbed({"baselines": [f"{folder}mine.py:Mine", "cot"]}) == {"baselines": ["mine.py:Mine", "cot"]}
