"""Real data sets. Only the Fort Collins temperatures ship with the package."""

from ._fort_collins import FortCollins, fort_collins
from ._covid import CovidTracking, covid_tracking
