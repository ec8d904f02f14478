"""How far a generator's image moves with its styles (Karras et al., 2020, StyleGAN2)."""

import math

import torch

from torchtfutil.base.errors import Error
from torchtfutil.drawing.painter import Painter
from torchtfutil.gan.players import Players, back_up
from torchtfutil.training.optimizer import Optimizer


class PathLengths:
    """Making one raises an `Error` unless G can take the penalty."""

    def __init__(self, players: Players) -> None:
        self._players, G = players, players.G
        put_back = back_up([G])  # a call may change its statistics
        try:
            self._painter = Painter(G)
            # A trial, since G may go another way in training, or lack a second derivative.
            lengths = self.of(torch.zeros([2, *players.label_shape], device=G.device), None)
            trained = [each for each in G.trainables.values() if each.requires_grad]
            torch.autograd.grad(lengths.sum(), trained, allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except (Error, RuntimeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise Error(
                f"The path-length penalty does not apply. {reason}. Use --pl-weight 0."
            ) from error
        finally:
            put_back()

    def of(self, labels: torch.Tensor, optimizer: Optimizer | None) -> torch.Tensor:
        """A differentiable length for a sample of each label. `optimizer` scales the gradient."""
        styles = []  # as the synthesis network gets them in G's own call, so after any mixing

        def note(w: torch.Tensor) -> torch.Tensor:
            # Behind a frozen mapping, autograd would not follow them.
            styles.append(w if w.requires_grad else w.detach().requires_grad_())
            return styles[-1]

        with self._painter.at_w(note):
            images = self._players.fakes(labels).float()
        if [len(each) for each in styles] != [len(images)]:
            raise Error(f"In training, {self._players.G.name} has no one W for each image.")
        total = (images * torch.randn_like(images)).sum() / math.sqrt(math.prod(images.shape[2:]))
        total = total if optimizer is None else optimizer.apply_loss_scaling(total)
        with torch.autocast(images.device.type, enabled=False):
            slopes = torch.autograd.grad(total, styles, create_graph=True)[0].float()
        slopes = slopes if optimizer is None else optimizer.undo_loss_scaling(slopes)
        return slopes.flatten(1).norm(dim=1) / math.sqrt(slopes.shape[1])  # a mean over the layers
