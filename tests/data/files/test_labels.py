"""Labels in a CSV."""

import pytest

from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.data.dataset import UNLABELLED
from fedflower.data.files.folders import list_folder
from fedflower.data.files.reading import Reading
from fedflower.experiment.allocation import allocate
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
        "filename, oak, elm\nCafé.PNG, 1, 0\n0042.png, 0.0, 1.0\nnorth/may/0.png, 0, 0",
        "id,Bild,label\n0,Café.PNG,oak\n1,0042.png,elm",
        "image,choice\n/data/upload/1/ab12cd30-Caf%C3%A9.PNG,oak\n/data/local-files/?d=0042.png,elm",
        "file,label\n/mnt/trees/north/may/Café.PNG,oak\n/mnt/trees/south/may/0042.png,elm",
        "photo,oak,elm\nCafé,x,\n0042,,TRUE",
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


def test_numbers_are_labels_as_pandas_writes_them(read):
    assert [*read("file,label\nCafé,1.0\n42,0.0\nnorth/may/0,-1").values()] == ["1", "0"]
    assert [*read("file,label\nCafé,1\n42,-1").values()] == ["1", "-1"]
    assert [*read("file,label\nCafé,+\n42,-\nnorth/may/0,Na").values()] == ["Na", "+", "-"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Title\n\nfile,label\nCafé,oak\nlost.jpg,elm", "row 5: 'lost.jpg' names no image"),
        ("file,label\nsouth/may/Café.PNG,oak", "row 2: .* names no image"),
        ("file,label\nd/north/may/0.png,a\nother/south/may/0.png,b", "row 3: .* names no image"),
        ('file,label,note\n42,oak,"big\nCafé,elm,', "from row 2 on"),
        ('file,choice\n42,"{""choices"": [""a"", ""b""]}"', "has the labels a and b"),
        ("file,label\n,oak", "row 2: '' names no image"),
        ("file,label\n0.png,oak", "row 2: '0.png' could be north/may/0.png or south/may/0.png"),
        (
            "file,label\n42,oak\n0042.png,elm",
            "row 3: 0042.png has 'elm' here, and 'oak' in .*row 2",
        ),
        ("file,oak,elm\n42,1,1", "row 2: 42 has the labels oak and elm"),
        ("file,label\nCafé,oak\n42,oak|elm", "row 3: 42 has the labels oak and elm"),
        ("file,a,b\n42,1,0\nCafé,0,1\nnorth/may/0,2,0", "row 4: the column 'a' has '2'"),
        ("file,label\n42,oak,old", "row 2: it has more cells"),
        ("file,label,split\n42,oak,later", "row 2: 'later' is no split"),
        ("file,label,class\n42,oak,1", "'label' and 'class' could each hold the label"),
        ("file,tree,height\n42,oak,12", "which of its columns"),
        ("Café.PNG,oak\n42,elm", "no row is a header"),
        ("file,label\n", "no row below its header"),
        ("", "is empty"),
        ("file,label\nCafé,oak".encode("cp1252"), "line 2 is not UTF-8"),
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
    assert [each[1:] for each in samples] == [
        ("train", "a", "north"),
        ("test", "b", None),
        ("train", None, None),
    ]
    (tmp_path / "train.csv").write_text("file,label\n42,a")
    (tmp_path / "test.csv").write_text("file,label\nCafé,a")
    both = Reading(labels=f"{tmp_path}/train.csv+{tmp_path}/test.csv")
    assert [each.split for each in list_folder(tmp_path / "d", both).samples].count("test") == 1
