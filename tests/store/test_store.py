"""Tables of records, and the identity of models."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.errors import UserError
from reflectune.inference import identity
from reflectune.settings.models import ModelSettings
from reflectune.store.manifest import read_manifest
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
