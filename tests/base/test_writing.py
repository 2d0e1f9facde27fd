"""Every writer is atomic, keeps permissions, feeds a pipe, and clears away what killed writers left."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import netinterp_captum as nc
from netinterp_captum.base.files import write_atomically

fcntl = pytest.importorskip("fcntl")
WRITERS = {
    "fit": nc.LayerConceptGraph.save,
    "report": nc.write_report,
    "graph": lambda x, path: x.graph.to_graphml(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_permissions_pipes_and_failures(concepts, tmp_path, monkeypatch, name):
    write, path, pipe = WRITERS[name], tmp_path / "file", tmp_path / "pipe"
    path.touch(0o640)
    (link := tmp_path / "link").symlink_to(path)
    write(concepts, link)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and link.is_symlink()
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        write(concepts, pipe)
    assert pipe.is_fifo() and len(received.result()) == len(whole := path.read_bytes()) > 0
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write(concepts, path)
    assert path.read_bytes() == whole and len(list(tmp_path.iterdir())) == 3


def test_only_the_partial_files_of_dead_writers_go(tmp_path):
    dead, live, other = (
        tmp_path / x for x in (".a[1].00000000.partial", ".a[1].11111111.partial", ".b.22222222.partial")
    )
    for each in (dead, live, other):
        each.write_bytes(b"half")
    with live.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        write_atomically(tmp_path / "a[1]", b"whole")
    assert [each.exists() for each in (dead, live, other)] == [False, True, True]
