"""Tables with the columns of to-label.csv: alone, beside others, and beside class folders."""

import pytest

from fedflower.data.files.folders import list_folder
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_share, load_user_data
from fedflower.data.files.walk import state_of
from fedflower.errors import InputError
from tests.data.samples import write_tree

HEADER = "file,label,guess,client\n"


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "labels").mkdir()
    return tmp_path / "labels"


def labels_in(root, labels, **options):
    samples = list_folder(root, Reading(labels=str(labels)), **options).samples
    return {str(s.path.relative_to(root)): s.label for s in samples if s.label}


def test_a_folder_stands_for_its_tables_and_a_new_one_is_noticed(tmp_path, tables):
    root = write_tree(tmp_path / "pile", "2026-01", "2026-02")
    assert labels_in(root, tables) == {}
    before = state_of(str(root), str(tables))
    (tables / "1.csv").write_text(HEADER + "2026-01/0.png,train,test,client-0\n2026-01/1.png,,a,\n")
    (tables / "2.csv").write_text(HEADER + "2026-01/1.png,test,test,client-1\ngone.png,,,\n")
    (tables / "to-label.csv").write_text(HEADER)
    (tables / "predictions.csv").write_text("file,label,confidence\n2026-02/0.png,test,1\n")
    (tables / "~$1.xlsx").write_text("a lock")
    assert before < state_of(str(root), str(tables))
    expected = {"2026-01/0.png": "train", "2026-01/1.png": "test"}
    assert labels_in(root, tables) == labels_in(root, tables, of_one_client=True) == expected
    (tables / "3.csv").write_text(HEADER + "2026-01/0.png,test,,\n")
    with pytest.raises(InputError, match=r"'test' here, and 'train' in 1\.csv"):
        labels_in(root, tables)


def test_a_batch_adds_to_class_folders_unless_it_shows_that_they_are_none(tmp_path, tables):
    root = write_tree(tmp_path / "photos", "apple", "pear", "unlabeled", count=1)
    (tables / "1.csv").write_text(HEADER + "unlabeled/0.png,plum,pear,\n")
    expected = {"apple/0.png": "apple", "pear/0.png": "pear", "unlabeled/0.png": "plum"}
    assert labels_in(root, tables) == expected
    (tables / "1.csv").write_text(HEADER + "apple/0.png,ripe,,\n")
    assert labels_in(root, tables) == {"apple/0.png": "ripe"}


def test_folders_that_are_the_runs_classes_stay_so_with_no_image_left_to_label(tmp_path, tables):
    root = write_tree(tmp_path / "photos", "apple", "plum", count=1)
    samples = list_folder(root, Reading(labels=str(tables), classes=("apple", "pear"))).samples
    assert [sample.label for sample in samples] == ["apple", "plum"]


def test_a_loose_image_makes_no_classes_of_a_piles_subfolders(tmp_path, tables):
    root = write_tree(tmp_path / "pile", "bridge", "tunnel", ".", count=1)
    assert labels_in(root, tables, of_one_client=True) == {}
    (tables / "1.csv").write_text(HEADER + "./0.png,tunnel,,\n")
    assert len(labels_in(root, tables, of_one_client=True)) == 3


def test_guesses_are_no_labels_even_if_nothing_else_is_left(tmp_path, tables):
    (tables / "1.csv").write_text("file,guess,client\na/0.png,rust,client-0\n")
    with pytest.raises(InputError, match="guesses, and no labels"):
        labels_in(write_tree(tmp_path / "pile", "a"), tables)


def test_a_deleted_images_label_is_left_out_and_goes_to_no_namesake(tmp_path, tables):
    root = write_tree(tmp_path / "pile", "may", count=2)
    (tables / "1.csv").write_text(HEADER + "0.png,rust,,\napril/1.png,rust,,\n")
    with pytest.raises(InputError, match="names no image"):
        labels_in(root, tables)
    (tables / "2.csv").write_text(HEADER + "may/1.png,moss,,\n")
    assert labels_in(root, tables) == {"may/1.png": "moss"}
    assert (
        "2 label(s) whose image has gone" in list_folder(root, Reading(labels=str(tables))).notes[0]
    )


def test_a_site_that_spelt_a_class_its_own_way_takes_part_and_is_told(tmp_path, tables):
    root = write_tree(tmp_path / "pile", "a")
    (tables / "1.csv").write_text(HEADER + "a/0.png,Deep Crack,,\na/1.png,moss,,\n")
    share = load_share(root, Reading(labels=str(tables), classes=("rust", "deep_crack")), 0)
    assert (share.train.labels[0], list(share.other_classes)) == (1, ["moss"])
    assert "read 'Deep Crack' as 'deep_crack'" in share.notes[0]


def test_no_proposed_image_is_drawn_for_the_test(tmp_path, tables):
    root = write_tree(tmp_path / "pile", "old", "new", count=20)
    for name, header, ending in (("old", "file,label\n", ""), ("new", HEADER, ",,")):
        rows = [f"{name}/{k}.png,{'ab'[k % 2]}{ending}\n" for k in range(20)]
        (tables / f"{name}.csv").write_text(header + "".join(rows))
    data = load_user_data(root, Reading(labels=str(tables), fraction_test=0.5))
    assert {path.parent.name for path in data.test.paths} == {"old"}


def test_options_for_an_older_table_leave_a_batch_alone(tmp_path, tables):
    root = write_tree(tmp_path / "pile", "a")
    (tables / "old.csv").write_bytes("Datei,Art,Los,site\n0.png,ёж,7,north\n".encode("cp1251"))
    (tables / "new.csv").write_text(HEADER + "a/1.png,Föhre,,client-0\n", encoding="utf-8-sig")
    options = "file=Datei,label=Art,group=Los,encoding=cp1251,only=north"
    assert labels_in(root, f"{tables},{options}") == {"a/0.png": "ёж", "a/1.png": "Föhre"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a/0.png,unsure,,,\n", "looks like an unsure label"),  # typed in a spreadsheet
        ("a/0.png,Rust,,,yes\na/1.png,rust,,,yes\n", "another spelling"),
    ],
)
def test_doubtful_cells_are_still_refused(tmp_path, tables, rows, cause):
    (tables / "1.csv").write_text("file,label,guess,client,verbatim\n" + rows)
    with pytest.raises(InputError, match=cause):
        labels_in(write_tree(tmp_path / "pile", "a"), tables)
