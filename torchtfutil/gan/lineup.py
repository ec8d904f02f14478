"""Opening a run's networks and its training set, and fitting each to the other."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.checkpoints.restoration import restore_from
from torchtfutil.datasets import data
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.datasets.image_sets import ImageSet
from torchtfutil.gan import fresh_critics, players, rebuilds, recipes
from torchtfutil.gan.player_calls import CriticCall, GeneratorCall
from torchtfutil.gan.players import Players
from torchtfutil.gan.rebuilds import Carrying
from torchtfutil.gan.recipes import Recipe
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.snapshots import Snapshot
from torchtfutil.network.network import Network
from torchtfutil.storage.loader import Loader

Opened = tuple[Players, TrainingSet]
_TRIAL_ROWS = 8
_SIZE_ARGUMENTS = ("resolution", "num_channels")


@dataclass
class Lineup:
    settings: Settings
    recipe: Recipe
    choice_seed: int  # of --max-images
    _notes: list[str] = field(default_factory=list)
    _has_spare_classes: bool = False  # whether the networks keep some beyond the data's last

    def new(self) -> Opened:
        team, images = self._built()
        recipes.require_read(team.G, self.recipe.g_kwargs, "--g-kwargs")
        recipes.require_read(team.D, self.recipe.d_kwargs, "--d-kwargs")
        return self._with_class_remarks(*self._finished(team, images))

    def resumed(self, snapshot: Snapshot, trust: bool, source_path: Path | None) -> Opened:
        """The networks are the snapshot's. Those that the options build need no trust."""
        recipe, states = self.recipe, snapshot.network_states()
        if recipe.generator is not None:
            team, images = self._built()
            _fill(snapshot, team.by_role)
            return self._finished(team, images)
        in_torch = {role for role, state in states.items() if "torch_builder" in state}
        own = in_torch & {"D"} if recipe.discriminator is not None else set()
        if in_torch - own and not trust:
            raise Error(
                f"The networks in {snapshot.path} are written in torch. Repeat the first run's "
                "--generator and --discriminator options, or add --trust to import them."
            )
        loader = Loader(snapshot.file, None, trust, source_path)
        nets = {
            role: loader.build(snapshot.file.content[role]) for role in states if role not in own
        }
        generator = GeneratorCall(nets["G"])
        if own:
            nets["D"] = recipe.new_discriminator(generator, generator.classes or 0)
            _fill(snapshot, {"D": nets["D"]})
        for role, given in (("G", recipe.g_kwargs), ("D", recipe.d_kwargs)):
            stored = nets[role].static_kwargs
            if changed := [k for k, v in given.items() if not _is_stored(stored, k, v)]:
                raise _not_for_resuming(f"{listing(changed)} of {role}", snapshot)
        if recipe.conditional is not None and recipe.conditional == (generator.classes == 0):
            raise _not_for_resuming("whether it is conditional", snapshot)
        return self._finished(Players(**nets), self._images(generator.image_shape))

    def fine_tuned(self, content: Any, title: str) -> Opened:
        """`content` is what a file holds."""
        recipe = self.recipe
        G, D, Gs = players.cast(content, title, self._notes)
        D = D if recipe.discriminator is None else None
        old = GeneratorCall(G)
        images = self._images(old.image_shape)
        before = old.classes if D is None else CriticCall(D, old).classes
        classes = self._classes(images, before, G)
        change = None if classes == before else classes

        size = _size_in(recipe.g_kwargs)
        if self.settings.resolution is not None and not self._has_resolution(old):
            size["resolution"] = self.settings.resolution
        if change is not None and size:  # the labels' trial needs images of the old size
            relabelled, Gs = self._other_generator(old, Gs, _but_size(recipe.g_kwargs), change)
            if D is not None:
                D = self._other_critic(D, old, relabelled, _but_size(recipe.d_kwargs), change)
            old, change = relabelled, None
        generator = old
        if change is not None or size or recipe.g_kwargs:
            generator, Gs = self._other_generator(old, Gs, size | recipe.g_kwargs, change)
        if D is None:
            D = self._new_critic(generator, classes or 0)
        else:
            if generator.image_shape != old.image_shape:
                size = _size_in(generator.net.static_kwargs)
            if change is not None or size or recipe.d_kwargs:
                D = self._other_critic(D, old, generator, size | recipe.d_kwargs, change)
        recipes.require_read(D, recipe.d_kwargs, "--d-kwargs")
        team = Players(generator.net, D, Gs)
        return self._with_class_remarks(*self._finished(team, images))

    def _images(self, shape: tuple[int, ...] | None) -> ImageSet:
        settings = self.settings
        return data.open_images(
            Path(settings.data), shape, settings.fit, settings.max_images, self.choice_seed
        )

    @property
    def _label_file(self) -> Path | None:
        return Path(self.settings.labels) if self.settings.labels else None

    def _built(self) -> tuple[Players, ImageSet]:
        recipe, images, classes = self.recipe, self._images(None), 0
        if recipe.conditional or self._label_file:
            classes = data.label_width(data.all_labels(images.source, self._label_file))
        resolution = self.settings.resolution
        if resolution is None and recipe.names("resolution"):
            resolution = max(images.shape[1:])
        channels = next(iter(images.own_shapes))[0]
        generator = GeneratorCall(recipe.new_generator(channels, resolution, classes))
        G = generator.net
        if classes and generator.classes == 0:
            raise Error(f"{G!r} takes no labels. Leave out --labels and --conditional.")
        return Players(G, recipe.new_discriminator(generator, classes), G.clone("Gs")), images

    def _classes(self, images: ImageSet, before: int | None, G: Network) -> int | None:
        """The label width to train with. None for class numbers up to an unknown limit."""
        conditional, file = self.recipe.conditional, self._label_file
        if "label_size" in self.recipe.g_kwargs:
            return self.recipe.g_kwargs["label_size"]
        is_asked = conditional or file is not None
        if conditional is False or (before == 0 and not is_asked):
            return 0
        if not is_asked and not data.has_labels(images.source) and rebuilds.has_label_size(G):
            warn(
                f"{images.path} has no labels, so the networks lose their classes. To keep some, "
                "put each class in a sub-folder, or pass --labels. --unconditional says the same "
                "without this warning."
            )
            return 0
        labels = data.all_labels(images.source, file, before)
        if before is None:
            return None
        are_classes = labels.ndim == 1 or data.is_one_hot(labels)
        width = data.label_width(labels)
        if labels.shape[1:] == (1,) and GeneratorCall(G).takes_numbers:
            are_classes, width = True, int(labels.max()) + 1
        if labels.ndim == 1 and width > max(before, len(labels)):
            raise Error(
                f"The class numbers of {file or images.path} go up to {width - 1}, which would "
                "make more classes than there are images. If they are names, such as years, put a "
                "letter before each, or pass --unconditional. To have that many, pass --g-kwargs "
                f"'{{\"label_size\": {width}}}'."
            )
        self._has_spare_classes = are_classes and not conditional and width < before
        return before if self._has_spare_classes else width

    def _other_generator(
        self, old: GeneratorCall, Gs: Network, given: dict[str, Any], classes: int | None
    ) -> tuple[GeneratorCall, Network]:
        G = _built_again(old.net, given, classes, "--g-kwargs")
        recipes.require_read(G, self.recipe.g_kwargs, "--g-kwargs")
        new, average, carrying = GeneratorCall(G), G.clone(Gs.name), Carrying(old.net, G)
        if classes is not None and new.classes != classes:
            raise _no_other_classes(G, classes, f"it still takes {G.input_shapes}", "--g-kwargs")
        carrying.fill(old.net, G)
        if classes is not None and new.image_shape == old.image_shape:
            theirs, ours = _common_labels(old, new)
            carrying.align(lambda: old(theirs), lambda: new(ours))
        carrying.fill(Gs, average)
        if classes is not None:
            self._notes.append(f"Classes: from {old.classes or 'none'} to {classes or 'none'}.")
        self._notes += carrying.report("G")
        return new, average

    def _other_critic(
        self,
        D: Network,
        old: GeneratorCall,
        new: GeneratorCall,
        given: dict[str, Any],
        classes: int | None,
    ) -> Network:
        carrying = Carrying(D, _built_again(D, given, classes, "--d-kwargs"))
        before, after = CriticCall(D, old), CriticCall(carrying.new, new)
        carrying.fill(D, carrying.new)
        if classes is not None and new.image_shape == old.image_shape:
            theirs, ours = _common_labels(old, new)
            images = rebuilds.sample(old.net, lambda: old(theirs))
            carrying.align(lambda: before(images, theirs)[0], lambda: after(images, ours)[0])
        self._notes += carrying.report("D")
        return carrying.new

    def _new_critic(self, generator: GeneratorCall, classes: int) -> Network:
        recipe, name = self.recipe, self.recipe.discriminator
        if generator.classes is None and not classes:
            raise Error(
                f"{generator.net.name} takes a class number, but does not tell how many there "
                "are, which a new D must know. Say so with --g-kwargs '{\"label_size\": 10}'."
            )
        if name is None:
            D, name = fresh_critics.fresh_critic(generator, classes, recipe.d_kwargs)
        elif isinstance(name, str) and "." not in name:
            D = fresh_critics.by_name(name, generator, classes, recipe.d_kwargs)
        else:
            D = recipe.new_discriminator(generator, classes)
        self._notes.append(f"D is new and untrained: {getattr(name, '__name__', name)}.")
        if self.settings.freeze_d:
            warn("D is new, so --freeze-d keeps its first layers random. Leave that option out.")
        numbers = torch.arange(_TRIAL_ROWS, device=generator.net.device) % max(classes, 1)
        low, high = rebuilds.sample(
            generator.net, lambda: generator(generator.labels(numbers))
        ).aminmax()
        if low >= 0 and high > 0.5:
            warn(
                f"{generator.net.name} draws values from {low:.2g} to {high:.3g}, but real images "
                "run from -1 to 1. If it cannot go below 0, it cannot learn them: scale its "
                "output, or for a graph choose the tensor before the scaling with --output."
            )
        return D

    def _has_resolution(self, generator: GeneratorCall) -> bool:
        own = max(generator.image_shape[1:]), generator.net.static_kwargs.get("resolution")
        return self.settings.resolution in (None, *own)

    def _finished(self, team: Players, images: ImageSet) -> Opened:
        G, file, labels = team.G, self._label_file, None
        if not self._has_resolution(team.generator):
            raise Error(
                f"{G!r} does not have the --resolution {self.settings.resolution}. Leave that out: "
                "the images are fitted to the generator."
            )
        images = images.fitted_to(team.image_shape)
        width = team.label_shape[0] if team.label_shape else None
        if width != 0:
            labels = data.read_labels(images, file, width)
        elif file:
            raise Error(f"{G!r} takes no labels. Leave out --labels.")
        training_set = TrainingSet(
            images, labels, width, self.settings.seed, team.classes, self.choice_seed
        )
        images.description()  # which checks and fits them
        team.notes[:0] = self._notes
        return team, training_set

    def _with_class_remarks(self, team: Players, training_set: TrainingSet) -> Opened:
        """Points out classes that only the networks have, or only the data."""
        if team.classes == 0 and self.recipe.conditional is None:
            # Faults in labels that nobody has asked for are beside the point.
            with suppress(Error), warnings.catch_warnings(action="ignore"):
                labels = data.all_labels(training_set.images.source, None)
                count = len(np.unique(labels, axis=0))
                team.notes.append(
                    f"The data's {count} different labels are ignored. --conditional uses them."
                )
        if (found := training_set.classes()) is not None and team.classes:
            absent = np.setdiff1d(np.arange(team.classes), found)
            if len(absent):
                way = "Add images of them."
                if self._has_spare_classes:
                    way = "Add images of them, or add --conditional to drop the last ones."
                warn(
                    f"The images are of {team.classes - len(absent)} of the networks' "
                    f"{team.classes} classes. The others ({listing(map(str, absent))}) get no "
                    f"training, and will drift. {way}"
                )
        return team, training_set


