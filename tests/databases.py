"""Fixtures that run a test on SQLite and on a real PostgreSQL server. Import them into a conftest.py."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from gtvnode.config.settings import Settings
from gtvnode.selftest.loopback import HOST, free_port
from gtvnode.storage.store import Store


@pytest.fixture(scope="session")
def postgres(system_program):
    """The address of a server of its own."""
    ask = [system_program("pg_config"), "--bindir"]
    programs = Path(subprocess.run(ask, check=True, capture_output=True, text=True).stdout.strip())
    user = "postgres" if os.geteuid() == 0 else None  # it will not run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        port = free_port()
        run("initdb", "--no-sync", "--auth=trust", "--username=gtvnode", "--encoding=UTF8", "--locale=C")
        run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-h {HOST} -p {port} -k {folder} -F")
        yield f"postgresql://gtvnode@{HOST}:{port}"
        run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def postgres_url(postgres):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def job_store(request, tmp_path):
    """PACS routes to a planning system that takes the CT and RTSTRUCT, and an archive that takes the SR."""
    peer = {"ae_title": "PEER", "host": HOST, "port": 1}
    settings = Settings(
        data_dir=tmp_path / "data",
        database_url=request.getfixturevalue("postgres_url") if request.param == "postgresql" else None,
        sources=[{"ae_title": "PACS"}],
        destinations=[
            {"name": "tps", "objects": ["rtstruct", "ct"], **peer},
            {"name": "archive", "objects": ["sr"], "commitment": True, **peer},
        ],
    )
    with closing(Store(settings)) as store:
        yield store
