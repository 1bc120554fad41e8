"""Engines, transactions, retries, errors, the schema and its revisions."""
