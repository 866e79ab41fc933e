import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

TEST_DATA = Path(os.environ.get("GTVNODE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def _unavailable(reason):
    """CI installs everything, so there a skip would hide a broken set-up."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def open_data(tmp_path_factory):
    """Unpacks one of the open data sets by name and returns its folder."""
    root = tmp_path_factory.mktemp("open_data")

    def unpack(name):
        archive = TEST_DATA / f"{name}.tar.xz"
        if not archive.exists():
            _unavailable(f"{archive} is absent: set GTVNODE_TEST_DATA to the folder that holds it")
        if not (root / name).exists():
            with tarfile.open(archive) as contents:
                contents.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture(scope="session")
def system_program():
    """Finds a program outside the virtual environment, where pynetdicom shadows DCMTK's names."""
    own = Path(sys.executable).parent
    folders = [f for f in os.get_exec_path() if Path(f).absolute() != own]
    path = os.pathsep.join(["/usr/bin", "/usr/sbin", *folders])

    def find(name):
        return shutil.which(name, path=path) or _unavailable(f"{name} is not installed: see .ci/run")

    return find


@pytest.fixture(scope="session")
def gtvnode():
    """Runs the command line as a user does. `expect` is the exit status."""

    def run(*arguments, expect=0, **options):
        command = [sys.executable, "-m", "gtvnode", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def validate_sr(system_program):
    """What PixelMed's DicomSRValidator says of a file.

    Its own stylesheets are larger than Java allows by default, so that one process gets no XPath limits.
    """
    limits = " ".join(f"-Djdk.xml.xpath{name}Limit=0" for name in ("TotalOp", "ExprOp", "ExprGrp"))

    def run(path):
        command, environment = (
            [system_program("DicomSRValidator"), path],
            os.environ | {"JAVA_TOOL_OPTIONS": limits},
        )
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        return done.stdout + done.stderr

    return run
