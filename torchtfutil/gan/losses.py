"""WGAN-GP (Gulrajani et al., 2017), and non-saturating loss with R1 (Mescheder et al., 2018)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from torchtfutil.gan.players import Players
from torchtfutil.gan.settings import Loss
from torchtfutil.state.summaries import autosummary
from torchtfutil.training.optimizer import Optimizer

_DRIFT_WEIGHT = 0.001  # keeps a critic's scores near zero (Karras et al., 2018)


@dataclass
class Losses:
    """Each method gives the mean over its rows. `d_optimizer` scales the penalties' gradients."""

    players: Players
    kind: str
    penalty: float
    d_optimizer: Optimizer

    def generator(self, reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        scores, label_loss = self._judge(self.players.fakes(labels), labels)
        loss = -scores if self.kind == Loss.WGAN_GP else F.softplus(-scores)
        return autosummary("Loss/G", loss + label_loss).mean()

    def discriminator(self, reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            fakes = self.players.fakes(labels).float()
        real_scores, real_label_loss = self._judge(reals, labels)
        fake_scores, fake_label_loss = self._judge(fakes, labels)
        autosummary("Loss/real_scores", real_scores)
        autosummary("Loss/fake_scores", fake_scores)
        if self.kind == Loss.WGAN_GP:
            between = torch.lerp(reals, fakes, torch.rand(len(reals), 1, 1, 1, device=reals.device))
            norms = autosummary("Loss/mixed_norms", self._slopes(between, labels).norm(dim=1))
            loss = fake_scores - real_scores + self.penalty * (norms - 1).square()
            loss = loss + _DRIFT_WEIGHT * real_scores.square()
        else:
            loss = F.softplus(fake_scores) + F.softplus(-real_scores)
        return autosummary("Loss/D", loss + real_label_loss + fake_label_loss).mean()

    def r1(self, reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        squared_norms = self._slopes(reals, labels).square().sum(1)
        return self.penalty / 2 * autosummary("Loss/r1_penalty", squared_norms).mean()

    def _judge(
        self, images: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        scores, logits = self.players.judge(images, labels)
        return scores, 0.0 if logits is None else F.cross_entropy(logits, labels, reduction="none")

    def _slopes(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The gradient of each score by its image, as a row."""
        images = images.detach().requires_grad_()
        total = self.d_optimizer.apply_loss_scaling(self.players.judge(images, labels)[0].sum())
        with torch.autocast(images.device.type, enabled=False):
            (slopes,) = torch.autograd.grad(total, images, create_graph=True)
        return self.d_optimizer.undo_loss_scaling(slopes).flatten(1)
