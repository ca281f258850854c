import asyncio
import socket

import pytest

from instep.launcher.link import LARGEST_MESSAGE, Link


async def through_a_relay(tamper):
    """Two links that have proved the secret to each other, and what arrives of one message that is tampered with."""
    (near, near_relay), (far, far_relay) = socket.socketpair(), socket.socketpair()
    caller, server = [Link(*await asyncio.open_connection(sock=end)) for end in (near, far)]
    (up, to_caller), (down, to_server) = [
        await asyncio.open_connection(sock=s) for s in (near_relay, far_relay)
    ]

    async def relay(reader, writer):
        while data := await reader.read(1000):
            writer.write(tamper(data) if b"payload" in data else data)

    relays = [asyncio.create_task(relay(*ends)) for ends in ((up, to_server), (down, to_caller))]
    await asyncio.gather(caller.authenticate("s", calling=True), server.authenticate("s", calling=False))
    caller.send("note", text="payload")
    received = [await server.receive()]
    to_server.close()
    received.append(await server.receive() if received[0] else None)
    for task in relays:
        task.cancel()
    for end in (caller, server, to_caller):
        end.close()
    return received


@pytest.mark.parametrize(
    ("tamper", "first"),
    [
        (lambda data: data, {"type": "note", "text": "payload"}),
        (lambda data: data + data, {"type": "note", "text": "payload"}),
        (lambda data: data.replace(b"payload", b"PAYLOAD"), None),
        (lambda data: (LARGEST_MESSAGE + 1).to_bytes(4) + data[4:], None),
    ],
    ids=["untouched", "replayed", "altered", "oversized"],
)
def test_only_what_was_sent_arrives_and_only_once(tamper, first):
    assert asyncio.run(through_a_relay(tamper)) == [first, None]
