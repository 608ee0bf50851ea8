"""One task of a study's Slurm array: it looks up its cell, and attends to it."""

import json
import os
import sys
from pathlib import Path

from resumable.tools.study.attendant import attend

if __name__ == "__main__":
    study, listing = sys.argv[1:]
    cells = json.loads(Path(listing).read_bytes())
    variant, seed = cells[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    attend(study, variant, seed)
