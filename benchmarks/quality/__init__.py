"""What each prior does to the demo model's videos: `python -m benchmarks.quality`."""

from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results" / "quality.json"
SEARCH_STEPS = RESULTS.with_name("search_steps.json")
