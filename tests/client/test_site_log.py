import logging
from pathlib import Path

from fedflower.client import site_log


def test_a_methods_warning_comes_once_and_on_one_line(capsys):
    site_log.begin()
    for _ in range(2):
        logging.getLogger("fedflower.methods.x").warning("two faults:\n  red\x1b\n  dark")
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(r"Warning: two faults: red\x1b dark")


def test_many_disagreements_are_counted_by_their_classes(capsys):
    site_log.begin()
    site_log.disagreed([(Path("a.png"), "rust", "moss")] * 12 + [(Path("b.png"), "moss", "rust")])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 11
    assert lines[-1].endswith("In all, it sees 12 rust as moss, 1 moss as rust")
