import itertools

import pytest

from tilewright.bench.matmuls import GemmProblem
from tilewright.cli.shapes import matmuls_named

from support.matmuls import refused


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "shapes.csv").write_text(text, "utf-8", newline="")
        return matmuls_named([str(tmp_path / "shapes.csv")], None, None)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n4096,128,64\n1,2,3",
        "\ufeffM;N;K\r\n4096;128;64\r\n;;\r\n\r\n1;2;3\r\n",
        "sep=,\nShapes, March 2025\n\nK, Note, N, M\n64, big, 128, 4096\n# small\n3,, 2, 1\n",
        "M (rows)\tN\tK\r4 096\t128.0\t64,00\r1\t2\t3\r",
        ',"M","N","K",\n0,"4,096",128,64,\n1,1,2,3,\n',
        "M     N    K\n4096  128  64\nM N K\n1     2    3\n",
        "Our shapes\n4096|128|64\n1|2|3\n4096|128|64\n",
        "name,m,n,k\n,4096,128,64\n,1,2,3\nTotal,4097,130,67\n",
        "```csv\nm,n,k\n4096,128,64\n1,2,3\n```\n",
        "| M | N | K |\n|---:|:-:|---|\n| 4096 | 128 | 64 |\n| 1 | 2 | 3 |\n",
        "4096x128x64\n1 X 2 X 3\n",
        "Shape,calls\n4096x128x64,5\n1x2x3,6\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == [GemmProblem(4096, 128, 64), GemmProblem(1, 2, 3)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_table_in_utf_16(tmp_path, encoding):
    (path := tmp_path / "shapes.txt").write_bytes("\ufeffM\tN\tK\r\n1\t2\t3\r\n".encode(encoding))
    assert matmuls_named([str(path)], None, None) == [GemmProblem(1, 2, 3)]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *itertools.product(["café", "naïve año", "“up” ±½°"], ["cp1252", "utf-8", "utf-8-sig", "utf-16"]),
        *itertools.product(["слой", "иежз", "注意力", "ÜÕ"], ["utf-8", "utf-8-sig", "utf-16"]),
    ],
)
def test_a_name_keeps_its_letters(tmp_path, name, encoding):
    (path := tmp_path / "shapes.csv").write_text(f"name;M;N;K\r\n{name};4\xa0096;2;3\r\n", encoding)
    assert matmuls_named([str(path)], None, None) == [GemmProblem(4096, 2, 3, name=name)]


def test_a_file_that_is_no_text(tmp_path):
    (path := tmp_path / "shapes.xlsx").write_bytes(b"PK\x03\x04\x81\x8d")
    with refused(ValueError, "shapes.xlsx: it is not text in UTF-8"):
        matmuls_named([str(path)], None, None)


def test_transposes_and_precision_tell_rows_apart(read, capsys):
    rows = "N,N,fp16", "T,N,fp16", "false,TRUE,fp16", "1,1,fp16", "T,T,single", ",,"
    found = read("M,N,K,transA,trans_b,Precision\n" + "".join(f"1,2,3,{row}\n" for row in rows))
    assert [(matmul.layout, matmul.dtype) for matmul in found] == [
        *((layout, "float16") for layout in ("nn", "tn", "nt", "tt")),
        ("tt", "float32"),
        ("nt", None),
    ]
    assert not capsys.readouterr().err


def test_rows_that_differ_only_in_what_is_ignored_are_merged_with_a_note(read, capsys):
    table = "m,n,k,dtype,precision,lda\n1,2,3,fp32,highest,4\n1,2,3,fp32,highest,4\n1,2,3,fp32,tf32,8\n"
    assert read(table) == [GemmProblem(1, 2, 3, dtype="float32")]
    (note,) = capsys.readouterr().err.splitlines()
    assert "line 4 has 'tf32' for 'highest', '8' for '4', but gives the same matmul as line 2" in note


