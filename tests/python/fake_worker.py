"""Stands in for `kiln worker`, so that a search runs without a GPU. Compiling stays real.

A config's time is a bowl over its tile fields. An edit does what a word in it says.
"""

import json
import math
import os
import sys
import time

LOWEST = {"lane_chunks": int(os.environ.get("FAKE_LOWEST", 2)), "parts_in_flight": 8}


def trial(request, workload, timed_workloads):
    config = dict(request["config"])
    edits = json.dumps(config.pop("edits", ""))
    us = 100 + sum(10 * abs(math.log2(config[k] / v)) for k, v in LOWEST.items() if k in config)
    if request["mode"] == "time":
        timed_workloads.append(workload)
    if "HANG" in edits:
        time.sleep(1000)
    if "CRASH" in edits:
        os.abort()
    wrong = (
        "WRONG" in edits
        or ("TIMED_LENGTHS_ONLY" in edits and workload not in timed_workloads)
        or ("TIMED_INPUTS_ONLY" in edits and request["seed"] != 0)
    )
    return {
        "outcome": "wrong" if wrong else "passed",
        "us": us * 0.5 ** edits.count("FASTER") * 0.99 ** edits.count("SLIGHTLY"),
        "worst_row_error": 0,
        "detail": "row 7 differs" if wrong else "",
        "idle_kernels": os.environ.get("FAKE_IDLE", "").split(),
    }


def main():
    assert "KILN_SEARCH_API_KEY" not in os.environ
    if "--compile" in sys.argv:
        if "FAKE_COMPILER_HANGS" in os.environ:
            time.sleep(1000)
        os.execv(os.environ["FAKE_KILN"], [os.environ["FAKE_KILN"], *sys.argv[1:]])
    workload, timed_workloads = None, []
    os.write(0, b'{"ready": true}\n')
    for line in sys.stdin:
        request = json.loads(line)
        if "workload" in request:
            workload, reply = request["workload"], {"bytes": 1e8, "flops": 1}
        else:
            reply = trial(request, workload, timed_workloads)
        os.write(0, json.dumps(reply).encode() + b"\n")


main()
