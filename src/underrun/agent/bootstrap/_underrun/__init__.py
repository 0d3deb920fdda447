"""The installed agent under a private name, for a job that starts before any daemon has."""

import os

__path__ = [os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))]
