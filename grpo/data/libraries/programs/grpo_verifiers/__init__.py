"""Runs an environment of the library `verifiers`, in the Python that it is installed in.

It never calls the library's commands for an evaluation, which are what uploads results.
"""
