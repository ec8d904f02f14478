import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler

import torchtfutil as tfutil
from torchtfutil.compat.formats.tfrecords import RecordFile
from torchtfutil.datasets import data, image_sets

PIXELS = np.random.RandomState(0).randint(256, size=[6, 3, 4, 8]).astype(np.uint8)
CLASSES = np.array([0, 0, 1, 1, 2, 2])
SHAPE = (3, 4, 8)


def contents(images):
    return np.stack([images.read(index) for index in range(len(images))])


def write_folder(path):
    for index, image in enumerate(PIXELS):
        file = (
            path
            / ["ant", "bee [1]", "çat"][CLASSES[index]]
            / f"{index}.{['png', 'PNG', 'Bmp'][index % 3]}"
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(file)
    (path / "__MACOSX").mkdir()
    for stray in (".DS_Store", "Thumbs.db", "Desktop.ini", "ant/._0.png", "__MACOSX/0.png"):
        (path / stray).write_text("stray")
    return path


def write_zip(path):
    write_folder(path / "top")
    return type(path)(shutil.make_archive(path, "zip", path))


def write_listed(path):
    names = sorted(p.relative_to(path).as_posix() for p in write_folder(path).glob("[abç]*/[0-9]*"))
    pairs = [[name.replace("/", "\\"), int(c)] for name, c in zip(names, CLASSES, strict=True)]
    (path / "dataset.json").write_text(json.dumps({"labels": pairs[::-1]}), "utf-8-sig")
    return path


def write_npz(path):
    np.savez_compressed(
        f"{path}.npz", x_train=PIXELS.transpose(0, 2, 3, 1), y_train=CLASSES[:, None], x_test=[0]
    )
    return path.with_suffix(".npz")


def write_records(path):
    """With TensorFlow's own writer, in the layout of dataset_tool.py."""
    from real_tensorflow import tf

    path.mkdir()
    for level, images in ((3, PIXELS), (2, PIXELS[:, :, ::2, ::2])):
        with tf.io.TFRecordWriter(str(path / f"set-r{level:02d}.tfrecords")) as writer:
            for image in images:
                example = tf.train.Example()
                example.features.feature["shape"].int64_list.value.extend(image.shape)
                example.features.feature["data"].bytes_list.value.append(image.tobytes())
                writer.write(example.SerializeToString())
    with (path / "set-rxx.labels").open("wb") as file:
        np.save(file, np.eye(3, dtype=np.float32)[CLASSES])
    return path


@pytest.mark.parametrize("write", [write_folder, write_zip, write_listed, write_npz, write_records])
@pytest.mark.parametrize("wanted", [None, SHAPE])
def test_every_form_gives_the_same_images_and_labels(write, wanted, tmp_path):
    images = data.open_images(write(tmp_path / "set"), wanted)
    np.testing.assert_array_equal(contents(images), PIXELS, strict=True)
    assert data.label_width(data.read_labels(images, None)) == 3
    pixels, labels = data.TrainingSet(images, data.read_labels(images, None), 3, 0).batch(range(6))
    rows = [PIXELS.tolist().index(each) for each in pixels.tolist()]
    np.testing.assert_array_equal(labels, np.eye(3, dtype=np.float32)[CLASSES[rows]], strict=True)


def test_a_record_set_offers_its_smaller_resolutions(tmp_path):
    images = data.open_images(write_records(tmp_path / "set"), (3, 2, 4))
    np.testing.assert_array_equal(contents(images), PIXELS[:, :, ::2, ::2])


def test_any_damage_to_a_record_file_is_an_error(tmp_path):
    whole = (write_records(tmp_path / "set") / "set-r02.tfrecords").read_bytes()
    size, path = len(whole) // 6, tmp_path / "damaged"
    for position in range(size + 1, 2 * size):
        for content in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :],
        ):
            path.write_bytes(content)
            with pytest.raises(tfutil.Error, match=r"Record 1 of .*damaged"):
                RecordFile(path).features(1)


