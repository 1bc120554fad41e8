"""Migrate the database, then serve on loopback: `python -m examples.chat_service`."""

import os

import uvicorn

from chatledger import Repository

from .app import create_app
from .model import OpenAIModel, ScriptedModel

if __name__ == "__main__":
    url = os.environ.get("DATABASE_URL", "sqlite:///chat_service.db")
    with Repository(url) as repository:
        repository.upgrade()  # In production, this is a deploy step: `chatledger upgrade`.
    model = OpenAIModel() if os.environ.get("OPENAI_BASE_URL") else ScriptedModel()
    app = create_app(url, model, int(os.environ.get("MONTHLY_TOKENS", "1000000")))
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", "8000")))
