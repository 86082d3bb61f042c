"""Builds a router from its parts, and runs it. Only this folder knows them all, and none imports it."""
