"""History Files, exports of other products, and backups: to and from the database."""
