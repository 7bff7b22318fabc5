"""One request's life, from submission to its last delta of text."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.types import Receive

from rtp_llm_mori.serve.detokenizer import Detokenizer, StopStrings
from rtp_llm_mori.serve.messages import Request, StepOutput
from rtp_llm_mori.serve.metrics import Metrics
from rtp_llm_mori.serve.protocol import ApiError
from rtp_llm_mori.serve.request_table import RequestTable


class RequestStream:
    """Text is made as tokens arrive, so a stop string ends the work even if the client reads slowly."""

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer,
        stops: StopStrings,
        table: RequestTable,
        metrics: Metrics,
        arrival: float,
    ) -> None:
        self.request = request
        self.num_tokens = 0
        self.outcome: str | None = None  # stop, length, error or disconnect
        self._detokenizer, self._stops, self._table, self._metrics = detokenizer, stops, table, metrics
        self._arrival = self._latest = arrival
        self._deltas: asyncio.Queue[str | ApiError | None] = asyncio.Queue()

    def start(self, receive: Receive) -> None:
        """`receive` is the connection's, with the body already read."""
        loop = asyncio.get_running_loop()
        self._table.submit(self.request, lambda output: loop.call_soon_threadsafe(self._on_output, output))
        self._watcher = asyncio.create_task(self._end_on_disconnect(receive))

    async def deltas(self) -> AsyncIterator[str]:
        while (delta := await self._deltas.get()) is not None:
            if isinstance(delta, ApiError):
                raise delta
            yield delta

    def _on_output(self, output: StepOutput) -> None:
        if self.outcome:
            return
        if output.token is None:
            self._end("error", ApiError(500, str(output.error)))
            return
        now = time.monotonic()
        (self._metrics.next_token if self.num_tokens else self._metrics.first_token).observe(now - self._latest)
        self.num_tokens, self._latest = self.num_tokens + 1, now
        text = self._detokenizer.push([] if output.finish_reason == "stop" else [output.token], output.is_last)
        if delta := self._stops.push(text, output.is_last):
            self._deltas.put_nowait(delta)
        if finish := "stop" if self._stops.found else output.finish_reason:
            self._metrics.duration.observe(now - self._arrival)
            self._end(finish)

    async def _end_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end("disconnect")

    def _end(self, outcome: str, error: ApiError | None = None) -> None:
        self.outcome = outcome
        self._table.cancel(self.request.id)
        self._metrics.requests.labels(outcome).inc()
        self._deltas.put_nowait(error)
        self._watcher.cancel()
