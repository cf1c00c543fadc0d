"""The benchmark's rows: the paper's comparison and ablations, and the short search."""

from dataclasses import dataclass, field
from typing import Any

from freqprior_fast import demo


@dataclass(frozen=True)
class Case:
    table: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)  # of `fp.enable`
    steps: int = demo.SETTINGS["num_inference_steps"]


PRIORS, SHORT_SEARCH = "Priors", "search_steps"
GAUSSIAN = Case(PRIORS, "Gaussian", {"method": "gaussian"})
FULL_SEARCH = Case(PRIORS, "FreqPrior")

# The two cases that the others are compared with come first.
CASES = (
    GAUSSIAN,
    FULL_SEARCH,
    Case(PRIORS, "Gaussian, 3× the steps", {"method": "gaussian"}, steps=3 * GAUSSIAN.steps),
    Case(PRIORS, "FreeInit", {"method": "freeinit"}),
    Case(PRIORS, "Mixed", {"method": "mixed"}),
    Case(PRIORS, "Progressive", {"method": "progressive"}),
    *(Case(SHORT_SEARCH, str(steps), {"search_steps": steps}) for steps in (1, 2, 4, 6, 8, 12)),
    *(Case("mid_timestep", str(t), {"mid_timestep": t}) for t in (161, 481, 641, 801)),
    # As in the paper's Table 3, these use full passes. The row of 0.8 is also mid_timestep's row of 0.
    *(
        Case("ratio, at mid_timestep 0", str(ratio), {"ratio": ratio, "mid_timestep": 0})
        for ratio in (1.0, 0.9, 0.8, 0.7)
    ),
)
