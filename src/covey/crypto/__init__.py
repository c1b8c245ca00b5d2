"""Thin, hard-to-misuse wrappers over cryptographic libraries, and secret sharing."""
