"""``--out`` replaces only what fedflower wrote and nobody has changed."""

from pathlib import Path

import pytest

from fedflower import InputError
from fedflower.cli.main import main
from fedflower.cli.outputs import output_path, write_output

TABLE = b"path,class,confidence\r\na.png,fox,0.9\r\nb.png,deer,0.8\r\n"


def write(name, content=TABLE):
    write_output(output_path(name, ".csv", ".onnx"), content)


def test_an_untouched_output_or_an_empty_file_is_replaced():
    Path("empty.csv").touch()
    for name in ("new/p.csv", "empty.csv"):
        write(name)
        write(name, b"newer")
        assert Path(name).read_bytes() == b"newer"


@pytest.mark.parametrize(
    "edited",
    [
        TABLE.replace(b"fox", b"elk"),
        TABLE[:38],
        TABLE + b"c.png,fox,\r\n",
        TABLE.replace(b",", b";"),
    ],
    ids=["corrected", "row deleted", "row added", "saved by Excel"],
)
def test_an_edited_output_is_kept_even_if_it_is_saved_while_the_command_works(edited):
    write("p.csv")
    target = output_path("p.csv", ".csv")
    target.write_bytes(edited)
    with pytest.raises(InputError, match="may hold your own work"):
        write_output(target, TABLE)
    assert target.read_bytes() == edited


@pytest.mark.parametrize(
    "command", [["predict", "run", "a.png", "--out", "x.csv"], ["export", "run", "--out", "x.onnx"]]
)
@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_file_stops_a_command_before_any_work(command, is_link, capsys):
    out = Path(command[-1])
    if is_link:
        out.symlink_to("mine")
    out.write_bytes(TABLE)
    with pytest.raises(SystemExit):
        main(command)
    assert "may hold your own work" in capsys.readouterr().err
    assert out.read_bytes() == TABLE
