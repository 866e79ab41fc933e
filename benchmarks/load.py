"""Many senders at once: is anything lost or mixed up, does memory stay flat, does C-ECHO still answer?

    python benchmarks/load.py [--senders 20] [--studies 200]

It then fills the job table to 100 000 rows and times `gtvnode jobs list`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
from rig import NodeProcess, Receiver, check_results, dcmtk, small_study, storescu, write_config
from sqlalchemy import insert

from gtvnode.config.settings import load_settings
from gtvnode.selftest.loopback import HOST
from gtvnode.storage.store import Store
from gtvnode.storage.tables import Delivery, Job

JOB_ROWS = 100_000


@dataclass(frozen=True)
class Sample:
    echo_s: float  # DCMTK's echoscu from start to exit
    is_answered: bool
    results: int
    memory_mb: float  # the node and its engine


def run(folder, senders, study_count):
    """Returns the faults found, and samples taken throughout."""
    studies = [small_study(folder / "studies", number) for number in range(study_count)]
    samples, is_over = [], threading.Event()
    with Receiver() as receiver:
        config = write_config(folder / "gtvnode.toml", destinations=[receiver.destination()])
        with NodeProcess(config) as node:

            def watch():
                processes = [psutil.Process(node.process.pid), node.engine()]
                while True:
                    began = time.perf_counter()
                    echo = subprocess.run(
                        [dcmtk("echoscu"), "-aet", "PACS", "-aec", "GTVNODE", HOST, str(node.port)]
                    )
                    echo_s = time.perf_counter() - began
                    memory_mb = sum(process.memory_info().rss for process in processes) / 2**20
                    samples.append(Sample(echo_s, echo.returncode == 0, len(receiver.stored) // 3, memory_mb))
                    if is_over.wait(0.2):
                        return

            with ThreadPoolExecutor(1) as watcher, ThreadPoolExecutor(senders) as pool:
                watching = watcher.submit(watch)
                try:
                    acknowledged = sum(pool.map(lambda study: storescu(node.port, study.files), studies))
                    node.settled_jobs(study_count, timeout_s=900)
                finally:
                    is_over.set()
                watching.result()
    faults = check_results(studies, receiver)
    if missing := sum(len(study.files) for study in studies) - acknowledged:
        faults.append(f"{missing} images were not acknowledged")
    if not all(sample.is_answered for sample in samples):
        faults.append("a C-ECHO failed")
    return faults, samples


def time_jobs_list(config):
    with closing(Store(load_settings(config))) as store, store.write() as session:
        job = {"state": "delivered", "source": "PACS", "patient_name": "Filler^Row", "lesion_count": 1}
        ids = session.scalars(
            insert(Job).returning(Job.id), [job | {"patient_id": str(n)} for n in range(JOB_ROWS)]
        )
        rows = [
            {"job_id": job_id, "destination": "tps", "kind": kind, "state": "sent"}
            for job_id in ids.all()
            for kind in ("rtstruct", "seg", "sr")
        ]
        session.execute(insert(Delivery), rows)
    listing = ["jobs", "list", "--config", str(config)]
    for label, arguments in {
        "--help": ["--help"],
        "jobs list": listing,
        "jobs list --search (no match)": [*listing, "--search", "nobody"],
    }.items():
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "gtvnode", *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(f"{label}: {statistics.median(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--senders", type=int, default=20)
    parser.add_argument("--studies", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        faults, samples = run(Path(folder), options.senders, options.studies)
        echoes_s = [sample.echo_s for sample in samples]
        print(
            f"{options.studies} studies from {options.senders} senders: {len(faults)} faults",
            *faults,
            sep="\n",
        )
        typical_s = statistics.median(echoes_s)
        print(f"{len(samples)} C-ECHOs: median {typical_s:.2f} s, slowest {max(echoes_s):.2f} s")
        for share in (0, 0.25, 0.5, 0.75, 1):
            sample = min(samples, key=lambda one: abs(one.results - share * options.studies))
            print(f"memory after {sample.results} results: {sample.memory_mb:.0f} MB")
        time_jobs_list(Path(folder) / "gtvnode.toml")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
