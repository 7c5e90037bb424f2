"""Runs each line of its input as `bench`, in a new process that is forked once the slow imports are done.

A line is the JSON of the arguments, the working folder, and a file for the errors. The answer is the exit code.
"""

import importlib
import json
import os
import sys

from harness.cli.main import main

for name in ("harness.cli.execute", "harness.report.preview", "harness.plan.workloads"):
    importlib.import_module(name)

for line in sys.stdin:
    arguments, folder, errors_path = json.loads(line)
    if os.fork() == 0:
        os.chdir(folder)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        os.dup2(os.open(errors_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        sys.argv = ["bench", *arguments]
        exit_code = main()
        sys.stderr.flush()
        os._exit(exit_code)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
