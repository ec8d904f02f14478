import json

import numpy as np
from support import finish, launch

PROGRAM = """
import glob, json, os, pickle, random, shutil, tempfile, time
import numpy as np, PIL.Image, tensorflow as tf

rank = int(os.environ["RANK"])
os.chdir(os.path.dirname(__file__))
np.random.seed(1000), random.seed(1), tf.set_random_seed(1)
time.sleep(0.2 * rank)  # long enough for rank 0 to make the folder, if it did not wait
folder = "runs/%d" % len(glob.glob("runs/*"))
assert not os.path.exists(folder)
os.makedirs(folder)
if os.path.exists("stale"):
    shutil.rmtree("stale")
os.mkdir("stale")

batch = tf.Variable(tf.zeros([8, 3]), trainable=False)
noise = tf.random_normal([8, 3], seed=5)
y = tf.layers.batch_normalization(tf.layers.dense(batch, 2), training=True)
scale = tf.Variable(np.random.rand(2), dtype=tf.float32)
with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    step = tf.train.AdamOptimizer(0.1).minimize(tf.reduce_mean(tf.exp(y * scale)))
model, seen = [x for x in tf.global_variables() if x is not batch], {}
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    seen["start"] = [x.tolist() for x in session.run(model)]
    scale.load(np.random.rand(2))
    for _ in range(3):
        session.run(batch.assign(noise))
        session.run(step)
    seen["end"] = [x.tolist() for x in session.run(model)]
    seen["own"] = [session.run(batch).tolist(), np.random.rand(), random.random()]

time.sleep(0.2 * (1 - rank))  # so that rank 1 cannot rely on rank 0's files
with open(folder + "/part", "wb") as file:
    pickle.dump(rank, file)
assert glob.glob(folder + "/par*") == [folder + "/part"] and "part" in os.listdir(folder)
os.replace(folder + "/part", folder + "/snapshot.pkl")
shutil.copy(folder + "/snapshot.pkl", folder + "/copy.pkl")
with open(folder + "/copy.pkl", "rb") as file:
    assert pickle.load(file) == rank
os.remove(folder + "/copy.pkl")
PIL.Image.new("L", (1, 1), rank).save(folder + "/grid.png")
with open(folder + "/log.txt", "a") as file:
    print(rank, file=file)
with tempfile.TemporaryDirectory() as own:
    open(own + "/x", "w").close()
    assert os.listdir(own) == ["x"]
with open(folder + "/seen%d.json" % rank, "w") as file:
    json.dump(seen, file)
"""


def test_two_ranks_train_one_model_in_one_folder(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "stale/old").mkdir(parents=True)
    finish(launch(2, "-m", "torchtfutil", "run", tmp_path / "program.py"))

    (folder,) = (tmp_path / "runs").iterdir()
    names = {"snapshot.pkl", "grid.png", "log.txt", "seen0.json", "seen1.json"}
    assert {each.name for each in folder.iterdir()} == names
    assert (folder / "log.txt").read_text() == "0\n"
    assert np.load(folder / "snapshot.pkl", allow_pickle=True) == 0
    assert list((tmp_path / "stale").iterdir()) == []
    first, second = (json.loads((folder / f"seen{rank}.json").read_text()) for rank in (0, 1))
    assert first["start"] == second["start"]
    assert first["end"] == second["end"] != first["start"]
    assert all(a != b for a, b in zip(first["own"], second["own"], strict=True))
    assert first["own"][1] == np.random.RandomState(1000).rand(5)[-1]
