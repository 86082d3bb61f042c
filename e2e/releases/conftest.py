"""Each release's source, taken from git history, and run with today's dependencies."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import commands
import pytest
from commands import ROOT

RELEASES = ["de348c0", "0b528fe"]


@dataclass(frozen=True)
class Version:
    name: str
    root: Path

    @property
    def env(self):
        """Puts this version's packages before the installed ones."""
        roots = [str(package.parent) for package in self.root.glob("*/tailcut")]
        return os.environ | {"PYTHONPATH": os.pathsep.join(roots)}

    def python(self, *arguments):
        done = commands.tailcut(*arguments, command=[sys.executable, "-P"], env=self.env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def tailcut(self, *arguments):
        return self.python("-m", "tailcut.cli", *arguments)

    def serving(self, *arguments, **options):
        return commands.serving(*arguments, env=self.env, **options)


@pytest.fixture(scope="session")
def today():
    return Version("today", ROOT)


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    version = Version(request.param, tmp_path_factory.mktemp(request.param))
    archive = subprocess.run(["git", "-C", ROOT, "archive", request.param], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", version.root], input=archive.stdout, check=True)
    imported = version.python("-c", "import tailcut.router; print(tailcut.router.__file__)")
    assert imported.startswith(str(version.root))
    return version
