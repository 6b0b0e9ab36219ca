"""Emissions whose mean follows the inputs."""
