"""Runs `kiln search` on a fake GPU, with the real compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

from shell import ROOT

BUILD = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build"))
MERGE = '{"op": "merge", "q_heads": 32, "value_dim": 128}'
# A line that each of its kernels has once.
LINE = "  WeightedSum sum;"


class Kiln:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache.db"
        worker = folder / "worker"
        script = Path(__file__).with_name("fake_worker.py")
        worker.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"\n')
        worker.chmod(0o700)
        self.environment = {
            "FAKE_GPUS": "90:132",
            "FAKE_KILN": str(BUILD / "bin/kiln"),
            "LD_LIBRARY_PATH": str(BUILD / "fake_driver"),
            "KILN_WORKER": str(worker),
            "KILN_CACHE": str(self.cache),
        }

    def start(self, *words, **settings):
        command = [BUILD / "bin/kiln", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=self.environment | settings, text=True, **pipes)

    def run(self, *words, status=0, **settings):
        """Returns stdout, or stderr if that is empty."""
        process = self.start(*words, **settings)
        out, self.err = process.communicate()
        assert process.returncode == status, out + self.err
        return out or self.err

    def search(self, *words, command=(), **settings):
        """Of the merge's last bucket."""
        return self.run("search", *command, MERGE, "--bucket", "large", *words, **settings)

    def report(self, *words, **settings):
        return json.loads(self.search(*words, "--json", **settings))["buckets"][0]

    def tree(self):
        return json.loads(self.search("--json", command=["show"]))["searches"][0]

    def source(self, *words):
        return self.run("render", MERGE, "--bucket", "large", *words)
