"""Labels in a table."""

import csv
import random
import re
import shutil

import pytest

from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.data.dataset import UNLABELLED
from fedflower.data.files.folders import list_folder
from fedflower.data.files.reading import Reading, Sample
from fedflower.experiment.allocation import allocate
from tests.data.files.test_table_file import write_workbook
from tests.data.samples import write_tree


@pytest.fixture
def read(tmp_path):
    """Return a function from a table's text to the labels that it gives, by relative path."""
    root = write_tree(tmp_path / "d", "north/may", "south/may", count=2)
    (root / "north/may/1.png").rename(root / "north/may/Café.PNG")
    (root / "south/may/1.png").rename(root / "south/may/0042.png")

    def labels(text, options="", field="label", **more):
        (tmp_path / "l.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        samples = list_folder(root, Reading(labels=f"{tmp_path}/l.csv{options}", **more)).samples
        assert len(samples) == 4
        found = {s.path.relative_to(root).as_posix(): getattr(s, field) for s in samples}
        return {path: value for path, value in found.items() if value}

    return labels


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nnorth/may/Café.PNG,oak\nsouth/may/0042.png,elm\n",
        "\ufeffFile Name;CLASS\r\nnorth\\may\\Café.PNG;oak\r\n;\r\n\r\n.\\south\\may\\0042.png;elm",
        "Trees, May\t\n\nimage_id\tSpecies\rCafé\toak\r42\telm\r",
        "sep=;\n;image;label;notes\n0; café.png ;oak;a, b\n1;0042.png;elm\n2;north/may/0.png;N/A",
        'id,image,choice\n1,"C:\\Users\\ann\\d\\north\\may\\Cafe\u0301.PNG",oak\n2,/d/south/may/0042.png,elm',
        "filename, oak, elm\nCafé.PNG, 1, 0\n0042.png, 0.0, 1.0\nnorth/may/0.png, ,",
        "id,Bild,label\n0,Café.PNG,oak\n1,0042.png,elm",
        "image,choice\n/data/upload/1/ab12cd30-Caf%C3%A9.PNG,oak\n/data/local-files/?d=0042.png,elm",
        "file,label\n/mnt/trees/north/may/Café.PNG,oak\n/mnt/trees/south/may/0042.png,elm",
        "photo,oak,elm\nCafé,x,\n0042,,TRUE",
        ",label\nCafé.PNG,oak\n0042.png,elm",
        "id,label\nCafé,['oak']\n42.0,\u200belm\xa0\nnorth/may/0,[]",
        "name,path,label\nCafé.PNG,north/may/Café.PNG,oak\n0042.png,south/may/0042.png,elm",
        "filename,path,label\nCafé.PNG,north/may/Café.PNG,oak\n0042.png,south/may/0042.png,elm",
        "url,label\ns3://bucket/d/north/may/Caf%C3%A9.PNG,oak\nfile:///d/south/may/0042.png,elm",
        "file,mask,label,label_score\nCafé.PNG,0.png,oak,0.93\n0042.png,0.png,elm,0.5001",
        "filepath,tags,ground_truth.label\nCafé.PNG,train,oak\n0042.png,test,elm",
        "file,label,guess,client\nCafé.PNG,oak,elm,\n0042.png,elm,elm,\nnorth/may/0,,oak,",
        "path,class,confidence,oak,class b\nCafé,oak,0.90,0.90,0.10\n42,elm,0.60,0.60,0.40",
        "file,label\nCafé,oak\n42,elm".encode("cp1252"),
        "file\tlabel\r\nCafé\toak\r\n42\telm".encode("utf-16"),
        "path,Baumart\nCafé,oak\npath,Baumart\n0042,elm\n0042,elm\nCafé,",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == {"north/may/Café.PNG": "oak", "south/may/0042.png": "elm"}


def test_options_name_the_columns_the_folder_and_the_encoding(read):
    text = "Datei;Art;Prüfer\n0.png;Föhre;ann".encode("cp1252")
    options = ",file=datei,label=Art,folder=south/may,encoding=cp1252"
    assert read(text, options) == {"south/may/0.png": "Föhre"}
    assert read("file,a,b,age\n42,0,1,7", ",label=a/b") == {"south/may/0042.png": "b"}


def test_marks_for_no_label_are_known_or_can_be_listed(read):
    text = "file,label\nCafé,n/k\n42,oak\nnorth/may/0,not labelled\nsouth/may/0,Skip"
    assert read(text, ",unlabeled=not labelled/Skip") == {"south/may/0042.png": "oak"}


def test_numbers_are_labels_as_pandas_writes_them(read):
    assert [*read("file,label\nCafé,1.0\n42,0.0\nnorth/may/0,-1").values()] == ["1", "0"]
    assert [*read("file,label\nCafé,1\n42,-1").values()] == ["1", "-1"]
    assert [*read("file,label\nCafé,1.200000e+01\n42,\u22121").values()] == ["12"]
    assert [*read("file,label\nCafé,+\n42,-\nnorth/may/0,Na").values()] == ["Na", "+", "-"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Title\n\nfile,label\nCafé,oak\nlost.jpg,elm", "row 5: 'lost.jpg' names no image"),
        ("file,label\nsouth/may/Café.PNG,oak", "row 2: .* names no image"),
        ("file,label\nd/north/may/0.png,a\nother/south/may/0.png,b", "row 3: .* names no image"),
        ('file,label,note\n42,oak,"big\nCafé,elm,', "from row 2 on"),
        ('file,choice\n42,"{""choices"": [""a"", ""b""]}"', r"'a\|b' looks like several"),
        ("file,label\n,oak", "row 2: '' names no image"),
        ("file,label\n0.png,oak", "row 2: '0.png' could be north/may/0.png or south/may/0.png"),
        (
            "file,label\n42,oak\n0042.png,elm",
            "row 3: 0042.png has 'elm' here, and 'oak' in .*row 2",
        ),
        ("file,oak,elm\n42,1,1", "row 2: .* several labels"),
        ("file,label\nCafé,oak\n42,oak|elm", "row 3: .* several labels"),
        ("file,a,b\n42,1,0\nCafé,0,1\nnorth/may/0,2,0", "row 4: the column 'a' has '2'"),
        ("file,label\n42,oak,old", "row 2: it has more cells"),
        ("file,label,split\n42,oak,later", "row 2: 'later' is no split"),
        ("file,label,label\n42,oak,elm", "hold the labels"),
        ("Café.PNG,oak\n42,elm", "no row is a header"),
        ("file,label\n", "no row below its header"),
        ("", "is empty"),
        (b"file,label\n42,\x81\x8d", "cannot be read as text"),
    ],
)
def test_what_is_unclear_is_refused_by_row(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_a_client_column_settles_names_and_claims_the_unlisted_images_beside_them(read):
    text = "site,file,label\nnorth,0.png,oak\nsouth,0.png,elm"
    assert read(text) == {"north/may/0.png": "oak", "south/may/0.png": "elm"}
    assert [*read(text, field="owner").values()] == ["north", "north", "south", "south"]
    assert read(text, ",only=south") == {"south/may/0.png": "elm"}
    assert read("file,label\n42,a", field="owner") == {}
    assert len(read("file,label\n42,a", field="owner", layout="clients")) == 4


def test_a_run_gets_its_clients_and_splits_from_the_table(tmp_path):
    write_tree(tmp_path / "d", "all", count=12)
    splits = ["train", "Train", "", "train", "val", "val", "TEST", "test"]
    rows = [f"{k},{'ab'[k % 2]},{'xy'[k // 2 % 2]},{split}" for k, split in enumerate(splits)]
    (tmp_path / "a+b, c.csv").write_text("\n".join(["id,label,client,split", *rows]))
    given = {"dataset": "d", "labels": "a+b, c.csv", "early-stop": 2}
    settings, dataset, partition = allocate(resolve(given))
    assert (settings.clients, dataset.client_names, len(dataset.test)) == (2, ("x", "y"), 2)
    assert (partition.validation.tolist(), partition.labelled.tolist()) == ([4, 5], [0, 1, 2, 3])
    assert (dataset.train.labels == UNLABELLED).sum() == 4
    assert "4 image(s) such as" in dataset.notes[0]


def test_a_lone_test_folder_or_a_second_table_is_the_test_split(tmp_path, read):
    root = write_tree(tmp_path / "e", "north", "test", "unlabeled", count=1)
    (tmp_path / "train.csv").write_text("file,label\nnorth/0,a\ntest/0,b")
    samples = list_folder(root, Reading(labels=f"{tmp_path}/train.csv", layout="clients")).samples
    assert [each[1:4] for each in samples] == [
        ("train", "a", "north"),
        ("test", "b", None),
        ("train", None, None),
    ]
    (tmp_path / "train.csv").write_text("file,label\n42,a")
    (tmp_path / "test.csv").write_text("file,label\nCafé,a")
    both = Reading(labels=f"{tmp_path}/train.csv+{tmp_path}/test.csv")
    assert [each.split for each in list_folder(tmp_path / "d", both).samples].count("test") == 1


@pytest.mark.parametrize(
    ("text", "option", "label"),
    [
        ("file,label,class\n42,oak,1", "label=class", "1"),
        ("file,category,label\n42,tree,oak", "label=label", "oak"),
        ("file,label,label_corrected\n42,oak,elm", "label=label_corrected", "elm"),
        ("file,label,label.1\n42,oak,elm", "label=label.1", "elm"),
        ("file,diagnosis,target\n42,nevus,0", "label=target", "0"),
        ("file,predicted_label,actual\n42,oak,elm", "label=actual", "elm"),
        ("filepath,tags,ground_truth.label\n42,seen,oak", "label=ground_truth.label", "oak"),
        ("filepath,tags,tree\n42,seen,oak", "label=tree", "oak"),
        ("image_name,tags\n42,red oak", "label=tags", "red oak"),
        ("file,tree,height\n42,oak,12", "label=tree", "oak"),
        ("image_id,mask,label\n42,0.png,oak", "file=image_id", "oak"),
        ("image_id,mask,label\n0042,masks/0042.png,oak", "file=image_id", "oak"),
        ("file,Art,notes\n42,oak,\nCafé,,\nnorth/may/0,,", "label=Art", "oak"),
        ("old,new,label\na.png,0042.png,oak", "file=new", "oak"),
        ("file,label,client,site\n42,oak,acme,south", "client=site", "oak"),
        ("file,oak,elm,age\n42,1,0,7", "label=oak/elm", "oak"),
        ("file,label,fold\n42,oak,3", "split=none", "oak"),
        ("file,label,Usage\n42,oak,Training\nCafé,,PublicTest", "split=none", "oak"),
        ("file,Defect,Category\n42,crack,pipe\nCafé,,weld", "label=Defect", "crack"),
        ("file,target,Art\n42,pipe,oak\nCafé,weld,", "label=Art", "oak"),
        ("file,oak,elm\n42,1,0\nCafé,0,0", "unlabeled=0", "oak"),
        ("file,label\n42,None", "verbatim=yes", "None"),
    ],
)
def test_two_readings_are_refused_with_the_option_that_settles_it(read, text, option, label):
    with pytest.raises(InputError, match=re.escape(option)):
        read(text)
    assert read(text, f",{option}") == {"south/may/0042.png": label}


@pytest.mark.parametrize(
    "cell",
    [
        *("oak|elm", "ash;fir", "oak, ash", "oak elm", "oak/elm", "oak or elm", "ash\nfir", "16 0"),
        *("['oak', 'elm']", '[{"x": 1, "rectanglelabels": ["oak"]}]', '{"taxonomy": [["oak"]]}'),
        *(
            "tensor(3)",
            "np.int64(3)",
            "b'oak'",
            "<Classification: oak>",
            "(blank)",
            "[" * 190 + "]",
        ),
        *("#REF!", "#VALUE!", "=VLOOKUP(A2)", "02-Jan", "2026-01-02 00:00:00", "1.2E+11", "0.83"),
        *("unsure", "not labelled", "Skip", "To be reviewed", "no label", "(1, 2)"),
        *("None", "TBD", "--", "???", "oak?", "Oak", "oak.", "FÃ¶hre", "ëèñà", "o\x00k"),
    ],
)
def test_a_cell_that_is_not_one_plain_name_is_no_class(read, cell):
    quoted = cell.replace('"', '""')
    with pytest.raises(InputError, match=r"row \d: .* looks like"):
        read(f'file,label\nCafé,oak\n42,elm\nnorth/may/0,"{quoted}"')


@pytest.mark.parametrize(
    "name",
    [
        *("red oak", "tench, Tinca tinca", "Crack (deep)", "A+", "1-Cat", "0.5", "<5 mm", "none"),
        *("m²", "(a) crack (deep)", "[B] rust [light]", "unknown", "no crack", "skip weld"),
    ],
)
def test_other_names_are_classes(read, name):
    assert read(f'file,label\nCafé,oak\n42,"{name}"')["south/may/0042.png"] == name


def test_names_that_look_alike_are_one_class_and_our_own_tables_read_back(read):
    assert set(read("file,label\nCafé,red fox\n42,red\xa0 fox").values()) == {"red fox"}
    assert [*read("file,label\nCafé,'+\n42,'=big").values()] == ["+", "=big"]
    with pytest.raises(InputError, match="'north' looks like another spelling of 'North'"):
        read("file,label,site\nCafé,a,north\n42,b,North")


def test_minus_one_beside_one_and_empty_cells_is_refused(read):
    text = "file,label\nCafé,1.0\n42,-1.0\nnorth/may/0,"
    with pytest.raises(InputError, match="1, -1 and empty"):
        read(text)
    assert [*read(text, ",verbatim=yes").values()] == ["1", "-1"]
    assert [*read(text, ",unlabeled=-1").values()] == ["1"]


def test_a_models_classes_settle_what_a_clients_few_rows_cannot(read):
    assert [*read("file,label\nCafé,1\n42,-1", classes=("0", "1")).values()] == ["1"]
    assert [*read("file,label\n42,-1", classes=("-1", "1")).values()] == ["-1"]
    assert [*read("file,label\n42,None", classes=("None", "Rust")).values()] == ["None"]


@pytest.mark.parametrize(
    ("header", "train", "test", "option"),
    [
        ("data set", "train", "test", ""),
        ("category", "Training", "test_set", ""),
        ("is_valid", "False", "True", ",split=is_valid"),
        ("is_training_image", "1", "0", ",split=is_training_image"),
        ("usage", "", "test", ",split=usage"),
        ("Purpose", "training", "evaluation", ""),
        ("Use", "train", "Hold-out", ""),
        ("Use", "", "holdout", ",split=Use"),
        ("held out", "no", "yes", ",split=held out"),
        ("In test set", "", "x", ",split=In test set"),
    ],
)
def test_a_split_column_is_used_or_asked_about(read, header, train, test, option):
    text = f"file,label,{header}\nCafé,oak,{train}\n42,oak,{test}"
    if option:
        with pytest.raises(InputError, match=f"{option[1:]} or split=none"):
            read(text)
    splits = read(text, option, "split")
    assert [path for path, split in splits.items() if split != "train"] == ["south/may/0042.png"]


def listing_of(tmp_path, rows, options="", **more):
    (tmp_path / "l.csv").write_text("\n".join(rows))
    return list_folder(tmp_path / "d", Reading(labels=f"{tmp_path}/l.csv{options}", **more))


def test_unlabelled_images_of_the_test_split_are_not_trained_on(tmp_path):
    write_tree(tmp_path / "d", "a", count=3)
    rows = ["file,label,split", "0,oak,train", "1,,test"]
    assert [each.split for each in listing_of(tmp_path, rows).samples] == ["train"] * 3
    samples = listing_of(tmp_path, [*rows, "2,oak,test"]).samples
    assert [(each.path.stem, each.split) for each in samples] == [("0", "train"), ("2", "test")]


@pytest.mark.parametrize("header", ["lesion_id", "Patient", "StudyInstanceUID", "treeId", "Baum"])
def test_a_column_that_looks_like_a_group_is_asked_about(tmp_path, header):
    write_tree(tmp_path / "d", "a", count=24)
    rows = [f"file,label,{header}", *(f"{k},{'ab'[k // 2 % 2]},G{k // 2}" for k in range(24))]
    with pytest.raises(InputError, match=f"group={header} or group=none"):
        listing_of(tmp_path, rows)
    groups = [each.group for each in listing_of(tmp_path, rows, f",group={header}").samples]
    assert groups == [f"g{k // 2}" for k in range(24)]
    assert {each.group for each in listing_of(tmp_path, rows, ",group=none").samples} == {None}
    with pytest.raises(InputError, match="is empty"):
        listing_of(tmp_path, [rows[0], "0,a,", "1,b,NA"], f",group={header}")


def test_a_runs_test_split_takes_whole_groups(tmp_path):
    write_tree(tmp_path / "d", "a", count=80)
    rows = [f"{k},{'ab'[k // 4 % 2]},L{k // 4}" for k in range(80)]
    (tmp_path / "l.csv").write_text("\n".join(["file,dx,lesion_id", *rows]))
    _, dataset, _ = allocate(resolve({"dataset": "d", "labels": "l.csv,group=lesion_id"}))
    train, test = (set(split.keys[:, 2]) for split in (dataset.train, dataset.test))
    assert test
    assert train.isdisjoint(test)
    assert (len(dataset.train), len(dataset.test)) == (4 * len(train), 4 * len(test))
    assert len(train) + len(test) == 20


def test_other_columns_are_no_groups(tmp_path):
    write_tree(tmp_path / "d", "a", count=24)
    rows = [f"{k},{'ab'[k % 2]},{k},7,{k // 2},{k % 2}" for k in range(24)]
    listing = listing_of(tmp_path, ["file,label,patient_id,project_id,age,code", *rows])
    assert [each.label for each in listing.samples] == ["a", "b"] * 12


def test_free_text_is_no_column_of_classes(tmp_path):
    write_tree(tmp_path / "d", "a", count=24)
    with pytest.raises(InputError, match="24 rows have 24 different labels"):
        listing_of(tmp_path, ["file,caption", *(f"{k},tree no {k}" for k in range(24))])


@pytest.mark.parametrize("header", ["RelativePath", "folder", "Directory", "path"])
def test_a_column_of_folders_completes_the_names(read, header):
    text = f"File,{header},Species\n0.png,north\\may,oak\n0.png,south/may/,elm"
    assert read(text) == {"north/may/0.png": "oak", "south/may/0.png": "elm"}
    with pytest.raises(InputError, match=r"row 4: .* names no image"):
        read(f"{text}\n0042.png,north/may,ash")


def test_uploads_to_label_studio_are_found_by_their_first_or_their_stored_name(tmp_path):
    root = write_tree(tmp_path / "d", "a", count=3)
    (root / "a/0.png").rename(root / "a/trail cam (3).png")
    (root / "a/1.png").rename(root / "a/0a1b2c3e-b.png")
    rows = ["image,choice", "/data/upload/3/0a1b2c3d-trail_cam_3.png,fox"]
    rows.append("/data/upload/3/0a1b2c3e-b.png,deer")
    found = {each.path.name: each.label for each in listing_of(tmp_path, rows).samples}
    assert found == {"trail cam (3).png": "fox", "0a1b2c3e-b.png": "deer", "2.png": None}
    (root / "a/2.png").rename(root / "a/trail cam 3.png")
    with pytest.raises(InputError, match="could be"):
        listing_of(tmp_path, rows)


def test_one_of_two_files_with_the_same_bytes_will_do(tmp_path):
    root = write_tree(tmp_path / "d", "part_1", count=2)
    shutil.copytree(root / "part_1", root / "part_1 again")
    samples = listing_of(tmp_path, ["image_id,dx", "0,nv", "1,mel"]).samples
    assert [(s.path.parent.name, s.label) for s in samples] == [("part_1", "nv"), ("part_1", "mel")]


def test_a_path_may_lead_up_from_the_tables_folder(tmp_path):
    root = write_tree(tmp_path / "d", "a", "b", count=1)
    (root / "a/l.csv").write_text("file,label\n../b/0.png,elm\n0.png,oak")
    samples = list_folder(root, Reading(labels=f"{root}/a/l.csv")).samples
    assert [each.label for each in samples] == ["oak", "elm"]


@pytest.mark.parametrize("seed", range(12))
def test_the_result_does_not_depend_on_how_a_table_is_saved(tmp_path, seed):
    draw, root = random.Random(seed), write_tree(tmp_path / "d", "nord", "süd", count=10)
    classes = draw.choice([["chêne", "Föhre", "oak, red"], ["0", "1", "2"], ["maçã", "pêra"]])
    wanted = [
        Sample(path, draw.choice(["train", "test"]), draw.choice(classes), path.parent.name, group)
        for path in sorted(root.glob("*/*"))
        for group in [f"g{draw.randrange(8)}"]
    ]
    columns = {
        draw.choice(["file", "Bild"]): [f"{s.owner}/{s.path.name}" for s in wanted],
        draw.choice(["label", "Species"]): [s.label for s in wanted],
        draw.choice(["split", "usage"]): [s.split for s in wanted],
        "site": [s.owner for s in wanted],
        "tree": [s.group for s in wanted],
        "id": range(20),
        "notes": [draw.choice(["", 'a "b"; c,\td', "two\nlines"]) for _ in wanted],
    }
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252", None):
        header, order = draw.sample(list(columns), len(columns)), draw.sample(range(20), 20)
        rows = [header, *([columns[name][k] for name in header] for k in order)]
        if encoding:
            with (path := tmp_path / "l.csv").open("w", newline="", encoding=encoding) as file:
                csv.writer(file, delimiter=draw.choice(",;\t|")).writerows(rows)
        else:
            path = write_workbook(tmp_path / "l.xlsx", Sheet1=rows)
        assert list_folder(root, Reading(labels=f"{path},group=tree")).samples == wanted


def table_with(tmp_path, header, cell, label=lambda k: "abc"[k // 24]):
    write_tree(tmp_path / "d", "a", count=72)
    return [f"file,{header}", *(f"{k},{label(k)},{cell(k)}" for k in range(72))]


def offered(tmp_path, rows, options=""):
    """Return the options that an error shows, each of which must then be accepted."""
    with pytest.raises(InputError) as raised:
        listing_of(tmp_path, rows, options)
    answers = re.search(" Add (.*), as in", str(raised.value))[1].split(" or ")
    for answer in answers:
        assert any(each.label for each in listing_of(tmp_path, rows, f"{options},{answer}").samples)
    return answers


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_few_mixed_groups_do_not_hide_a_group(tmp_path, size):
    rows = table_with(
        tmp_path, "label,Weld", lambda k: k // size, lambda k: "abc"[k // 24 - (k in (0, 30))]
    )
    assert offered(tmp_path, rows) == ["group=Weld", "group=none"]


@pytest.mark.parametrize(
    "header", ["Weld No.", "WeldNo", "pipe_nr", "Asset number", "Job ref", "Pump serial", "Weld #"]
)
def test_a_numbering_is_asked_about_whatever_its_labels(tmp_path, header):
    rows = table_with(tmp_path, f"label,{header}", lambda k: k % 9)
    assert offered(tmp_path, rows) == [f"group={header}", "group=none"]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("class_id", lambda k: k // 24),
        ("class_id", lambda k: k // 24 + (k == 0)),
        ("family_id", lambda k: k // 48),
        ("Repair yes/no", lambda k: ["yes", "no"][k % 2]),
        ("notes", lambda k: "pressure test" * (k == 3)),
        ("status", lambda k: ["valid", "invalid"][k % 2]),
        ("status", lambda k: "valid"),
        ("Test result", lambda k: ["yes", "no"][k % 2]),
        ("vehicle", lambda k: ["train", "tram"][k % 2]),
        ("Corrective action", lambda k: "weld" * (k % 2)),
        ("label_date", lambda k: f"2026-05-0{k % 9 + 1}"),
        ("Classified by", lambda k: ["ann", "bo"][k % 2]),
    ],
)
def test_a_column_that_is_no_group_split_or_label_is_ignored(tmp_path, header, cell):
    rows = table_with(tmp_path, f"label,{header}", cell)
    samples = listing_of(tmp_path, rows, ",label=label" * (header == "class_id")).samples
    assert [each[1:5] for each in samples] == [
        ("train", "abc"[k // 24], None, None) for k in range(72)
    ]


@pytest.mark.parametrize(
    ("header", "cells", "answers"),
    [
        ("label,fold", "012", ["split=none"]),
        ("label,Usage", ["Training", "PublicTest"], ["split=none"]),
        ("label,Usage", ["test"], ["split=none"]),
        ("label,Usage", ["test", "other"], ["split=none"]),
        ("label,Usage", ["train", ""], ["split=none"]),
        ("label,Usage", ["val", ""], ["split=Usage", "split=none"]),
        ("label,set,split", ["1,train", "2,test"], ["split=split", "split=none"]),
        ("Art,weight,notes", ["0.25,"], ["label=Art"]),
        ("label,class=new", "xy", ["label=label", "label=classnew"]),
        ("label,label,class", ["x,y"], ["label=class"]),
    ],
)
def test_only_options_that_work_are_offered(tmp_path, header, cells, answers):
    rows = table_with(tmp_path, header, lambda k: cells[k % len(cells)])
    assert offered(tmp_path, rows) == answers


def test_a_weak_header_wins_where_no_other_column_could_hold_classes(tmp_path):
    rows = table_with(
        tmp_path, "category,size,taken,by", lambda k: f"0.{k:02},2026-05-0{k % 2 + 1},ann"
    )
    assert {each.label for each in listing_of(tmp_path, rows).samples} == set("abc")


@pytest.mark.parametrize("name", ["evaluation", "holdout"])
def test_a_held_out_folder_beside_a_table_is_not_trained_on(tmp_path, name):
    write_tree(tmp_path / "d", name, "training", count=1)
    samples = listing_of(tmp_path, ["file,label", f"{name}/0,a", "training/0,a"]).samples
    assert [each.split for each in samples] == ["test", "train"]
