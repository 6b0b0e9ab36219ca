"""Cython kernels: arrays in, arrays out, no GIL, no knowledge of models.

Each source is compiled to one module for every instruction set and precision, named
`<source>_<instruction set>_<precision>`. `inference/dispatch.py` chooses among them.
"""
