import pytest
from drawn import put

from ovs_jax import UserError, cli
from ovs_jax.data.vocabulary import Vocabulary


def test_prediction_rejects_ids_that_are_not_indices(tmp_path, capsys):
    Vocabulary.read(put(tmp_path / "a.txt", "1: dog\n0: cat")).check_ids_are_indices("a.txt")
    Vocabulary.read(put(tmp_path / "a.txt", "0:invalid_class_id\n1:cat")).check_ids_are_indices("")
    path = str(put(tmp_path / "a.txt", "1: cat\n2: dog"))
    assert cli.main(["segment", "a.jpg", "--out", str(tmp_path), "--classes-file", path]) == 1
    assert "'cat' the id 1, but results would label it 0" in capsys.readouterr().err


def test_vocabulary_keeps_strings_whole_and_reads_tuples_as_synonyms():
    assert Vocabulary.of("cat, dog").classes == (("cat, dog",),)
    assert Vocabulary.of(["cat", ("sofa", "couch")]) == Vocabulary.parse(" cat , sofa| couch,")


@pytest.mark.parametrize(
    ("classes", "things", "message"),
    [
        ([], None, "not 0"),
        (["cat", " "], None, "must be a name"),
        (["cat", 3], None, "not 3"),
        ({"cat", "dog"}, None, "must be a list"),
        (["cat", "dog", "Cat"], None, "twice, as ids 0 and 2"),
        (["cat"], [1], "from 0 to 0"),
        (["cat"], ["cat"], "takes class indices"),
        (["cat", "dog"], [True, False], "takes class indices"),
    ],
)
def test_vocabulary_rejects_invalid_classes(classes, things, message):
    with pytest.raises(UserError, match=message):
        Vocabulary.of(classes, things)


@pytest.mark.parametrize(
    "text",
    [
        "café\nsofa,couch",
        "\ufeffcafé\r\nsofa, couch\r\n",
        "\n café \n\nsofa ,couch,\n\n",
        'café,\n"sofa","couch"\n,\n',
        'café\n"sofa, couch"\n',
    ],
)
def test_read_accepts_bom_crlf_and_quotes(tmp_path, text):
    (path := tmp_path / "classes.txt").write_bytes(text.encode())
    assert Vocabulary.read(path).classes == (("café",), ("sofa", "couch"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat,dog\n", "one line with commas"),
        ("café".encode("utf-16"), "not UTF-8"),
        (b"cat\nsofa;couch", "line 2"),
        (b"", "not 0"),
    ],
)
def test_read_rejects_ambiguous_files(tmp_path, content, message):
    (path := tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Vocabulary.read(path, allow_one_line=False)


def test_unique_synonyms_are_independent_of_class_order():
    classes = [("sofa", "couch", "seat"), ("Couch",), ("chair", "seat")]
    expected = [("sofa",), ("Couch",), ("chair", "seat")]
    assert Vocabulary.of(classes).get_unique_synonyms() == expected
    assert Vocabulary.of(classes[::-1]).get_unique_synonyms() == expected[::-1]


def test_numbered_list_may_repeat_names(tmp_path):
    (path := tmp_path / "list.txt").write_text("1:bag\n2:bag,purse\n3:Bag\n4:purse")
    assert Vocabulary.read(path).names == ("bag", "bag (2)", "Bag (3)", "purse")
    path.write_text("1:pot\n2:pot,flowerpot")
    assert Vocabulary.read(path).classes == (("pot",), ("flowerpot", "pot"))
