"""Lets people watch and steer a run: the API, the dashboard and the sinks."""
