"""Graphs and checkpoints as they are published: compressed, in archives, or as file objects."""

import bz2
import gzip
import io
import os
import pickle
import re
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from archive_support import (
    CLUTTER,
    COMPRESSIONS,
    GAINS,
    PACKINGS,
    example_in,
    gain,
    pack,
    packed,
    refusal,
    stored,
    under,
    unseekable,
    write,
)
from PIL import Image
from support import FIXTURES, assert_same_variables

import torchtfutil as tfutil
from torchtfutil import checkpoints

pytestmark = pytest.mark.usefixtures("temporary")


@pytest.mark.parametrize("ending", PACKINGS)
def test_each_form_opens_at_the_top_and_in_folders(forms, ending):
    for form, expected in GAINS.items():
        files = forms[form] | CLUTTER
        for members in (under(".", files), under("a/modèle", files) | CLUTTER):
            assert gain(path := pack(f"net.{ending}", members)) == expected
            assert form == "frozen" or stored(path) == expected


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_a_compressed_graph_finds_the_variables_beside_it(forms, ending):
    for form, expected in {**GAINS, "text": 2}.items():
        files = dict(forms[form])
        name = next(each for each in files if re.search(r"meta|frozen|saved_model|pbtxt", each))
        files[f"{name}.{ending}"] = COMPRESSIONS[ending](files.pop(name))
        write(under(form, files))
        assert gain(f"{form}/{name}.{ending}") == gain(form) == expected
    assert gain("checkpoint/model.ckpt") == stored(f"checkpoint/model.ckpt.meta.{ending}") == 3
    write(under("frozen", forms["frozen"]))
    assert gain("frozen") == 2  # the compressed copy is no second graph


def test_a_network_is_named_after_the_users_file(forms):
    write({"frozen.pb.gz": gzip.compress(forms["frozen"]["frozen.pb"])})
    paths = ["frozen.pb.gz", pack("gan.tar.gz", forms["hub"]), pack("big/2.tar.gz", forms["hub"])]
    assert [tfutil.load_graph(path).name for path in paths] == ["frozen", "gan", "big"]


def test_an_archive_of_several_forms_opens_as_its_folder_does(forms):
    files = forms["frozen"] | forms["checkpoint"] | under("saved_model", forms["saved"]) | CLUTTER
    write(under("ssd", files))
    path = pack("zoo.tar.gz", under("ssd", files))
    assert gain(path) == stored(path) == gain("ssd") == 3
    for member, expected in (("frozen.pb", 2), ("model.ckpt", 3), ("saved_model", 5)):
        assert gain(f"{path}/ssd/{member}") == expected
    assert gain(f"{path}/ssd/model.ckpt.meta", checkpoint=f"{path}/ssd/saved_model") == 5
    assert gain(example_in(refusal(gain, f"{path}/frozen.pb"))) == 2


def test_a_state_file_above_the_steps_chooses_one(forms):
    other = {k.replace("variables/variables", "best"): v for k, v in forms["saved"].items()}
    del other["saved_model.pb"]
    files = under("run", forms["checkpoint"] | other)
    files |= {"checkpoint": b'model_checkpoint_path: "run/best"'}
    files["run/best.meta"] = files["run/model.ckpt.meta"]
    write(under("plain", files))
    assert gain(path := pack("net.zip", files)) == stored(path) == stored("plain") == 5


def test_an_ambiguous_archive_says_how_to_name_a_member(forms):
    two = {"b.pb": forms["frozen"]["frozen.pb"], **forms["frozen"]}
    apart = under("a", forms["checkpoint"]) | under("b/c", forms["saved"])
    runs = {f"{run}{name}": data for run in "ab" for name, data in forms["checkpoint"].items()}
    runs = {name: data for name, data in runs.items() if "ckpt" in name}
    for files, read, listed, expected in (
        (two, gain, "b.pb, frozen.pb", 2),
        (apart, gain, "a, b/c/saved_model.pb", 3),
        (apart, stored, "a, b/c/variables", 3),
        (runs, stored, "amodel.ckpt, bmodel.ckpt", 3),
    ):
        message = refusal(read, pack("net.zip", files))
        assert message.startswith("net.zip holds") and listed in message
        assert read(example_in(message)) == expected
    message = refusal(gain, io.BytesIO(packed(two, "tar")))
    assert gain(example_in(message).replace("ARCHIVE", pack("net.tar", two))) == 2