def test_ordinary_image_modes(tmp_path):
    grey = Image.new("L", (8, 4), 100)
    palette = Image.new("P", (8, 4), 1)
    palette.putpalette([0, 0, 0, 100, 100, 100])
    deep = Image.fromarray(np.full([4, 8], 100 * 257, np.uint16))
    sheer = Image.new("RGBA", (8, 4), (0, 0, 0, 155))  # over white
    for index, image in enumerate(
        [grey, palette, deep, sheer, grey.convert("LA"), grey.convert("RGB")]
    ):
        image.save(tmp_path / f"{index}.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    for name in ("turned.JPG", "turned.tif"):
        Image.new("L", (4, 8), 100).save(tmp_path / name, exif=turned)
    for channels in (1, 3):
        pixels = contents(data.open_images(tmp_path, (channels, 4, 8)))
        np.testing.assert_array_equal(pixels, np.full([8, channels, 4, 8], 100))


def png(*size):
    file = io.BytesIO()
    Image.new("RGB", size, "red").save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("files", "wanted", "message"),
    [
        ({".DS_Store": b""}, SHAPE, "holds no images"),
        ({"a.png": png(8, 4), "b.png": b"<html>"}, SHAPE, r"Cannot read .*b\.png"),
        ({"a.png": png(8, 4), "b.png": png(4, 8)}, None, r"a\.png is 8x4, b\.png is 4x8\. Say"),
        ({"a.png": png(8, 4)[:-30], "b.png": b""}, SHAPE, r"a\.png.*\n.*b\.png.*\n.* 2 such"),
        ({"a.png": png(8, 4)}, (2, 4, 8), "2 channels"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_folders_are_named_up_front(files, wanted, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(tfutil.Error, match=message):
        data.open_images(tmp_path, wanted).description()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (PIXELS / 255, CLASSES, "float64.*uint8"),
        (PIXELS.astype(int) - 1, CLASSES, "outside 0 to 255"),
        (PIXELS[:0], CLASSES, "holds no images"),
        (PIXELS[:, :2], CLASSES, "the network's 3 channels from 2"),
        (PIXELS, CLASSES[:5], "each of 6 images"),
        (PIXELS, CLASSES + 1, "width 4, but the networks take width 3"),
        (PIXELS, np.ones([6, 2]), "width 2, but the networks take width 3"),
        (PIXELS, CLASSES - 1, "class numbers from 0"),
        (PIXELS, None, "has none"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_arrays_and_labels_are_named_up_front(images, labels, message, tmp_path):
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "labels.npy", CLASSES if labels is None else labels)
    with pytest.raises(tfutil.Error, match=message):
        opened = data.open_images(tmp_path / "images.npy", SHAPE)
        file = None if labels is None else tmp_path / "labels.npy"
        data.TrainingSet(opened, data.read_labels(opened, file), 3, 0).description()


class Numbered(list):
    take = staticmethod(np.array)


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 3), st.integers(0, 20))
def test_ranks_interleave_one_stream_that_shows_each_image_once_an_epoch(count, ranks, each, start):
    training_set, size = data.TrainingSet(Numbered(range(count)), None, 0, 5), ranks * each
    stream = training_set.batch(range(40 * count))[0]
    assert (np.sort(stream.reshape(40, count)) == np.arange(count)).all()
    assert len(np.unique(stream.reshape(40, count), axis=0)) > (count > 1)
    for rank in range(ranks):
        batches = training_set.batches(start, size, rank, ranks)
        got = np.concatenate([next(batches)[0] for _ in range(2)])
        np.testing.assert_array_equal(got, stream[start + rank : start + 2 * size : ranks])


def write_npy(path, order="C"):
    np.save(f"{path}.npy", np.array(PIXELS.transpose(0, 2, 3, 1), ">i2", order=order))
    return path.with_suffix(".npy")


@pytest.mark.parametrize("order", "CF")
def test_an_array_is_read_in_either_order(order, tmp_path):
    images = data.open_images(write_npy(tmp_path / "set", order), None)
    np.testing.assert_array_equal(contents(images), PIXELS, strict=True)


@pytest.mark.parametrize("write", [write_npy, write_npz, write_zip, write_records])
@pytest.mark.parametrize("change", ["shrink", "rewrite", "remove"])
def test_a_set_that_changes_in_mid_run_is_named(write, change, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(image_sets, "MOST_BYTES_COPIED", 0)
    path = write(tmp_path / "set")
    file = path / "set-r03.tfrecords" if path.is_dir() else path
    os.utime(file, (0, 0))
    training_set = data.TrainingSet(data.open_images(path, SHAPE), None, 0, 0)
    training_set.description()
    if change == "remove":
        file.unlink()
    else:
        file.write_bytes(b"" if change == "shrink" else file.read_bytes()[::-1])
    with pytest.raises(tfutil.Error, match=f"{file.name} (has changed|is gone)"):
        next(training_set.batches(0, 6, 0, 1))


def test_an_image_or_labels_that_change_in_mid_run(tmp_path):
    images = data.open_images(write_folder(tmp_path / "set"), SHAPE)
    np.save(tmp_path / "labels.npy", np.eye(6))
    training_set = data.TrainingSet(images, data.read_labels(images, tmp_path / "labels.npy"), 6, 0)
    (tmp_path / "labels.npy").write_bytes(b"")
    assert (training_set.batch(range(6))[1].sum(0) == 1).all()
    shutil.rmtree(tmp_path / "set")
    np.testing.assert_array_equal(contents(images), PIXELS)


def test_a_record_set_never_takes_the_labels_of_another(tmp_path):
    folder = write_records(tmp_path / "set")
    (folder / "set-rxx.labels").rename(folder / "other-rxx.LABELS")
    assert data.read_labels(data.open_images(folder, SHAPE), None).shape == (6, 3)
    (folder / "set-r02.tfrecords").rename(folder / "other-r02.tfrecords")
    with pytest.raises(tfutil.Error, match="has none"):
        data.read_labels(data.open_images(folder, SHAPE), None)


def test_a_record_file_can_be_named_and_must_be_if_two_fit(tmp_path):
    folder = write_records(tmp_path / "set")
    other = shutil.copy(folder / "set-r03.tfrecords", folder / "other-r03.tfrecords")
    with pytest.raises(tfutil.Error, match="several files of the same resolution"):
        data.open_images(folder, None)
    np.testing.assert_array_equal(contents(data.open_images(other, None)), PIXELS)


def test_records_of_mixed_sizes_are_only_for_fitting(tmp_path):
    records = sorted(write_records(tmp_path / "set").glob("*.tfrecords"))
    (path := tmp_path / "mixed.tfrecords").write_bytes(b"".join(x.read_bytes() for x in records))
    with pytest.raises(tfutil.Error, match=r"Record 6 .* has shape \[3, 4, 8\]"):
        list(tfutil.TFRecordDataset(path, labels=False))
    assert contents(data.open_images(path, SHAPE)).shape == (12, *SHAPE)
    (path := tmp_path / "empty.tfrecords").touch()
    with pytest.raises(tfutil.Error, match="holds no records"):
        data.open_images(path, None)


def test_folders_that_are_numbers_are_those_classes(tmp_path):
    folder = write_folder(tmp_path / "set")
    for name, number in (("ant", "10"), ("bee [1]", "2"), ("çat", "05")):
        (folder / name).rename(folder / number)
    images = data.open_images(folder, None)
    rows = [PIXELS.tolist().index(each) for each in contents(images).tolist()]
    assert data.read_labels(images, None).tolist() == [[10, 2, 5][i] for i in CLASSES[rows]]


def test_a_record_set_is_a_torch_dataset(tmp_path):
    path = write_records(tmp_path / "set")
    dataset = pickle.loads(pickle.dumps(tfutil.TFRecordDataset(path, resolution=2)))
    assert (len(dataset), dataset.shape) == (6, (3, 2, 4))
    for rank in range(2):
        sampler = DistributedSampler(dataset, 2, rank, shuffle=False)
        workers = {"num_workers": 1, "multiprocessing_context": "fork"} if rank else {}
        ((images, labels),) = DataLoader(dataset, 3, sampler=sampler, **workers)
        np.testing.assert_array_equal(images.numpy(), PIXELS[rank::2, :, ::2, ::2], strict=True)
        np.testing.assert_array_equal(labels.numpy(), np.eye(3, dtype=np.float32), strict=True)
    image, label = tfutil.TFRecordDataset(path, labels=False)[-1]
    assert (image.tolist(), label.shape) == (PIXELS[-1].tolist(), (0,))
    np.save(tmp_path / "classes.npy", CLASSES)
    numbered = tfutil.TFRecordDataset(path, labels=tmp_path / "classes.npy")
    assert [label.item() for _, label in numbered] == list(CLASSES)
    with pytest.raises(tfutil.Error, match="no images of resolution 8, only of 2, 4"):
        tfutil.TFRecordDataset(path, 8)
    with pytest.raises(tfutil.Error, match="Cannot read the set"):
        tfutil.TFRecordDataset(tmp_path / "missing")
