"""A file is written whole or not at all."""

import errno
import os
import stat

import pytest

from bilevel.files import as_cell, atomic_open, atomic_write
from tests.disk import full_after


@pytest.mark.parametrize("earlier", [{}, {"report.txt": "earlier"}])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, earlier):
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(OSError, match=r"Nothing was saved.*report\.txt") as caught, full_after(1000):
        atomic_write(tmp_path / "report.txt", "x" * 2000)
    assert caught.value.errno == errno.EFBIG
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_an_interrupt_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_open(tmp_path / "new") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(FileExistsError), atomic_open(tmp_path / "new", overwrite=False):
        (tmp_path / "new").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_a_private_file_behind_a_link_stays_private_and_linked(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    atomic_write(link, "é\r\n")
    assert link.is_symlink() and real.read_bytes() == "é\r\n".encode()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        atomic_write(pipe, "through")
        assert reader.read() == "through" and pipe.is_fifo()


def test_only_formulas_are_quoted():
    formulas, others = ["=1+1", " @SUM(A1)", "-1+cmd", "+x", "\tx"], ["a=b", "-1", "+2.5", -1.0, None]
    assert [as_cell(cell) for cell in formulas + others] == [f"'{cell}" for cell in formulas] + others
