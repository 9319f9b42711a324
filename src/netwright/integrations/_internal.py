"""The private names that other packages may use. Importing this loads no framework."""

from netwright.integrations._stock_lightning import adopt as adopt_lightning
from netwright.integrations._stock_trainer import adopt as adopt_trainer

__all__ = ["adopt_lightning", "adopt_trainer"]
