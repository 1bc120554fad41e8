"""The formats of four providers and of one front end. None needs its SDK."""

from chatledger.formats import (
    ai_sdk,
    anthropic,
    frameworks,  # noqa: F401 (It registers readers.)
    gemini,
    openai_chat,
    openai_responses,
)

__all__ = ["ai_sdk", "anthropic", "gemini", "openai_chat", "openai_responses"]
