"""Closes the connections of clients that stall. uvicorn itself times out only those that are idle after a response."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tuner.server import protocol


class LimitedConnection(H11Protocol):
    """uvicorn's HTTP connection, with limits on the number of connections and on how long a client may stall."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > protocol.MAX_CONNECTIONS:
            transport.abort()
        self._watch(None, self.loop.time())

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_watch.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Closes the connection at once if its request is still arriving, and otherwise after the response."""
        if self.conn.their_state is h11.SEND_BODY:
            self.transport.abort()
        else:
            super().shutdown()

    def _watch(self, last_progress: object, since: float) -> None:
        """Closes the connection if the server has waited too long for the client, and otherwise checks again soon."""
        unsent = self.transport.get_write_buffer_size()
        # Received bytes do not count as progress, or a client could send its request one byte at a time for ever.
        progress = self.cycle, unsent
        if progress != last_progress or not (unsent or self.conn.their_state in (h11.IDLE, h11.SEND_BODY)):
            since = self.loop.time()
        if self.loop.time() - since >= protocol.CLIENT_TIMEOUT_S:
            self.transport.abort()
        self._next_watch: asyncio.TimerHandle = self.loop.call_later(
            protocol.CLIENT_TIMEOUT_S / 30, self._watch, progress, since
        )
