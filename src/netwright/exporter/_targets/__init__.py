"""The places where a file may run. A new one is a file, and a name here."""

from netwright.exporter._targets._cpu import CPU
from netwright.exporter._targets._portable import PORTABLE
from netwright.exporter._targets._web import WEB

TARGETS = {target.name: target for target in (CPU, WEB, PORTABLE)}
