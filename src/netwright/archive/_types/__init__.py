"""The codecs: how each type is stored."""
