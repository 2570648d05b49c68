import csv

import pytest

from allocator_core.planning.lifetime_csv import read_blocks, write_lifetimes

HEADER = "id,lower,upper,size\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "blocks.csv").write_bytes(text.encode(encoding))
        return read_blocks(tmp_path / "blocks.csv").lifetimes

    return read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,0,2,1024\né,1,3,8",
        "\ufeffID;Lower;Upper;Size\r\na;0;2;1024\r\n;;;\r\né;1;3;8\r\n",
        "id\tlower\tupper\tsize\ra\t0\t2\t1\u00a0024\ré\t1\t3\t8\r",
        'Blocks, by size,,\n\nsize, note, upper, lower, "id"\n1024,"x\ny",2,0, a \n8,,3,1,é,\n',
        'id,lower,upper,size,note\n"a" ,0,2,1024,a 5" disk\né,1,3,8\n',
        HEADER + 'a,0.0,2.00,"1,024"\né,1,3,8\n',
        HEADER + "a,0E+00,2.000e+00,1.024E+03\né,1,3,8\n",
        "sep=;\nid;lower;upper;size\na;0,0;2;1.024,00\né;1;3;8\n",
        HEADER + "a,0x0,0X2,0x4_00\né,1,3,0x08\n",
        HEADER + '# the,"input\na,0,2,1024\n #b,0,2,8\n"# c, d",,,\né,1,3,8\n',
        "size,id,lower,upper\n1024,a,0,2\n8,# b,0,1\n8,é,1,3\n",
        "# id,lower,upper,size\na,0,2,1024\né,1,3,8\n",
        "# id, lower, upper, size\nid;size;lower;upper\na;1024;0;2\né;8;1;3\n",
        "#,Buffer ID,Start (step),End (step),Size [B]\n1,a,0,1,1024\n2,é,1,2,8\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    assert list(read(text).items()) == [("a", (0, 2, 1024)), ("é", (1, 3, 8))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("id,lower,upper,bytes\n", "size is missing"),
        ("id,lower,upper,size,Size\n", "two columns are named size"),
        (f"title\n{HEADER}\na,2,2,8\n", r"line 4: upper \(2\) must be above"),
        (HEADER + "a,0,1\n", "line 2: size is empty"),
        (HEADER + "a,0,1,1,024\n", "line 2: it has 5 cells"),
        (HEADER + "a,0,1,8\na,0,1,8\n", "line 3: the id 'a' was used before"),
        (HEADER + "a,0,1,1.000\n", "line 2: size is '1.000'"),
        (HEADER + "a,0,1,8\nb,1,2,8\nTotal,1,3,16\n", "line 4: it holds the totals"),
        (HEADER + "a,0,1,1.5\n", "line 2: size is '1.5'"),
        (HEADER + "a,0,1,1.05E+11\n", "line 2: size is '1.05E"),
        ("id;lower;upper;size\na;0;1;1,000\n", "line 2: size is '1,000'"),
        (HEADER + '"a,0,1,8\nb,0,1,8\n', "line 2: a quote isn't closed"),
        ('id,lower,upper,size,note\na,0,1,8,"big\nb,0,1,8,\n', "line 2: a quote isn't closed"),
        ('lower,upper,size,id\n0,1,8,"a\n0,1,8,b\n0,1,8,"c"\n', "line 2: a quote isn't closed"),
        ("size,id,lower,upper\n8,a,0,1\n#REF!,b,0,1\n", "line 3: size is '#REF!'"),
        (HEADER + "a,0,1,8\nb,1,2,8\n#c,1,2,8\nSum,2,5,24\n", "line 5: it holds the totals"),
        (HEADER + "#1,0,1,8\n#2,0,1,8\n", "every row starts with #"),
        (HEADER + '# a\n"b\nc",0,1,8\nd,0,1,0xg\n', "line 5: size is '0xg'"),
        ("id,lower,upper,size (KiB)\n", "size is missing. Give it in bytes"),
        pytest.param("x" * 200_000, "longer than", id="endless line"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    "titles",
    [
        "align,fixed_offset",
        "Alignment (bytes),Offset (bytes)",
        "alignment_bytes,byteOffset",
        "Required alignment [B],Fixed offset (hex)",
        "Aligned to,offset in bytes",
    ],
)
def test_constraints_are_found_under_their_usual_titles(tmp_path, titles):
    (tmp_path / "blocks.csv").write_text(f"id,lower,upper,size,{titles}\na,0,1,8,0x40,0x100\n")
    blocks = read_blocks(tmp_path / "blocks.csv")
    assert (blocks.alignments, blocks.fixed_offsets) == ([64], [256])


def test_another_encoding_is_named(read):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(HEADER, "utf-16")


def test_ids_stay_text_and_read_back_the_same(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", "#1", "'=a", "'a", "007", 'a,"b"', "a;=1", "a\r=1", "a\n=1"]
    path = tmp_path / "out.csv"
    write_lifetimes(path, [(name, 0, 1, 8) for name in names])
    with path.open(newline="") as file:
        assert not any(row[0].startswith(tuple("=+-@")) for row in csv.reader(file))
    assert '"a;=1"' in path.read_text()
    assert list(read_blocks(path).lifetimes) == names


@pytest.mark.parametrize(
    "text",
    [
        "id,start,end,size\na,0,1,8\nb,3,3,4\n",
        "Buffer;Begin;End;Size\na;0;1;8\nb;3;3;4\n",
        "buffer_id,start,upper,size\na,0,2,8\nb,3,4,4\n",
        "id,buffer,start,end,lower,upper,size\na,x,9,9,0,2,8\nb,x,9,9,3,4,4\n",
    ],
)
def test_other_column_names_are_read_and_end_is_inclusive(read, text):
    assert read(text) == {"a": (0, 2, 8), "b": (3, 4, 4)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,start,end,size\na,2,1,8\n", r"line 2: end \(1\) is before start \(2\)"),
        ("id,start,begin,end,size\n", "two columns are named start and begin"),
        ("id,start,end,size\na,0,1,8\nb,1,2,8\nTotal,1,3,16\n", "line 4: it holds the totals"),
        ("id,lower,upper,size,alignment\na,0,1,8,0\n", "line 2: alignment must be empty or at"),
        ("id,lower,upper,size,offset\na,0,1,8,-1\n", "line 2: offset must be empty or at least 0"),
        ("id,lower,upper,size,offset\na,0,1,8,top\n", "line 2: offset is 'top'"),
        ("id,lower,upper,size,offset,Offset\n", "two columns are named offset"),
        ("id,lower,upper,size,Offset (KiB)\na,0,1,8,4\n", "line 2: the column 'offset .kib.' may"),
        ("id,lower,upper,size,log2_align\na,0,1,8,4\n", "give it in bytes and name it alignment"),
    ],
)
def test_a_bad_constraint_or_end_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_column_titled_hex_is_read_as_hexadecimal(tmp_path):
    path, header = tmp_path / "a.csv", "id,lower,upper,Size (hex),offset_hex\n"
    path.write_text(header + "a,0,10,10,0x40\nb,0,10,1E5,100\n")
    blocks = read_blocks(path)
    assert blocks.lifetimes == {"a": (0, 10, 0x10), "b": (0, 10, 0x1E5)}
    assert blocks.fixed_offsets == [0x40, 0x100]
    path.write_text(header + "a,0,1,16.0,\n")
    with pytest.raises(ValueError, match=r"line 2: size \(hex\) is '16.0', not hexadecimal"):
        read_blocks(path)
