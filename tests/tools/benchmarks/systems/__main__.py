"""One worker process of the current trial's system."""

import os
import pickle
from pathlib import Path

pickle.loads(Path(os.environ["BENCH_TRIAL"], "system.pickle").read_bytes()).serve()
