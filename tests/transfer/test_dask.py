"""Import and export on a real cluster of worker processes, with S3."""

import os
import signal
import threading
import time

import pytest

import chunkstore as cs
from chunkstore.storage.resolve import resolve
from tests.support import files_at, run_python, write_image_shards

distributed = pytest.importorskip("distributed")


@pytest.mark.slow
def test_a_worker_may_be_killed_midway(s3_proxy, tmp_path):
    url, files = s3_proxy.url, files_at(s3_proxy.url)
    paths, samples = write_image_shards(tmp_path / "in", 24, 30)
    for path in paths:
        files.write_bytes(f"{url}/in/{path.name}", path.read_bytes())
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options |= {
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(local_directory=str(tmp_path), **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        victim, receipts = next(iter(client.run(os.getpid).values())), []

        def kill_midway():
            deadline = time.monotonic() + 60
            while not receipts and time.monotonic() < deadline:
                receipts.extend(resolve(f"{url}/data").list("imports/"))
            os.kill(victim, signal.SIGKILL)

        s3_proxy.configure(delay=0.02)
        (killer := threading.Thread(target=kill_midway)).start()
        cs.import_tars(f"{url}/in", f"{url}/data", executor=client.get_executor())
        killer.join()
        assert 0 < len(receipts) < 24
        s3_proxy.configure()
        ds = cs.open(f"{url}/data")
        assert (list(ds), ds.version, ds["000444"]) == (samples, 1, samples[444])
        cs.import_tars(f"{url}/in", f"{url}/index", in_place=True, executor=client.get_executor())
        index = cs.open(f"{url}/index")
        assert (list(index), index.fields["jpg"].stored_nbytes) == (samples, 0)
        cs.copy(index, f"{url}/copy", executor=client.get_executor())
        assert list(cs.open(f"{url}/copy")) == samples
        tables = cs.export_tables(ds, f"{url}/out/%d.parquet", shards=2, executor=client.get_executor())
        command = [
            "export",
            f"{url}/data",
            f"{url}/out/%d.tar",
            "--max-count=200",
            "--scheduler",
            cluster.scheduler_address,
        ]
        assert run_python("from chunkstore.cli import main; main()", *command).returncode == 0
    here = cs.export_tables(ds, tmp_path / "%d.parquet", shards=2)
    assert list(map(files.read_bytes, tables.paths)) == list(map(files_at(tmp_path).read_bytes, here.paths))
    cs.export_tars(ds, tmp_path / "%d.tar", max_count=200)
    assert all(
        files.read_bytes(f"{url}/out/{n}.tar") == (tmp_path / f"{n}.tar").read_bytes() for n in range(4)
    )
