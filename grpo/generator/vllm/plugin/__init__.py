"""This folder goes on an owned server's PYTHONPATH, so it holds nothing but the plug-in."""
