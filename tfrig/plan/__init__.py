"""Checking a request and deciding what it gets, before any node is touched."""
