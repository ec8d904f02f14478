"""The metrics of a run. Once it has begun, no failure of theirs stops it."""

import json
from contextlib import suppress
from pathlib import Path

from torchtfutil.base import modes, process_group
from torchtfutil.base.addresses import without_secrets
from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.base.pixel_ranges import parse_range
from torchtfutil.gan.log import Log
from torchtfutil.gan.trainer import Trainer
from torchtfutil.judging.judge import Judge
from torchtfutil.judging.shared_jobs import before_job

FILE_NAME = "metrics.jsonl"
_OPTIONS = ("features", "perceptual", "layer", "feature_range", "num_images")


class RunScores:
    """Every rank must make it and call it. Making it tries each metric on Gs."""

    def __init__(self, trainer: Trainer, out: Path, trust: bool) -> None:
        self._trainer, self._path, self._judge = trainer, out / FILE_NAME, None
        self._caveats: set[str] = set()
        settings, Gs = trainer.settings, trainer.players.Gs
        if settings.metrics is None:
            for name in (each for each in _OPTIONS if getattr(settings, each) is not None):
                raise Error(f"--{name.replace('_', '-')} needs --metrics, as in --metrics fid.")
        elif settings.metrics.lower() != "none":
            options = {name: getattr(settings, name) for name in _OPTIONS}
            options["feature_range"] = parse_range(settings.feature_range)
            try:
                for name in ("features", "perceptual"):
                    if "***" in (options[name] or ""):
                        raise Error(f"A run does not keep a URL's query. Give --{name} again.")
                self._judge = Judge(
                    trainer.data,
                    settings.metrics,
                    **options,
                    seed=settings.seed,
                    device=Gs.device,
                    trust=trust,
                )
                self._judge.check(Gs)
            except Error as error:
                raise Error(f"{error} To train without metrics, use --metrics none.") from error
        # Snapshots store the settings, and are handed on.
        settings.features = settings.features and without_secrets(settings.features)
        settings.perceptual = settings.perceptual and without_secrets(settings.perceptual)

    def report(self, log: Log, reasons_to_stop: list[str]) -> None:
        """Judges Gs as it is now, unless the run is told to stop meanwhile."""

        def stop_if_told() -> None:
            if reasons_to_stop:
                raise Error(reasons_to_stop[0])

        if self._judge is None:
            return
        images, Gs = self._trainer.progress.images, self._trainer.players.Gs
        at = f"kimg {images / 1000:.1f}"
        try:
            with log.paused(f"{at}  computing metrics"), modes.holding(before_job, stop_if_told):
                scores = self._judge.scores(Gs, warns=False).values()
        except Exception as error:
            log.say(f"{at}  no metrics: {str(error).strip() or type(error).__name__}")
            return
        for score in scores:
            log.say(f"{at}  {score}")
            log.scalar(f"Metrics/{score.metric}", score.value)
            if score.caveat and score.caveat not in self._caveats:
                self._caveats.add(score.caveat)
                log.say(f"warning: {score.caveat}")
        if process_group.get_rank() == 0:
            try:
                self._record([each.json(kimg=images / 1000) for each in scores], images / 1000)
            except (Error, OSError) as error:
                log.say(f"warning: {error}")

    def _record(self, lines: list[str], kimg: float) -> None:
        """Lines from this point on are those of a run that was killed, and are dropped."""
        earlier = []
        for line in (
            self._path.read_text("utf-8", "replace").splitlines() if self._path.exists() else ()
        ):
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["kimg"] >= kimg:
                    continue
            earlier.append(line)
        with atomic_write(self._path) as temporary:
            temporary.write_text("".join(f"{line}\n" for line in earlier + lines), "utf-8")
