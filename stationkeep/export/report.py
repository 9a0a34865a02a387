"""What `export` returns and prints."""

import dataclasses

from rich.filesize import decimal

from stationkeep.optimization.ema_config import LIVE, UNNAMED
from stationkeep.reporting import values, wording


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What `export` has written, and what its check has found.

    Attributes:
        path: The file or folder.
        format: "keras", "saved_model" or "litert".
        quantize: As it was given.
        step: The step of the weights. If a callback has restored some whose step is not known, the run's last step.
        weights: "live", an average's name, "post-hoc average with sigma_rel ...", or "restored by a callback".
        score: The metrics that were logged for these weights. It is empty if they were not scored at that step.
        size: In bytes.
        parameters: The number of the exported model's parameters, after `shrink`.
        sparsity: The share of zeros in its weights of two or more axes, such as kernels.
        difference: The largest absolute difference between its outputs and the model's.
        agreement: The share of rows in which both have the same largest output. It is None unless the only output is
            a vector.
        rows: The number of rows of `data` that were compared. With 0, the input was random.
        notes: What to know before loading it.
    """

    path: str
    format: str
    quantize: str | None
    step: int
    weights: str
    score: dict[str, float]
    size: int
    parameters: int
    sparsity: float
    difference: float
    agreement: float | None
    rows: int
    notes: list[str]

    def __str__(self) -> str:
        weights = {LIVE: "live weights", UNNAMED: "averaged weights"}.get(
            self.weights, f"weights: {self.weights}"
        )
        sample = f"{wording.counted(self.rows, 'row')} of `data`" if self.rows else "a random input"
        check = f"outputs differ from the model's by at most {self.difference:.2g} on {sample}"
        if self.quantize and self.agreement is not None:
            check += f", and the largest is the same in {self.agreement:.1%}"
        lines = [
            f"Exported {self.path}",
            f"  step {self.step}, {weights}, {wording.metrics(self.score) or 'no score logged'}",
            f"  {decimal(self.size)}{f' in {self.quantize}' if self.quantize else ''}, "
            f"{wording.counted(self.parameters, 'parameter')}, sparsity {self.sparsity:.1%}",
            f"  {check}",
            *(f"  {note}" for note in self.notes),
        ]
        return "\n".join(map(values.printable, lines))
