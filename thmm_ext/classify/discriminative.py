"""The public path to MMI training."""

from thmm_ext.classify.sequence.mmi import train_mmi as train_mmi
