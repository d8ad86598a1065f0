"""Runs jobs, each in a fresh process, and writes their results to the docs."""

import argparse
import signal
import sys
import time

from benchmarks import jobs, report, results

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"all, or of: {' '.join(jobs.JOBS)}")
mode = parser.add_mutually_exclusive_group()
mode.add_argument(
    "--quick", action="store_true", help="tiny sizes, to try the jobs; writes nothing"
)
mode.add_argument("--print", action="store_true", help="full sizes; writes nothing")
mode.add_argument("--render", action="store_true", help="run nothing; write the stored results")
options = parser.parse_args()
if unknown := [name for name in options.jobs if name not in jobs.JOBS]:
    parser.error(f"no job is named {', '.join(unknown)}; choose from {', '.join(jobs.JOBS)}")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running job is ended too
failed = []
for name in [] if options.render else options.jobs or jobs.JOBS:
    start = time.monotonic()
    result = jobs.run(name, options.quick)
    print(f"\n{name}, {time.monotonic() - start:.0f} s", *report.lines(name, result), sep="\n")
    sys.stdout.flush()
    if "problem" in result:
        print(f"Did not finish: {result['problem']}", flush=True)
        failed += [name] * result["problem"].startswith(jobs.FAILED)
    if not (options.quick or options.print):
        stored = results.load()
        if result["rows"] or not stored.get(name, {}).get("rows"):
            stored[name] = result
        results.save({job: stored[job] for job in jobs.JOBS if job in stored})
        report.write(results.load())
if options.render:
    report.write(results.load())
if failed:
    sys.exit(f"Failed: {', '.join(failed)}")