@pytest.mark.parametrize("ending", ["tar.gz", "zip"])
def test_what_lies_beside_a_model_is_never_taken_for_it(forms, critic, command, ending):
    np.save(array := io.BytesIO(), np.zeros(3))
    np.savez(arrays := io.BytesIO(), w=np.zeros(3))
    words = pickle.dumps({"Network": np.zeros(3), "w": np.zeros(3)})
    extras = {"mean.npy": array.getvalue(), "stats.npz": arrays.getvalue(), "words.pkl": words}
    run = under("run", forms["checkpoint"])
    assert stored(path := pack(f"run.{ending}", extras | run)) == 3
    assert "TensorFlow V2" in command("inspect", path)
    tfutil.save(critic, saved := io.BytesIO())
    old = (FIXTURES / "critic.pkl").read_bytes()
    for data in (old, bz2.compress(old), pickle.dumps(critic), saved.getvalue()):
        path = pack(f"net.{ending}", {**extras, "nets/critic": data})
        assert_same_variables(tfutil.load(path), critic)
        assert tfutil.load_checkpoint_vars(path).keys() == critic.vars.keys()
    path = pack(f"both.{ending}", {"nets/critic": old, **forms["frozen"], **run})
    command("inspect", path, error="several models")
    assert "several models: nets/critic, run" in refusal(stored, path)
    path = pack(f"data.{ending}", {"mean.npy": array.getvalue(), "run.tar": packed(run, "tar")})
    assert "several models" in refusal(stored, path)


def test_only_the_network_is_unpacked_from_a_release(critic, monkeypatch):
    data, old = bytes(2**21), (FIXTURES / "critic.pkl").read_bytes()
    files = {"a.pkl": old, "faces.tfrecords": data, "faces.zip": packed({"a": data}, "tar")}
    one, two = pack("one.zip", files), pack("two.zip", {**files, "b.pkl": old + data})
    monkeypatch.setattr(tfutil.limits, "decompressed_bytes", 2**20)
    with open(one, "rb") as opened:
        for source in (one, opened, example_in(refusal(tfutil.load, two))):
            assert_same_variables(tfutil.load(source), critic)


def test_every_reader_of_checkpoints_takes_an_archive(forms):
    files = {name.replace(".ckpt", "-7"): data for name, data in forms["checkpoint"].items()}
    del files["checkpoint"]
    np.save(mean := io.BytesIO(), np.zeros(3))
    path = pack("net.zip", under("run", {**files, "mean.npy": mean.getvalue()}))
    write(forms["checkpoint"] | forms["saved"])
    assert gain("saved_model.pb", checkpoint=path) == 3
    tfutil.restore(module := torch.nn.ParameterDict({"w": torch.zeros(3)}), path)
    assert module["w"].tolist() == [3] * 3
    assert checkpoints.get_checkpoint_path(path) == "net.zip/run/model-7"
    assert checkpoints.get_all_checkpoints(path) == [("net.zip/run/model-7.index", 7)]
    variable = tfutil.get_variable("w", initializer=np.zeros(3, np.float32))
    saver, prefix = checkpoints.get_checkpoint_restore_saver(path)
    saver.restore(None, prefix)
    assert variable.tolist() == [3] * 3
    checkpoints.save_variables([variable], "own/vars")
    variable.data.zero_()
    checkpoints.restore_variables(
        pack("own.tar", {p.name: p.read_bytes() for p in Path("own").iterdir()})
    )
    assert variable.tolist() == [3] * 3


def test_a_v1_checkpoint_and_arrays_compressed_or_packed():
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable([4.0], name="w").initializer)
        tf.train.Saver(write_version=1).save(session, "./vgg.ckpt")
    np.savez("vgg.npz", w=[4.0])
    np.save("w.npy", [4.0])
    for name in ("vgg.ckpt", "vgg.npz", "w.npy"):
        write({f"{name}.gz": gzip.compress(data := Path(name).read_bytes())})
        assert stored(f"{name}.gz") == stored(pack("slim.tar.gz", {name: data, **CLUTTER})) == 4
        assert stored(pack("member.zip", {name: data}) + f"/{name}") == 4
        assert stored(pack("both.zip", {"slim.tgz": Path("slim.tar.gz").read_bytes()})) == 4


