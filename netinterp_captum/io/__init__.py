"""Saved fits, as docs/file-format.md describes them.

Saving runs ``redaction``, ``writer`` and ``container``. Loading runs ``container``, ``migrations``, ``reader`` and
``verification``.
"""
