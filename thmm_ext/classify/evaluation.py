"""A public path to `thmm_ext.metrics`."""

from thmm_ext.metrics import *  # noqa: F403