def test_a_reader_keeps_its_files_until_it_is_closed_or_dropped(forms, temporary):
    path = pack("net.tar", forms["checkpoint"])
    with checkpoints.open_checkpoint(path) as reader:
        assert (reader.path, reader["w"][0]) == ("net.tar/model.ckpt", 3)
    assert "is closed" in refusal(reader.get_tensor, "w")
    reader = checkpoints.open_checkpoint(path)
    assert list(temporary.iterdir())
    del reader


def test_messages_name_the_member(forms):
    files = forms["checkpoint"]
    data = "model.ckpt.data-00000-of-00001"
    pointer = b"version https://git-lfs.github.com/spec/v1"
    for members, read, message in (
        ({**files, data: b"x"}, gain, f"net.zip/{data} is cut off"),
        (
            {**files, "later.index": b"x", "checkpoint": b'model_checkpoint_path: "later"'},
            stored,
            "net.zip/later.index (1 bytes) is cut off",
        ),
        (
            {"model.ckpt.meta": files["model.ckpt.meta"]},
            gain,
            "net.zip/model.ckpt.meta has no check",
        ),
        ({"a/frozen.pb": pointer, **CLUTTER}, gain, "net.zip/a/frozen.pb is a Git LFS pointer"),
        (forms["frozen"] | CLUTTER, stored, "net.zip, once unpacked, is a TensorFlow graph"),
        (forms["frozen"] | CLUTTER, tfutil.load, "Open it with torchtfutil.load_graph"),
        (CLUTTER, gain, "no TensorFlow graph in it: it holds README.md, labels.pbtxt, panda.jpg."),
        ({"a": b"", "a/b": b"", **files}, gain, "net.zip/a is both a file and a folder"),
        ({"a/" * 200 + "b": b""}, gain, "folders more than 100 deep"),
    ):
        assert message in refusal(read, pack("net.zip", members))
    pack("net.zip", {**files, "checkpoint": b'model_checkpoint_path: "gone"'})
    with pytest.warns(tfutil.NetworkWarning, match="^net.zip/checkpoint names 'gone'"):
        assert stored("net.zip") == 3


def test_a_sound_file_is_not_called_damaged(forms):
    write(under("hub", {**forms["hub"], "keras_metadata.pb": b"\n\6\x12\4root"}))
    assert gain("hub/tfhub_module.pb") == gain("hub/keras_metadata.pb") == 5
    assert stored("hub/tfhub_module.pb") == 5
    index = gzip.compress(forms["checkpoint"]["model.ckpt.index"])
    for name, data, read, message in (
        ("tfhub_module.pb", b"\x08\x03", gain, "the folder that also has saved_model.pb"),
        ("paper.pb", b"%PDF-1.4\0", gain, "any other kind of file"),
        ("net.pkl.gz", gzip.compress((FIXTURES / "critic.pkl").read_bytes()), gain, "is a pickle"),
        ("model.index.gz", index, stored, "compressed on its own"),
    ):
        write({name: data})
        assert message in (given := refusal(read, name)) and "damaged" not in given


def test_a_text_graph_as_it_is_typed_and_saved(forms):
    text = forms["text"]["graph.pbtxt"]
    write(
        {"mac/GRAPH.PBTXT": (b"# A model\n" + text.replace(b"\n", b" # a\n")).replace(b"\n", b"\r")}
    )
    assert gain("mac") == 2
    asset = b'[type.googleapis.com/tensorflow.AssetFileDef] { filename: "labels.txt" }'
    assets = b'collection_def { key: "assets" value { any_list { value { %b } } } }' % asset
    assert gain(io.BytesIO(b"graph_def { %b } %b" % (text, assets))) == 2
    for old, new, message in (
        (b"float_val", b"float_vals", 'no field named "float_vals"'),
        (b'"Mul"', b'"Mul."', "the name 'y' and the op 'Mul.'"),
        (b'"Mul"', b'"Addons>Mul"', "Addons>Mul (y)"),
    ):
        assert message in refusal(gain, io.BytesIO(text.replace(old, new)), outputs="y")


def test_a_state_file_with_no_break_spaces(forms):
    state = 'model_checkpoint_path\xa0:\xa0"variables/variables"'.encode()
    files = forms["checkpoint"] | forms["saved"] | {"checkpoint": state}
    assert stored(pack("net.tar", files) + "/checkpoint") == 5


