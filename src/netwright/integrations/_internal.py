"""The private names that other packages may use. Importing this loads Transformers."""

from netwright._extras import needs_extra

with needs_extra("exporting a Transformers folder"):
    from netwright.exporter._capture._transformers import export_folder

__all__ = ["export_folder"]
