import pytest

from tokenmill.rag.names import names_of


@pytest.mark.parametrize(
    "expected",
    [
        {"/home/ann/hr/leave.pdf": "leave.pdf", "/data/bob/a.txt": "a.txt", "C:\\Users\\Cy\\b.txt": "b.txt"},
        {"hr/leave": "hr/leave", "https://example.com/a": "https://example.com/a", "/": "/"},
        {"/srv/2023/hr/a.md": "2023/hr/a.md", "/srv/2024/hr/a.md": "2024/hr/a.md", "/srv/it/a.md": "it/a.md"},
        {"/home/ann/a.md": "a.md", "/Users/bob/a.md": "a.md", "/root/old/a.md": "old/a.md"},
    ],
)
def test_a_name_has_only_the_folders_that_tell_it_apart_and_never_a_home(expected):
    assert names_of(expected) == expected
