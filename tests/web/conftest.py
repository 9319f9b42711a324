from tests.exporter.conftest import no_costs

__all__ = ["no_costs"]
