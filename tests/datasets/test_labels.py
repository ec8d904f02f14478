"""Labels come from where the user put them, or the set is refused."""

import io
import json
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image

import torchtfutil as tfutil
from torchtfutil.datasets import data

LABELS = {"a/café.png": 2, "a/x.png": 0, "b/y.png": 1}  # not those of the folders
PAIRS = list(LABELS.items())


def png(level):
    Image.new("L", (1, 1), level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def images(spell=str):
    """Each shows its own label."""
    return [(spell(name), png(label)) for name, label in PAIRS]


def listed(pairs=PAIRS, spell=str, encoding="utf-8"):
    table = [[spell(name), label] for name, label in pairs]
    return json.dumps({"labels": table}, ensure_ascii=False).encode(encoding)


def decomposed(name):
    return unicodedata.normalize("NFD", name)


def write_folder(path, files):
    for name, content in files:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def write_zip(path, files, encoding="utf-8"):
    """Without the flag for UTF-8, which `zipfile` would set: the names are put in afterwards."""
    names = {str(i).ljust(len(n.encode(encoding)), "~"): n for i, (n, _) in enumerate(files)}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for stand_in, (_, content) in zip(names, files, strict=True):
            archive.writestr(stand_in, content)
    whole = file.getvalue()
    for stand_in, name in names.items():
        whole = whole.replace(stand_in.encode(), name.encode(encoding))
    path.write_bytes(whole)
    return path


def labels_of(path):
    return data.read_labels(data.open_images(path, None), None).tolist()


def assert_labelled(path):
    opened = data.open_images(path, None)
    assert labels_of(path) == [opened.read(index).item() for index in range(3)] == [2, 0, 1]


SETS = {
    "capital": [*images(), ("Dataset.JSON", listed())],
    "byte order mark": [*images(), ("dataset.json", listed(encoding="utf-8-sig"))],
    "UTF-16": [*images(), ("dataset.json", listed(encoding="utf-16"))],
    "Windows": [*images(), ("dataset.json", listed(spell=lambda n: ".\\" + n.replace("/", "\\")))],
    "other case": [*images(), ("dataset.json", listed(spell=str.upper))],
    "macOS": [*images(decomposed), ("dataset.json", listed()), ("__MACOSX/._dataset.json", b"x")],
    "listed on macOS": [*images(), ("dataset.json", listed(spell=decomposed))],
    "twice alike": [*images(), ("dataset.json", listed(PAIRS * 2))],
    "mapping": [*images(), ("dataset.json", json.dumps({"labels": LABELS}).encode())],
    "nested": [*images("top/{}".format), ("top/Dataset.json", listed())],
    "one a folder": [
        *images(),
        ("a/dataset.json", listed(PAIRS[:2], lambda name: name[2:])),
        ("b/dataset.json", listed(PAIRS[2:], lambda name: name[2:])),
    ],
}


@pytest.mark.parametrize("write", [write_folder, write_zip])
@pytest.mark.parametrize("name", SETS)
def test_listed_labels_are_found(name, write, tmp_path):
    assert_labelled(write(tmp_path / "set", SETS[name]))


def test_zips_of_windows_and_with_repeats(tmp_path):
    files = [*images(lambda name: name.replace("/", "\\")), ("dataset.json", listed())]
    assert_labelled(write_zip(tmp_path / "set", [*files, files[0]]))
    with pytest.raises(tfutil.Error, match=r"caf.*another encoding than UTF-8.*Unpack the zip"):
        labels_of(write_zip(tmp_path / "set", files, "cp437"))
    with pytest.raises(tfutil.Error, match=r"two different files called a/x\.png"):
        labels_of(write_zip(tmp_path / "set", [*files, ("./a/x.png", png(9))]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dataset.json": listed([*PAIRS, ("a/x.png", 1)])}, "a/x.png two labels, 0 and 1"),
        ({"dataset.json": listed([*PAIRS, ("./A/X.png", 1)])}, "two labels"),
        ({"dataset.json": b'{"labels": {"b/y.png": 1, "b/y.png": 2}}'}, "two labels"),
        ({"dataset.json": listed()[:-1] + b', "labels": [["b/y.png", 2]]}'}, "two labels"),
        ({"dataset.json": listed(), "b/Dataset.json": listed([("y.png", 0)])}, "two labels"),
        ({"dataset.json": listed(), "a/X.png": png(0)}, "no label for a/X.png"),
        ({"dataset.json": listed(PAIRS[:2])}, "no label for b/y.png"),
        ({"dataset.json": listed([*PAIRS[:2], ("b/y.png", [1, 0])])}, "differ in width"),
        ({"dataset.json": b'{"labels": null}'}, "says that the images have no labels"),
        ({"dataset.json": b"[1]"}, "must read"),
        ({"dataset.json": listed(encoding="cp1252")}, "in UTF-8"),
        ({"dataset (1).json": listed()}, r"dataset \(1\).json has labels for these images"),
        ({"z.png": png(0)}, "no class's sub-folder holds z.png"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.filterwarnings("ignore:Left out")
def test_unclear_labels_are_refused(files, message, tmp_path):
    with pytest.raises(tfutil.Error, match=message):
        labels_of(write_zip(tmp_path / "set", [*images(), *files.items()]))


def test_listed_files_that_are_absent_are_named(tmp_path):
    files = [*images(), ("dataset.json", listed([*PAIRS, ("gone.png", 5)]))]
    with pytest.warns(tfutil.NetworkWarning, match="gone.png"):
        assert_labelled(write_folder(tmp_path, files))


def test_sub_folders_are_classes_only_where_nothing_speaks_against_it(tmp_path):
    def classes(name, *folders):
        files = [(f"{folder}/{index}.png", png(0)) for index, folder in enumerate(folders)]
        return write_folder(tmp_path / name, files)

    for spell in (str, decomposed):
        opened = data.open_images(classes(spell.__name__, spell("été"), "hiver"), None)
        assert (
            dict(zip(opened.source.names, opened.source.labels(), strict=True))["hiver/1.png"] == 0
        )
    (classes("circle", "a", "b") / "a" / "up").symlink_to("..")
    with pytest.warns(tfutil.NetworkWarning, match="a/up/"):
        assert labels_of(tmp_path / "circle") == [0, 1]
    with pytest.raises(tfutil.Error, match="are no classes"):
        labels_of(classes("splits", "train/cat", "val/cat"))
    with pytest.raises(tfutil.Error, match="have one number"):
        labels_of(classes("numbers", "1", "01"))
    write_folder(tmp_path, [*images("inner/{}".format), ("dataset.json", listed())])
    with pytest.raises(tfutil.Error, match="has labels for these images"):
        labels_of(tmp_path / "inner")


def test_an_npz_gives_the_labels_of_its_images(tmp_path):
    pixels, path = np.zeros([2, 1, 1], np.uint8), tmp_path / "set.npz"
    np.savez(path, x_train=pixels, y=[0, 1], y_train=[1, 0])
    assert labels_of(path) == [1, 0]
    np.savez(path, images=pixels, labels=[0, 1], Labels=[1, 0])
    with pytest.raises(tfutil.Error, match="different labels in"):
        labels_of(path)


def test_rows_become_class_numbers_only_if_nothing_is_lost(tmp_path):
    np.save(tmp_path / "set.npy", np.zeros([2, 1, 1], np.uint8))
    opened = data.open_images(tmp_path / "set.npy", None)
    for rows in ([[2.0], [1.0]], [[0, 0, 1.0], [0, 1, 0]]):
        assert data.TrainingSet(opened, np.array(rows), None, 0).labels.tolist() == [2, 1]
    for rows in ([[0.5], [1]], [[1, 1], [0, 1]], [[0, 0], [0, 1]]):
        with pytest.raises(tfutil.Error, match="do not each mark one class"):
            data.TrainingSet(opened, np.array(rows), None, 0)


def resumed(path, classes, has_label_file=False):
    opened = data.open_images(path, None)
    training_set = data.TrainingSet(opened, data.read_labels(opened, None), 3, seed=0)
    training_set.go_on_from({"count": 3, "classes": classes}, has_label_file)
    return training_set


@pytest.mark.parametrize(("write", "read_as"), [(write_zip, "cp437"), (write_folder, "utf-8")])
def test_a_resumed_run_keeps_the_numbers_of_accented_classes(tmp_path, write, read_as):
    folders = list(map(decomposed, ["eau", "été", "fleur"]))  # a new run has été last
    path = write(tmp_path / "set", [(f"{x}/0.png", png(i)) for i, x in enumerate(folders)])
    classes = [each.encode().decode(read_as) for each in folders]
    for _ in range(2):
        training_set = resumed(path, classes)
        pixels, labels = training_set.batch(range(3))
        assert labels.argmax(1).tolist() == pixels.ravel().tolist()
        classes = training_set.identity()["classes"]


def test_a_label_file_does_not_renumber_the_classes_of_a_resumed_run(tmp_path):
    write_folder(tmp_path, [*images(), ("Dataset.json", listed())])
    with pytest.raises(tfutil.Error, match=r"other labels to a/café\.png\. Remove that file"):
        resumed(tmp_path, ["a", "b"])
    assert resumed(tmp_path, ["a", "b"], has_label_file=True).labels.tolist() == [2, 0, 1]
    write_folder(tmp_path, [("Dataset.json", listed({**LABELS, "a/café.png": 0}.items()))])
    assert resumed(tmp_path, ["a", "b"]).labels.tolist() == [0, 0, 1]
