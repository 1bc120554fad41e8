"""The real frameworks, with scripted models and nothing that reports home."""

import os
import uuid

import pytest
from agents import set_tracing_disabled
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from chatledger import AsyncRepository, Repository

for prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{prefix}_TRACING"] = os.environ[f"{prefix}_TRACING_V2"] = "false"
set_tracing_disabled(True)


@pytest.fixture
def chats(url):
    """A new owner's view of the shared database."""
    with Repository(url) as repository:
        yield repository.for_owner(f"owner-{uuid.uuid4().hex[:12]}")


@pytest.fixture
def async_chats(url, chats, run):
    """The same rows, through an `AsyncRepository`."""
    repository = AsyncRepository(url)
    yield repository.for_owner(chats.owner)
    run(repository.close())


@pytest.fixture
def traced(url, chats, run):
    """Like `async_chats`, with a function that names the methods called since its last call."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def calls():
        spans = exporter.get_finished_spans()
        exporter.clear()
        return [span.name.replace(".", " ").split()[-1] for span in spans]

    repository = AsyncRepository(url, tracing=provider)
    yield repository.for_owner(chats.owner), calls
    run(repository.close())
