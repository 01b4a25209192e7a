import contextlib
import errno
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedflower.core import files
from fedflower.errors import InputError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextlib.contextmanager
def room_for(size):
    """Make writes past ``size`` bytes of a file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_what_is_written_is_private(tmp_path):
    tmp_path.chmod(0o755)
    files.make_folder(tmp_path / "a/b")
    files.replace(tmp_path / "a/b/whole", b"1")
    files.append(tmp_path / "a/b/lines", b"1")
    with files.building(tmp_path / "a/built"), files.locked(tmp_path / "a"):
        pass
    modes = {path.name: mode(path) for path in tmp_path.rglob("*") if path.name != files.LOCK}
    assert modes == {"a": 0o700, "b": 0o700, "built": 0o700, "whole": 0o600, "lines": 0o600}
    assert mode(tmp_path) == 0o755


@pytest.mark.parametrize("write", [files.replace, files.append])
def test_a_full_disk_spoils_nothing_and_leaves_nothing(tmp_path, write):
    folder = tmp_path / "folder"
    files.make_folder(folder)
    write(folder / "file", b"old")
    with pytest.raises(OSError, match="folder/file") as raised, room_for(1000):
        write(folder / "file", bytes(2000))
    assert raised.value.errno == errno.EFBIG
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"file": b"old"}


def test_a_folder_is_built_whole_or_not_at_all(tmp_path):
    target = tmp_path / "above/built"
    with (
        pytest.raises(OSError, match="above/built"),
        room_for(1000),
        files.building(target) as aside,
    ):
        files.replace(aside / "file", bytes(2000))
    assert list(target.parent.iterdir()) == []
    with files.building(target) as aside:
        files.replace(aside / "file", b"1")
    assert (target / "file").read_bytes() == b"1"


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with files.writing(tmp_path / "file") as slow:
        slow.write(b"slow")
        files.replace(tmp_path / "file", b"quick and longer")
        assert (tmp_path / "file").read_bytes() == b"quick and longer"
    assert (tmp_path / "file").read_bytes() == b"slow"


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    files.replace(tmp_path / "link", b"1")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"1"


def test_changes_under_the_lock_are_not_lost(tmp_path):
    def add_one(_):
        with files.locked(tmp_path):
            files.replace(count, b"%d" % (int(count.read_bytes()) + 1))

    files.replace(count := tmp_path / "count", b"0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(20)))
    assert count.read_bytes() == b"20"


def test_a_taken_lock_is_refused_without_waiting(tmp_path):
    with (
        files.locked(tmp_path),
        pytest.raises(InputError, match="in use by another fedflower process"),
        files.locked(tmp_path, wait=False),
    ):
        pass


def test_what_a_killed_writer_left_is_removed(tmp_path):
    folder = tmp_path / "folder"
    files.make_folder(folder / ".b.partial")
    for name in (".a.partial", ".b.partial/file", "kept.partial"):
        files.replace(folder / name, b"1")
    files.remove_partials(folder)
    assert [path.name for path in folder.iterdir()] == ["kept.partial"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("-a", "'-a"), ("a\tb", r"a\tb"), ("a", "a"), (-1, -1)],
)
def test_no_text_is_a_formula_and_numbers_stay_numbers(value, expected):
    assert files.as_text(value) == expected
