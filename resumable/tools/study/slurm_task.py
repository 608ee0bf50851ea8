"""One task of a study's Slurm array: it looks up its cell, and runs it.

Slurm starts it as `python -m resumable.tools.study.slurm_task STUDY LISTING`. The listing is a JSON file with a variant
and a seed for each index of the array.
"""

import json
import os
import sys
from pathlib import Path

from resumable.tools.study.cell_runner import run_cell

if __name__ == "__main__":
    study, listing = sys.argv[1:]
    cells = json.loads(Path(listing).read_bytes())
    variant, seed = cells[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    run_cell(study, variant, seed)
