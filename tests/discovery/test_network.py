import json
import socket

from instep.discovery import beacon, network

REPORT = """
import json
from instep.discovery import network as n
addresses = n.own_addresses()
here = [*filter(n.is_this_host, ("node1", "node2", "localhost", "::1", "0.0.0.0", "nobody", *addresses))]
print(json.dumps([addresses, [n.interface_of(a) for a in (addresses[0], "127.0.1.1", "10.77.0.2")], here]))
"""


def test_a_host_knows_itself_even_if_its_name_does_not_resolve(cluster):
    cluster.write_hosts("node1", node1=None)
    bridge = "ip link add docker0 type bridge; ip address add 10.1.0.1/24 dev docker0; ip link set docker0 up"
    cluster.run("node1", bridge)
    addresses, interfaces, here = json.loads(cluster.run("node1", ["python", "-c", REPORT]).stdout)
    assert addresses[0] == "10.77.0.1"
    assert interfaces == ["eth0", "lo", None]
    assert here == ["node1", "localhost", "::1", "0.0.0.0", *addresses]


def test_link_local_addresses_are_left_out(ipv6_cluster):
    assert json.loads(ipv6_cluster.run("node1", ["python", "-c", REPORT]).stdout)[0] == ["fd77::1"]


def test_a_beacon_is_told_from_another_jobs():
    listeners = [network.listen(loopback=True) for _ in range(2)]
    ports = [listener.getsockname()[1] for listener in listeners]
    with beacon.announcing(listeners[0], "theirs", 1), beacon.announcing(listeners[1], "ours", 2):
        connection, number = beacon.find("ours", ["127.0.0.1"], ports)
        connection.close()
        assert number == 2
        assert beacon.find("nobody's", ["127.0.0.1"], ports) is None
    with socket.create_server(("127.0.0.1", ports[0])):
        assert beacon.listen_on_any(ports, loopback=True).getsockname()[1] == ports[1]
