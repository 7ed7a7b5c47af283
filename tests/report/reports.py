"""Writes logs, runs `poolshim report` on them, and reads what it gives."""

import csv
import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

SAMPLE = Path(__file__).with_name("schema1.jsonl")
START = 1767225600
OUTPUTS = ("--html", "out.html", "--trace", "out.json", "--rmm-csv", "out.csv")


def event(name, *, pid=7, at=0.0, **fields):
    line = {"schema": 1, "time": START + at, "pid": pid, "event": name, **fields}
    return json.dumps(line, separators=(",", ":"), ensure_ascii=False) + "\n"


def call(name, pointer, **fields):
    defaults = {"result": 0, "pointer": hex(pointer), "device": 0, "thread": 1}
    return event("call", call=name, **{**defaults, **fields})


def alloc(pointer, size, **fields):
    return call("cuMemAllocAsync", pointer, bytes=size, **fields)


def free(pointer, **fields):
    return call("cuMemFreeAsync", pointer, **fields)


def decision(**fields):
    defaults = {"device": 0, "feature": "async", "choice": "pool", "reason": "no pools"}
    return event("decision", **{**defaults, **fields})


def summary(**fields):
    return event("summary", **{"device": 0, "feature": "async", **fields})


def table(text, title):
    """The rows under a title, as lists of cells."""
    for section in text.split("\n\n"):
        heading, *lines = section.splitlines()
        if heading == title:
            return [re.split(" {2,}", line.strip()) for line in lines[1:]]
    raise AssertionError(f"no {title} in:\n{text}")


class ReportTest(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def run_report(self, *arguments, status=0, **options):
        done = subprocess.run(
            [os.environ["CLI"], "report", *arguments],
            cwd=self.folder,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
            **options,
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def report_on(self, *lines):
        """Returns the text, and leaves the other outputs for the methods below."""
        return self.run_report(self.write("log.jsonl", "".join(lines)), *OUTPUTS).stdout

    def page(self):
        return ElementTree.parse(self.folder / "out.html").getroot()

    def page_texts(self, path):
        return [element.text for element in self.page().iterfind(path)]

    def trace(self, phase):
        events = json.loads((self.folder / "out.json").read_text("utf-8"))["traceEvents"]
        return [entry for entry in events if entry["ph"] == phase]

    def in_use(self):
        return [entry["args"]["bytes"] for entry in self.trace("C")]

    def rmm_rows(self, *columns):
        with open(self.folder / "out.csv", newline="") as file:
            return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]
