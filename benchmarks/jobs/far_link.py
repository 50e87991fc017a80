"""Relays loopback ports to the hosts' sshd with a delay each way, since the test bed has no netem."""

import asyncio
import sys
import time

ONE_WAY = float(sys.argv[1]) / 2


async def carry(reader, writer):
    in_flight = asyncio.Queue()

    async def deliver():
        while (item := await in_flight.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
        writer.close()

    delivery = asyncio.create_task(deliver())
    try:
        while data := await reader.read(1 << 16):
            in_flight.put_nowait((time.monotonic() + ONE_WAY, data))
    finally:
        in_flight.put_nowait((0, b""))
        await delivery


async def relay(reader, writer):
    # TCP's own handshake.
    await asyncio.sleep(2 * ONE_WAY)
    host_reader, host_writer = await asyncio.open_connection(
        f"10.77.0.{writer.get_extra_info('sockname')[1] - 2200}", 22
    )
    await asyncio.gather(carry(reader, host_writer), carry(host_reader, writer), return_exceptions=True)


async def main():
    for number in range(1, int(sys.argv[2]) + 1):
        await asyncio.start_server(relay, "127.0.0.1", 2200 + number)
    print("relaying", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
