"""Autoencoders' files: loading.py opens them, and each library has a reader. Nothing is unpickled.

A reader removes each tensor and each field that it applies. Whatever is left over makes the file be refused.
"""
