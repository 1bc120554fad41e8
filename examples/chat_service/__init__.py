"""A small chat product on FastAPI, `useChat` and chatledger. docs/service.md walks through it."""