@pytest.mark.parametrize("name", ["mean", "Sum", "average", "#1", "#2 up"])
@pytest.mark.parametrize("rows", ["", "a,8,8,8\n", "a,8,8,8\nb,8,8,8\n", "a,1,2,3\nb,4,5,6\n"])
def test_a_name_that_looks_like_a_remark(read, rows, name):
    assert read(f"name,m,n,k\n{rows}{name},8,8,8\n")[-1] == GemmProblem(8, 8, 8, name=name)
    assert read(f"op,m,n,k\n{rows}{name},8,8,9\n")[-1] == GemmProblem(8, 8, 9)


@pytest.mark.parametrize(
    "row",
    ["Sum,9,6,12", "mean,5,3,6", "Average:,4.5,3,6", "Sum,,,", "Total,7,7,7", "# c,7,7,7", "#c,7,7,7", "#1 is best"],
)
def test_a_summary_or_a_comment_is_no_matmul(read, row):
    assert [matmul.name for matmul in read(f"name,m,n,k\na,1,2,4\nb,8,4,8\n{row}\n")] == ["a", "b"]


@pytest.mark.parametrize("header", ["m,n,k\n", ""])
def test_a_row_that_is_commented_out(read, header):
    assert read(f"{header}#4,5,6\n1,2,3\n#7,8,9\n") == [GemmProblem(1, 2, 3)]


def test_further_columns(read):
    assert read("Name,Batch,M,N,K,Layout,DType\nscores,8,1,2,3,TN,BF16\n,,4,5,6,,\n") == [
        GemmProblem(1, 2, 3, "tn", "scores", 8, "bfloat16"),
        GemmProblem(4, 5, 6),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("m;n;k\n1;2;3\n4.000;2;3", "line 3: M is '4.000', which may be 4 or 4000"),
        ("m,n,k\n4,096,128,64", "line 2: there are more cells than columns"),
        ("m,n,k,note\n4,096,128,64", "line 2: N is '096'"),
        ("m,n,k\n\n1,2", "line 3: K is ''"),
        ("m,n,k\n1,2,0", "line 2: K is '0'; it must be a positive integer"),
        ("m,n,k\n#REF!,2,3", "line 2: M is '#REF!'"),
        ("name,m,n,k\n#1,2,3,four", "line 2: K is 'four'"),
        ("m,n,k\n1,2.5,3", "line 2: N is '2.5'"),
        ("m,n,k,M\n1,2,3,4", "line 1: two columns give m"),
        ("m,n,k,shape\n1,2,3,4x5x6", "line 1: two columns give shape"),
        ("rows,depth,columns\n1,2,3", "line 1: cannot tell what 'rows, depth, columns' means"),
        ("1,2,3\n4,5,6,7", "line 2: cannot tell"),
        ("1,2,3\nm,n,k\n4,5,6", "line 1: cannot tell"),
        ("\n8,1,2,3\n", "no shapes from line 2 on"),
        ("m,n,k,layout\n1,2,3,row", "line 2: the layout is 'row'"),
        ("m,n,k,dtype\n1,2,3,int32", "line 2: the dtype is 'int32'"),
        ("m,n,k,precision\n1,2,3,tf32", "line 2: the precision is 'tf32'"),
        ("m,n,k,transB\n1,2,3,maybe", "line 2: transB is 'maybe'"),
        ("m,n,k,layout,transA\n1,2,3,nt,T", "line 2: the layout is nt, and transA and transB make it tt"),
        ("m,n,k\n", "a header and no shapes"),
        ("", "has no shapes"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(read, text, words):
    with refused(ValueError, f"shapes.csv.* {words}"):
        read(text)


def test_shapes_on_the_command_line():
    assert matmuls_named(["1x2x3", "1,2,3", "4X5X6"], "NN", "fp16") == [
        GemmProblem(*sizes, "nn", dtype="float16") for sizes in ((1, 2, 3), (4, 5, 6))
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("64x64", "it must be MxNxK"),
        ("64x0x64", "its N is '0'"),
        ("absent.csv", "cannot read absent.csv"),
        ("8x8x8 --dtype int8", "races only in bfloat16"),
        ("9999999x9999999x8", "two sets of its arrays take"),
        pytest.param("s" * 300, "there is no suite", id="long"),
        ("large --layout nn", "are for shapes of your own"),
    ],
)
def test_wrong_shapes(cli, arguments, words):
    assert words in cli("bench", *arguments.split()).refusal()
