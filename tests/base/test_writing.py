"""Every writer is atomic, keeps permissions and feeds a pipe."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import netinterp_captum as nc
from netinterp_captum.base.files import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs pipes and permission bits")
WRITERS = {
    "fit": nc.LayerConceptGraph.save,
    "report": nc.write_report,
    "graph": lambda x, path: x.graph.to_graphml(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_permissions_pipes_and_failures(concepts, tmp_path, monkeypatch, name):
    write, path, pipe = WRITERS[name], tmp_path / "file", tmp_path / "pipe"
    path.touch(0o640)
    link = tmp_path / "link"
    link.symlink_to(path)
    write(concepts, link)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and link.is_symlink()
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        write(concepts, pipe)
    whole = path.read_bytes()
    assert pipe.is_fifo() and len(received.result()) == len(whole) > 0
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write(concepts, path)
    assert path.read_bytes() == whole and len(list(tmp_path.iterdir())) == 3


def test_a_new_file_gets_the_usual_permissions(tmp_path):
    write_atomically(tmp_path / "atomic", b"whole")
    (tmp_path / "plain").write_bytes(b"whole")
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode
