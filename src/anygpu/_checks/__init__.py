"""The one list of operator cases, behind pytest, `anygpu check`, benchmarks and the docs.

Each module in `cases/` holds one family, as a list named `CASES`:

    Case("add", "broadcast", lambda d: (d.normal(5, 1), d.normal(7)), ag.add, np.add, launches=1)
"""

from anygpu._checks.case import Built, Case, Dense, Draw, Large, Tier, all_cases
from anygpu._checks.runner import Outcome, run_case

__all__ = ["Built", "Case", "Dense", "Draw", "Large", "Outcome", "Tier", "all_cases", "run_case"]
