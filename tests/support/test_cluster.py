"""The test cluster has to be sound, or the tests that use it prove nothing."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import cluster as clusters
from support import processes


def test_links_can_be_cut_and_mended(cluster):
    reach = ["ssh", "-o", "ConnectTimeout=1", "node2", "hostname"]
    cluster.slow("node2")
    cluster.cut("node2")
    assert cluster.run("head", reach, check=False).returncode == 255
    cluster.mend("node2")
    assert cluster.run("head", ["ssh", "node2", "hostname"]).stdout == "node2\n"


def test_a_command_takes_signals_and_its_orphans_are_seen(ipv6_cluster):
    shell = ipv6_cluster.popen("node1", "setsid sleep 500 & echo started; wait")
    shell.stdout.readline()
    shell.send_signal(signal.SIGTERM)
    assert shell.wait() == -signal.SIGTERM
    clusters.wait_until(lambda: ipv6_cluster.survivors("node1") == ["sleep 500"])
    assert ipv6_cluster.run("head", ["ssh", "node2", "hostname"]).stdout == "node2\n"
    ipv6_cluster.crash("node1")


@pytest.mark.usefixtures("cluster")
def test_a_second_cluster_vanishes_when_its_owner_is_killed():
    script = "from support.cluster import Cluster; c = Cluster('/'); print(c.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1], **pipes) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        assert len(psutil.Process(owner.pid).children(recursive=True)) > 10
        owner.kill()
    assert not processes.survivors(within_s=10)
    assert not folder.exists()