def _size_in(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in kwargs.items() if k in _SIZE_ARGUMENTS}


def _but_size(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in kwargs.items() if k not in _SIZE_ARGUMENTS}


def _common_labels(old: GeneratorCall, new: GeneratorCall) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of them, labels of the same classes, as far as both have any."""
    count = max(min(old.classes or 0, new.classes or 0), 1)
    numbers = torch.arange(_TRIAL_ROWS, device=old.net.device) % count
    return old.labels(numbers), new.labels(numbers)


def _built_again(old: Network, given: dict[str, Any], classes: int | None, option: str) -> Network:
    try:
        return rebuilds.built_again(old, given, classes)
    except Error as error:
        if classes is None:
            raise
        raise _no_other_classes(old, classes, str(error).rstrip("."), option) from error


def _no_other_classes(net: Network, classes: int, reason: str, option: str) -> Error:
    return Error(
        f"{net.name} cannot be rebuilt for {classes or 'no'} classes: {reason}. If an argument "
        f"other than label_size sets their number, give it in {option}. Or keep its classes: leave "
        "out --conditional and --unconditional, and label the images only with those that it has."
    )


def _is_stored(stored: dict[str, Any], name: str, value: Any) -> bool:
    return name.startswith("input_") or (name in stored and np.array_equal(stored[name], value))


def _not_for_resuming(what: str, snapshot: Snapshot) -> Error:
    return Error(
        f"A resumed run cannot change {what}. For a new run, use --fine-tune {snapshot.path}."
    )


def _fill(snapshot: Snapshot, networks: dict[str, Network]) -> None:
    for role, network in networks.items():
        stored = snapshot.network_states()[role]["static_kwargs"]
        if network.static_kwargs != stored:
            raise Error(
                f"{role} in {snapshot.path} was built with {stored}, but these options give "
                f"{dict(network.static_kwargs)}. Repeat the first run's options."
            )
        restore_from(network, snapshot.file, strict=True, network=role)
