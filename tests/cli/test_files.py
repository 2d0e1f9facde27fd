"""Files as people save them give the same examples, or a message that names the cause."""

import gzip
import json

import pandas as pd
import pytest
from PIL import Image

from netinterp_captum.cli.data import Columns, read_data, relabelled

pytestmark = pytest.mark.filterwarnings("ignore:left out")
TEXTS = ['He said "no", twice; sadly', "NA", "007", "café 😀"]
LABELS = ["bad", "null", "1", "good"]
CLEAN = 'text,label\n"He said ""no"", twice; sadly",bad\nNA,null\n007,1\ncafé 😀,good\n'
SEMICOLONS = 'text;label\n"He said ""no"", twice; sadly";bad\nNA;null\n007;1\ncafé 😀;good\n'
ROWS = list(zip(TEXTS, LABELS, strict=True))
VARIANTS = {
    "clean.csv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", ";;\r\n"),
    "mark.csv": "\ufeff" + CLEAN,
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "title.csv": 'Reviews, "final"\n\n' + CLEAN,
    "title-like-the-column.csv": "Text\n" + CLEAN,
    "CASE.CSV": CLEAN.replace("text,label", " TEXT , Label"),
    "joined.csv": CLEAN.replace("NA,", "text,label\nNA,"),
    "unquoted.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "quoted.tsv": pd.DataFrame({"label": LABELS, "text": TEXTS}).to_csv(sep="\t"),
    "lines.jsonl": "\n\n".join(
        json.dumps({"Text": text, "label": 1 if label == "1" else label}) for text, label in ROWS
    ),
}


