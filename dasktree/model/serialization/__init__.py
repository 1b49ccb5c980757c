"""Saving and loading models in the versioned JSON format that docs/model-format.md specifies.

The JSON keys are frozen, and several differ from the attribute names. The codecs spell out every key, so that
renaming an attribute cannot change the format.
"""
