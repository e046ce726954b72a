"""Print four years of Seattle's daily weather, from NOAA, for forecast.yaml."""

import sys

from vega_datasets import local_data  # pip install vega-datasets

local_data.seattle_weather().to_csv(sys.stdout, index=False)
