"""`python -m benchmarks [JOB ...]` prints the results as a Markdown table."""

import sys

from benchmarks.jobs import JOBS

if unknown := set(sys.argv[1:]) - set(JOBS):
    sys.exit(f"Unknown jobs {sorted(unknown)}; choose from {list(JOBS)}.")
print("| Job | obsbuf | Others | Result |\n|---|---|---|---|")
for name in sys.argv[1:] or JOBS:
    for line in JOBS[name]():
        print(line, flush=True)
