import os

import pytest

from pipelens.timeline.files import atomic_write


def test_the_file_appears_only_on_success_with_normal_permissions(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "plot.png") as temporary:
        assert (temporary.parent, temporary.suffix) == (tmp_path, ".png")
        temporary.write_text("new")
        assert not (tmp_path / "plot.png").exists()
    assert (tmp_path / "plot.png").read_text() == "new"
    assert (tmp_path / "plot.png").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_an_interrupt_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_link_is_written_through_and_permissions_stay(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with atomic_write(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["missing/a.json", "folder", "pipe"])
def test_errors_name_the_users_path(tmp_path, name):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=name), atomic_write(tmp_path / name):
        pass
