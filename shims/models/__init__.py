"""Language models as graphs, and the decoder that runs them. Nothing here knows of any chip."""

from shims.models.decoder import Decoder
from shims.models.model import Model, load
from shims.models.statistics import Statistics

__all__ = ["Decoder", "Model", "Statistics", "load"]
