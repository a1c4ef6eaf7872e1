"""Where `predict` puts what the model gives."""

import abc
import contextlib
import json
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from official_ext.common import manifest
from official_ext.common.logs import log
from official_ext.serving import inputs
from official_ext.serving.frames import Frame
from official_ext.serving.inputs import InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs, Predictor

# What a run and its exports have in common, and another run is unlikely to.
_MODEL_KEYS = ("experiment", "classes", "data_fingerprint", "train_steps", "inference_settings")


class Sink(contextlib.ExitStack, abc.ABC):
    """Files that cover all the inputs appear when its block ends well. They keep the folder's earlier inputs.

    Attributes:
        added: The inputs that have a result, by name.
    """

    def __init__(self, folder: OutputFolder, model: Predictor, min_score: float) -> None:
        super().__init__()
        self.folder, self.model, self.min_score = folder, model, min_score
        self.added: dict[str, manifest.InputRecord] = {}
        facts = [*map(model.metadata.get, _MODEL_KEYS), model.metadata.get("checkpoint", {}).get("step"), min_score]
        self._model_digest = inputs.short_digest(json.dumps(facts, sort_keys=True, default=str).encode())

    @abc.abstractmethod
    def file_names(self, sources: Sequence[InputFile]) -> Iterable[str]:
        """The files that may be written, replaced or removed."""

    @abc.abstractmethod
    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        """A frame is added within `clip`. It calls `note`."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Writes the files that cover all the inputs."""

    def note(self, source: InputFile) -> None:
        if source.name not in self.added:
            self.added[source.name] = record = source.record(self._model_digest)
            if source.name not in self.folder.manifest.inputs:  # So that its names stay its own after a kill.
                self.folder.record_input(record)

    def complete(self) -> None:
        """Call it last in the block."""
        if not self.added:
            return
        with self.folder.locked():
            self.finish()
            for record in self.added.values():
                self.folder.record_input(record)
        if others := [name for name, each in self.folder.manifest.inputs.items() if each.model != self._model_digest]:
            log.warning(
                "%s keeps the results of another model or threshold for %s. Predict those again, or give each model"
                " its own --output.",
                self.folder.path,
                manifest.some_of(others),
            )

    def clip(self, source: InputFile, rate: Fraction) -> contextlib.AbstractContextManager[object]:
        """The block in which a clip's frames are added, `rate` of them for each second."""
        return contextlib.nullcontext()

    def is_scene(self, source: InputFile) -> bool:
        """Whether an input goes to `add_scene`, and is not read whole. May raise BadFileError."""
        return False

    def add_scene(self, source: InputFile, tile_size: int | None) -> None:
        raise NotImplementedError
