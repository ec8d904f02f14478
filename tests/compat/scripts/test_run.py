"""`torchtfutil run`, on scripts that make the calls of the old ones."""

import gzip
import os
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from support import FIXTURES, assert_close, fixture_arrays, legacy_pickle, op_source

import torchtfutil as tfutil
from torchtfutil.cli.main import main

HEADER = "import pickle, sys, numpy as np, PIL.Image, tensorflow as tf, dnnlib, tfutil\n"
HEADER += "import dnnlib.tflib as tflib\n"
STYLED = FIXTURES / "styled.pkl"


def script(text, name="script.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEADER + textwrap.dedent(text))
    return name


def reading(name, reader="pickle.load(file)"):
    return f"with open({name!r}, 'rb') as file:\n    {reader}"


def picture(path):
    return np.asarray(PIL.Image.open(path)).transpose(2, 0, 1)


def test_a_script_that_submits_a_run_and_sets_noise(styled):
    script(
        """
        def paint(source, seeds):
            tflib.init_tf()
            with dnnlib.util.open_url(source) as stream:
                net = pickle.load(stream, encoding="latin1")
            noises = [v for k, v in net.components.synthesis.vars.items() if "noise" in k]
            options = dnnlib.EasyDict(randomize_noise=False, truncation_psi=0.5)
            options.output_transform = dict(func=tflib.convert_images_to_uint8, nchw_to_nhwc=True)
            for seed in seeds:
                draw = np.random.RandomState(seed).randn
                tflib.set_vars({each: draw(*each.shape.as_list()) for each in noises})
                (pixels,) = net.run(draw(1, *net.input_shape[1:]), None, **options)
                PIL.Image.fromarray(pixels).save(dnnlib.make_run_dir_path(f"{seed}.png"))
                print("painted", seed)

        if __name__ == "__main__":
            config = dnnlib.SubmitConfig()
            config.submit_target = dnnlib.SubmitTarget.LOCAL
            config.local.do_not_copy_source_files = True
            config.run_dir_root, config.run_desc = "results", "paint"
            dnnlib.submit_run(config, "painter.paint", source=sys.argv[1], seeds=[3, 4])
            assert dnnlib.submit_config is None
            tf.tpu.rewrite(None)  # how a real process ends on an error
        """,
        "old/painter.py",
    )
    for name in ("dnnlib", "tfutil", "tensorflow"):
        Path(f"old/{name}.py").write_text("raise SystemExit('the copy beside the script')")
    os.makedirs("results/00006-earlier")
    line = [sys.executable, "-m", "torchtfutil", "run", "old/painter.py", STYLED]
    result = subprocess.run(line, capture_output=True, text=True, check=False, timeout=120)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "uses tf.tpu.rewrite" in result.stderr and result.stdout.endswith("painted 4\n")
    assert "painted 4" in Path("results/00007-paint/log.txt").read_text()
    for seed in (3, 4):
        draw = np.random.RandomState(seed).randn
        styled.set_var("Painter/noise0", draw(1, 1, 4, 6))
        styled.set_var("Painter/noise1", draw(1, 1, 8, 12))
        image = styled.run(draw(1, 5), None, randomize_noise=False, truncation_psi=0.5)[0]
        expected = np.clip(image * 127.5 + 127.5, 0, 255)
        np.testing.assert_allclose(picture(f"results/00007-paint/{seed}.png"), expected, atol=0.501)


def test_a_script_with_only_a_session_gives_tensorflows_numbers(command):
    recorded = fixture_arrays("growing")
    np.save("z.npy", recorded["in0"])
    text = """
        tf.InteractiveSession()
        with open(sys.argv[1], "rb") as file:
            net = pickle.load(file)
        tfutil.set_vars({net.find_var("lod"): 0.4})
        z = np.stack(row for row in np.load("z.npy"))
        np.save("out.npy", net.run(z, np.zeros([len(z)] + net.input_shapes[1][1:], np.float)))
        PIL.Image.new("L", (2, 2)).resize((1, 1), PIL.Image.ANTIALIAS)
        """
    command("run", script(text), FIXTURES / "growing.pkl")
    assert_close(np.load("out.npy"), recorded["1/out0"])


def test_arguments_and_exit_status_are_the_scripts(command, capsys):
    args = ["--help", "--trust", "--", "-h", "--traceback", "run"]
    name = script("print(sys.argv)")
    own = ["--source-path", ".", "--device", "cpu", "--traceback"]
    assert command("run", *own, name, *args) == f"{[name, *args]}\n"
    command("run", "--device", "abacus", name, error="Device 'abacus' cannot be used")
    for text, status in (("sys.exit(3)", 3), ("raise EOFError('its own')", 1)):
        with pytest.raises(SystemExit) as stop:
            main(["run", script(text)])
        assert stop.value.code == status
    assert capsys.readouterr().err.startswith('Traceback (most recent call last):\n  File "script')
    command("run", "absent.py", error="There is no script absent.py")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.mark.parametrize(
    "reader",
    [
        "pickle.load(file)",
        "pickle.loads(file.read())",
        "pickle.Unpickler(file).load()",
        "__import__('_pickle').load(file)",
        "type('Own', (pickle.Unpickler,), {'find_class': lambda _, module, name: "
        "getattr(__import__(module), name)})(file).load()",
    ],
)
def test_unpickling_is_restricted(reader, command):
    Path("bad").write_bytes(pickle.dumps(MakesAFolder()))
    command("run", script(reading("bad", reader)), error="script.py, line 4: ")
    assert not Path("marker").exists()


def test_numpys_unpickling_is_restricted_too(command):
    np.save("good.npy", {"a": 1})
    np.save("bad.npy", MakesAFolder())
    name = script("print(np.load(sys.argv[1], allow_pickle=True).item())")
    assert command("run", name, "good.npy") == "{'a': 1}\n"
    command("run", name, "bad.npy", error="mkdir")
    assert not Path("marker").exists()


def test_a_pickle_cannot_ask_for_trust(command):
    source = op_source("x", "open('note', 'w').close()", x=(1, 3))
    plain = legacy_pickle(source, protocol=2, _trusted=True).getvalue()
    asking = plain.replace(b"tfutil\nNetwork", b"torchtfutil.network.network\ntrusted_network")
    assert asking != plain
    Path("net").write_bytes(asking)
    command("run", script(reading("net")), error="open")
    assert not Path("note").exists()


def test_trust_lifts_both_guards(command):
    source = op_source("x", "open('note', 'w').close()", x=(1, 3))
    Path("net").write_bytes(legacy_pickle(source, extra=MakesAFolder()).getvalue())
    command("run", "--trust", script(reading("net")))
    assert (Path("marker").exists(), Path("note").exists()) == (True, True)


def test_source_is_guarded_and_finds_its_siblings_beside_the_script(command):
    name = script("print(pickle.load(open('net', 'rb')).run([[1, 2, 3]]))", "old/script.py")
    Path("old/gains.py").write_text("GAIN = 2")
    Path("net").write_bytes(
        legacy_pickle(op_source("x * gains.GAIN", "import gains", x=(1, 3))).getvalue()
    )
    assert command("run", name) == "[[2. 4. 6.]]\n"
    Path("old/gains.py").write_text("GAIN = open('marker', 'w')")
    command("run", name, error="open")
    assert not Path("marker").exists()


def test_a_training_snapshot_unpickles_as_the_old_ones_did(command):
    reader = "_, D, Gs = pickle.load(file); print(D.name, Gs.name)"
    name = script(reading(str(FIXTURES / "snapshot_v1.safetensors"), reader))
    assert command("run", name).split() == ["D", "Gs"]


def test_restricted_unpickling_still_does_what_scripts_need(command, styled):
    tfutil.save(styled, "converted")
    Path("packed").write_bytes(gzip.compress(STYLED.read_bytes()))
    Path("renamed").write_bytes(
        legacy_pickle(op_source("x", x=(1, 3)), protocol=3).getvalue().replace(b"Network", b"Net")
    )
    Path("page").write_text("<html>")
    text = """
        import io
        for name in ("converted", "packed"):
            net = pickle.load(open(name, "rb"))
            print(pickle.loads(pickle.dumps([net]))[0].vars["centre"].shape.as_list())

        class Renaming(pickle.Unpickler):
            def find_class(self, module, name):
                return tfutil.Network if name == "Net" else super().find_class(module, name)

        print(Renaming(open("renamed", "rb"), encoding="latin1").load().name)
        print(pickle.loads(b"\\x80\\x02U\\x01a.", encoding="bytes"))
        stream = io.BytesIO(pickle.dumps(1, 0) + pickle.dumps([2]))
        try:
            while True:
                print(pickle.load(stream))
        except EOFError:
            print("end")
        """
    assert command("run", script(text)).split() == ["[4]", "[4]", "N", "b'a'", "1", "[2]", "end"]
    command("run", script(reading("page")), error="page is a web page")
    command("run", script("pickle.loads(b'')"), error="is cut off")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("tf.compat.v1.tpu.rewrite(1)", "tf.tpu.rewrite"),
        ("class Model(tf.keras.Model): pass\nModel()", "tf.keras.Model"),
        ("tf.cast(1, tf.qint8)", "tf.qint8"),
        ("from dnnlib.tflib.ops.upfirdn_2d import f; f(0)", "dnnlib.tflib.ops.upfirdn_2d.f"),
        ("tf.enable_eager_execution()", "eager execution"),
    ],
)
def test_what_we_lack_is_an_error_with_the_scripts_line(line, name, command):
    number = 3 + line.count("\n")
    command("run", script(line), error=f"script.py, line {number}: The program uses {name}, which")


