import pytest

from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES


@pytest.fixture
def lengths_in(tmp_path):
    def read(content):
        (tmp_path / "1x2.txt").write_bytes(content)
        return shapes.parse(TEMPLATES["attn-varlen"], f"h=2,d=16,lengths={tmp_path / '1x2.txt'}")["lengths"]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["[5, 0,\n 7]", "5,0,7", "length\r\n5\r\n\r\n0\r\n7.0\r\n", '"5";\n"0";\n"7";', "Länge\n5\n0\n7"]
)
def test_lengths_from_a_file(lengths_in, text, encoding):
    assert lengths_in(text.encode(encoding)) == "5/0/7"


@pytest.mark.parametrize("text", ["5\n4,096", "5\n4.096", "5\n-3", "5\nmany", "length\nn/a\n5", "\nNaN\n5"])
def test_an_ambiguous_line_is_named(lengths_in, text):
    with pytest.raises(BadInput, match="line 2"):
        lengths_in(text.encode())


@pytest.mark.parametrize(("content", "words"), [(b"0\n0", "holds no tokens"), (b"PK\x03\x04", "is not a text file")])
def test_a_file_without_lengths_is_refused(lengths_in, content, words):
    with pytest.raises(BadInput, match=words):
        lengths_in(content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(BadInput, match="is not a file"):
        shapes.parse(TEMPLATES["attn-varlen"], f"h=2,d=16,lengths={tmp_path / 'none'}")
