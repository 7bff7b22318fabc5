"""One request's life, from the desk to its last piece of text."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.types import Receive

from rtp_llm_mori.serve.detokenizer import Detokenizer, StopStrings
from rtp_llm_mori.serve.messages import Event, Order
from rtp_llm_mori.serve.metrics import Metrics
from rtp_llm_mori.serve.protocol import Refusal
from rtp_llm_mori.serve.request_table import Desk


class Answer:
    """Text is made as tokens arrive, so a stop string ends the work even if the client reads slowly."""

    def __init__(
        self, order: Order, detokenizer: Detokenizer, stops: StopStrings, desk: Desk, metrics: Metrics, arrival: float
    ) -> None:
        self.order = order
        self.tokens = 0
        self.outcome: str | None = None  # stop, length, error or disconnect
        self._detokenizer, self._stops, self._desk, self._metrics = detokenizer, stops, desk, metrics
        self._arrival = self._latest = arrival
        self._pieces: asyncio.Queue[str | Refusal | None] = asyncio.Queue()

    def start(self, receive: Receive) -> None:
        """`receive` is the connection's, with the body already read."""
        loop = asyncio.get_running_loop()
        self._desk.submit(self.order, lambda event: loop.call_soon_threadsafe(self._take, event))
        self._watcher = asyncio.create_task(self._end_on_disconnect(receive))

    async def pieces(self) -> AsyncIterator[str]:
        while (piece := await self._pieces.get()) is not None:
            if isinstance(piece, Refusal):
                raise piece
            yield piece

    def _take(self, event: Event) -> None:
        if self.outcome:
            return
        if event.token is None:
            self._end("error", Refusal(500, str(event.error)))
            return
        now = time.monotonic()
        (self._metrics.next_token if self.tokens else self._metrics.first_token).observe(now - self._latest)
        self.tokens, self._latest = self.tokens + 1, now
        text = self._detokenizer.push([] if event.finish == "stop" else [event.token], event.is_last)
        if piece := self._stops.push(text, event.is_last):
            self._pieces.put_nowait(piece)
        if finish := "stop" if self._stops.found else event.finish:
            self._metrics.duration.observe(now - self._arrival)
            self._end(finish)

    async def _end_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end("disconnect")

    def _end(self, outcome: str, error: Refusal | None = None) -> None:
        self.outcome = outcome
        self._desk.cancel(self.order.id)
        self._metrics.requests.labels(outcome).inc()
        self._pieces.put_nowait(error)
        self._watcher.cancel()
