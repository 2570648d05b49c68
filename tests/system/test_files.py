import pytest

from allocator_core.system.files import replacing


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    file = tmp_path / "file"
    file.touch()
    file.chmod(mode)
    with replacing(file, even_read_only=True) as draft:
        draft.write_text("new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", mode)
    assert list(tmp_path.iterdir()) == [file]


def test_an_error_names_the_users_file_alone(tmp_path):
    file = tmp_path / "absent" / "file"
    with pytest.raises(FileNotFoundError) as caught, replacing(file):
        pass
    assert str(caught.value).endswith(f": {str(file)!r}")
