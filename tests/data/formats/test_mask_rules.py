"""Moved to tests/data/readers."""

from tests.data.readers.test_mask_rules import BLACK, GREEN, RED, bands, masks_in, paletted  # noqa: F401