@pytest.mark.parametrize(
    ("fault", "last"),
    [
        ("tf.tpu.rewrite(1)", "model.py, line 4: The program"),
        ("tf.Graph().as_graph_element(1)", ""),
    ],
)
def test_a_traceback_has_only_the_programs_lines(fault, last, capsys):
    script(f"def build():\n    {fault}", "model.py")
    with pytest.raises(SystemExit) as stop:
        main(["run", script("import model\nmodel.build()")])
    places = re.findall(r'File ".*?(\w+\.py)", line (\d+)', capsys.readouterr().err)
    assert places == [("script.py", "4"), ("model.py", "4")]
    assert last in str(stop.value.code)


def test_a_run_gets_its_config_and_a_context_that_keeps_time(command, monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr("time.time", lambda: clock.now)
    monkeypatch.setitem(sys.modules, "clock", clock)
    text = """
        import clock
        def work(submit_config):
            with dnnlib.RunContext.get() as context:
                for step in (5, 3):
                    clock.now += step
                    context.update()
                clock.now += 1
                print(submit_config.run_id, context.should_stop(), context.get_time_since_start())
                print(context.get_last_update_interval(), context.get_time_since_last_update())
        if __name__ == "__main__":
            config = dnnlib.SubmitConfig()
            config.run_dir_root = "results"
            dnnlib.submit_run(config, "timed.work")
        """
    assert command("run", script(text, "timed.py")).endswith("0 False 9.0\n3.0 1.0\n")
