"""Real data sets. Only the Fort Collins temperatures ship with the package."""

from ._covid import CovidTracking, covid_tracking
from ._fort_collins import FortCollins, fort_collins
from ._records import Activity, Glucose, Medflies, activity, glucose, medflies

__all__ = [
    "Activity",
    "CovidTracking",
    "FortCollins",
    "Glucose",
    "Medflies",
    "activity",
    "covid_tracking",
    "fort_collins",
    "glucose",
    "medflies",
]
