"""Watching the processes of the private Ray that a command has started."""

import contextlib
import json
import os
import time
from pathlib import Path

import ray  # noqa: F401  # puts its copy of psutil on the path

from tests.helpers import wait_for

# isort: split
import psutil


class PrivateRay:
    def __init__(self, command):
        wait_for(lambda: self._find(command), command)

    def _find(self, command):
        for child in psutil.Process(command.pid).children():
            with contextlib.suppress(psutil.Error):
                if "fedflower.engines.ray.host" in (words := child.cmdline()):
                    self.session, self.folder = child.pid, Path(json.loads(words[-1])["folder"])
                    return True
        return False

    def titles(self):
        """Orphans are found too, since they keep their session."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.session and process.status() != "zombie":
                    found += process.cmdline()[:1]
        return found

    def runs(self, title):
        time.sleep(0.05)
        return any(title in each for each in self.titles())

    def is_gone(self):
        end = time.monotonic() + 30
        while (self.titles() or self.folder.exists()) and time.monotonic() < end:
            time.sleep(0.05)
        return not self.titles() and not self.folder.exists()
