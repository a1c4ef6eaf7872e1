"""How far an export's outputs are from the evaluated model's."""

import numpy as np

from official_ext.kinds import Arrays, Comparison, Declared, outputs


class Agreement(Comparison):
    """Gathers the differences, one image at a time. `kinds` are the task's `output_kinds`.

    Attributes:
        faults: Differences that no rounding or quantisation explains.
    """

    def __init__(self, quantized: bool = False, kinds: Declared = None) -> None:
        super().__init__(quantized)
        self._kinds = kinds
        self.faults: list[str] = []

    def add(self, expected: Arrays, found: Arrays, size: tuple[int, ...]) -> None:
        """Compares the outputs for one image of `size` (height, width)."""
        shapes = [{name: np.shape(value) for name, value in each.items()} for each in (expected, found)]
        if shapes[0] != shapes[1]:
            self.faults.append(f"its outputs are {shapes[1]}, not {shapes[0]}")
            return
        done: set[str] = set()
        for kind in outputs.to_compare(expected, self._kinds):
            done.update(kind.compare(self, expected, found, size))
        for name, value in expected.items():
            if value.dtype.kind == "f" and (np.isfinite(value) != np.isfinite(found[name])).any():
                self.faults.append(f"{name} is not finite where the model's is, or the reverse")
            elif name not in done:
                self.add_output(name, expected, found)
