import sys
from pathlib import Path

# pytest puts tests/interop on the path, where transformers would take the scipy suite's folder for SciPy.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parents[1]]
