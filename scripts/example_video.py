"""Teach a small recurrent network to predict a bouncing blob, in two towers.

python scripts/example_video.py LOG_DIR [STEPS]
tensorboard --logdir LOG_DIR
"""

import sys

import torch
from torch import nn

import torchtfutil as tfutil
from torchtfutil import backend, towers, video

SIZE, SEEN, PREDICTED, BATCH, TOWERS = 16, 3, 7, 32, 2


def bouncing_blobs(count):
    """Clips of [batch, time, height, width, 1], with values from 0 to 1."""
    start, speed = torch.rand(count, 1, 2), 0.3 * (torch.rand(count, 1, 2) - 0.5)
    path = start + speed * torch.arange(SEEN + PREDICTED)[:, None]
    centres = 1 + (SIZE - 3) * (1 - (path % 2 - 1).abs())  # folded back at the walls
    points = video.with_flat_batch(video.pixel_distribution, ndims=2)(centres, SIZE, SIZE)
    gaps = torch.arange(SIZE) - torch.arange(SIZE)[:, None]
    blur = torch.exp(-(gaps**2) / 4)
    return (blur @ points @ blur)[..., None]


class Predictor(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(SIZE**2, width), nn.ReLU())
        self.cell = nn.GRUCell(width, width)
        self.decoder = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, SIZE**2),
            nn.Unflatten(1, (SIZE, SIZE, 1)),
        )

    def forward(self, seen):
        codes = video.with_flat_batch(self.encoder)(video.transpose_batch_time(seen))
        states, _ = video.unroll_rnn(self.cell, video.maybe_pad_or_slice(codes, SEEN + PREDICTED))
        frames = video.with_flat_batch(self.decoder, ndims=2)(states[SEEN:])
        return video.transpose_batch_time(frames)


def enlarged(clips):
    return clips.repeat_interleave(3, 2).repeat_interleave(3, 3)


def main(log_dir, steps=1500):
    tfutil.init_tf({"rnd.tf_random_seed": 0})
    backend.tied_session()
    net = tfutil.Network("Predictor", Predictor, input_shapes=[[None, SEEN, SIZE, SIZE, 1]])
    optimizer = tfutil.Optimizer("Train", learning_rate=0.004)
    backend.save_graph(log_dir, net)  # first, as TensorBoard may follow only the newest file
    writer = tfutil.create_summary_writer(log_dir)

    def model(clips):
        predicted = towers.identity(net(clips[:, :SEEN]), "predicted")
        errors = (predicted - clips[:, SEEN:]).square()
        return {"loss": tfutil.autosummary("Loss/train", errors.mean()), "errors": errors}

    shape = [None, SEEN + PREDICTED, SIZE, SIZE, 1]
    tower = towers.TowerFunc(model, [towers.TensorSpec(shape, torch.float32, "clips")])
    held_out = bouncing_blobs(256)

    for step in range(1, steps + 1):
        results = []
        for index, clips in enumerate(bouncing_blobs(BATCH).chunk(TOWERS)):
            with towers.TrainTowerContext(f"tower{index}", index=index, total=TOWERS):
                results.append(tower(clips))
        losses = [each["loss"] for each in results]
        gradients = video.compute_averaged_gradients(optimizer, losses, var_list=net.trainables)
        video.apply_gradients(optimizer, gradients, net.trainables)
        if step % max(steps // 10, 1) == 0:
            with torch.no_grad(), towers.TowerContext("eval", is_training=False):
                tower(held_out)
            add_summaries(video.reduce_tensors(results), tower.towers["eval"])
            tfutil.save_summaries(writer, step)
            if tfutil.get_rank() == 0:
                print(f"step {step}: held-out error {tower.towers['eval']['loss']:.4f}")


def add_summaries(training, evaluation):
    truth, predicted = evaluation["clips"][:, SEEN:], evaluation["predicted"]
    pairs = enlarged(torch.stack([truth, predicted], -1)[:8])  # the truth above the prediction
    by_frame = evaluation["errors"].mean([0, 2, 3, 4])
    video.add_summaries({"batch_loss": training["loss"], "clips": pairs})
    video.add_image_summaries({"frames": pairs})
    video.add_plot_and_scalar_summaries({"psnr": -10 * by_frame.log10()}, x_offset=SEEN)
    video.add_plot_image_summaries({"error_by_frame": by_frame})
    explained = 1 - by_frame / truth.var()
    video.plot_summary("explained_variance", torch.linspace(0, 1, PREDICTED), explained.clamp(0, 1))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "video-log", *map(int, sys.argv[2:3]))
