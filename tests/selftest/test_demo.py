"""The whole job with the shipped network: the demo, and the same study between DCMTK's programs."""

import json
import re
import subprocess

import pydicom
from rig import HOST, NodeProcess, free_port, storescu, write_config

from gtvnode.selftest.demo import simulate_study


def test_the_demo_prints_its_lesions_their_dice_and_the_report(gtvnode, tmp_path):
    printed = gtvnode("demo", cwd=tmp_path).stdout
    out = tmp_path / "gtvnode-demo"
    assert f"Report: {out / 'report.html'}" in printed and (out / "report.html").exists()
    assert 0.8 < float(re.search(r"Dice against the simulated truth: ([\d.]+)", printed)[1]) <= 1
    for lesion in json.loads((out / "result.json").read_text())["lesions"]:
        assert f"{lesion['features']['suv_max']:.1f}" in printed


def test_dcmtk_sends_a_study_and_gets_three_valid_objects_back(system_program, tmp_path):
    study, port, inbox = simulate_study(tmp_path / "study"), free_port(), tmp_path / "inbox"
    inbox.mkdir()
    tps = {"name": "tps", "ae_title": "TPS", "host": HOST, "port": port, "objects": ["rtstruct", "seg", "sr"]}
    with subprocess.Popen([system_program("storescp"), "-od", inbox, str(port)]) as storescp:
        try:
            with NodeProcess(
                write_config(tmp_path / "gtvnode.toml", destinations=[tps]), network=True
            ) as node:
                assert storescu(node.port, study.files, nagle=True) == len(study.files)
                (job,) = node.settled_jobs()
        finally:
            storescp.kill()
    assert job.state == "delivered"
    assert sorted(pydicom.dcmread(file).Modality for file in inbox.iterdir()) == ["RTSTRUCT", "SEG", "SR"]
    for file in inbox.iterdir():
        verdict = subprocess.run([system_program("dciodvfy"), file], capture_output=True, text=True).stderr
        assert not re.findall(r"^Error.*", verdict, re.MULTILINE)
