"""The tools import their modules by bare name, as they do when run from a checkout."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
