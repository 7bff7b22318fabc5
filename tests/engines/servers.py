"""An engine's real server, on a free port of this machine."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from openai import APIError, OpenAI


@contextmanager
def server(command, log):
    """A client, once the server answers. The test's own timeout bounds the wait."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        while not _answers(client):
            assert process.poll() is None, log.read_text()
            time.sleep(0.5)
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(client):
    with suppress(APIError):
        return client.models.list()
    return None
