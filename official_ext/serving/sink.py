"""Where `predict` puts what the model gives."""

import abc
import contextlib
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from official_ext.serving.frames import Frame
from official_ext.serving.inputs import InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs


class Sink(contextlib.ExitStack, abc.ABC):
    """Files that cover all the inputs appear when its block ends well."""

    folder: OutputFolder

    @abc.abstractmethod
    def file_names(self, sources: Sequence[InputFile]) -> Iterable[str]:
        """The files that may be written, replaced or removed."""

    @abc.abstractmethod
    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        """A frame is added within `clip`."""

    def clip(self, source: InputFile, rate: Fraction) -> contextlib.AbstractContextManager[object]:
        """The block in which a clip's frames are added, `rate` of them for each second."""
        return contextlib.nullcontext()

    def is_scene(self, source: InputFile) -> bool:
        """Whether an input goes to `add_scene`, and is not read whole. May raise BadFileError."""
        return False

    def add_scene(self, source: InputFile, tile_size: int | None) -> None:
        raise NotImplementedError
