import pytest

from common.texts import movie_reviews, read_texts

CSV = 'text,label\n"Très bien, merci",good\n"a ""bad""\nday; 悪い",bad\nNA,good\n'
SEMICOLONS = 'text;label\nTrès bien, merci;good\n"a ""bad""\nday; 悪い";bad\nNA;good\n'
JSON_LINES = (
    '{"text": "Très bien, merci", "label": "good"}\n'
    '{"label": "bad", "text": "a \\"bad\\"\\nday; 悪い", "id": 2}\n\n'
    '{"text": "NA", "label": "good"}'
)
SPELLINGS = {
    "commas": CSV,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace("; ", "@").replace(";", "\t").replace("@", "; "),
    "crlf": CSV.replace("\n", "\r\n"),
    "blank-rows": "\n" + CSV.replace("good\n", "good\n\n,\n  \n"),
    "title": "sep=;\nReviews, 2024\n" + SEMICOLONS,
    "loose-header": CSV.replace("text,label", " Text , LABEL,"),
    "repeated-header": CSV.replace("NA", "text,label\nNA"),
    "json-lines": JSON_LINES,
    "json-lines-crlf": JSON_LINES.replace("\n", "\r\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "reviews"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_texts(path, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_load_alike_however_they_were_saved(read, spelling, encoding):
    data = read(SPELLINGS[spelling].encode(encoding))
    assert data.texts == ["Très bien, merci", 'a "bad"\nday; 悪い', "NA"]
    assert data.classes == ["bad", "good"]
    assert data.labels.tolist() == [1, 0, 1]


def test_chosen_columns_and_encoding(read):
    content = "id,stars,Review\n1,5,café\n2,1,thé\n".encode("cp1252")
    data = read(content, text_column="review", label_column="stars", encoding="cp1252")
    assert (data.texts, data.classes) == (["café", "thé"], ["1", "5"])


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_encoding(read, saved_as):
    assert read(CSV.encode(saved_as), encoding="cp1252").texts[0] == "Très bien, merci"


def test_a_whole_number_is_one_class_however_it_is_written(read):
    data = read("".join(f'{{"text": "a", "label": {x}}}\n' for x in ["0", "1", "1.0", '"1"']))
    assert (data.classes, data.labels.tolist()) == (["0", "1"], [0, 1, 1, 1])


def test_an_accent_is_the_same_composed_or_not(read):
    data = read("text,label\na,\u00e9t\u00e9\nb,e\u0301te\u0301\nc,hiver\n")
    assert (data.classes, data.labels.tolist()) == (["hiver", "été"], [1, 1, 0])


def test_a_text_may_be_longer_than_the_csv_modules_limit(read):
    assert len(read(f"text,label\n{'a' * 200_000},x\nb,y\n").texts[0]) == 200_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "the file is empty"),
        ("text,label\n", "no rows below the header"),
        ("review,stars\na,1\n", "no header has the columns 'text' and 'label'"),
        ("text,label,label\na,x,y\n", "more than one column 'label'"),
        ("text,label\na,x\nb,x\n", "every row has the label 'x'"),
        ('text,label\n"a\nb",x\nc,\n', "line 4 has no 'label'"),
        ("text,label\n,x\n", "line 2 has no 'text'"),
        ("text,label\nwell, fine,x\n", "line 2 has more fields than the header"),
        ("text,label,\nwell, fine,x\n", "line 2 has more fields than the header"),
        ('text,label\n"a,x\nb,y\n', "line 2 has a stray or unclosed quote"),
        ("text,label\na,good\nb,good.\n", "line 3 has the label 'good.'"),
        ("text,label\na,good\nb,Good\n", "line 3 has the label 'Good'"),
        ("text,label\ncafé,x\n".encode("cp1252"), "line 2 is not utf-8 text; give --encoding"),
        ("text,label\na,x\n".encode("utf-16-le"), "give --encoding, such as utf-16-le"),
        (b"PK\x03\x04", "a workbook or an archive"),
        ('{"text": "a", "label": 0}\n{"text": "b",\n', "line 2 is not one JSON object"),
        ('{"text": "a", "label": NaN}', "line 1 has no 'label'"),
        ('{"text": "a", "label": [0, 1]}', "'label' must be a single value"),
        ('[{"text": "a", "label": 0}]', "one JSON array"),
    ],
)
def test_bad_files(read, content, message):
    with pytest.raises(ValueError, match=f"reviews: .*{message}"):
        read(content)


def test_the_default_reviews():
    data = movie_reviews()
    assert data.classes == ["negative", "positive"]
    assert data.labels.bincount().tolist() == [4265, 4265]
    assert (data.texts[-2], data.labels[-2]) == (
        "interminably bleak , to say nothing of boring .",
        0,
    )
