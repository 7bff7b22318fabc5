"""An HTTP request's life, from submitting its prompts to the last delta of their answers."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from starlette.types import Receive

from rtp_llm_mori.serve.choice import Choice, Delta
from rtp_llm_mori.serve.messages import StepOutput
from rtp_llm_mori.serve.metrics import Metrics
from rtp_llm_mori.serve.protocol import ApiError
from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.utils.errors import describe


class RequestStream:
    """Text is made as tokens arrive, so a stop string ends the work even if the client reads slowly."""

    def __init__(self, choices: Sequence[Choice], table: RequestTable, metrics: Metrics, arrival: float) -> None:
        self.choices = choices
        self._table, self._metrics, self._arrival = table, metrics, arrival
        self._open = {choice.request.id: choice for choice in choices}
        self._latest = dict.fromkeys(self._open, arrival)
        self._deltas: asyncio.Queue[Delta | ApiError | None] = asyncio.Queue()

    def start(self, receive: Receive) -> None:
        """`receive` is the connection's, with the body already read."""
        loop, requests = asyncio.get_running_loop(), [choice.request for choice in self.choices]
        self._table.submit(requests, lambda output: loop.call_soon_threadsafe(self._on_output, output))
        self._watcher = asyncio.create_task(self._end_on_disconnect(receive))

    async def deltas(self) -> AsyncIterator[Delta]:
        while (delta := await self._deltas.get()) is not None:
            if isinstance(delta, ApiError):
                raise delta
            yield delta

    def _on_output(self, output: StepOutput) -> None:
        if (choice := self._open.get(output.id)) is None:
            return
        if output.token is None:
            which = f"prompt {self.choices.index(choice)}: " if len(self.choices) > 1 else ""
            self._fail(f"{which}{output.error}")
            return
        now = time.monotonic()
        histogram = self._metrics.next_token if choice.num_tokens else self._metrics.first_token
        histogram.observe(now - self._latest[output.id])
        self._latest[output.id] = now
        try:
            delta = choice.push(output, output.token)
        except Exception as error:  # the event loop would only log it, and the client would wait for ever
            self._fail(f"the answer could not be decoded: {describe(error)}")
            return
        self._deltas.put_nowait(delta)
        if delta.finish_reason:
            self._metrics.duration.observe(now - self._arrival)
            self._end([output.id], delta.finish_reason)

    async def _end_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end(list(self._open), "disconnect")

    def _fail(self, message: str) -> None:
        self._deltas.put_nowait(ApiError(500, message))
        self._end(list(self._open), "error")

    def _end(self, request_ids: list[str], outcome: str) -> None:
        for request_id in request_ids:
            del self._open[request_id]
            self._table.cancel(request_id)
            self._metrics.requests.labels(outcome).inc()
        if not self._open:
            self._deltas.put_nowait(None)
            self._watcher.cancel()
