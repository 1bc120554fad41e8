"""The formats of four providers and of one front end. None needs its SDK."""

from chatledger.formats import (  # noqa: F401 (They register readers.)
    ai_sdk,
    anthropic,
    frameworks,
    gemini,
    openai_chat,
    openai_responses,
)

__all__ = ["ai_sdk", "anthropic", "gemini", "openai_chat", "openai_responses"]