def test_load_graph_takes_file_objects(forms):
    frozen, meta = forms["frozen"]["frozen.pb"], forms["checkpoint"]["model.ckpt.meta"]
    for data in (frozen, gzip.compress(frozen), packed(forms["frozen"], "zip")):
        (midway := io.BytesIO(b"abc" + data)).seek(3)
        assert gain(midway) == gain(unseekable(data)) == 2
    assert gain(unseekable(packed(forms["hub"], "tar.gz"))) == 5
    write({**forms["checkpoint"], "model.ckpt.meta.gz": gzip.compress(meta)})
    with open("model.ckpt.meta", "rb") as plain, gzip.open("model.ckpt.meta.gz") as compressed:
        assert gain(plain) == gain(compressed) == 3
    assert gain(io.BytesIO(meta), checkpoint=io.BytesIO(packed(forms["saved"], "tar"))) == 5
    assert "Name them with checkpoint=" in refusal(gain, io.BytesIO(meta))
    with zipfile.ZipFile(pack("net.zip", forms["checkpoint"])) as archive:
        # It only shares its name with the file beside the checkpoint.
        assert "Name them with checkpoint=" in refusal(gain, archive.open("model.ckpt.meta"))
    with open("model.ckpt.meta") as text:
        assert "opened with 'rb'" in refusal(gain, text)
    assert "open with 'rb'" in refusal(gain, plain)
    assert "cannot be read" in refusal(
        gain, gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(meta)[:-9]))
    )


def test_a_named_pipe(forms):
    os.mkfifo("pipe")
    data = packed(forms["checkpoint"], "tar.gz")
    threading.Thread(target=write, args=[{"pipe": data}], daemon=True).start()
    assert gain("pipe") == 3


def test_save_takes_file_objects(critic):
    parts = []

    def take_some(data):
        parts.append(data[:1000])
        return len(parts[-1])

    tfutil.save(critic, memory := io.BytesIO())
    tfutil.save(critic, SimpleNamespace(write=take_some))
    with open("plain", "wb") as plain, gzip.open("packed", "wb") as compressed:
        tfutil.save(critic, plain)
        tfutil.save(critic, compressed)
    in_tar = packed({"a/net": memory.getvalue(), **CLUTTER}, "tar.gz")
    for source in ("plain", "packed", *map(io.BytesIO, (b"".join(parts), in_tar))):
        assert_same_variables(tfutil.load(source), critic)
    with open("text", "w") as text, open("plain", "rb") as readable:
        for file in (text, readable, plain, io.StringIO()):
            assert "open with 'wb'" in refusal(tfutil.save, critic, file)


def test_the_commands(forms, command):
    write({"frozen.pb.gz": gzip.compress(forms["frozen"]["frozen.pb"])})
    Image.new("RGB", (4, 4), (10, 20, 30)).save("in.png")
    models = {"frozen.pb.gz": 2, pack("inception.tar.gz", forms["frozen"] | CLUTTER): 2}
    models[pack("hub.zip", under("1", forms["hub"]))] = 5
    for path, expected in models.items():
        assert "built by a TensorFlow graph" in command("inspect", path)
        command("convert", path, "net.safetensors", "--force")
        assert tfutil.load("net.safetensors").get_var("w").mean() == expected
        command("convert", path, "net.npz", "--force")
        assert stored("net.npz") == expected
    path = pack("run.tar", forms["checkpoint"])
    assert command("inspect", path).startswith("run.tar/model.ckpt: TensorFlow V2")
    command("apply", path, "in.png", "--out", "out", "--range", "0,255", "--checkpoint", "hub.zip")
    with Image.open("out/in.png") as image:
        assert image.getpixel((0, 0)) == (50, 100, 150)
    assert "Matches TensorFlow" in command("verify", path, "--size", 2)
    command("export", path, "net.py")
    two = pack("two.zip", {"b.pb": forms["frozen"]["frozen.pb"], **forms["frozen"]})
    command("inspect", two, error="such as two.zip/b.pb")


def test_a_command_knows_its_input_by_a_members_path(forms, command):
    write({"net.npz": (data := packed(under("run", forms["checkpoint"]), "zip")), "net.py": data})
    for member in ("", "/run/model.ckpt"):
        command("convert", f"net.npz{member}", "net.npz", "--force", error="is the input itself")
        command("export", f"net.py{member}", "net.py", "--force", error="is the input itself")
    assert Path("net.npz").read_bytes() == Path("net.py").read_bytes() == data
