import pytest

from paceline.pipelines.output import staged
from paceline.seqpack import InputError


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def write(out, text, *, overwrite=False, fail=None):
    with staged(out, overwrite) as folder:
        (folder / "target").mkdir()
        (folder / "target" / text).write_text(text)
        if fail == "early":
            raise KeyboardInterrupt
        (folder / "paceline.json").write_text(text)
        if fail == "late":
            raise MemoryError


def test_a_result_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    write(tmp_path, "first")
    (tmp_path / "notes").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        write(tmp_path, "second")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, "second", overwrite=True, fail="early")
    assert contents(tmp_path) == before
    write(tmp_path, "second", overwrite=True)
    assert contents(tmp_path) == {
        "notes": "mine",
        "paceline.json": "second",
        "target/second": "second",
    }


def test_a_failure_after_training_keeps_both_the_work_and_the_earlier_result(tmp_path, caplog):
    write(tmp_path, "first")
    with pytest.raises(MemoryError):
        write(tmp_path, "second", overwrite=True, fail="late")
    assert contents(tmp_path)["target/first"] == "first"
    assert contents(tmp_path)[".paceline-partial/new/target/second"] == "second"
    assert ".paceline-partial/new" in caplog.text


def test_what_a_killed_run_left_is_not_part_of_the_next_result(tmp_path):
    (tmp_path / ".paceline-partial" / "new" / "draft").mkdir(parents=True)
    write(tmp_path, "first")
    assert sorted(p.name for p in tmp_path.iterdir()) == ["paceline.json", "target"]


def test_a_second_run_on_one_folder_is_refused_and_harms_nothing(tmp_path):
    with staged(tmp_path, overwrite=False) as folder:
        (folder / "paceline.json").write_text("first")
        with pytest.raises(InputError, match="Another run"):
            write(tmp_path, "second")
    assert contents(tmp_path) == {"paceline.json": "first"}
