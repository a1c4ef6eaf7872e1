"""A kind and an export format in plain NumPy, for a server's process to import."""

import dataclasses
import time

import numpy as np

from official_ext import kinds, serving


@kinds.register("brightness")
@dataclasses.dataclass(frozen=True)
class Brightness(kinds.Kind):
    @property
    def label_fields(self):
        return {"level": kinds.Field("float", ())}

    def write(self, writer, outputs):
        writer.json_rows([{"percent": round(float(outputs["level"]) / 2.55), "width": writer.size[1]}])


@serving.register_export_format("gated")
class Gated(serving.ExportFormat):
    """Its model says that it has started, and waits until its file exists."""

    file = "gate"

    def write(self, graph, path, options):
        raise NotImplementedError

    def load(self, path):
        def run(images):
            path.with_name("started").touch()
            while not path.exists():
                time.sleep(0.01)
            return {"level": images.mean(axis=(1, 2, 3), dtype=np.float32)}

        return run
