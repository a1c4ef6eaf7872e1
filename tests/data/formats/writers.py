"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from tests.data.readers.writers import LITTER as LITTER
from tests.data.readers.writers import Loaded as Loaded
from tests.data.readers.writers import at as at
from tests.data.readers.writers import configured as configured
from tests.data.readers.writers import encode as encode
from tests.data.readers.writers import flat as flat
from tests.data.readers.writers import litter as litter
from tests.data.readers.writers import load as load
from tests.data.readers.writers import misread as misread
from tests.data.readers.writers import of_format as of_format
from tests.data.readers.writers import rules_of_format as rules_of_format
from tests.data.readers.writers import write as write
from tests.data.readers.writers import write_records as write_records
