"""Every use of pomegranate's private names."""

from pomegranate.distributions._distribution import Distribution

__all__ = ["Distribution"]