def read(tmp_path, name, content, columns=None, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data(tmp_path / name, columns or Columns(), **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    assert read(tmp_path, name, VARIANTS[name]) == (TEXTS, LABELS)


def test_utf_16_without_its_mark_is_not_taken_for_utf_8(tmp_path):
    with pytest.raises(ValueError, match="--encoding utf-16"):
        read(tmp_path, "a.txt", "a fine film".encode("utf-16-le"))


def test_other_containers(tmp_path):
    assert read(tmp_path, "a.csv.gz", gzip.compress(CLEAN.encode())) == (TEXTS, LABELS)
    assert read(tmp_path, "a.csv", CLEAN.encode("utf-16"), encoding="utf-16") == (TEXTS, LABELS)
    assert read(tmp_path, "a.parquet", pd.DataFrame({"text": TEXTS, "LABEL": LABELS}).to_parquet()) == (
        TEXTS,
        LABELS,
    )
    assert read(tmp_path, "a.txt", "\r\n\r\n".join(TEXTS)) == (TEXTS, [None] * 4)


def test_awkward_but_unambiguous_tables(tmp_path):
    assert read(tmp_path, "a.csv", 'text\nyes, really; yes\n"two\nlines"\n')[0] == [
        "yes, really; yes",
        "two\nlines",
    ]
    assert read(tmp_path, "a.tsv", 'label\ttext\na\t"Opens\nb\tcloses"\n')[0] == ['"Opens', 'closes"']
    assert read(tmp_path, "a.csv", "text,label\na,Good\nb,good\nc,good\n")[1] == ["good"] * 3
    assert read(tmp_path, "a.csv", "text,Text_pair\na,b\n")[0] == [("a", "b")]
    pair = Columns("premise", "gold", "hypothesis")
    assert read(tmp_path, "a.csv", "Premise,hypothesis,gold\na,b,c\n,d,e\n", pair) == ([("a", "b")], ["c"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review;stars\ngood;5\n", r"'review', 'stars'.*--text-column"),
        ("a.csv", "text,label\ngood,1\nyes, really,1\n", "line 3 has 3 fields"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "line 2 has a stray quotation"),
        ("a.csv", "text,Text\na,b\n", "several columns"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "--encoding"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": ["a"]}\n', "holds lists"),
        ("a.xlsx", "", "its type"),
    ],
)
def test_refusals_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{message}"):
        read(tmp_path, name, content)


def test_folder_of_images(tmp_path):
    for name in ("cats/a.PNG", "dogs/b.jpg", ".cache/c.png"):
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "dogs" / "._b.jpg").write_text("a resource fork")
    assert read_data(tmp_path, Columns())[1] == ["cats", "dogs"]
    (tmp_path / "broken.png").write_text("not a picture")
    with pytest.raises(ValueError, match=r"broken\.png cannot be read"):
        read_data(tmp_path, Columns())


@pytest.mark.parametrize("name", ["unquoted.tsv", "semicolons.csv", "title.csv", "lines.jsonl"])
def test_a_table_named_txt_is_a_table(tmp_path, name):
    assert read(tmp_path, "a.txt", VARIANTS[name]) == (TEXTS, LABELS)


@pytest.mark.parametrize("separator", "\t,;")
def test_labels_without_a_header_never_join_the_texts(tmp_path, separator):
    with pytest.raises(ValueError, match="look like columns"):
        read(tmp_path, "a.txt", "".join(f"film number {i}{separator}{i % 2}\n" for i in range(8)))


def test_decimal_commas_and_damaged_archives(tmp_path):
    rows = "".join(f"a;{i},25\n" for i in range(30))
    assert read(tmp_path, "a.csv", "text;label\n" + rows)[1][:2] == ["0.25", "1.25"]
    packed = gzip.compress(rows.encode())
    for content in (packed[:-12], packed[:12] + b"\xff" * 20 + packed[32:], b"plain"):
        with pytest.raises(ValueError, match=r"a\.csv\.gz: it is not a whole gzip"):
            read(tmp_path, "a.csv.gz", content)


def test_linked_folders_rare_suffixes_and_other_files(tmp_path):
    for name in ("data/cat/a.jfif", "store/b.ppm"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "data/dog").symlink_to(tmp_path / "store")
    (tmp_path / "data/cat/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/cat/c.heic").touch()
    with pytest.warns(UserWarning, match=r"left out 1 files.*\.heic"):
        assert read_data(tmp_path / "data", Columns())[1] == ["cat", "dog"]


def test_folders_that_differ_in_spelling_are_one_label(tmp_path):
    for name in ("train/Café/a.png", "train/Café/b.png", "val/cafe\u0301 /c.png", "val/dog/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    assert read_data(tmp_path, Columns())[1] == ["Café", "Café", "Café", "dog"]


CLASS_FILES = {
    "plain.csv": "n01,English foxhound\nn02,Walker hound, Walker foxhound\n",
    "excel.csv": "\ufeffBreeds;;\r\nFolder;Class;\r\n;;\r\nN01;English foxhound;\r\n"
    'n02;"Walker hound, Walker foxhound";\r\n',
    "tabs.tsv": "n02\tWalker hound, Walker foxhound\nn01\tEnglish foxhound\nn09\tbeagle\n",
    "synsets.txt": "n01 English foxhound\nn02 Walker hound, Walker foxhound\n",
    "object.json": '{"n01": "English foxhound", "n02": "Walker hound, Walker foxhound", "n09": 162}',
}


@pytest.mark.parametrize("name", CLASS_FILES)
def test_a_file_of_classes_renames_the_labels_that_it_lists(tmp_path, name):
    (tmp_path / name).write_bytes(CLASS_FILES[name].encode())
    labels = relabelled(["n02", "n01", None, "dingo"], tmp_path / name)
    assert labels == ["Walker hound, Walker foxhound", "English foxhound", None, "dingo"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "beagle,n01\n", "none of the labels"),
        ("a.csv", "n01,beagle\nN01,dingo\n", "two classes"),
        ("a.json", '{"0": ["n01", "beagle"]}', "not an object such as"),
    ],
)
def test_a_file_of_classes_that_says_nothing_or_two_things(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{message}"):
        relabelled(["n01"], tmp_path / name)


REVIEWS = ["good", "Average", "total", "dull", "Total disaster", "fine", "slow", "fun"]
TABLE = "".join(f"{number},{text},{number % 2}\n" for number, text in enumerate(REVIEWS))


@pytest.mark.parametrize(
    "rows",
    [
        TABLE + ",Total,4\n",
        TABLE + ",TOTAL:,\n",
        TABLE + "Grand Total,8,4\n",
        TABLE + ",Summe,4\n,Average,0.5\n,Total (8 rows),50%\n",
        ",Total,4\n" + TABLE,
        TABLE.replace("4,", ",Subtotal,2\n4,"),
    ],
)
def test_summary_rows_are_left_out_and_reviews_that_look_like_them_stay(tmp_path, rows):
    assert read(tmp_path, "a.csv", "id,text,label\n" + rows) == (REVIEWS, ["0", "1"] * 4)


def test_summary_rows_without_classes_to_tell_by(tmp_path):
    amounts = "".join(f"{text},{number}.5\n" for number, text in enumerate(REVIEWS))
    assert read(tmp_path, "a.csv", f"text,label\n{amounts}Total,32\n")[0] == REVIEWS
    assert read(tmp_path, "a.csv", f"text,price\n{amounts}Total,32\n")[0] == REVIEWS
    assert read(tmp_path, "a.txt", "sum\ngood\ntotal\n")[0] == ["sum", "good", "total"]
    with pytest.raises(ValueError, match=r"'Average' near the end.*move it up"):
        read(tmp_path, "a.csv", f"id,text,label\n{TABLE},Average,1\n")
