import re

import pytest

from gtvnode.config.settings import EXAMPLE, load_settings
from gtvnode.errors import RefusedInput

PEER = 'ae_title = "TPS"\nhost = "127.0.0.1"\nport = 104\n'


def load(folder, text, encoding="utf-8"):
    (folder / "gtvnode.toml").write_text(text, encoding=encoding)
    return load_settings(folder / "gtvnode.toml")


def test_the_example_is_valid_and_so_is_every_line_that_it_comments_out(tmp_path):
    plain = load(tmp_path, EXAMPLE.read_text())
    assert (plain.data_dir, plain.listener.host) == (tmp_path / "data", "127.0.0.1")
    full = load(tmp_path, re.sub(r"^# (\[|\w+ = )", r"\1", EXAMPLE.read_text(), flags=re.MULTILINE))
    assert (full.assembly, full.retention) == (plain.assembly, plain.retention)
    assert [destination.name for destination in full.route("PACS")] == ["tps"]


def test_a_file_saved_by_notepad_reads_the_same(tmp_path):
    text = EXAMPLE.read_text()
    assert load(tmp_path, text.replace("\n", "\r\n"), "utf-8-sig") == load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[listener]\nprot = 1", r"unknown setting listener.prot \(did you mean port\?\)"),
        ("[listener]\nquiet_s = 1", "listener.quiet_s is in the wrong table"),
        ("[listener]\nport = 70000", "listener.port"),
        ("[listener]\ntls = true", r"needs a \[tls\] table"),
        ("[assembly]\nquiet_s = inf", "assembly.quiet_s"),
        ('[[sources]]\nae_title = "SEVENTEEN_LETTERS"', r"sources\[1\].ae_title: an AE title is"),
        ('[[sources]]\nae_title = "A"\n[[sources]]\nae_title = " A "', "used twice"),
        ('[[sources]]\nae_title = "A"\ndestinations = ["tsp"]', "routes to 'tsp'"),
        ('[[sources]]\nae_title = "A"\nfetch_missing_ct = true', "need its port"),
        ('[[destinations]]\nname = "a"', "give ae_title, host and port"),
        (f'[[destinations]]\nname = "a"\n{PEER}objects = ["rtss"]', "'rtstruct'"),
        (f'[[destinations]]\nname = "a"\n{PEER}url = "http://127.0.0.1/"', "takes no ae_title"),
        ("[listener", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(RefusedInput, match=message):
        load(tmp_path, f'data_dir = "data"\n{text}')


def test_an_error_does_not_repeat_the_database_password(tmp_path):
    with pytest.raises(RefusedInput) as refusal:
        load(tmp_path, 'data_dir = "data"\ndatabase_url = "mysql://me:hunter2@db/jobs"')
    assert "database_url" in str(refusal.value) and "hunter2" not in str(refusal.value)
