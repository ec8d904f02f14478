"""WGAN-GP (Gulrajani et al., 2017), and non-saturating loss with R1 (Mescheder et al., 2018)."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from torchtfutil.gan.augmenter import Augmenter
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
    augment: Augmenter = field(default_factory=Augmenter)
    #: The real and the fake scores of each call of `discriminator`, until they are cleared.
    scores: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def generator(self, reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        scores, label_loss = self.players.judge(self.augment(self.players.fakes(labels)), labels)
        loss = -scores if self.kind == Loss.WGAN_GP else F.softplus(-scores)
        return autosummary("Loss/G", loss + label_loss).mean()

    def discriminator(self, reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            fakes = self.players.fakes(labels).float()
            reals, fakes = self.augment(torch.cat([reals, fakes])).chunk(2)
        real_scores, real_label_loss = self.players.judge(reals, labels)
        fake_scores, fake_label_loss = self.players.judge(fakes, labels)
        autosummary("Loss/real_scores", real_scores)
        autosummary("Loss/fake_scores", fake_scores)
        self.scores.append((real_scores.detach(), fake_scores.detach()))
        if self.kind == Loss.WGAN_GP:
            # The critic's slope must be 1 between the images that it sees, so those are mixed.
            between = torch.lerp(reals, fakes, torch.rand(len(reals), 1, 1, 1, device=reals.device))
            norms = autosummary("Loss/mixed_norms", self._slopes(between, labels).norm(dim=1))
            loss = fake_scores - real_scores + self.penalty * (norms - 1).square()
            loss = loss + _DRIFT_WEIGHT * real_scores.square()
        else:
            loss = F.softplus(fake_scores) + F.softplus(-real_scores)
        return autosummary("Loss/D", loss + real_label_loss + fake_label_loss).mean()

    def r1(self, reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        squared_norms = self._slopes(reals, labels, self.augment).square().sum(1)
        return self.penalty / 2 * autosummary("Loss/r1_penalty", squared_norms).mean()

    def _slopes(
        self, images: torch.Tensor, labels: torch.Tensor, augment: Augmenter | None = None
    ) -> torch.Tensor:
        """The gradient of each score by its image, before it is augmented, as a row."""
        images = images.detach().requires_grad_()
        scores = self.players.judge(images if augment is None else augment(images), labels)[0]
        total = self.d_optimizer.apply_loss_scaling(scores.sum())
        with torch.autocast(images.device.type, enabled=False):
            (slopes,) = torch.autograd.grad(total, images, create_graph=True)
        return self.d_optimizer.undo_loss_scaling(slopes).flatten(1)
