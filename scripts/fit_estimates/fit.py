"""The fit, and its errors on rows that it has not seen."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from scripts.fit_estimates.rows import Row
from tirx_cuda.timing import fitted, model
from tirx_cuda.timing.demand import Demand, analyse
from tirx_cuda.timing.gpus import GPUS

# Where each fit starts, and its bounds.
SHARED = {
    "overlap": (3.0, 1.0, 12.0),
    "path": (1.2, 0.5, 4.0),
    "streaming": (3.0, 1.0, 12.0),
    "ramp": (1000.0, 1.0, 20000.0),
}
OWN = {"launch": (1.5, 0.3, 5.0), "dram": (0.88, 0.7, 0.97), "throttle": (0.25, 0.01, 0.6)}
# What no row here can tell: a copy's measured 3.0 TB/s on H100 and 4.3 on H200, and cuBLAS's best rates.
KNOWN = {
    "A100": {"dram": 0.88, "throttle": 0.07},
    "H100": {"dram": 3000 / 3350, "throttle": 0.25},
    "H200": {"dram": 4300 / 4800, "throttle": 0.25},
    "B200": {},
}
NEAREST = {"A100": "H100", "H200": "H100", "H100": "B200", "B200": "H100"}  # for a GPU with no rows
COVERED = 0.9  # the share of rows that a range is chosen to hold
SMALL_ERROR = 0.1  # beyond this, in logarithms, an error counts by its size and not by its square

Constants = dict[str, model.Constants]


@dataclass
class Point:
    row: Row
    demands: list[tuple[Demand, float]]  # each with the share of it that L2 holds

    @classmethod
    def of(cls, row: Row) -> "Point":
        gpu = GPUS[row.gpu]
        demands = [analyse(sample, listing, gpu).demand for sample, listing in row.launches]
        shares = list(model.cached_shares(demands * (1 + row.is_warm), gpu))[-len(demands) :]
        return cls(dataclasses.replace(row, launches=[]), list(zip(demands, shares, strict=True)))

    def predictions(self, constants: Constants) -> list[model.Prediction]:
        gpu = GPUS[self.row.gpu]
        return [model.predict(demand, gpu, constants[gpu.name], cached) for demand, cached in self.demands]

    def ratio(self, constants: Constants) -> float:
        return sum(each.microseconds for each in self.predictions(constants)) / self.row.microseconds


def fit(points: list[Point]) -> Constants:
    gpus = sorted({point.row.gpu for point in points})
    own = [(gpu, name) for gpu in gpus for name in OWN if name not in KNOWN[gpu]]
    start, low, high = np.log([*SHARED.values(), *(OWN[name] for _, name in own)]).T

    def constants(logs: np.ndarray, spreads: dict[str, float]) -> Constants:
        values = np.exp(logs).tolist()
        found = {gpu: dict(KNOWN[gpu]) for gpu in GPUS}
        for (gpu, name), value in zip(own, values[len(SHARED) :], strict=True):
            found[gpu][name] = value
        first = {name: bounds[0] for name, bounds in OWN.items()}
        shared = dict(zip(SHARED, values, strict=False))
        return {
            gpu: model.Constants(
                **shared, **first | found[NEAREST[gpu]] | found[gpu], spread=spreads.get(gpu, 1)
            )
            for gpu in GPUS
        }

    def errors(logs: np.ndarray) -> np.ndarray:
        trial = constants(logs, {})
        return np.log([point.ratio(trial) for point in points])

    best = least_squares(
        errors, start, bounds=(low, high), loss="soft_l1", f_scale=SMALL_ERROR, ftol=1e-3, diff_step=1e-3
    )
    sizes = np.abs(best.fun)
    spreads = {
        gpu: float(np.exp(np.quantile(sizes[[p.row.gpu == gpu for p in points]], COVERED))) for gpu in gpus
    }
    return constants(best.x, dict.fromkeys(GPUS, max(spreads.values())))


def held_out(points: list[Point]) -> list[Constants]:
    """For each point, the constants of a fit that saw none of its family."""
    families = {point.row.family for point in points}
    fits = {family: fit([point for point in points if point.row.family != family]) for family in families}
    return [fits[point.row.family] for point in points]


def write(constants: Constants) -> None:
    rounded = {
        gpu: {k: float(f"{v:.3g}") for k, v in dataclasses.asdict(each).items()}
        for gpu, each in constants.items()
    }
    shared = {name: rounded["H100"][name] for name in SHARED}
    own = "".join(
        f"    {gpu!r}: { {name: each[name] for name in (*OWN, 'spread')} },\n"
        for gpu, each in rounded.items()
    )
    lines = "".join(f"    {name!r}: {value},\n" for name, value in shared.items())
    text = f"\nSHARED = {{\n{lines}}}\nBY_GPU = {{\n{own}}}\n".replace("'", '"')
    Path(fitted.__file__).write_text(f'"""{fitted.__doc__}"""\n{text}')
